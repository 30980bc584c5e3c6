"""Harbor and Inspect on their own Docker backends, unchanged, against `dsec gateway`."""

import json
import uuid

import pytest

from tests.gateways.docker.programs import docker_gateway
from tests.harnesses.test_harbor import reward

pytestmark = pytest.mark.slow

DATABASE = """
services:
  main:
    depends_on: {db: {condition: service_healthy}}
  db:
    image: python
    command: sh -c "mkdir -p /srv && echo 42 >/srv/answer && python3 -m http.server -d /srv 80"
    healthcheck:
      test: python3 -c 'import socket; socket.create_connection((None, 80))'
      interval: 200ms
"""
FETCH = 'python3 -c \'import urllib.request as r; r.urlretrieve("http://db/%s", "/app/answer")\''
INSPECT_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def run_input():
    async def solve(state, generate):
        await sandbox().write_file("solve.sh", state.input)
        await sandbox().exec(["sh", "solve.sh"], timeout=30)
        return state
    return solve

@scorer(metrics=[accuracy()])
def answer():
    async def score(state, target):
        return Score(value=int(await sandbox().read_file("/app/answer") == "42\\n"))
    return score

@task
def fetch():
    samples = [Sample(id=name, input=script) for name, script in %r.items()]
    return Task(samples, solver=run_input(), scorer=answer(), sandbox=("docker", "compose.yaml"))
"""


@pytest.fixture
def job(cluster, harness):
    """The gateway's job. The harness has the gateway's variables, and none of dsec's."""
    with docker_gateway(cluster, harness.folder, "--job", name := uuid.uuid4().hex) as docker:
        harness.env = {k: v for k, v in harness.env.items() if "DSEC" not in k} | docker.env
        yield name


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write_task(folder, solution, compose=None):
    test = "grep -qx 42 /app/answer && echo 1 || echo 0"
    files = {
        "task.toml": "[environment]\ncpus = 1\nmemory_mb = 256\n",
        "instruction.md": "Write the answer to /app/answer.",
        "solution/solve.sh": f"#!/bin/sh\n{solution}\n",
        "tests/test.sh": f"#!/bin/sh\n({test}) >/logs/verifier/reward.txt\n",
        "environment/Dockerfile": "FROM python\nWORKDIR /app\nRUN echo 41 >answer\n",
    }
    write(folder, files | ({"environment/docker-compose.yaml": compose} if compose else {}))


def test_harbor_rewards_right_solutions_alone_and_the_run_is_recorded(
    harness, job, cluster, client
):
    tasks = harness.folder / "tasks"
    write_task(tasks / "right", "echo $(($(cat answer) + 1)) >answer")
    write_task(tasks / "wrong", "echo 43 >answer")
    write_task(tasks / "right-db", FETCH % "answer", DATABASE)
    write_task(tasks / "wrong-db", FETCH % "", DATABASE)
    options = "--env", "docker", "--agent", "oracle", "--job-name", "run", "--yes", "--quiet"
    harness("harbor", "run", "--path", tasks, *options)
    rewards = {
        path.parent.name.partition("__")[0]: reward(json.loads(path.read_text()))
        for path in (harness.folder / "jobs/run").glob("*/result.json")
    }
    assert rewards == {"right": 1, "wrong": 0, "right-db": 1, "wrong-db": 0}

    query = """
        select sandbox_id, memory_mb from commands join sandboxes using (serial)
        where sandboxes.job = ? and commands.command like '%(/tests/test.sh)%'"""
    verified = client.sql(query, [job])
    assert [row["memory_mb"] for row in verified] == [256] * 4
    assert "/solution/solve.sh" in cluster.dsec("history", verified[0]["sandbox_id"]).stdout
    assert client.list(job=job) == []
    assert not [each for each in client.list_networks() if each.name.startswith(("right", "wrong"))]


def test_inspect_scores_right_solutions_alone(harness, job, client):
    scripts = {"right": FETCH % "answer", "wrong": FETCH % ""}
    default = "default:\n    build: .\n    init: true\n    command: tail -f /dev/null"
    files = {"task.py": INSPECT_TASK % scripts, "Dockerfile": "FROM python\nWORKDIR /app\n"}
    compose = DATABASE.replace("main:", default).replace(
        "image: python", "image: python\n    x-local: true"
    )
    write(harness.folder, files | {"compose.yaml": compose})
    harness("inspect", "eval", "task.py", "--model", "mockllm/model", "--log-format", "json")
    (log,) = (json.loads(each.read_text()) for each in harness.folder.glob("logs/*.json"))
    assert log["status"] == "success", log.get("error")
    scores = {each["id"]: each["scores"]["answer"]["value"] for each in log["samples"]}
    assert scores == {"right": 1, "wrong": 0}
    assert client.list(job=job) == []
