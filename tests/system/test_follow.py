"""Following a job: each event and each step once, from any position and through any restart."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dsec
from dsec_events.api.follow import Cursor
from dsec_events.api.projects import WORKER_PREFIX
from dsec_events.api.wire import new_id
from tests.cluster import Cluster, frozen, until

LAST = "the last word"


def key(update):
    if update.step:
        return update.step.serial, "step", update.step.step
    return update.event.sequence, "event", update.event.index


def recorded(client, ids):
    """The keys of all that these sandboxes' histories hold."""
    histories = [client.history(id) for id in ids]
    steps = {(s.serial, "step", s.step) for each in histories for s in each.steps}
    events = {(e.sequence, "event", e.index) for h in histories for e in h.events if e.accepted}
    return sorted(steps | events)


def until_last(updates):
    return list(takewhile(lambda u: not (u.event and u.event.data.get("data") == LAST), updates))


def test_a_job_is_read_whole_and_from_each_position(cluster, client):
    job = client.job(new_id())
    assert list(job.follow(wait=False)) == []
    pair = client.create_many(2, "busybox", job=job.name)
    with client.create("busybox", job=new_id()) as other:
        for box in (*pair, other):
            box.note("x" * 800_000)  # so that pages end early
            box.run("echo hello", id="functions.bash:0")
            box.note("y" * 800_000)
    job.stop()
    pair[0].record_reward(1)

    updates = list(job.follow(wait=False))
    assert sorted(map(key, updates)) == recorded(client, [each.id for each in pair])
    own = [u.event.kind if u.event else u.step.step for u in updates if u.sandbox_id == pair[0].id]
    assert own[own.index("started") :][:4] == ["started", 1, 2, 3]
    assert own[-2:] == ["stopped", "graded"]
    for number, update in enumerate(updates, start=1):
        assert list(job.follow(update.position, wait=False)) == updates[number:]
    assert list(job.follow("now", wait=False)) == []

    follow = ("job", "follow", job.name, "--no-wait")
    assert "echo hello -> exited 0" in cluster.dsec(*follow).stdout
    last = json.loads(cluster.dsec(*follow, "--json", "--after", updates[-2].position).stdout)
    assert (last["position"], last["event"]["kind"]) == (updates[-1].position, "graded")
    for position, words in (("12", "is no position"), (f"{10**12}.0-0.0.0", "past the end")):
        with pytest.raises(dsec.InvalidRequest, match=words):
            next(job.follow(position))


async def test_a_credential_follows_only_its_own(cluster, client):
    job = new_id()
    url = client.issue_credential(job, job=job)
    other = client.create_project(new_id())
    async with dsec.AsyncClient(url) as scoped, dsec.AsyncClient(other) as outsider:
        with client.create("busybox", job=job, id=f"{WORKER_PREFIX}{job}"):
            pass
        async with await scoped.create("busybox") as box:
            client.job(job).pause()
            await box.note("while the job is paused")
        await box.note("after the end")
        seen = [each async for each in scoped.job(job).follow(wait=False)]
        assert sorted(map(key, seen)) == recorded(client, [box.id])
        assert len(list(client.job(job).follow(wait=False))) > len(seen)
        with pytest.raises(dsec.Unauthorized, match="act in job another"):
            await anext(scoped.job("another").follow())
        assert [each async for each in outsider.job(job).follow(wait=False)] == []
    client.revoke_credential(job)


@pytest.mark.slow
def test_an_outage_past_the_patience_names_the_position_to_go_on_from():
    with (
        Cluster() as own,
        dsec.Client(own.url) as client,
        dsec.Client(own.url, patience=1) as impatient,
        ThreadPoolExecutor() as threads,
    ):
        box = client.create("busybox", job="j")
        updates = impatient.job("j").follow("now")
        first = threads.submit(next, updates)
        until(lambda: box.note("seen") or first.done())
        with frozen(own.pid("projector")):
            box.note("during the outage")
            with pytest.raises(dsec.Unavailable, match="after the position") as error:
                list(updates)
        rest = client.job("j").follow(str(error.value).split()[-1], wait=False)
        assert "during the outage" in [each.step.action.data for each in rest if each.step]


def test_nothing_is_missed_or_repeated_through_kills():
    with Cluster() as own, dsec.Client(own.url) as client, ThreadPoolExecutor() as threads:
        job, boxes, is_done = client.job("j"), [], False
        url = client.issue_credential("follower", job="j")

        def work():
            while not is_done:
                boxes.append(box := client.create("busybox", job="j"))
                for n in range(5):
                    box.note(n)
                    box.run("true")
                box.record_reward(1)
                box.stop()

        def follow(url):
            with dsec.Client(url) as follower:
                return until_last(follower.job("j").follow())

        command = own.spawn("job", "follow", "j", "--json", stdout=subprocess.PIPE)
        try:
            followers = [threads.submit(follow, each) for each in (own.url, url)]
            working = threads.submit(work)
            for role in ("nats", "node", "projector", None):
                count = len(boxes)
                until(lambda count=count: working.done() or len(boxes) > count + 1, 120)
                if role is not None:
                    own.kill(role)
            is_done = True
            working.result()
            expected = recorded(client, [each.id for each in boxes])
            boxes[-1].note(LAST)
            lines = takewhile(lambda line: LAST.encode() not in line, command.stdout)
            printed = [msgspec.json.decode(line, type=dsec.JobUpdate) for line in lines]
        finally:
            is_done = True
            command.kill()
            command.communicate()
        for updates in (printed, *(each.result() for each in followers)):
            assert sorted(map(key, updates)) == expected

        own.down()
        shutil.rmtree(own.home / "projection")
        own.up()
        half = len(printed) // 2
        rest = until_last(job.follow(printed[half - 1].position))
        assert sorted(map(key, printed[:half] + rest)) == expected


@given(st.text("0123456789.-") | st.text() | st.from_regex(r"\d+\.\d+-\d+\.\d+\.\d+"))
def test_a_position_is_read_or_refused(text):
    try:
        cursor = Cursor.parse(text)
    except dsec.InvalidRequest:
        return
    assert Cursor.parse(str(cursor)) == cursor
