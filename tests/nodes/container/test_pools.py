"""The pools that keep a full node fast must show a sandbox nothing of an earlier one."""

import os
from pathlib import Path

import pytest

from dsec_events.model.errors import Unavailable
from dsec_nodes.container import ContainerBackend
from dsec_nodes.container.instance import Container
from dsec_nodes.isolation.cgroups import base, memory_pool
from tests.nodes.container.shell import (
    eventually,
    init_pid,
    loop_devices,
    node_cgroups,
    output,
    run,
)

ALLOCATE = ["dd", "if=/dev/zero", "of=/dev/null", "bs=48M", "count=1"]


def drop_charges(backend):
    """Do at once what other work on a full node does soon: take back what was charged ahead."""
    for spare in Path(backend._cgroups.folders["memory"]).glob("spare-*"):
        (spare / "memory.force_empty").write_text("1")
        if int((spare / "memory.usage_in_bytes").read_text()) > memory_pool.MAX_LEFT_BYTES:
            return False
    return True


async def test_pooled_cgroups_and_disks_carry_nothing_over_and_go_with_the_backend(
    start_params, tmp_path, monkeypatch
):
    monkeypatch.setattr(base, "MANY_SANDBOXES", 0)
    folder = tmp_path / "node"
    backend = await ContainerBackend.open(folder)

    def memory_cgroups(name):
        files = (root / f"sandbox-{name}/memory.limit_in_bytes" for root in node_cgroups(folder))
        return [file.parent.stat().st_ino for file in files if file.exists()]

    try:
        # It pays for the layer's cache, which would make its cgroup unfit to keep.
        await output(await backend.start(start_params()), "cat /bin/busybox >/dev/null")
        first = await backend.start(start_params(memory_mb=32))
        await output(first, "echo secret >/file")
        assert (await run(first, ALLOCATE)).outcome == "out_of_memory"
        used = memory_cgroups("box-2")
        await first.destroy()
        await eventually(lambda: backend._disks._ready and drop_charges(backend))
        spare = backend._disks._ready[0].disk.device.number

        second = await backend.start(start_params(memory_mb=64))
        assert memory_cgroups("box-3") == used
        assert spare not in [each.disk.device.number for each in backend._disks._ready]
        assert (await run(second, "cat /file")).code == 1
        assert (await second.destroy()).peak_memory_mb < 8

        third = await backend.start(start_params(memory_mb=64, disk_mb=16))
        await output(third, ALLOCATE)
        assert int(await output(third, "stat -f -c %b /")) <= 4096
    finally:
        for instance in (await backend.recover()).values():
            await instance.destroy()
        await backend.close()
    await eventually(lambda: not loop_devices(folder))
    assert not any(path.exists() for path in node_cgroups(folder))


async def test_a_reused_cgroup_shows_no_earlier_counters(backend, start_params, monkeypatch):
    if "memory" not in backend._cgroups.folders:
        pytest.skip("only cgroup v1 reuses cgroups")
    monkeypatch.setattr(base, "MANY_SANDBOXES", 0)
    await output(await backend.start(start_params()), "cat /bin/busybox >/dev/null")
    params = start_params(memory_mb=32)
    cgroup = Path(backend._cgroups.path_of("memory", params.name))

    async def numbers(box, files):
        text = await output(box, f"cd /sys/fs/cgroup/memory; cat {files}")
        return [int(line.split()[-1]) for line in text.splitlines()]

    first = await backend.start(params)
    used, swappiness = cgroup.stat().st_ino, await numbers(first, "memory.swappiness")
    assert (await run(first, ALLOCATE)).outcome == "out_of_memory"
    assert (await numbers(first, "memory.oom_control"))[-1] == 1
    with backend._cgroups.swapping(params.name):  # as a pause does
        await first.destroy()
    await eventually(lambda: drop_charges(backend))

    second = await backend.start(params)
    assert cgroup.stat().st_ino == used
    assert set(await numbers(second, "memory.oom_control *failcnt")) == {0}
    assert set(await numbers(second, "memory.stat")) == {0, 32 << 20}
    assert 0 < max(await numbers(second, "*usage_in_bytes")) < 8 << 20
    assert await numbers(second, "memory.swappiness") == swappiness
    assert await numbers(second, "memory.limit_in_bytes") == [32 << 20]
    assert (await run(second, ALLOCATE)).outcome == "out_of_memory"
    await second.destroy()


async def test_a_cgroup_that_still_holds_cache_is_not_reused(backend, start_params, monkeypatch):
    if "memory" not in backend._cgroups.folders:
        pytest.skip("only cgroup v1 reuses cgroups")
    monkeypatch.setattr(base, "MANY_SANDBOXES", 0)
    monkeypatch.setattr(memory_pool, "_MAX_SETTLING_BYTES", 64 << 20)
    monkeypatch.setattr(memory_pool, "_SETTLING_SECONDS", 0)
    memory = Path(backend._cgroups.folders["memory"])
    await backend.start(start_params())  # keeps the layer mounted
    first = await backend.start(start_params())
    await output(first, "cat /bin/busybox >/dev/null")
    await first.destroy()
    (used,) = (spare.stat().st_ino for spare in memory.glob("spare-*"))
    await backend.start(start_params())
    assert used not in [cgroup.stat().st_ino for cgroup in memory.iterdir()]


async def test_no_sandbox_starts_without_its_cpu_quota(
    backend, start_params, tmp_path, monkeypatch
):
    def fail(name, spec):
        raise OSError("no quota")

    monkeypatch.setattr(backend._cgroups, "limit_cpu", fail)
    with monkeypatch.context() as patch:
        patch.setattr(Container, "destroy_sync", lambda self: None)  # as if the agent had died
        with pytest.raises(Unavailable, match="no quota"):
            await backend.start(start_params())
    await eventually(lambda: not loop_devices(tmp_path / "node"))
    with pytest.raises(ConnectionRefusedError):
        await (await backend.recover())["box-1"].connect()


async def test_no_way_leads_up_from_the_root(backend, start_params, tmp_path):
    """This process has another root, just as a workload that has left its own by `chroot`."""
    box = await backend.start(start_params())
    await output(box, "touch /mark")
    init = Path(f"/proc/{init_pid(tmp_path / 'node', 'box-1')}")
    assert "mark" in os.listdir(init / "root/../..")
    assert os.path.samefile(init / "fd/4/..", init / "fd/4")
    assert not os.path.exists(init / "root/../scaffold")
