"""What an acknowledgement is worth when the power fails in mid-burst.

A cut loses the page cache, and the disk keeps all that it was sent. The long form kills an emulated
guest, whose part is `tests/lab/inside/power.py`.
"""

import asyncio
import re

import pytest

import dsec
from tests.faults.power import NO_WRITEBACK, loop_disk_host
from tests.lab import guest
from tests.lab.inside.power import burst, check_recovery, losses
from tests.waiting import eventually, until

ENOUGH = {"creates": 5, "writes": 5, "snapshots": 2, "calls": 5}
SECONDS = 800


def is_enough(answered):
    return all(answered.get(name, 0) >= least for name, least in ENOUGH.items())


def on_a_loop_device(folder, *, sync):
    async def burst_and_cut():
        answered = {}
        bursting = asyncio.create_task(burst(host.url, answered.__setitem__, host.sync))
        await eventually(lambda: is_enough(answered) or bursting.done(), 120)
        assert not bursting.done(), bursting.exception()
        host.cut_power()  # which holds up the loop, so no later answer is counted
        bursting.cancel()
        await asyncio.wait([bursting])
        return answered

    with loop_disk_host(folder, "" if sync else "bus.sync = false") as host:
        answered = asyncio.run(burst_and_cut())
        host.up()
        with dsec.Client(host.url) as client:
            lost = list(losses(client, host.seen, answered))
            if sync:
                check_recovery(client, answered)
    return lost


def in_a_guest(folder, *, sync):
    def answered():
        said = (folder / "console.log").read_text(errors="replace")
        return {name: int(n) for name, n in re.findall(r"answered (\w+)=(\d+);", said)}

    def in_mid_burst():
        assert qemu.poll() is None, "the guest ended before the power cut"
        return is_enough(answered())

    setting = "" if sync else "SYNC=false"
    no_writeback = f"sysctl.vm.dirty_writeback_centisecs=0 rootflags={NO_WRITEBACK}"
    arguments = ("--noconftest", "tests/lab/inside/power.py")
    with guest.disk_for(folder, arguments, seconds=SECONDS, journal=True) as disk:
        with guest.booted(disk, f"{no_writeback} {setting}", seconds=SECONDS) as qemu:
            until(in_mid_burst, SECONDS)
            qemu.kill()
        counts = " ".join(f"{name}={n}" for name, n in answered().items())
        assert guest.run_tests(disk, f"{counts} {setting}", seconds=SECONDS)
    return (folder / "results/lost").read_text().splitlines()


@pytest.fixture(params=[on_a_loop_device, pytest.param(in_a_guest, marks=pytest.mark.vm)])
def power_cut(request, tmp_path_factory):
    """Returns what was acknowledged and is lost."""
    return lambda sync: request.param(tmp_path_factory.mktemp("power"), sync=sync)


def test_a_power_cut_in_mid_burst_loses_nothing_that_was_acknowledged(power_cut):
    assert power_cut(sync=True) == []


@pytest.mark.slow
def test_the_same_power_cut_loses_events_without_syncing(power_cut):
    """Another test's `sync` flushes a loop device too, so this may take a second try."""

    def kinds_lost():
        return {each.split()[0] for each in power_cut(sync=False)}

    assert any({"create", "write", "snapshot", "call"} <= kinds_lost() for _ in range(3))
