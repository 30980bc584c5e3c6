"""`call_many`, and the labels and rewards of single calls."""

import asyncio
import base64
import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import nats
import pytest

import dsec
from dsec import cases
from tests.cluster import Cluster, until

MIB = 1 << 20
UUID = "cat /proc/sys/kernel/random/uuid"


@pytest.fixture
def one_sandbox(monkeypatch):
    """All cases go to one sandbox, in batches that grow."""
    monkeypatch.setattr(cases, "MAX_SANDBOXES", 1)
    monkeypatch.setattr(cases, "QUICK_BATCH_SECONDS", 900)


def steps_of(client, job):
    ids = client.sql("select id from sandboxes where job = ?", [job])
    return [step for row in ids for step in client.history(row["id"]).steps]


def test_each_case_is_a_step_in_a_fresh_container_and_results_are_in_order(client):
    script = "read n; test -e /left && echo dirty; : >/left; echo $n; exit $((n % 3))"
    results = client.call_many("busybox", script, (f"{n}\n" for n in range(150)), job="many")
    assert [(each.text, each.exit_code) for each in results] == [
        (f"{n}\n", n % 3) for n in range(150)
    ]
    recorded = {(step.sandbox_id, step.step): step for step in steps_of(client, "many")}
    assert len(recorded) == 150
    for result in results:
        assert recorded[result.sandbox_id, result.step].action.stdin.data == result.stdout
    assert client.call_many("busybox", "true", []) == []


async def test_a_batch_is_not_sent_again_while_the_node_works_on_it(cluster):
    async with await nats.connect(cluster.url) as bus, dsec.AsyncClient(cluster.url) as client:
        batches = await bus.subscribe("dsec.node.*.run_many")
        await bus.request("dsec.image.list", b"{}")  # by which time the server has subscribed
        await client.call_many("busybox", "sleep 0.6", [""])
        assert batches.pending_msgs == 1


def test_cases_start_from_a_warm_python(client):
    files = {"solve.py": "import sys\nprint(input(), 'decimal' in sys.modules)\n" + "#" * 200}
    command = ["python3", "solve.py"]
    results = client.call_many("python", command, [*"abc"], files=files, preload=["decimal"])
    assert [each.text for each in results] == [f"{each} True\n" for each in "abc"]


def test_a_limit_applies_to_each_case(client, one_sandbox):
    results = client.call_many("busybox", "sh", ["", "sleep 900", "echo a", None], timeout=0.5)
    assert [each.outcome for each in results] == ["exited", "timed_out", "exited", "exited"]


@pytest.mark.parametrize("secrets", [{}, {"KEY": "hunter2-hunter2"}])
def test_a_cases_files_add_to_the_shared_ones(client, secrets):
    shared = {"a": "a" * 200, "b": "shared"}
    own = [{}, {"b": "own"}, {"c": b"\xff"}] * 3
    options = {"files": shared, "outputs": ["a", "b", "c"], "secrets": secrets}
    results = client.call_many("busybox", "true", case_files=own, **options)
    assert [(each.files.pop("a"), each.files) for each in results] == [
        (b"a" * 200, {"b": b"shared"}),
        (b"a" * 200, {"b": b"own"}),
        (b"a" * 200, {"b": b"shared", "c": b"\xff"}),
    ] * 3


def test_shared_files_travel_and_are_stored_once(client, monkeypatch):
    sent, call = [], cases.NodeClient.call

    async def counting(self, request, kind, body=b""):
        sent.append(len(dsec.arguments.encode_call(request, body)))
        return await call(self, request, kind, body)

    monkeypatch.setattr(cases.NodeClient, "call", counting)
    files = {"data": random.Random(1).randbytes(50_000)}
    results = client.call_many("busybox", "wc -c <data", [""] * 20, files=files, job="many-once")
    assert {each.text for each in results} == {"50000\n"}
    assert sum(sent) < 2 * 50_000
    [stored] = {step.action.files["data"] for step in steps_of(client, "many-once")}
    assert (stored.data, stored.blob is None) == (b"", False)


