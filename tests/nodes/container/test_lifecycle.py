import asyncio
import os
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from dsec_events.model.errors import InvalidRequest, Unavailable
from dsec_nodes.container import ContainerBackend, checks
from dsec_nodes.guest import InitClient, Program
from dsec_nodes.isolation import disk
from tests.nodes.container.shell import eventually, init_pid, leftovers, node_cgroups, output, run

AGENT = """
import asyncio, os, pathlib, sys
from dsec_events.model.spec import Spec
from dsec_nodes.backend import StartParams
from dsec_nodes.container import ContainerBackend

async def main(folder, layer):
    backend = await ContainerBackend.open(folder)
    await backend.start(StartParams("orphan", "orphan", Spec(image="busybox"), (layer,)))
    os.kill(os.getpid(), 9)

asyncio.run(main(*map(pathlib.Path, sys.argv[1:])))
"""


def test_this_host_passes_its_checks():
    assert [check for check in checks() if not check.ok] == []


async def test_a_host_that_lacks_something_is_told_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "find_mke2fs", lambda: "/nowhere/mke2fs")
    with pytest.raises(Unavailable, match="apt install e2fsprogs"):
        await ContainerBackend.open(tmp_path)


async def test_destroy_leaves_nothing_and_can_be_repeated(backend, start_params, tmp_path):
    folder = tmp_path / "node"
    box = await backend.start(start_params())
    await output(box, "setsid sleep 600 & echo x >/file")
    init = init_pid(folder, "box-1")
    assert leftovers(folder)
    assert str(folder) not in Path("/proc/self/mountinfo").read_text()
    first, second = await asyncio.gather(box.destroy(), box.destroy())
    assert first == second
    assert first.cpu_seconds > 0
    await eventually(lambda: not leftovers(folder) and not os.path.exists(f"/proc/{init}"))
    with pytest.raises(FileNotFoundError):
        await box.connect()


async def test_sandboxes_hold_none_of_the_agents_descriptors(backend, start_params):
    await backend.start(start_params())
    before = len(os.listdir("/proc/self/fd"))
    await asyncio.gather(*(backend.start(start_params()) for _ in range(20)))
    assert len(os.listdir("/proc/self/fd")) == before


async def test_a_sandbox_outlives_its_agent(tmp_path, busybox_layer):
    folder = tmp_path / ("long" * 40)
    agent = subprocess.run([sys.executable, "-c", AGENT, folder, busybox_layer])
    assert agent.returncode == -signal.SIGKILL
    (folder / "containers/half-made").touch()
    backend = await ContainerBackend.open(folder)
    found = await backend.recover()
    try:
        assert set(found) == {"orphan", "half-made"}
        assert await output(found["orphan"], "hostname") == "orphan"
    finally:
        for instance in found.values():
            await instance.destroy()
        await backend.close()
    await eventually(lambda: not leftovers(folder))
    assert not any(path.exists() for path in node_cgroups(folder))


async def test_a_killed_launcher_is_replaced(backend, start_params):
    first = await backend.start(start_params())
    launcher = backend._launcher._process
    launcher.kill()
    launcher.wait()
    second = await backend.start(start_params())
    assert [await output(box, "hostname") for box in (first, second)] == ["box-1", "box-2"]


async def test_a_dead_init_refuses_connections(backend, start_params, tmp_path):
    box = await backend.start(start_params())
    init = init_pid(tmp_path / "node", "box-1")
    os.kill(init, signal.SIGKILL)
    await eventually(lambda: not os.path.exists(f"/proc/{init}"))
    with pytest.raises(ConnectionRefusedError):
        await box.connect()
    assert set(await backend.recover()) == {"box-1"}


async def test_a_failed_step_is_named_and_undone(backend, start_params, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "MOUNT_OPTIONS", "no_such_option")
    with pytest.raises(Unavailable, match=r"Invalid argument in mount\(.*no_such_option"):
        await backend.start(start_params())
    await eventually(lambda: not leftovers(tmp_path / "node"))


async def test_cancelled_starts_leave_nothing(backend, start_params, tmp_path):
    starts = [asyncio.create_task(backend.start(start_params())) for _ in range(20)]
    await asyncio.sleep(0)  # one turn of the loop: each is now under way or queued
    for start in starts:
        start.cancel()
    await asyncio.wait(starts)
    assert all(start.cancelled() for start in starts)
    await eventually(lambda: not leftovers(tmp_path / "node"))


async def test_a_taken_name_is_refused_and_its_owner_lives(backend, start_params):
    taken = start_params()
    box = await backend.start(taken)
    with pytest.raises(Unavailable, match="already in use"):
        await backend.start(taken)
    assert await output(box, "echo alive") == "alive"


@pytest.mark.parametrize("bad", [{"name": ".."}, {"name": "a/b"}, {"hostname": "a\nb"}])
async def test_bad_names_are_refused(backend, start_params, bad):
    with pytest.raises(InvalidRequest):
        await backend.start(replace(start_params(), **bad))


async def test_nodes_share_a_host_but_not_a_folder(backend, start_params, tmp_path):
    with pytest.raises(Unavailable, match="another node uses"):
        await ContainerBackend.open(tmp_path / "node")
    same = start_params()
    ours = await backend.start(same)
    other = await ContainerBackend.open(tmp_path / "other")
    try:
        await (await other.start(same)).destroy()
    finally:
        await other.close()
    assert await output(ours, "echo alive") == "alive"


async def test_frozen_commands_stay_so_until_thawed_and_keep_nothing_else_from_running(
    backend, start_params, tmp_path
):
    async def writers():
        return (await output(box, "rm -f /tmp/*; sleep 0.1; ls /tmp")).split()

    async def spared():
        with closing(await InitClient.attach(await box.connect())) as init:
            return {await init.cgroup_of(1 << 20)}

    box = await backend.start(start_params())
    with closing(await InitClient.attach(await box.connect())) as init:
        for handle, name in enumerate(["main", "left"], 1 << 20):
            await init.spawn(handle, Program(f"while :; do : >/tmp/{name}; done"))
    while await writers() != ["left", "main"]:
        pass
    await box.freeze_commands(spared)
    await box.freeze()
    await box.thaw()
    assert "left" not in await writers()
    while await writers() != ["main"]:
        pass
    box.thaw_commands()
    while await writers() != ["left", "main"]:
        pass
    await box.freeze_commands(spared)
    await run(box, "kill -9 $(ps | awk '/tmp.lef[t]/ {print $1}')")  # on v2, its cgroup empties
    assert [await output(box, "echo runs") for _ in range(4)] == ["runs"] * 4
    await box.destroy()
    assert not leftovers(tmp_path / "node")
