"""Grading after a rollout's end, under a quota, and over the bus."""

import asyncio
import json

import nats
import pytest

import dsec
from dsec_events.api import wire
from tests.grading.conftest import FIXED, PASS_ALL, PYTEST, do, fix, grade, import_task


def test_a_rollout_is_graded_again_after_its_end(client, agent):
    fix(agent).write("conftest.py", PASS_ALL)
    assert agent.grade("false").reward == 0
    agent.stop()
    again = grade(client.get(agent.id, from_history=True))
    assert (again.reward, again.arrived) == (1, ("/repo/calc/__init__.py",))
    assert "/repo/conftest.py" in again.dropped
    assert grade(agent, paths=["README"], name="narrow").reward == 0
    assert client.sql("select reward from sandboxes where id = ?", [agent.id])[0]["reward"] == 1
    with pytest.raises(dsec.InvalidRequest, match=r"did not keep '/repo/conftest\.py'"):
        grade(agent, paths=["calc", "conftest.py"])


def test_files_that_changed_after_the_last_snapshot_are_never_guessed(create):
    stale, forked = create(), fix(create())
    stale.grade("true")
    fix(stale).stop()
    with pytest.raises(dsec.SandboxEnded, match="only if its last step"):
        grade(stale)
    forked.pack_changes()
    forked.stop()
    assert grade(forked).reward == 1


def test_the_agents_own_folders_do_not_become_its_workspace_after_its_end(create):
    agent = fix(create(workdir="/"))
    do(agent, "mkdir /expected; touch /expected/answer")
    agent.pack_changes()
    agent.stop()
    graded = agent.grade("test -e /expected/answer")
    assert (graded.reward, graded.arrived) == (0, ("/repo/calc/__init__.py",))


def test_each_name_has_its_own_reward(client, agent):
    agent.record_reward(0.7, grader="style", metadata={"model": "small"})
    agent.record_reward(-0.05, grader="length")
    with pytest.raises(dsec.Conflict):
        agent.record_reward(0.8, grader="style")
    rows = client.sql("select name, reward, metadata from rewards where sandbox_id = ?", [agent.id])
    assert {row["name"]: row["reward"] for row in rows} == {"style": 0.7, "length": -0.05}
    query = "select reward from sandboxes where id = ?"
    assert client.sql(query, [agent.id])[0]["reward"] is None
    agent.grade("true")
    agent.record_reward(0.2, grader="late")
    assert client.sql(query, [agent.id])[0]["reward"] == 1


@pytest.mark.slow
async def test_rollouts_that_fill_the_quota_are_all_graded(cluster, client, tmp_path):
    url = client.create_project(f"full-{wire.new_id()}", sandboxes=4, stored_mb=8)
    with dsec.Client(url) as own:
        import_task(own, tmp_path)

    async def rollout(project):
        async with await project.create("python", layers=["calc"], workdir="/repo") as sandbox:
            await sandbox.write("calc/__init__.py", FIXED)
            await sandbox.run("head -c 3M /dev/urandom >data")
            return (
                await sandbox.grade(f"{PYTEST} -k 'same or else'", layers=["calc-tests"])
            ).reward

    async with dsec.AsyncClient(url) as project:
        assert await asyncio.gather(*(rollout(project) for _ in range(10))) == [1] * 10
        (tmp_path / "hidden/large").write_bytes(bytes(4 << 20))
        await project.import_image(tmp_path / "hidden", "still-fits")
        async with await project.create("python", workdir="/repo") as sandbox:
            await sandbox.run("head -c 9M /dev/urandom >data")
            assert (await sandbox.grade("true")).outcome == "files_refused"


async def ask(url, request):
    connection = await nats.connect(url)
    try:
        reply = await connection.request("dsec.sandbox.grade", json.dumps(request).encode(), 120)
    finally:
        await connection.close()
    return json.loads(reply.data)


async def test_a_plain_nats_client_grades(cluster, agent):
    do(agent, "touch conftest.py")
    request = {"id": agent.id, "command": PYTEST, "layers": ["calc-tests"], "call": "once"}
    first, second = await asyncio.gather(ask(cluster.url, request), ask(cluster.url, request))
    assert first == second == await ask(cluster.url, request)
    assert (first["reward"], first["result"]["exit_code"]) == (0, 1)
    assert first["tests"] == grade(agent, id="once").tests
    assert list(first["dropped"]) == ["/repo/conftest.py"]
    refused = await ask(cluster.url, {"id": agent.id, "command": "true", "pathz": []})
    assert refused["error"]["code"] == "invalid_request"
    assert (await ask(cluster.url, {"id": "nobody", "command": "true"}))["error"][
        "code"
    ] == "not_found"


async def test_a_jobs_credential_grades_only_its_own(client, create):
    url = client.issue_credential(f"job-{wire.new_id()}", job="mine")
    mine, other = fix(create(job="mine")), create(job="other")
    request = {"id": mine.id, "command": PYTEST, "layers": ["calc-tests"]}
    assert (await ask(url, request))["reward"] == 1
    with dsec.Client(url) as scoped:
        assert grade(scoped.get(mine.id)).reward == 1
    for change, code in (
        ({"id": other.id}, "not_found"),
        ({"options": {"network": "open"}}, "unauthorized"),
        ({"options": {"job": "other"}}, "unauthorized"),
    ):
        assert (await ask(url, request | change))["error"]["code"] == code
