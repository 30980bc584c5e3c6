import json
import signal
import uuid

import pytest

from tests.cluster import until
from tests.harnesses.conftest import EXAMPLES, INSIDE

RUN = ("harbor", "run", "--env", "dsec.harnesses.harbor:DsecEnvironment", "--yes", "--quiet")
OURS = {"harness": "harbor"}
OFFLINE = 'network_mode = "no-network"\n'
SERVER = """
FROM python
ENTRYPOINT ["sh", "-c", "echo up > /new-started; mv /new-started /started; exec \\"$@\\"", "sh"]
"""


def run_job(harness, tasks, agent, *more):
    """The job's name in dsec, and each task's trial folder and result."""
    name = uuid.uuid4().hex
    harness(*RUN, "--path", tasks, "--agent", agent, "--job-name", name, *more)
    results = {
        path.parent.name.partition("__")[0]: json.loads(path.read_text()) | {"folder": path.parent}
        for path in (harness.folder / "jobs" / name).glob("*/result.json")
    }
    return f"harbor:{name}", results


def write_task(folder, settings=OFFLINE, instruction="", test="echo 1", **environment):
    files = {
        "task.toml": f"[environment]\n{settings}",
        "instruction.md": instruction,
        "tests/test.sh": f"#!/bin/sh\n({test}) > /logs/verifier/reward.txt\n",
        "environment/Dockerfile": "FROM python",
    } | {f"environment/{name}": text for name, text in environment.items()}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def reward(result):
    assert result["verifier_result"], result["exception_info"]
    return result["verifier_result"]["rewards"]["reward"]


@pytest.mark.parametrize(("agent", "score"), [("oracle", 1), ("nop", 0)])
def test_the_oracle_scores_1_and_doing_nothing_0(harness, client, agent, score):
    job, results = run_job(harness, EXAMPLES / "harbor", agent)
    assert {task: reward(result) for task, result in results.items()} == {
        "count-errors": score,
        "fix-median": score,
    }
    (info,) = client.list_info(job=job, labels={"task": "fix-median"}, state="ended")
    assert (info.cpus, info.memory_mb, info.disk_mb, info.network) == (0.5, 256, 512, "none")
    assert client.list(labels=OURS) == []


def test_keys_are_masked_with_no_option_and_ordinary_values_are_not(harness, client, tmp_path):
    variables = 'docker_image = "python"\nenv = {GIT_AUTHOR_NAME = "test"}'
    write_task(tmp_path / "tasks/t", OFFLINE + variables, "@keys")
    harness.env |= {"PYTHONPATH": str(INSIDE), "OTHER_API_KEY": "spelt-0123456"}
    harness.env["THIRD_API_KEY"] = "uploaded-0123456"
    job, results = run_job(harness, tmp_path / "tasks", "harbor_agents:Scripted")
    assert (reward(results["t"]), results["t"]["exception_info"]) == (1, None)
    (info,) = client.list_info(job=job, state="ended")
    record = repr(client.history(info.id))
    assert '"ordinary-value", "tokens": {"refresh_token": "*************"' in record
    assert "echo $MODEL_API_KEY pytest" in record
    assert "[secret DSEC_MASKED_OTHER_API_KEY]' | tee" in record.replace("\\", "")
    assert "-0123456" not in record


def test_an_agents_messages_are_kept_between_its_commands(harness, client, tmp_path):
    settings = OFFLINE + 'docker_image = "python"'
    inside = json.dumps({"steps": [{"step_id": 1, "source": "agent", "message": "from inside"}]})
    write_task(tmp_path / "tasks/host", settings, "@talks")
    write_task(tmp_path / "tasks/inside", settings, f"echo '{inside}' >/logs/agent/trajectory.json")
    write_task(tmp_path / "tasks/broken", settings, "echo [ >/logs/agent/trajectory.json")
    harness.env |= {"PYTHONPATH": str(INSIDE), "OTHER_API_KEY": "spelt-0123456"}
    job, results = run_job(harness, tmp_path / "tasks", "harbor_agents:Scripted")
    assert [reward(each) for each in results.values()] == [1, 1, 1]
    query = """
        select labels['task'] as task, coalesce(action ->> '$.data.message', command) as text
        from steps join sandboxes using (serial)
        where job = ? and (kind = 'note' or command like '%echo turn%') order by task, step"""
    *whole, cut, last = (row["text"] for row in client.sql(query, [job]))
    assert [text.strip("'").rpartition("echo ")[2] for text in whole] == [
        *("turn 0", "first", "turn 1", "second [secret OTHER_API_KEY]", "turn 2")
    ]
    assert cut == "x" * (1 << 19) + f"[dsec cut {5 << 19} characters]"
    assert last == "from inside"


