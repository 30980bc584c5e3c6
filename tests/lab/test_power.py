"""What an acknowledgement is worth when the power fails. `inside/power.py` is the guest's part.

Killing QEMU loses the guest's page cache. The disk keeps all that it was sent.
"""

import re

import pytest

from tests.lab import guest
from tests.waiting import until

ENOUGH = {"creates": 5, "writes": 5, "snapshots": 2, "calls": 5}
SECONDS = 800
# Nothing reaches the disk unless a program syncs it.
NO_WRITEBACK = "sysctl.vm.dirty_writeback_centisecs=0 rootflags=commit=3600,noauto_da_alloc"

pytestmark = pytest.mark.vm


def lost_in_a_power_cut(folder, setting=""):
    def answered():
        said = (folder / "console.log").read_text(errors="replace")
        return {name: int(n) for name, n in re.findall(r"answered (\w+)=(\d+);", said)}

    def in_mid_burst():
        assert qemu.poll() is None, "the guest ended before the power cut"
        return all(answered().get(name, 0) >= least for name, least in ENOUGH.items())

    arguments = ("--noconftest", "tests/lab/inside/power.py")
    with guest.disk_for(folder, arguments, seconds=SECONDS, journal=True) as disk:
        with guest.booted(disk, f"{NO_WRITEBACK} {setting}", seconds=SECONDS) as qemu:
            until(in_mid_burst, SECONDS)
            qemu.kill()
        counts = " ".join(f"{name}={n}" for name, n in answered().items())
        assert guest.run_tests(disk, f"{counts} {setting}", seconds=SECONDS)
    return (folder / "results/lost").read_text().splitlines()


def test_a_power_cut_in_mid_burst_loses_nothing_that_was_acknowledged(tmp_path):
    assert lost_in_a_power_cut(tmp_path) == []


def test_the_same_power_cut_loses_events_without_syncing(tmp_path):
    assert {"create 0", "write 0", "snapshot 0", "call 0"} <= {
        *lost_in_a_power_cut(tmp_path, "SYNC=false")
    }
