"""Faults of the platform. An agent's loop takes E2B's `TimeoutException` for a slow command."""

import asyncio

import e2b
import pytest
from connectrpc.code import Code
from connectrpc.errors import ConnectError
from e2b import Sandbox
from e2b.envd.rpc import handle_rpc_exception

import dsec
from dsec_gateways.e2b.errors import sandbox_failure_of
from dsec_gateways.e2b.sandboxes import Sandboxes
from dsec_gateways.server import Tasks
from tests.cluster import Cluster, frozen
from tests.gateways.e2b.conftest import JOB, point_at
from tests.gateways.gateway import gateway


@pytest.mark.parametrize("fault", [dsec.Unavailable, dsec.SandboxLost])
def test_the_sdk_takes_no_error_of_the_platform_for_a_timeout(fault):
    failure = sandbox_failure_of(fault("why"))
    raised = handle_rpc_exception(ConnectError(Code(failure.code.connect), str(failure)))
    assert type(raised) is e2b.SandboxException


async def test_a_pause_that_fails_is_not_tried_again_at_once(create, cluster):
    made = create(lifecycle={"on_timeout": "pause"}, allow_internet_access=False)
    tasks, tries, tried = Tasks(), [], asyncio.Event()

    async def refuse():
        tries.append(1)
        tried.set()
        raise dsec.Unavailable("not now")

    async with dsec.AsyncClient(cluster.url) as client:
        sandboxes = Sandboxes(client, JOB, tasks)
        sandbox = await sandboxes.get(made.sandbox_id)
        sandbox.handle.pause = refuse
        await sandboxes.set_timeout(sandbox, 0)
        await tried.wait()
        for _ in range(2):  # each waits for the checks that are queued
            async with sandbox.changing:
                await sandbox.handle.info()
        await sandboxes.stop(sandbox)
        await tasks.cancel()
    assert len(tries) == 1


@pytest.mark.slow
def test_a_silent_node_and_a_lost_sandbox_are_no_timeout(monkeypatch):
    with Cluster("--node-silence", "10") as cluster, gateway(cluster, image=None) as process:
        point_at(process, monkeypatch)
        sandbox = Sandbox.create("busybox")
        with pytest.raises(e2b.TimeoutException):
            sandbox.commands.run("sleep 100", timeout=4)
        with frozen(cluster.pid("node")), pytest.raises(e2b.SandboxException) as silent:
            sandbox.commands.run("true", timeout=4)
        assert silent.type is e2b.SandboxException
        assert "has not answered" in str(silent.value)

        waiting = sandbox.commands.run("sleep 100", background=True, timeout=0)
        with frozen(cluster.pid("node")):
            for call in (waiting.wait, sandbox.commands.list, lambda: sandbox.files.read("a")):
                with pytest.raises(e2b.SandboxException, match="was lost") as lost:
                    call()
                assert lost.type is e2b.SandboxException
        assert (sandbox.is_running(), sandbox.kill()) == (False, False)
