"""The order in which function calls are admitted, on one core."""

import asyncio
import time

import pytest

from dsec_nodes.function import queue
from dsec_nodes.function.queue import CallQueue, Ticket
from dsec_nodes.host.contention import CpuTimes
from tests.waiting import eventually


def starved():
    return CpuTimes(stalled=time.monotonic())


class Calls:
    def __init__(self):
        self.queue, self.started, self.weights, self.tasks = CallQueue(cores=1), [], {}, {}

    async def add(self, *names, cpus=1, cpu_times=starved):
        """A name's first letter is its project."""

        async def call(name):
            async with self.queue.cpu_slot(ticket := Ticket(name[0], cpus)):
                if cpu_times:
                    ticket.attach(cpu_times, lambda n: self.weights.update({name: n}))
                self.started.append(name)
                await asyncio.Event().wait()

        self.tasks |= {name: asyncio.create_task(call(name)) for name in names}
        await asyncio.sleep(0)

    async def end(self, *names):
        for name in names:
            self.tasks[name].cancel()
            await asyncio.wait([self.tasks.pop(name)])


@pytest.fixture
async def calls():
    calls = Calls()
    yield calls
    await calls.end(*calls.tasks)


async def test_a_core_takes_two_cpus_worth_of_calls(calls):
    await calls.add("a1", cpus=8)
    await calls.add("a2", "a3", "a4", cpus=0.5)
    assert calls.started == ["a1", "a2", "a3"]


async def test_a_project_that_comes_late_gets_its_half(calls):
    await calls.add("a1", "a2", "a3", "a4", "b1", "b2", "b3")
    await calls.end("a1", "b1", "a2", "b2")
    assert calls.started == ["a1", "a2", "b1", "b2", "a3", "b3"]


async def test_more_projects_than_places_take_turns(calls):
    await calls.add("a1", "a2", "b1", "b2", "c1", "c2", "d1")
    await calls.end("a1", "b1", "c1")
    assert calls.started[2:] == ["b1", "c1", "d1"]


async def test_one_that_is_cancelled_leaves_the_queue(calls):
    await calls.add("a1", "a2", "a3", "a4")
    await calls.end("a3", "a1")
    assert calls.started == ["a1", "a2", "a4"]


@pytest.mark.parametrize("cpu_times", [CpuTimes, None], ids=["asleep", "without a container"])
async def test_stuck_calls_hold_up_nobody(calls, cpu_times, monkeypatch):
    monkeypatch.setattr(queue, "MAX_STARTING_SECONDS", 0)
    await calls.add("a1", "a2", "a3", "a4", cpu_times=cpu_times)
    await calls.add("a5")
    await eventually(lambda: "a5" in calls.started)


@pytest.mark.parametrize("limit", ["MAX_HELD_SECONDS", "MAX_HELD_CPU_SECONDS"])
async def test_a_long_call_gives_up_its_place_and_the_weight_that_it_was_lent(
    calls, monkeypatch, limit
):
    await calls.add("a1", "a2", "a3", "a4", "a5")
    await calls.end("a1")
    assert calls.weights == {"a3": 2}
    monkeypatch.setattr(queue, limit, -1)
    await eventually(lambda: "a5" in calls.started)
    assert calls.weights["a3"] == 1
