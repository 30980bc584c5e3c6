import json
import subprocess
import sys
from pathlib import Path

import pytest

import dsec
from tests.waiting import until

TRAINER = Path(__file__).parents[2] / "examples" / "trainer.py"


def trainer(cluster, job):
    command = [sys.executable, TRAINER, job, "--lease", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=cluster.env, text=True, **pipes)


def trajectories(process):
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    return [json.loads(line) for line in out.splitlines()]


@pytest.mark.slow
def test_a_trainer_that_is_killed_goes_on_to_the_same_trajectories(cluster, client):
    expected = trajectories(trainer(cluster, "calm"))
    with trainer(cluster, "killed") as doomed:
        begun = set()
        while len(begun) < 4:
            line = doomed.stderr.readline()
            assert " -> " in line, line + doomed.stderr.read()
            begun.add(line.partition(":")[0])
        doomed.kill()
    job = client.job("killed")
    until(lambda: job.info().sandboxes == {"paused": 4})
    sandboxes = job.sandboxes()
    assert {each.info().pause_reason for each in sandboxes} == {"lease"}
    turns = sum(len(each["trajectory"]) for each in expected)
    assert 8 <= sum(len(each.steps()) for each in sandboxes) < 4 + turns

    assert trajectories(trainer(cluster, "killed")) == expected
    for rollout in expected:
        numbers = range(len(rollout["trajectory"]))
        seen = [text.partition(":")[0] for _, text in rollout["trajectory"]]
        assert seen == [f"turn {n + 1}" for n in numbers]
        steps = client.get(f"killed-{rollout['task']}").steps()
        assert [step.id for step in steps] == ["setup", *(f"turn-{n}" for n in numbers)]
    assert job.sandboxes() == []


def test_the_command_line_pauses_sandboxes_and_jobs_and_the_record_says_why(cluster, client):
    flags = ["--job", "by hand", "--qos", "best_effort", "--retention", 600]
    id = cluster.dsec("create", "busybox", *flags).stdout.strip()
    sandbox = client.get(id)
    assert cluster.dsec("pause", id).stdout == f"{id}\n"
    query = "select state, pause_reason, qos, retention from sandboxes where id = ?"
    assert [*client.sql(query, [id])[0].values()] == ["paused", "requested", "best_effort", 600]
    cluster.dsec("resume", id)
    assert sandbox.info().state == "running"
    assert (paused := cluster.json("job", "pause", "by hand"))["sandboxes"] == {"paused": 1}
    assert paused in cluster.json("job", "ls")
    history = cluster.dsec("history", id).stdout
    assert all(words in history for words in ("reason: job", "freed ", "as ordered"))
    cluster.dsec("job", "stop", "by hand")
    with pytest.raises(dsec.SandboxEnded):
        sandbox.pause()


def test_a_lease_is_released_by_a_good_end_and_left_to_lapse_by_a_bad_one(client):
    job = client.job("leased")
    with client.create("busybox", job=job.name) as sandbox:
        with pytest.raises(KeyboardInterrupt), job.lease(0.5):
            raise KeyboardInterrupt
        until(lambda: sandbox.info().state == "paused")
        with job.lease(2):
            assert sandbox.info().state == "running"
            first = job.info().renewed_at
            until(lambda: job.info().renewed_at > first)
        assert job.info().lease_seconds is None


def test_file_steps_that_are_sent_again_are_not_done_again(client, tmp_path):
    (tmp_path / "file").write_text("uploaded")
    with client.create("busybox") as sandbox:
        for _ in range(2):
            sandbox.write("/tmp/a", "written", id="write")
            sandbox.upload(tmp_path, "/tmp/b", id="upload")
            sandbox.remove("/tmp/a", id="remove")
        assert [step.id for step in sandbox.steps()] == ["write", "upload", "remove"]
