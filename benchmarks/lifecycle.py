"""Create, run and stop through the SDK, the bus and the log, beside five other tools."""

import asyncio
import statistics
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from pathlib import Path

import dsec
from benchmarks import harness, peers
from benchmarks.harness import Figures, latencies_ms, percentile, rate, say
from tests.parity.engine import Engine

ROUNDS = 3
ROUND_SECONDS = 5.0
PEER_SECONDS = 2.5
WORKERS = 32
PEER_WORKERS = (2, 4)  # a peer is credited with the better of these
QUIET_SECONDS = 0.05
IDLE_SANDBOXES = 1000

Cycle = Callable[[], Awaitable[None]]


async def run_true(sandbox: dsec.AsyncSandbox) -> dsec.Result:
    result = await sandbox.run(["true"])
    if result.exit_code != 0:
        raise RuntimeError(f"`true` failed: {result}")
    return result


async def throughput(client: dsec.AsyncClient, others: Mapping[str, Cycle]) -> Figures:
    async def cycle(network: str | list[str]) -> None:
        async with await client.create("bench", network=network) as sandbox:
            await run_true(sandbox)

    async def ours(network: str | list[str]) -> float:
        await rate(lambda _: cycle(network), WORKERS, 0.5)
        return await rate(lambda _: cycle(network), WORKERS, ROUND_SECONDS)

    async def best(peer: Cycle) -> float:
        return max([await rate(lambda _: peer(), n, PEER_SECONDS) for n in PEER_WORKERS])

    rounds = defaultdict(list)
    for number in range(ROUNDS):  # in turns, so that a drift of the machine hits all alike
        say(f"cycles a second, round {number + 1} of {ROUNDS}")
        rounds["dsec"].append(await ours("none"))
        rounds["dsec_with_network"].append(await ours(["pypi.test"]))
        await asyncio.sleep(1)  # the kernel frees namespaces late: not in a peer's time
        for name, peer in others.items():
            rounds[name].append(await best(peer))
    rates = {name: statistics.median(each) for name, each in rounds.items()}
    return {f"{name}_cycles_per_second": each for name, each in rates.items()} | {
        f"cycles_over_{name}": rates["dsec"] / rates[name] for name in others
    }


async def command_latencies(
    client: dsec.AsyncClient, others: Mapping[str, peers.Runc | peers.Docker]
) -> Figures:
    """One recorded command, with a project's credential and with a job's, beside each `exec`."""
    say("one command after another")
    times = defaultdict[str, list[float]](list)

    async def timed(sandbox: dsec.AsyncSandbox) -> None:
        times["command_in_sandbox"].append((await run_true(sandbox)).duration * 1000)

    async with (
        dsec.AsyncClient(await client.issue_credential("bench", job="bench")) as job_client,
        await client.create("bench") as sandbox,
        await job_client.create("bench") as in_job,
        AsyncExitStack() as stack,
    ):
        ids = {name: await stack.enter_async_context(others[name].running()) for name in others}
        for _ in range(10):  # in turns, so that a drift of the machine hits all alike
            times["command"] += await latencies_ms(lambda: timed(sandbox), 100)
            times["job_command"] += await latencies_ms(lambda: timed(in_job), 100)
            for name, peer in others.items():
                times[f"{name}_exec"] += await latencies_ms(partial(peer.exec, ids[name]), 10)
    medians = {name: percentile(each, 50) for name, each in times.items()}
    return {f"{name}_p50_ms": each for name, each in medians.items()} | {
        "command_p99_ms": percentile(times["command"], 99),
        "runc_exec_over_command": medians["runc_exec"] / medians["command"],
        "runc_exec_over_job_command": medians["runc_exec"] / medians["job_command"],
    }


async def latency(client: dsec.AsyncClient, runc: peers.Runc) -> Figures:
    say("latencies on an idle cluster")
    creates = []
    for _ in range(100):
        creates += await latencies_ms(lambda: client.create("bench"), 1, QUIET_SECONDS)
        for sandbox in await client.list():
            await sandbox.stop()
    runc_cycles = await latencies_ms(runc.cycle, 50, QUIET_SECONDS)
    return {
        "create_p50_ms": percentile(creates, 50),
        "create_p99_ms": percentile(creates, 99),
        "runc_cycle_p50_ms": percentile(runc_cycles, 50),
    }


async def memory(client: dsec.AsyncClient) -> Figures:
    say(f"memory with {IDLE_SANDBOXES:,} idle sandboxes")
    await client.sql("select count(*) from events")  # the projector's start is not a sandbox's cost
    before = harness.unreclaimable_mb()
    sandboxes = await client.create_many(IDLE_SANDBOXES, "bench")
    for sandbox in sandboxes:
        await run_true(sandbox)
    await asyncio.sleep(2)
    each = (harness.unreclaimable_mb() - before) / IDLE_SANDBOXES
    await asyncio.gather(*(sandbox.stop() for sandbox in sandboxes))
    return {"idle_sandbox_mb": each}


async def measure(folder: Path, phases: Collection[str]) -> Figures:
    root = peers.busybox_root(folder / "root")
    runc = peers.Runc(folder / "runc", root)
    lasting: dict[str, peers.Runc | peers.Docker] = {"runc": runc}
    cycles: dict[str, Cycle] = {}
    figures: Figures = {}
    with harness.cluster(folder / "home") as url, ExitStack() as stack:
        if "others" in phases:
            lasting["gvisor"] = peers.gvisor(folder / "gvisor", root)
            cycles["podman"] = stack.enter_context(peers.podman(folder / "podman", root)).cycle
            lasting["docker"] = peers.Docker(stack.enter_context(Engine()), root)
            cycles["bubblewrap"] = peers.Bubblewrap(root).cycle
        cycles |= {name: peer.cycle for name, peer in lasting.items()}
        async with dsec.AsyncClient(url) as client:
            await client.import_image(root, "bench")
            async with await client.create("bench") as sandbox:
                await run_true(sandbox)
            if "idle" in phases:  # first: what the kernel frees late would hide memory's cost
                figures |= await memory(client) | await latency(client, runc)
            if "runc" in phases or "others" in phases:
                figures |= await command_latencies(client, lasting)
                figures |= await throughput(client, cycles)
    return figures


if __name__ == "__main__":
    harness.main(__doc__, measure, {"idle": True, "runc": True, "others": True})