def test_cases_around_the_sizes_at_which_they_travel_differently(client, one_sandbox):
    sizes = (0, 1, 65_537, 256 << 10, MIB, MIB + 1, 5 * MIB, *[60_000] * 40)
    data = [random.Random(n).randbytes(size) for n, size in enumerate(sizes)]
    own = [{"in": each} for each in data]
    options = {"outputs": ["in"], "max_output": 8 * MIB}
    results = client.call_many("busybox", "cat", data, case_files=own, **options)
    assert [each.stdout for each in results] == [each.files["in"] for each in results] == data


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({}, "needs its cases"),
        ({"stdins": "abc"}, "takes a list"),
        ({"stdins": 3}, "takes a list"),
        ({"stdins": ["a", 1]}, "case 1"),
        ({"stdins": itertools.repeat("")}, "100,000"),
        ({"stdins": ["a"], "stdin": "b"}, "`stdins`"),
        ({"stdins": ["a"], "case_labels": [{}, {}]}, "`case_labels` has 2"),
        ({"case_labels": [{}, {"n": 1}]}, "case 1.*labels"),
        ({"case_files": [{"": "a"}]}, "case 0.*files"),
        ({"case_files": [{"a": ""}], "files": dict.fromkeys(map(str, range(64)), "")}, "65 files"),
        ({"stdins": ["a"], "id": "x" * 505}, "504"),
        ({"stdins": ["a"], "network": "open"}, "network"),
        ({"stdins": ["a"], "memory_mb": 1}, "memory_mb"),
        ({"stdins": ["a"], "timeout": -1}, "timeout"),
    ],
)
def test_a_bad_argument_is_named_and_no_case_runs(client, arguments, named):
    with pytest.raises(dsec.InvalidRequest, match=named):
        client.call_many("busybox", "true", job="many-bad", **arguments)
    assert not steps_of(client, "many-bad")


def test_an_error_keeps_the_finished_cases_and_ends_the_rest(client, one_sandbox):
    own = [{"/etc/new": ""} if n == 4 else {} for n in range(9)]
    with pytest.raises(dsec.PermissionDenied) as raised:
        client.call_many("busybox", "cat", [*"abcdefghi"], case_files=own, user="1", job="many-err")
    assert [each and each.text for each in raised.value.results] == [*"abcd", *[None] * 5]
    assert "case 4" in raised.value.__notes__[0]
    assert len(steps_of(client, "many-err")) == 5


def test_a_stop_fails_only_the_running_case_and_repeats_none(client, one_sandbox):
    scripts = [UUID, UUID, UUID, UUID, "sleep 900", UUID]  # the last three are one batch
    with ThreadPoolExecutor() as threads:
        running = threads.submit(client.call_many, "busybox", "sh", scripts, job="many-stop")
        until(lambda: len(steps_of(client, "many-stop")) == 5)
        client.job("many-stop").stop()
        error = running.exception()
    assert isinstance(error, dsec.SandboxEnded)
    logged = [step.result.stdout.data for step in steps_of(client, "many-stop")[:4]]
    assert [each and each.stdout for each in error.results] == [*logged, None, None]
    again = client.call_many("busybox", "cat", ["a", "b"], job="many-stop")
    client.job("many-stop").stop()  # the pool does not know, so its next cases move
    again += client.call_many("busybox", "cat", ["c", "d"], job="many-stop")
    assert [each.text for each in again] == [*"abcd"]


def test_a_restart_of_the_agent_fails_only_the_running_case(one_sandbox):
    scripts, files = [UUID, UUID, "sleep 900", UUID], {"a": bytes(1000)}
    with Cluster() as own, dsec.Client(own.url) as client, ThreadPoolExecutor() as threads:
        running = threads.submit(client.call_many, "busybox", "sh", scripts, files=files, job="j")
        until(lambda: len(steps_of(client, "j")) == 3)
        own.kill("node")
        error = running.exception()
        assert isinstance(error, dsec.OutcomeUnknown)
        assert [each is not None for each in error.results] == [True, True, False, False]
        assert len(steps_of(client, "j")) == 3


async def test_cancelling_ends_the_cases(cluster):
    async with dsec.AsyncClient(cluster.url) as client:
        slow = client.call_many("busybox", "sleep 900", [bytes(MIB)] * 3, job="many-cancel")
        running = asyncio.create_task(slow)
        count = "select count(*) as n from commands join sandboxes using (serial) where job = ?"
        async with asyncio.timeout(30):
            while (await client.sql(count, ["many-cancel"]))[0]["n"] < 3:
                assert not running.done()
            running.cancel()
            while await client.list(job="many-cancel"):
                pass
        assert running.cancelled()


def test_cases_fit_a_quota_of_one_and_a_jobs_credential(client):
    with dsec.Client(client.create_project("many-one", sandboxes=1)) as owner:
        with dsec.Client(owner.issue_credential("worker", job="j")) as worker:
            results = worker.call_many("busybox", "cat - a", [*"abcdef"], files={"a": "!" * 200})
            assert [each.text[:2] for each in results] == [f"{each}!" for each in "abcdef"]
            worker.record_reward(results[2], 1)
        assert [row["call_step"] for row in owner.sql("from rewards")] == [results[2].step]
    client.remove_project("many-one")


