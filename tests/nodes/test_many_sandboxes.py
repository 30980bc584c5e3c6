"""A large node visits all of its sandboxes seldom, but never when that would delay something."""

import asyncio
import itertools
import os
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from dsec_events.model.spec import Spec
from dsec_layers.limits import DEFAULT_LIMITS
from dsec_nodes.agent import census, disk_space, idleness
from dsec_nodes.isolation import loop
from tests.nodes.container.shell import eventually


@pytest.fixture
def costly(monkeypatch):
    """Each visit seems to take so long that the next is due only in hours."""
    monkeypatch.setattr(time, "thread_time", itertools.count(step=100).__next__)


def sandbox():
    return SimpleNamespace(record=SimpleNamespace(spec=Spec(image="any", cpus=2)), paused=False)


def test_idle_sandboxes_are_sought_again_only_while_something_comes_of_it(costly, monkeypatch):
    overdue, boxes = [], [sandbox(), sandbox()]
    monkeypatch.setattr(idleness, "overdue", lambda _: [*overdue])
    monkeypatch.setattr(idleness.ReclaimCandidates, "among", lambda *_: ["cold"])
    taken = census.Census(boxes)

    def search(urgent=False):
        return taken.idle(may_end=True, may_pause=True, urgent=urgent)

    assert taken.totals(reports=0).asked_cpus == 4
    assert [search(), search(), search(urgent=True)] == [([], ["cold"]), ([], []), ([], ["cold"])]
    boxes[0].paused = True
    assert taken.totals(reports=1)[:2] == (1, 2)
    overdue.append("late")
    assert search() == search() == (["late"], ["cold"])


async def test_disks_at_rest_are_measured_again_once_the_host_loses_space(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_space, "_AT_REST_TIME_FRACTION", 1e-12)
    monkeypatch.setattr(disk_space, "MAX_GAP_SECONDS", 0)
    host = SimpleNamespace(f_bavail=64 << 30, f_blocks=128 << 30, f_frsize=1)
    looks, measurements = [], []
    monkeypatch.setattr(os, "statvfs", lambda _: looks.append(1) or host)
    (file := tmp_path / "disk").touch()
    disk = SimpleNamespace(file=file, used_bytes=lambda: measurements.append(1) or 0)
    space = disk_space.DiskSpace(tmp_path, DEFAULT_LIMITS.log_reserve, lambda *_: False)
    await space.add("box", disk, 8, None, fresh=True)
    running = asyncio.create_task(space.run())
    try:
        await eventually(lambda: len(looks) > 8)
        assert len(measurements) == 1
        host.f_bavail -= 5 << 30
        await eventually(lambda: len(measurements) == 2)
    finally:
        running.cancel()
        space.close()


def test_a_loop_device_that_was_taken_since_the_search_is_passed_over():
    with ExitStack() as stack:
        file = stack.enter_context(open(os.memfd_create("empty"), "rb")).fileno()
        taken = stack.enter_context(loop.attach(file, loop.READ_ONLY)).number
        loop._free.appendleft(taken)
        assert stack.enter_context(loop.attach(file, loop.READ_ONLY)).number != taken