@pytest.fixture(scope="module")
def probed(module_harness):
    tasks = module_harness.folder / "tasks"
    variables = 'env = {PLAIN = "plain", TASK_TOKEN = "${TASK_TOKEN}"}'
    write_task(tasks / "probe", OFFLINE + variables, Dockerfile=SERVER)
    phases = '[verifier]\nnetwork_mode = "allowlist"\nallowed_hosts = ["*.dsec.invalid"]'
    write_task(tasks / "phases", f'network_mode = "public"\n{phases}', Dockerfile=SERVER)
    write_task(tasks / "fault", instruction="stop")
    alone = "! pgrep -x sleep >&2 && [ $(pgrep -cx tail) = 2 ] && echo 1 || echo 0"
    write_task(tasks / "overrun", f"{OFFLINE}[agent]\ntimeout_sec = 5", "overrun", alone)
    write_task(tasks / "unbuildable", Dockerfile="FROM busybox\nRUN exit 7")
    module_harness.env |= {"PYTHONPATH": str(INSIDE), "TASK_TOKEN": "not-for-the-log"}
    return run_job(module_harness, tasks, "harbor_agents:Prober", "--ek", "pids=77")


def sandbox_of(client, probed, task):
    (info,) = client.list_info(job=probed[0], labels={"task": task}, state="ended")
    return info


@pytest.mark.slow
def test_an_agent_finds_what_it_would_under_docker(client, probed):
    logs = probed[1]["probe"]["folder"] / "agent"
    assert json.loads((logs / "seen.json").read_text()) == {
        "files": "1777\n755\nhellohello",
        "traced": "+ : start\n+ echo passed\npassed\n+ : end\n",
        "variables": "plain not-for-the-log\n",
        "entrypoint": "up\n",
        "timeout": "Command timed out after 1 seconds",
        "daemon": "1\n",
    }
    assert [path.name for path in logs.iterdir() if path.is_symlink()] == ["in"]
    info = sandbox_of(client, probed, "probe")
    assert info.pids == 77
    assert "not-for-the-log" not in repr(client.history(info.id))


@pytest.mark.slow
def test_each_phase_has_its_network(client, probed):
    assert reward(probed[1]["phases"]) == 1
    info = sandbox_of(client, probed, "phases")
    assert info.network == "open"
    assert "*.dsec.invalid" in repr(client.history(info.id).steps)


@pytest.mark.slow
def test_an_agent_that_is_out_of_time_has_ended_and_its_daemons_have_not(probed):
    result = probed[1]["overrun"]
    assert result["exception_info"]["exception_type"] == "AgentTimeoutError"
    assert reward(result) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "error"),
    [("fault", "RuntimeRequestError"), ("unbuildable", "SandboxBuildFailedError")],
)
def test_what_is_not_the_agents_doing_is_an_error_without_a_reward(probed, task, error):
    assert probed[1][task]["exception_info"]["exception_type"] == error
    assert probed[1][task]["verifier_result"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "flags", "cause"),
    [
        ({}, ["--cpus", "limit"], "requires a task value"),
        ({}, ["--mounts", '[{"type": "bind", "source": ".", "target": "/x"}]'], "mounts nothing"),
        ({}, ["--ek", "network=open"], "the task decides"),
    ],
)
def test_what_dsec_cannot_do_is_refused(harness, task, flags, cause):
    write_task(harness.folder / "task", **task)
    harness.env["COLUMNS"] = "500"
    done = harness(*RUN, "--path", "task", "--agent", "nop", *flags, check=False)
    results = [path.read_text() for path in harness.folder.glob("jobs/*/*/result.json")]
    assert cause in "".join([done.stdout, done.stderr, *results])
    assert not list(harness.folder.glob("jobs/**/reward.txt"))


@pytest.mark.slow
def test_ctrl_c_leaves_no_sandbox(harness, client):
    write_task(harness.folder / "task", instruction="overrun")
    harness.env["PYTHONPATH"] = str(INSIDE)
    with harness.spawn(*RUN, "--path", "task", "--agent", "harbor_agents:Prober") as process:
        try:
            until(lambda: any("sleep" in repr(s.steps()) for s in client.list(labels=OURS)), 150)
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=60)
    assert client.list(labels=OURS) == []
