"""Histories, past states and exports, of real sandboxes."""

import asyncio
import json
import os

import duckdb
import pytest
from msgspec.structs import replace

import dsec
import dsec_replay
from dsec_events.api import control_calls, subjects
from dsec_events.api.wire import new_id
from dsec_replay import parquet, trajectories
from dsec_replay.clients import connection_of
from dsec_replay.recording import download, fetch_blob
from tests.cluster import Cluster

# Parts of a large payload end in the middle of a character.
LARGE = "€" * 1_000_000
NO_CLUSTER = {"DSEC_HOME": "/nonexistent"}


@pytest.fixture(scope="module")
def job(cluster, tmp_path_factory):
    """A job's name, and the ids of its rollout, an idle sandbox and a rejected one."""
    folder, name = tmp_path_factory.mktemp("layer"), f"run/'{new_id()}\x1b"
    (folder / "data").write_bytes(os.urandom(5 << 20))
    with dsec.Client(cluster.url) as client:
        layer = client.import_image(folder, f"data:{new_id()}", at="/task").name
        with client.create("busybox", layers=[layer], job=name, labels={"task": "t"}) as box:
            box.run("md5sum /task/data; echo oops >&2; exit 3")
            box.write("/large", LARGE)
            box.pause()
            box.run(["cat", "/large"], max_output=4 << 20)
            box.grade("true")
        (idle := client.create("busybox", job=name)).stop()
        with pytest.raises(dsec.NotFound):
            client.create("no-such-image", job=name, id=(rejected := new_id()))
    return name, [box.id, idle.id, rejected]


def test_a_jobs_history(cluster, client, job):
    name, (rollout, _, rejected) = job
    found = dsec_replay.job_history(client, name)
    assert (found.states, found.graded, found.mean_reward) == ({"ended": 4}, 1, 1)
    assert (sum(each.started for each in found.periods), found.periods[-1].live) == (3, 0)
    causes = {(each.kind, each.reason): each.example for each in found.causes}
    assert causes["command", "exited 3"] == causes["paused", "requested"] == rollout
    assert causes["ended", "rejected: not_found"] == rejected
    lives = client.sql(
        "select sum(epoch(ended_at - requested_at)) as s from sandboxes where job = ?", [name]
    )
    assert sum(each.seconds for each in found.spent) == pytest.approx(lives[0]["s"], abs=0.01)

    shown = cluster.dsec("history", name).stdout
    assert "4 ended" in shown
    assert "\x1b" not in shown
    assert "no sandbox or job named nope" in cluster.dsec("history", "nope", check=False).stderr


def test_a_state_at_a_line_of_the_history(cluster, client, job):
    rollout = job[1][0]
    paused = next(each for each in client.history(rollout).events if each.kind == "paused")
    shown = cluster.dsec("state", rollout, "--at", f"{paused.sequence}.{paused.index}").stdout
    assert {"state: paused", "steps begun: 2"} <= {" ".join(x.split()) for x in shown.splitlines()}
    then = dsec_replay.state(client, node="local", at=(paused.sequence, paused.index), limit=9999)
    assert control_calls.Member(rollout, "paused", "local") in then.sandboxes
    assert dsec_replay.state(client, rollout).sandbox == client.get(rollout).info()


def test_trajectories_are_the_same_in_both_formats(cluster, client, job, tmp_path, monkeypatch):
    name, ids = job
    cluster.dsec("export", "--job", name, tmp_path / "job.jsonl", "--unfinished")
    lines = [json.loads(line) for line in (tmp_path / "job.jsonl").read_bytes().splitlines()]
    assert [(each["sandbox_id"], each["reward"]) for each in lines] == [
        *zip(ids, [1, None, None], strict=True)
    ]
    first, write, cat, *_ = lines[0]["steps"]
    assert (first["exit_code"], first["stderr"]) == (3, "oops\n")
    assert (write["path"], cat["command"]) == ("/large", "cat /large")
    assert write["input"] == cat["stdout"] == LARGE

    monkeypatch.setattr(trajectories, "PAGE_SANDBOXES", 2)
    (folder := tmp_path / "k=[v]*").mkdir()
    assert dsec_replay.export_job(client, name, folder / "job.parquet", unfinished=True) == 3
    made = (folder / "job.parquet").rename(tmp_path / "job.parquet")
    rows = duckdb.execute("select to_json(t) from read_parquet(?) t", [str(made)]).fetchall()
    assert [undated(json.loads(row)) for (row,) in rows] == undated(lines)

    monkeypatch.setattr(parquet, "MAX_RECORD_BYTES", 1 << 20)
    (folder / "job.parquet").write_text("old")
    with pytest.raises(dsec.InvalidRequest, match=r"as \.jsonl"):
        dsec_replay.export_job(client, name, folder / "job.parquet")
    assert [each.read_text() for each in folder.iterdir()] == ["old"]


