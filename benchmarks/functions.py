"""Function calls through the SDK, the bus and the log, beside `runc run`."""

import asyncio
import statistics
from pathlib import Path

import dsec
from benchmarks import harness, peers
from benchmarks.harness import Figures, latencies_ms, percentile, rate, say

ROUNDS = 3
ROUND_SECONDS = 5.0
WORKERS = 16
PEER_WORKERS = (2, 4)  # runc is credited with the better of these
QUIET_SECONDS = 0.02
"""Before each timed call, so that the pool is warm."""


async def call_true(client: dsec.AsyncClient) -> None:
    result = await client.call("bench", ["true"])
    if result.exit_code != 0:
        raise RuntimeError(f"`true` failed: {result}")


async def call_with_files(client: dsec.AsyncClient) -> None:
    script = "read line <in; echo $line >out"
    result = await client.call("bench", script, files={"in": "42\n"}, outputs=["out"])
    if result.files != {"out": b"42\n"}:
        raise RuntimeError(f"the file did not come back: {result}")


async def throughput(client: dsec.AsyncClient, runc: peers.Runc) -> Figures:
    rounds = []
    for number in range(ROUNDS):  # in turns, so that a drift of the machine hits both alike
        say(f"function calls a second, round {number + 1} of {ROUNDS}")
        await rate(lambda _: call_true(client), WORKERS, 0.5)
        ours = await rate(lambda _: call_true(client), WORKERS, ROUND_SECONDS)
        with_files = await rate(lambda _: call_with_files(client), WORKERS, ROUND_SECONDS)
        await asyncio.sleep(1)  # the kernel frees namespaces late: not in runc's time
        theirs = max([await rate(lambda _: runc.cycle(), n, ROUND_SECONDS) for n in PEER_WORKERS])
        rounds.append((ours, with_files, theirs))
    ours, with_files, theirs = map(statistics.median, zip(*rounds, strict=True))
    return {
        "function_calls_per_second": ours,
        "function_calls_with_files_per_second": with_files,
        "runc_runs_per_second": theirs,
        "function_calls_over_runc": ours / theirs,
    }


async def latency(client: dsec.AsyncClient) -> Figures:
    say("function calls on an idle cluster")
    [cold] = await latencies_ms(lambda: call_true(client), 1)
    warm = await latencies_ms(lambda: call_true(client), 200, QUIET_SECONDS)
    with_files = await latencies_ms(lambda: call_with_files(client), 200, QUIET_SECONDS)
    back_to_back = await latencies_ms(lambda: call_true(client), 500)
    return {
        "function_first_call_ms": cold,
        "function_p50_ms": percentile(warm, 50),
        "function_p99_ms": percentile(warm, 99),
        "function_with_files_p50_ms": percentile(with_files, 50),
        "function_back_to_back_p50_ms": percentile(back_to_back, 50),
    }


async def measure(folder: Path) -> Figures:
    root = peers.busybox_root(folder / "root")
    runc = peers.Runc(folder / "runc", root)
    with harness.cluster(folder / "home") as url:
        async with dsec.AsyncClient(url) as client:
            await client.import_image(root, "bench")
            return await latency(client) | await throughput(client, runc)


if __name__ == "__main__":
    harness.main(__doc__, measure)
