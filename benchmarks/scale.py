"""The real NATS server, services and projector under a scale unit's load, with SIMULATED nodes.

The phase `fill` makes --sandboxes in requests of --group, kills the services, and then asks for one
group of --largest. `singles` makes --singles, one a request. `steady` keeps --sandboxes alive for
--seconds, and replaces up to --rate of them a second. Each phase has a cluster of its own.
"""

import asyncio
import gc
import statistics
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Figures, say
from benchmarks.scale_nodes import CAPACITY
from benchmarks.scale_unit import IMAGE, PROCESSES, Unit, unit
from dsec_events.model.spec import MAX_GROUP

IN_FLIGHT = 10_000
"""How many sandboxes the client waits for at once, in at most `MAX_CALLS` requests."""
MAX_CALLS = 1000
ROLLOUTS_PER_TASK = 3
"""Requests for one sandbox have a different spec for every so many."""
STATUS_SECONDS = 0.25
"""A call this often shows whether the services stall under the load."""
SAMPLES = 100

Progress = list[tuple[float, int]]
"""Readings of a clock, each with how many sandboxes ran by then."""


async def create(cluster: Unit, id: str, count: int, task: int = 0) -> None:
    if count == 1:
        await cluster.client.create(IMAGE, id=id, job="scale", labels={"task": f"task-{task}"})
    else:
        await cluster.client.create_many(count, IMAGE, id=id, job="scale")


def request_id(number: int) -> str:
    return f"{number:016x}"  # as long as those that the SDK makes