def test_with_an_id_each_case_runs_once_for_any_client(cluster, client):
    first = client.call_many("busybox", UUID, ["a", "b"], id="many-id")
    with dsec.Client(cluster.url) as later:
        assert later.call_many("busybox", UUID, ["a", "b", "c"], id="many-id")[:2] == first
    assert first[0].text != first[1].text


def test_labels_that_differ_share_sandboxes_whose_own_labels_hold_for_all_calls(client):
    for n in range(20):
        client.call("busybox", f"echo {n}", job="labelled", labels={"run": "a", "n": str(n)})
    rows = client.sql(
        """select serial, labels, call_labels, text from commands join sandboxes using (serial)
        where job = 'labelled'"""
    )
    assert (len(rows), len({row["serial"] for row in rows}) < 10) == (20, True)
    for row in rows:
        assert row["call_labels"] == {"run": "a", "n": row["text"].strip()}
        assert {"run": "a"}.items() <= row["labels"].items() <= row["call_labels"].items()


def test_each_case_takes_a_reward_with_its_labels(client, one_sandbox):
    labels = [{"case": str(n)} for n in range(3)]
    options = {"labels": {"task": "t"}, "job": "rewarded"}
    results = client.call_many("busybox", "true", case_labels=labels, **options)
    for n, result in enumerate(results):
        client.record_reward(result, 9)
        client.record_reward(result, n, metadata={"n": n})
    client.record_reward(results[0], 5, grader="other")
    rows = client.sql(
        """select grader, r.reward, call_step, call_labels, labels, s.reward as whole
        from rewards r join sandboxes s using (serial) where job = 'rewarded' order by all"""
    )
    assert [(row["reward"], row["call_step"], row["call_labels"]) for row in rows] == [
        (reward, results[n].step, {"task": "t", "case": str(n)})
        for reward, n in ((0, 0), (1, 1), (2, 2), (5, 0))
    ]
    assert [(row["labels"], row["whole"]) for row in rows] == [({"task": "t"}, None)] * 4
    client.get(results[0].sandbox_id).record_reward(7)  # the sandbox's own is apart from those
    [row] = client.sql("select reward from sandboxes where job = 'rewarded'")
    assert row["reward"] == 7


def test_only_a_step_that_exists_takes_a_reward(client):
    def refused(step):
        with pytest.raises(dsec.NotFound, match=f"no step {step}: it has had {step - 1}"):
            box.record_reward(1, step=step)

    with client.create("busybox", backend="function") as box:
        refused(1)
        client.record_reward(box.run("true"), 1)
        refused(2)
        last = box.run("true")
    client.record_reward(last, 1)
    refused(3)
    rows = client.sql("select call_step from rewards where sandbox_id = ? order by 1", [box.id])
    assert [row["call_step"] for row in rows] == [1, 2]


def test_a_plain_client_runs_cases_with_json(cluster):
    async def call(backend):
        bus = await nats.connect(cluster.url)

        async def ask(subject, **body):
            return json.loads((await bus.request(subject, json.dumps(body).encode(), 30)).data)

        made = await ask("dsec.sandbox.create", image="busybox", backend=backend)
        run = {"command": "tr a-z A-Z", "cases": [{"input": "aGk="}, {"input": "aG8="}], "id": "x"}
        subject = f"dsec.node.{made['node']}.run_many"
        replies = [await ask(subject, sandbox=made["id"], wait=25, **run) for _ in range(2)]
        await ask("dsec.sandbox.stop", id=made["id"])
        await bus.close()
        assert replies[0] == replies[1]
        return replies[0]

    steps = asyncio.run(call("function"))["steps"]
    found = [(each["id"], base64.b64decode(each["result"]["stdout"]["data"])) for each in steps]
    assert found == [("x-0", b"HI"), ("x-1", b"HO")]
    assert "function backend" in asyncio.run(call("container"))["error"]["message"]


def test_the_command_line(cluster, tmp_path):
    (tmp_path / "cases").mkdir()
    for name, code in (("a", 0), ("b", 3)):
        (tmp_path / "cases" / name).write_text(f"echo said-{name} | tee out; exit {code}")
    flags = ("--cases", tmp_path / "cases", "-o", f"out={tmp_path}/back")
    done = cluster.dsec("call", "busybox", *flags, "--", "sh", check=False)
    rows = [line.split() for line in done.stdout.splitlines()[1:]]
    assert [(row[0], row[2], row[4]) for row in rows] == [
        ("a", "0", "said-a"),
        ("b", "3", "said-b"),
    ]
    assert (done.returncode, (tmp_path / "back/b").read_text()) == (3, "said-b\n")
