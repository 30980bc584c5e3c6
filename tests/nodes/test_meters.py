"""Sampling and readings, on a clock that the test advances."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from dsec_events.api.assignments import AttemptRef
from dsec_events.model.errors import SandboxEnded
from dsec_events.model.spec import Image, Spec, Usage
from dsec_nodes.agent import meters
from dsec_nodes.agent.local_sandbox import LocalSandbox, SandboxRecord
from dsec_nodes.agent.meters import Meters

TICKS = round(1 / meters.TICK_SECONDS)


class Workload:
    def __init__(self, held_mb):
        self.held_mb, self.counted, self.samples = held_mb, Usage(), 0

    def memory_mb(self):
        self.samples += 1
        return self.held_mb

    def usage(self):
        if self.counted is None:
            raise SandboxEnded("its cgroup is gone")
        return self.counted


class Node:
    def __init__(self, folder):
        self.now, self.path, self.sandboxes, self.events = 1000.0, folder / "meters", [], []
        self.restart()

    def restart(self):
        self.meters, self._ticks = Meters("n", self.path, lambda: self.now), 0
        for sandbox in self.sandboxes:
            self.meters.open(sandbox)

    def start(self, held_mb, project="p"):
        ref = AttemptRef(project, "a", serial=len(self.sandboxes), attempt=1)
        sandbox = LocalSandbox(
            SandboxRecord(ref, Spec(image="i"), Image(layers=()), began=self.now),
            instance=Workload(held_mb),
            session=SimpleNamespace(idle_since=self.now),
            pause=SimpleNamespace(paused=False),
        )
        self.sandboxes.append(sandbox)
        self.meters.open(sandbox)
        return sandbox

    def change(self, sandbox, held_mb, *, busy=False, paused=False):
        sandbox.instance.held_mb, sandbox.pause.paused = held_mb, paused
        sandbox.session.idle_since = None if busy else self.now
        self.meters.sample_soon(sandbox)

    def wait(self, seconds):
        for _ in range(round(seconds * TICKS)):
            self.now, self._ticks = round(self.now + meters.TICK_SECONDS, 6), self._ticks + 1
            self.meters.tick()
            if self._ticks % (meters.ROUND_SECONDS * TICKS) == 0:
                self.events += [(self.now, event) for event in self.meters.take_readings()]

    def stop(self, sandbox):
        return self.meters.close(sandbox, sandbox.instance.counted)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_memory_is_added_up_apart_while_paused(node):
    box = node.start(100)
    node.wait(20)
    node.change(box, 4, paused=True)
    node.wait(50)
    node.change(box, 200)
    node.wait(5)
    box.instance.counted = Usage(1.5, 250)
    assert node.stop(box) == Usage(1.5, 250, 100 * 20 + 200 * 5, 50, 4 * 50)


def test_a_life_too_short_for_a_sample_counts_its_peak(node):
    box = node.start(1)
    node.now += 0.05
    box.instance.counted = Usage(0.01, 40)
    assert node.stop(box).memory_mb_seconds == 2


def test_a_backends_own_memory_seconds_stand(node):
    box = node.start(100)
    node.wait(3)
    box.instance.counted = Usage(1, 100, 7)
    assert node.stop(box).memory_mb_seconds == 7


@given(st.integers(0, 900), st.booleans())
def test_an_unannounced_change_is_seen_within_the_stated_gap(ticks, busy):
    with tempfile.TemporaryDirectory() as folder:
        node, after = Node(Path(folder)), ticks / TICKS
        box = node.start(0)
        node.change(box, 0, busy=busy)
        node.wait(max(after, meters.TICK_SECONDS))
        box.instance.held_mb = 1
        node.wait(20)
        missed = 20 - node.stop(box).memory_mb_seconds
    gap = min(after * meters.BACKOFF, meters.BUSY_SECONDS if busy else meters.IDLE_SECONDS)
    assert 0 <= missed <= gap + meters.TICK_SECONDS + 1e-3


def test_samples_are_rare_when_idle_and_bounded_when_all_are_due(node):
    boxes = [node.start(1) for _ in range(3 * meters.MAX_PER_TICK)]
    node.wait(meters.TICK_SECONDS)
    assert sum(box.instance.samples for box in boxes) == meters.MAX_PER_TICK
    node.wait(120)
    before = [box.instance.samples for box in boxes]
    node.wait(10 * meters.IDLE_SECONDS)
    assert {box.instance.samples - n for box, n in zip(boxes, before, strict=True)} == {10}


def test_many_idle_sandboxes_are_sampled_less_often(node, monkeypatch):
    monkeypatch.setattr(meters, "MAX_IDLE_PER_SECOND", 1)
    boxes = [node.start(1) for _ in range(50)]
    node.wait(300)
    before = sum(box.instance.samples for box in boxes)
    node.wait(100)
    assert sum(box.instance.samples for box in boxes) - before == 100


def test_a_stream_of_calls_costs_a_sample_a_tick(node):
    box = node.start(1)
    for _ in range(TICKS):
        for _ in range(100):
            node.change(box, 1)
        node.wait(meters.TICK_SECONDS)
    assert box.instance.samples == TICKS


def test_readings_come_soon_then_seldom_and_apart_for_each_project(node):
    ours, _, ending = node.start(10), node.start(20, project="q"), node.start(30)
    ours.instance.counted, ending.instance.counted = Usage(2, 11), None
    node.wait(320)
    assert [(at - 1000, event.project, event.readings) for at, event in node.events] == [
        (10, "p", ((0, 2, 11, 100, 0, 0),)),
        (10, "q", ((1, 0, 0, 200, 0, 0),)),
        (300, "p", ((0, 2, 11, 3000, 0, 0),)),
        (300, "q", ((1, 0, 0, 6000, 0, 0),)),
    ]


def test_readings_past_a_rounds_limit_wait_for_the_next(node):
    for _ in range(meters.MAX_PER_ROUND + 1):
        node.start(1)
    node.wait(3 * meters.ROUND_SECONDS)
    assert [len(event.readings) for _, event in node.events] == [meters.MAX_PER_ROUND, 1]


def test_a_backend_that_breaks_keeps_its_last_reading(node):
    box = node.start(10)
    box.instance.counted = Usage(2, 11)
    node.wait(12)
    assert node.meters.close(box, Usage()) == Usage(2, 11, 120)


def test_the_next_agent_loses_nothing_and_counts_nothing_twice(node):
    box = node.start(100)
    node.wait(5)
    node.change(box, 10, paused=True)
    node.wait(12)
    node.now += 60
    node.restart()
    node.wait(10)
    assert node.events[-1][1].readings == ((0, 0, 0, 500, 82, 820),)


def test_a_meter_of_another_sandbox_with_the_same_name_is_not_resumed(node):
    node.start(100)
    node.wait(10)
    node.sandboxes.clear()
    node.restart()
    box = node.start(1)
    node.wait(2)
    assert node.stop(box).memory_mb_seconds == 2


def test_a_sandbox_that_outlives_a_reboot_is_still_read(node):
    node.start(1)
    node.wait(10)
    node.now = 5.0
    node.restart()
    node.wait(10)
    assert [event.readings[0][3] for _, event in node.events] == pytest.approx([10, 20], abs=0.11)


def test_a_folder_that_takes_no_file_stops_no_reading(tmp_path, caplog):
    node = Node(tmp_path / "missing")
    node.start(1)
    node.wait(10)
    assert (len(node.events), "could not save" in caplog.text) == (1, True)


def saved(figure, version=1):
    meter = [1000.0, 1000.0, figure, False, *[figure] * 5]
    return msgspec.msgpack.encode({"version": version, "meters": {"0-1": meter}})


@st.composite
def damaged(draw):
    data = saved(draw(st.floats()), draw(st.integers(1, 2)))
    cut = draw(st.integers(0, 2 * len(data)))
    return data[:cut] + draw(st.binary(max_size=3)) + data[cut + draw(st.integers(0, 3)) :]


@given(st.binary() | st.floats().map(saved) | damaged())
def test_whatever_the_file_holds_the_log_gets_figures_that_it_can_carry(data):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "meters").write_bytes(data)
        node = Node(Path(folder))
    box = node.start(1)
    node.wait(1)
    usage = node.stop(box)
    assert msgspec.json.decode(msgspec.json.encode(usage), type=Usage) == usage
    assert min(astuple(usage)) >= 0


@pytest.mark.parametrize(("version", "cpu_seconds"), [(1, 3), (2, 0)])
def test_only_a_known_version_of_the_file_is_read(node, version, cpu_seconds):
    node.path.write_bytes(saved(3.0, version))
    node.restart()
    assert node.stop(node.start(1)).cpu_seconds == cpu_seconds
