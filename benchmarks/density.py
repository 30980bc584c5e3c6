"""How many sandboxes a node holds, what a pause frees, and what QoS protects.

The rollout trace is scripted: seeded waits stand in for a model, and are shorter than real ones.
"""

import argparse
import asyncio
import contextlib
import functools
import json
import os
import random
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import dsec
from benchmarks import harness
from benchmarks.harness import Figures, latencies_ms, percentile, say
from dsec_cluster.home import Home
from dsec_cluster.pidfile import PidFile
from dsec_nodes.agent.node_agent import Settings
from dsec_nodes.host import resources

T = TypeVar("T")

IMAGE = "busybox"
MIN_AVAILABLE_MB = 3 << 10
MIN_UNUSED_MB = 1 << 10
MIN_FREE_PIDS = 2000
CROWD_SECONDS = 3600
MAX_CROWD = Settings.max_sandboxes - 1
"""The last place is for timing a create on the full node."""
RECLAIMABLE_CROWD = 5000
WORKERS = 32
QUIET_SECONDS = 0.05
HEAP_MB = 200
ROLLOUT_HEAP_MB = 64
THINK_SECONDS = (5.0, 20.0)
ROLLOUT_PAUSE_IDLE = "2"

# A process with a heap of 4 KB strings. Asked "N", it reads the first N and replies with N.
HOLD = """
mkfifo /ask /reply
awk 'BEGIN { for (i = 0; i < %d * 256; i++) heap[i] = sprintf("%%4080d", 1)
  for (;;) {
    getline n <"/ask"; close("/ask")
    sum = 0; for (i = 0; i < n + 0; i++) sum += heap[i]
    print sum >"/reply"; close("/reply")
  } }' &
"""
TASK = ["awk", "BEGIN { for (i = 0; i < 30000; i++) sum += i }"]


@dataclass(frozen=True)
class Size:
    sandboxes: int
    samples: int
    idle_seconds: float
    rollouts: int
    trace_seconds: float


WHOLE = Size(sandboxes=4900, samples=200, idle_seconds=15, rollouts=20, trace_seconds=40)
SMALL = Size(sandboxes=100, samples=20, idle_seconds=3, rollouts=3, trace_seconds=20)


@contextlib.asynccontextmanager
async def cluster(home: Path, *flags: str) -> AsyncIterator[dsec.AsyncClient]:
    with harness.cluster(home, *flags) as url:
        async with dsec.AsyncClient(url) as client:
            async with await client.create(IMAGE) as sandbox:
                await run(sandbox, ["true"])
            yield client


async def run(sandbox: dsec.AsyncSandbox, command: str | list[str], expected: str = "") -> None:
    result = await sandbox.run(command)
    if (result.exit_code, result.stdout) != (0, expected.encode()):
        raise RuntimeError(f"{command} failed: {result}")


async def ask(sandbox: dsec.AsyncSandbox, strings: int = 1) -> None:
    await run(sandbox, f"echo {strings} >/ask; cat /reply", f"{strings}\n")


async def holding(client: dsec.AsyncClient, heap_mb: int) -> dsec.AsyncSandbox:
    sandbox = await client.create(IMAGE, memory_mb=2 * heap_mb)
    await run(sandbox, HOLD % heap_mb)
    await ask(sandbox)
    return sandbox


def node_memory_mb(home: Path) -> float:
    """All that the kernel charges to the node's sandboxes, read past the platform's own reports."""
    record = json.loads((home / "nodes/local/containers/cgroups.json").read_text())
    names = ("memory.usage_in_bytes", "memory.current")
    files = (Path(folder, name) for folder in record["folders"].values() for name in names)
    return int(next(file for file in files if file.exists()).read_text()) / (1 << 20)


def cpu_seconds(home: Path) -> dict[str, float]:
    roster = PidFile.read(Home(home))
    assert roster is not None
    used = {}
    for process in roster.processes:
        fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
        used[process.role] = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return used


async def create_p50_ms(client: dsec.AsyncClient, count: int) -> float:
    times = []
    for _ in range(count):
        await asyncio.sleep(QUIET_SECONDS)
        began = time.perf_counter()
        async with await client.create(IMAGE):
            times.append((time.perf_counter() - began) * 1000)
    return percentile(times, 50)


async def in_parallel(act: Callable[[T], Awaitable[object]], items: Sequence[T]) -> float:
    """The seconds that `WORKERS` take to act on every item."""
    began, remaining = time.perf_counter(), iter(items)

    async def work() -> None:
        for item in remaining:
            await act(item)

    await asyncio.gather(*(work() for _ in range(WORKERS)))
    return time.perf_counter() - began


