"""Which rollouts and rewards a job's export holds."""

import json
import os
import signal

import duckdb
import pytest

import dsec
import dsec_replay
from dsec_events.api.wire import new_id
from dsec_replay import paging, trajectories
from tests.cluster import Cluster, until
from tests.contract.test_restarts import TIMEOUT, stay_away
from tests.harnesses.inside.injected import init_of


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_only_finished_rollouts_are_exported_unless_asked(
    cluster, client, tmp_path, monkeypatch, caplog
):
    job, file = new_id(), tmp_path / "job.jsonl"
    names = ("running", "lost", "abandoned", "stopped", "expired")
    boxes = {name: client.create("busybox", job=job, labels={"is": name}) for name in names}
    for name, box in boxes.items():
        box.run(["echo", name])
    with boxes["running"]:
        with pytest.raises(dsec.NotFound, match=r"no finished rollouts.*left out: 5"):
            dsec_replay.export_job(client, job, file)
        for name in ("running", "lost", "expired"):
            boxes[name].record_reward(1)
        boxes["lost"].start(["sleep", marker := str(int(new_id(), 16) % 10**9)])
        os.kill(until(lambda: init_of(marker)), signal.SIGKILL)
        boxes["abandoned"].renew(0.1)
        boxes["expired"].renew(0.1)
        boxes["stopped"].stop()
        until(lambda: len(client.list(job=job)) == 1)

        assert "left out: 3" in cluster.dsec("export", "--job", job, file).stderr
        assert [each["steps"][0]["stdout"] for each in read(file)] == ["stopped\n", "expired\n"]

        monkeypatch.setattr(trajectories, "PAGE_SANDBOXES", 2)  # the first has nothing to write
        assert dsec_replay.export_job(client, job, file) == 2
        assert "left out: 3" in caplog.text

        assert "left out" not in cluster.dsec("export", "--job", job, file, "--unfinished").stderr
        assert [each["finished"] for each in read(file)] == [False, False, False, True, True]


def test_the_latest_reward_of_each_name_stands(client, tmp_path):
    job = new_id()
    with client.create("busybox", job=job) as judged:
        judged.record_reward(0.7, grader="judge")
        judged.record_reward(-0.05, grader="length")
    with client.create("busybox", job=job) as regraded:
        regraded.grade("false", name="tests")
        regraded.grade("true", name="tests")
    with client.create("busybox", job=job) as both:
        both.grade("true")
        both.record_reward(-0.05, grader="length")
    file = tmp_path / "job.parquet"
    assert dsec_replay.export_job(client, job, file) == 3
    rows = duckdb.execute("select reward, rewards from read_parquet(?)", [str(file)]).fetchall()
    assert [(one, [(r["name"], r["reward"]) for r in each]) for one, each in rows] == [
        (None, [("judge", 0.7), ("length", -0.05)]),
        (1, [("tests", 1)]),
        (1, [("grade", 1), ("length", -0.05)]),
    ]


def test_each_call_has_its_labels_and_rewards(cluster, client, tmp_path, monkeypatch):
    job = new_id()
    with client.create("busybox", job=job, backend="function") as stopped:
        first, _, third = (stopped.run(f"echo {n}") for n in range(3))
    with client.create("busybox", job=job) as running:  # left out, between the others
        client.record_reward(running.run("true"), 8)
        with dsec.Client(cluster.url) as other:
            [case] = other.call_many("busybox", "cat", ["x"], job=job, case_labels=[{"a": "b"}])
        expired = client.create("busybox", job=job, backend="function")
        last = expired.run("echo last")
        expired.renew(0.1)
        until(lambda: len(client.list(job=job)) == 1)
        for result, reward in ((first, 9), (first, 1), (third, 3), (case, 4), (last, 5)):
            client.record_reward(result, reward)
        client.record_reward(first, 2, grader="length")
        monkeypatch.setattr(paging, "PAGE_ROWS", 2)
        for name in ("job.jsonl", "job.parquet"):
            assert dsec_replay.export_job(client, job, tmp_path / name) == 3
    query = "select unnest(steps) from read_parquet(?)"
    for steps in (
        [step for each in read(tmp_path / "job.jsonl") for step in each["steps"]],
        [step for (step,) in duckdb.execute(query, [str(tmp_path / "job.parquet")]).fetchall()],
    ):
        assert [
            (each["stdout"], each["labels"], {r["name"]: r["reward"] for r in each["rewards"]})
            for each in steps
        ] == [
            ("0\n", {}, {"judge": 1, "length": 2}),
            ("1\n", {}, {}),
            ("2\n", {}, {"judge": 3}),
            ("x", {"a": "b"}, {"judge": 4}),
            ("last\n", {}, {"judge": 5}),
        ]