def undated(value):
    if isinstance(value, dict):
        return {k: v is None if k.split("_")[-1] == "at" else undated(v) for k, v in value.items()}
    return list(map(undated, value)) if isinstance(value, list) else value


def test_an_export_needs_no_cluster(cluster, client, job, tmp_path):
    rollout, _, rejected = job[1]
    dsec_replay.export(client, rollout, file := tmp_path / "rollout.dsec", layers=False)
    assert file.stat().st_size < 1 << 20
    shown = cluster.dsec("history", file, env=NO_CLUSTER).stdout
    assert shown == cluster.dsec("history", rollout).stdout
    assert "a client paused it" in shown
    recording = dsec_replay.Recording.from_file(file)
    assert asyncio.run(recording.read(recording.steps[2].result.stdout)).decode() == LARGE

    dsec_replay.export(client, rejected, file)
    assert dsec_replay.summary(dsec_replay.load(client, file).history).end_reason == "rejected"


async def test_payloads_and_layers_are_their_projects_alone(cluster, job):
    async def read(chunks):
        return b"".join([chunk async for chunk in chunks])

    async with dsec.AsyncClient(cluster.url) as owner:
        recording = await dsec_replay.load(owner, job[1][0])
        first, write = recording.steps[:2]
        blob = write.action.content.blob
        layer = control_calls.ReadLayer(layer=recording.image.layers[-1])
        assert await read(fetch_blob(owner, write, blob)) == LARGE.encode()
        with pytest.raises(dsec.NotFound, match="step 1 of"):
            await read(fetch_blob(owner, first, blob))
        tar = await read(download(owner, subjects.IMAGE_DOWNLOAD, layer))
        rest = control_calls.ReadLayer(layer=layer.layer, offset=3_000_001)
        assert await read(download(owner, subjects.IMAGE_DOWNLOAD, rest)) == tar[3_000_001:]

        async with dsec.AsyncClient(
            await owner.issue_credential(own := new_id(), job=job[0])
        ) as worker:
            assert await read(fetch_blob(worker, write, blob)) == LARGE.encode()
            with pytest.raises(dsec.NotFound, match="with the serial 0"):
                await read(fetch_blob(worker, replace(write, serial=0), blob))
            earlier = control_calls.GetHistory(id=write.sandbox_id, max_serial=write.serial - 1)
            with pytest.raises(dsec.NotFound, match=f"job {job[0]} has no sandbox"):
                await connection_of(worker).call(subjects.HISTORY, earlier, dict)
            (member,) = await worker.create_many(1, "busybox", id=(group := new_id()))
            await member.stop()
            with pytest.raises(dsec.NotFound, match=f"job {job[0]} has no sandbox"):
                await worker.history(group)

        name = new_id()
        for url, refusal in [
            (await owner.create_project(name), dsec.NotFound),
            (await owner.issue_credential(name, job="another"), dsec.Unauthorized),
        ]:
            async with dsec.AsyncClient(url) as stranger:
                with pytest.raises(dsec.NotFound):
                    await read(fetch_blob(stranger, write, blob))
                with pytest.raises(refusal):
                    await read(download(stranger, subjects.IMAGE_DOWNLOAD, layer))
        await owner.remove_project(name)
        await owner.revoke_credential(name)
        await owner.revoke_credential(own)


@pytest.mark.slow
def test_another_cluster_replays_an_export(cluster, client, tmp_path):
    with client.create("busybox") as parent:
        parent.run("mv /etc /moved; rm /bin/vi; head -c 3000000 /dev/urandom > /a; ln /a /b")
        image = parent.snapshot(f"changed:{new_id()}").name
    with client.create(image) as box:
        box.write("/large", LARGE)
        listing = "ls -A / /moved /bin; stat -c '%h %a %Y' /a; md5sum /b /large /moved/passwd"
        assert box.run(listing).exit_code == 0
    cluster.dsec("export", box.id, whole := tmp_path / "whole.dsec")
    cluster.dsec("export", box.id, bare := tmp_path / "bare.dsec", "--no-layers")
    with Cluster() as other:
        assert "lacks the layer" in other.dsec("replay", bare, check=False).stderr
        assert other.json("replay", whole)["diverged_at"] is None