def unused_mb() -> int:
    return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20


async def idle_cpu_percent(home: Path, seconds: float) -> dict[str, float]:
    earlier = cpu_seconds(home)
    await asyncio.sleep(seconds)
    return {role: (now - earlier[role]) / seconds * 100 for role, now in cpu_seconds(home).items()}


async def crowd(home: Path, size: Size) -> Figures:
    sandboxes: list[dsec.AsyncSandbox] = []

    async def add(_: int) -> None:
        # With thousands of memory cgroups, reclaiming even the page cache stalls the whole host.
        if len(sandboxes) > RECLAIMABLE_CROWD and unused_mb() < MIN_UNUSED_MB:
            raise MemoryError(f"stopped at {len(sandboxes):,}, as the host has no unused memory")
        sandboxes.append(sandbox := await client.create(IMAGE, idle_timeout=CROWD_SECONDS))
        await run(sandbox, f"sleep {CROWD_SECONDS} &")

    async def check(sandbox: dsec.AsyncSandbox) -> None:
        await run(sandbox, "killall -0 sleep && hostname", f"{sandbox.id}\n")

    # The dearest way to be idle: with swap heartbeats name the coldest, and none is ever paused.
    async with cluster(home, "--swap-mb", "64", "--pause-idle", "never") as client:
        empty_ms = await create_p50_ms(client, size.samples // 2)
        before_mb, tenths = harness.unreclaimable_mb(), []
        for _ in range(10):
            tenths.append(await in_parallel(add, range(size.sandboxes // 10)))
            say(f"{len(sandboxes):,} started, the last tenth in {tenths[-1]:.1f} s")
        await asyncio.sleep(size.idle_seconds)
        each_mb = (harness.unreclaimable_mb() - before_mb) / len(sandboxes)
        percent = await idle_cpu_percent(home, size.idle_seconds)
        full_ms = await create_p50_ms(client, size.samples // 2)
        say("checking that each one's process lives")
        await in_parallel(check, sandboxes)
        say("stopping them")
        stop_seconds = await in_parallel(dsec.AsyncSandbox.stop, sandboxes)
    return {
        "sandboxes_with_a_live_process": len(sandboxes),
        "fill_seconds": sum(tenths),
        "last_tenth_rate_over_first": tenths[0] / tenths[-1],
        "stop_seconds": stop_seconds,
        "idle_sandbox_mb": each_mb,
        "create_empty_p50_ms": empty_ms,
        "create_full_p50_ms": full_ms,
        "idle_agent_and_services_cpu_percent": percent["node"] + percent["services"],
        "idle_all_processes_cpu_percent": sum(percent.values()),
    }


async def pause(home: Path, size: Size) -> Figures:
    rounds = []
    async with cluster(home, "--swap-mb", "512", "--pause-idle", "never") as client:
        for _ in range(max(size.samples // 40, 1)):
            without_mb = node_memory_mb(home)
            async with await holding(client, HEAP_MB) as sandbox:
                held_mb = node_memory_mb(home) - without_mb
                [pause_ms] = await latencies_ms(sandbox.pause, 1)
                kept_mb = node_memory_mb(home) - without_mb
                [wake_ms] = await latencies_ms(functools.partial(ask, sandbox), 1, 0.5)
                [all_ms] = await latencies_ms(functools.partial(ask, sandbox, HEAP_MB * 256), 1)
                rounds.append((held_mb, 100 * (1 - kept_mb / held_mb), pause_ms, wake_ms, all_ms))
    names = "pause_held_mb", "pause_freed_percent", "pause_ms", "wake_reply_ms", "wake_read_all_ms"
    return dict(zip(names, map(statistics.median, zip(*rounds, strict=True)), strict=True))


async def replay(home: Path, size: Size, pause_idle: str) -> tuple[float, float]:
    """The mean of the node's memory over the trace, and the median time of a turn."""
    swap_mb = str(2 * size.rollouts * ROLLOUT_HEAP_MB)
    async with cluster(home, "--swap-mb", swap_mb, "--pause-idle", pause_idle) as client:
        turns_ms: list[float] = []
        samples_mb: list[float] = []

        async def rollout(seed: int) -> None:
            waits = random.Random(seed)
            await asyncio.sleep(waits.uniform(0, THINK_SECONDS[0]))
            sandbox = await holding(client, ROLLOUT_HEAP_MB)
            turn = functools.partial(ask, sandbox, ROLLOUT_HEAP_MB * 256 // 4)
            while True:
                turns_ms.extend(await latencies_ms(turn, 1, waits.uniform(*THINK_SECONDS)))

        async with asyncio.TaskGroup() as tasks:
            rollouts = [tasks.create_task(rollout(seed)) for seed in range(size.rollouts)]
            for _ in range(round(size.trace_seconds * 10)):
                await asyncio.sleep(0.1)
                samples_mb.append(node_memory_mb(home))
            for task in rollouts:
                task.cancel()
    return statistics.mean(samples_mb), statistics.median(turns_ms)


async def trace(home: Path, size: Size) -> Figures:
    off_mb, off_ms = await replay(home, size, "never")
    on_mb, on_ms = await replay(home, size, ROLLOUT_PAUSE_IDLE)
    return {
        "scripted_trace_reclaim_off_mean_mb": off_mb,
        "scripted_trace_reclaim_on_mean_mb": on_mb,
        "scripted_trace_saved_percent": 100 * (1 - on_mb / off_mb),
        "scripted_trace_reclaim_off_turn_p50_ms": off_ms,
        "scripted_trace_reclaim_on_turn_p50_ms": on_ms,
    }


async def qos(home: Path, size: Size) -> Figures:
    """The task is timed at the client, so what the load does to the platform counts too."""
    figures = {}
    loads = 2 * len(os.sched_getaffinity(0))
    async with cluster(home) as client:
        for name, ours, theirs in (
            ("qos", "latency", "best_effort"),
            ("no_qos", *["standard"] * 2),
        ):
            async with await client.create(IMAGE, qos=ours) as sandbox:
                task = functools.partial(run, sandbox, TASK)
                quiet: list[float] = []
                loaded: list[float] = []
                for _ in range(2):  # in turns, so that a drift of the machine hits both alike
                    quiet += await latencies_ms(task, size.samples // 2, 0.01)
                    others = await client.create_many(loads, IMAGE, qos=theirs)
                    for other in others:
                        await other.start("while :; do :; done")
                    loaded += await latencies_ms(task, size.samples // 2, 0.01)
                    await asyncio.gather(*(other.stop() for other in others))
            for percent in (50, 99):
                base, slowed = percentile(quiet, percent), percentile(loaded, percent)
                figures[f"{name}_quiet_p{percent}_ms"] = base
                figures[f"{name}_slowdown_p{percent}_percent"] = 100 * (slowed / base - 1)
    return figures


# The crowd is last: the kernel goes on clearing it away long after `down`.
ROWS: dict[str, Callable[[Path, Size], Awaitable[Figures]]] = {
    row.__name__: row for row in (qos, pause, trace, crowd)
}


def free_pids() -> int:
    limits = (Path("/proc/sys/kernel", name).read_text() for name in ("pid_max", "threads-max"))
    threads = Path("/proc/loadavg").read_text().split()[3].partition("/")[2]
    return min(map(int, limits)) - int(threads)


async def guard_host() -> None:
    while True:
        if (available_mb := resources.memory().available_mb) < MIN_AVAILABLE_MB:
            raise MemoryError(f"stopped, as the host has only {available_mb:,} MiB available")
        if (left := free_pids()) < MIN_FREE_PIDS:
            raise RuntimeError(f"stopped, as the host can start only {left:,} more threads")
        await asyncio.sleep(0.2)


async def measure(rows: Sequence[str], size: Size, folder: Path) -> Figures:
    figures: Figures = {}
    async with asyncio.TaskGroup() as tasks:
        guard = tasks.create_task(guard_host())
        for row in rows:
            say(f"measuring: {row}")
            figures |= await ROWS[row](folder / row, size)
        guard.cancel()
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=ROWS, help="measure just these rows")
    parser.add_argument("--small", action="store_true", help="a trial at a small size")
    parser.add_argument("--sandboxes", type=int, help="the size of the crowd, from 10 up")
    options, sys.argv[1:] = parser.parse_known_args()  # the rest is the harness's
    size = SMALL if options.small else WHOLE
    if options.sandboxes is not None:
        if not 10 <= options.sandboxes <= MAX_CROWD:
            parser.error(f"--sandboxes must be from 10 to {MAX_CROWD:,}, as a node holds one more")
        size = replace(size, sandboxes=options.sandboxes)
    harness.main(__doc__, functools.partial(measure, options.only or list(ROWS), size))