def callers(group: int) -> range:
    return range(min(max(IN_FLIGHT // group, 1), MAX_CALLS))


async def create_all(cluster: Unit, sandboxes: int, group: int, progress: Progress) -> None:
    """Add to `progress` when each request is answered, counting from the first."""
    requests = enumerate(range(0, sandboxes, group))
    began = time.perf_counter()

    async def call() -> None:
        for number, first in requests:
            count = min(group, sandboxes - first)
            await create(cluster, request_id(number), count, task=number // ROLLOUTS_PER_TASK)
            progress.append((time.perf_counter() - began, progress[-1][1] + count))

    async with asyncio.TaskGroup() as tasks:
        for _ in callers(group):
            tasks.create_task(call())


def cost(progress: Progress, first: float, last: float) -> float:
    """Seconds a creation from the `first` to the `last`. A fitted line: answers come in waves."""
    start = max(each for each in progress if each[1] <= first)
    end = min(each for each in progress if each[1] >= last)
    times, counts = zip(*(each for each in progress if start <= each <= end), strict=True)
    return statistics.linear_regression(counts, times).slope


async def timed_fill(cluster: Unit, sandboxes: int, group: int) -> Figures:
    say(f"{sandboxes:,} sandboxes, {group:,} a request, on {len(cluster.nodes)} simulated nodes")
    before = cluster.cpu_seconds()
    progress, by_cpu = [(0.0, 0)], [(before["services"], 0)]
    filling = asyncio.create_task(create_all(cluster, sandboxes, group, progress))
    status_ms: list[float] = []
    while not filling.done():
        status_ms += await harness.latencies_ms(cluster.client.status, 1)
        await asyncio.wait([filling], timeout=STATUS_SECONDS)
        by_cpu.append((cluster.cpu_seconds()["services"], progress[-1][1]))
    filling.result()
    used = cluster.cpu_seconds() - before
    # While the requests in flight build up or run out, the rate says nothing of the cluster.
    ramp, tenth = min(IN_FLIGHT, sandboxes / 4), sandboxes / 10
    tenths = (ramp, ramp + tenth), (sandboxes - ramp - tenth, sandboxes - ramp)
    first, last = (1 / cost(progress, *each) for each in tenths)
    first_cpu, last_cpu = (cost(by_cpu, *each) for each in tenths)
    return {
        "creations_per_second": sandboxes / progress[-1][0],
        "first_tenth_per_second": first,
        "last_tenth_per_second": last,
        "last_over_first_tenth": last / first,
        "first_tenth_services_cpu_us_each": first_cpu * 1e6,
        "last_tenth_services_cpu_us_each": last_cpu * 1e6,
        "slowest_status_seconds": max(status_ms) / 1000,
    } | {f"{name}_cpu_us_each": seconds / sandboxes * 1e6 for name, seconds in used.items()}


async def fill(cluster: Unit, sandboxes: int, group: int, largest: int) -> Figures:
    figures = await timed_fill(cluster, sandboxes, group)
    first_peak_mb = cluster.memory_mb("services", "VmHWM")

    say("killing the services, while the projector catches up")
    lag = asyncio.create_task(harness.latencies_ms(cluster.catch_up, 1))
    began = time.perf_counter()
    await cluster.kill("services")
    await create(cluster, "probe", 1)
    figures["restart_seconds"] = time.perf_counter() - began
    await cluster.stop("probe")
    figures["projection_lag_seconds"] = (await lag)[0] / 1000

    say("waiting until each sandbox's usage is in the log, which takes memory too")
    while any(node.unread for node in cluster.nodes):  # noqa: ASYNC110
        await asyncio.sleep(0.5)
    await cluster.check(sandboxes)
    figures |= {
        "live_sandboxes": sum(len(node.held) for node in cluster.nodes),
        "sandboxes_per_request": group,
        "services_peak_mb": max(first_peak_mb, cluster.memory_mb("services", "VmHWM")),
        "projector_peak_mb": cluster.memory_mb("projector", "VmHWM"),
    }

    say(f"one group of {largest:,} more")
    began = time.perf_counter()
    await create(cluster, "largest", largest)
    figures["largest_group_seconds"] = time.perf_counter() - began
    await cluster.check(sandboxes + largest)
    return figures


async def one_a_request(cluster: Unit, singles: int) -> Figures:
    figures = await timed_fill(cluster, singles, 1)
    await cluster.check(singles)
    figures["services_peak_mb"] = cluster.memory_mb("services", "VmHWM")
    figures["projector_peak_mb"] = cluster.memory_mb("projector", "VmHWM")
    return {f"singles_{name}": value for name, value in figures.items()}


async def steady(cluster: Unit, sandboxes: int, group: int, most: int, seconds: int) -> Figures:
    requests = -(-sandboxes // group)
    say(f"{requests * group:,} sandboxes, and then {seconds} s of replacing the oldest")
    await create_all(cluster, requests * group, group, [(0.0, 0)])
    live = deque(range(requests))
    made = requests
    began = time.perf_counter()

    async def replace() -> None:
        nonlocal made
        while (due := (made - requests) * group / most) < seconds > time.perf_counter() - began:
            number, made = made, made + 1
            await asyncio.sleep(began + due - time.perf_counter())
            await create(cluster, request_id(number), group)
            live.append(number)
            await cluster.stop(request_id(live.popleft()))

    samples: dict[str, list[float]] = {name: [] for name in PROCESSES}
    processes = [cluster.process(name) for name in PROCESSES]
    async with asyncio.TaskGroup() as tasks:
        for _ in callers(group):
            tasks.create_task(replace())
        for _ in range(SAMPLES):
            await asyncio.sleep(seconds / SAMPLES)
            for name in PROCESSES:
                samples[name].append(cluster.memory_mb(name))
    figures = {"steady_per_second": (made - requests) * group / (time.perf_counter() - began)}
    await cluster.check(requests * group)
    if not all(process.alive for process in processes):
        raise RuntimeError("a process was restarted, so its memory says nothing")
    fifth = SAMPLES // 5
    # In the first fifth, the memory of ended ids fills up. DuckDB's rises and falls with each of
    # its checkpoints, minutes apart, so a mean would depend on where they fall.
    for name, series in samples.items():
        early, late = max(series[fifth : 3 * fifth]), max(series[3 * fifth :])
        figures |= {f"steady_{name}_mb": late, f"steady_{name}_growth": late / early}
    return figures


async def measure(
    folder: Path,
    phases: Sequence[str],
    nodes: int,
    sandboxes: int,
    group: int,
    largest: int,
    singles: int,
    rate: int,
    seconds: int,
) -> Figures:
    if (most := max(group, largest)) > MAX_GROUP:
        sys.exit(f"a group may have {MAX_GROUP:,} sandboxes, not {most:,}")
    needs = {
        "fill": sandboxes + largest,
        "singles": singles,
        "steady": sandboxes + IN_FLIGHT + 2 * group,
    }
    if (most := max(needs[phase] for phase in phases)) > nodes * CAPACITY.sandboxes:
        sys.exit(f"{most:,} sandboxes need more --nodes: each holds {CAPACITY.sandboxes:,}")
    gc.set_threshold(100_000)  # the nodes and the client take their CPU from what is measured
    runs = {
        "fill": lambda cluster: fill(cluster, sandboxes, group, largest),
        "singles": lambda cluster: one_a_request(cluster, singles),
        "steady": lambda cluster: steady(cluster, sandboxes, group, rate, seconds),
    }
    figures: Figures = {"nodes": nodes, "simulated_nodes": nodes}
    for phase in dict.fromkeys(phases):
        async with unit(folder / phase, nodes) as cluster:
            figures |= await runs[phase](cluster)
    return figures


if __name__ == "__main__":
    harness.main(
        __doc__,
        measure,
        phases={"fill": True, "singles": True, "steady": False},
        nodes=160,
        sandboxes=380_000,
        group=100,
        largest=32_000,
        singles=380_000,
        rate=5000,
        seconds=600,
    )