def test_every_export_has_the_messages_the_lineage_and_the_graders_output(
    client, tmp_path, monkeypatch
):
    job, message = new_id(), {"role": "user", "content": ["é", {"deep": None}]}
    with client.create("busybox") as root:
        root.run("true")
        (parent,) = root.fork(1, job=job)
    with parent:
        (box,) = parent.fork(1)
    with box:
        box.note(message, id="m1")
        box.run("echo out", id="functions.bash:0")
        box.grade("seq 30000; echo wrong >&2; exit 3", name="tests")
        box.grade("echo fine", report=False, name="lint")
    for id in ("late", "later"):
        box.note(id, id=id)
    client.record_reward(box.id, 0.5, grader="style", metadata={"why": ["terse"]})
    box.record_reward(0.25, grader="style", step=0)

    monkeypatch.setattr(paging, "PAGE_ROWS", 1)
    for name in ("job.jsonl", "job.parquet"):
        assert dsec_replay.export_job(client, job, tmp_path / name) == 2
    dsec_replay.export(client, box.id, tmp_path / "one.dsec", layers=False)
    first, line = read(tmp_path / "job.jsonl")
    query = "select to_json(r) from read_parquet(?) as r where sandbox_id = ?"
    row = json.loads(
        duckdb.execute(query, [str(tmp_path / "job.parquet"), box.id]).fetchall()[0][0]
    )
    file = dsec_replay.Recording.from_file(tmp_path / "one.dsec")

    assert (first["rewards"], len(first["lineage"])) == ([], 1)
    for record in (line, row):
        assert record["version"] == 2
        steps = [each for each in record["steps"] if each["kind"] != "snapshot"]
        assert [(each["step"], each["id"], each["note"], each["stdout"]) for each in steps] == [
            (1, "m1", message, None),
            (2, "functions.bash:0", None, "out\n"),
            (None, "late", "late", None),
            (None, "later", "later", None),
        ]
    assert file.steps[0].action.data == message
    assert [each.data["data"] for each in file.events if each.kind == "noted"] == ["late", "later"]
    assert file.step_rewards == [{"step": 0} | each for each in line["start_rewards"]]
    assert (file.lineage, file.rewards) == (line["lineage"], line["rewards"])
    for record in (line, row):
        assert [(each["sandbox_id"], each["step"]) for each in record["lineage"]] == [
            (parent.id, 1),
            (root.id, 2),
        ]
        fields = ("name", "reward", "exit_code", "stdout", "stderr", "metadata")
        assert [tuple(map(each.get, fields)) for each in record["rewards"]] == [
            ("tests", 0, 3, "".join(f"{n}\n" for n in range(1, 30001)), "wrong\n", None),
            ("lint", 1, 0, "fine\n", "", None),
            ("style", 0.5, None, None, None, {"why": ["terse"]}),
        ]
        assert "3" in record["rewards"][0]["reason"]
        assert [each["reward"] for each in record["start_rewards"]] == [0.25]


def test_exports_and_the_history_have_each_steps_changes(cluster, client, tmp_path, monkeypatch):
    job = new_id()
    with client.create("busybox", job=job, savepoints=True) as box:
        box.run("mkdir /w; cd /w; touch a b c d")
        box.pause()
        box.note("thinking")
        assert box.diff(2) == []
        assert box.info().state == "paused"
        box.run("echo text >/w/a; rm /w/b")
    added = [{"path": f"/w/{name}", "kind": "added", "size": 0} for name in "abcd"]
    edited = [
        {"path": "/w/a", "kind": "modified", "size": 5},
        {"path": "/w/b", "kind": "deleted", "size": 0},
    ]
    monkeypatch.setattr(paging, "PAGE_ROWS", 3)
    for name in ("job.jsonl", "job.parquet"):
        dsec_replay.export_job(client, job, tmp_path / name)
    query = "select steps from read_parquet(?)"
    [(in_parquet,)] = duckdb.execute(query, [str(tmp_path / "job.parquet")]).fetchall()
    for steps in (read(tmp_path / "job.jsonl")[0]["steps"], in_parquet):
        assert [each["changes"] for each in steps] == [added, [], edited]

    dsec_replay.export(client, box.id, file := tmp_path / "one.dsec", layers=False)
    listed = [{"step": 1} | each for each in added] + [{"step": 3} | each for each in edited]
    assert dsec_replay.Recording.from_file(file).changes == listed
    for source in (box.id, file):
        assert cluster.json("history", source)["changes"] == listed
        shown = cluster.dsec("history", source).stdout
        assert "added /w/c and 1 more" in shown
        assert "; modified /w/a, deleted /w/b" in shown


@pytest.mark.slow
def test_a_rollout_that_was_given_up_after_a_fault_is_unfinished(tmp_path):
    with Cluster() as own, dsec.Client(own.url) as client:
        with client.create("busybox", job="j") as box:
            talked_to = box.start("cat", timeout=TIMEOUT)
            talked_to.write("first\n")
            stay_away(own, TIMEOUT + 1)
            with pytest.raises(dsec.Unavailable):
                talked_to.wait()
        with pytest.raises(dsec.NotFound, match="left out: 1"):
            dsec_replay.export_job(client, "j", tmp_path / "job.jsonl")
