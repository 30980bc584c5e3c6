"""Notes, rewards, following a job and exporting it, each on a small and a large input."""

import asyncio
import os
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import dsec
import dsec_replay
from benchmarks import harness
from benchmarks.harness import Figures, say
from dsec_events.api import node_calls, subjects, wire
from dsec_events.transport.bus import Bus
from tests.command_servers import command_servers

SIZES = {"small": 200, "large": 1_000_000}
ROLLOUTS = 100
NOTES = 200
"""Of each rollout in the large job."""


async def median_ms(work: Callable[[int], Awaitable[object]], count: int) -> float:
    times = []
    for number in range(count):
        began = time.perf_counter()
        await work(number)
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


async def command(url: str, *arguments: str, stdin: bytes = b"") -> None:
    process = await asyncio.create_subprocess_exec(
        Path(sys.executable).with_name("dsec"),
        *arguments,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.DEVNULL,
        env=os.environ | {"DSEC_URL": url},
    )
    await process.communicate(stdin)
    if process.returncode:
        raise RuntimeError(f"dsec {arguments[0]} failed")


async def writes(client: dsec.AsyncClient, url: str, size: int) -> Figures:
    data, bus = {"content": os.urandom(size // 2).hex()}, await Bus.connect(url)
    async with await client.create("busybox") as box:
        subject = subjects.public(subjects.node_call((await box.info()).node or "", "note"))
        figures = {
            "note_ms": await median_ms(lambda _: box.note(data), 15),
            "note_bus_ms": await median_ms(
                lambda _: bus.call(
                    subject, node_calls.Note(sandbox=box.id, data=data), dict, patience=30
                ),
                15,
            ),
            "note_cli_ms": await median_ms(
                lambda _: command(url, "note", box.id, "-", stdin=wire.encode(data)), 9
            ),
        }
    await bus.close()
    reward = ("reward", box.id, "1", "--metadata", "-", "--grader")
    return figures | {
        "reward_ms": await median_ms(
            lambda n: client.record_reward(box.id, 1, grader=f"sdk-{n}", metadata=data), 9
        ),
        "reward_cli_ms": await median_ms(
            lambda n: command(url, *reward, f"cli-{n}", stdin=wire.encode(data)), 9
        ),
    }


async def reads(client: dsec.AsyncClient, url: str, folder: Path, rollouts: int) -> Figures:
    job = client.job(wire.new_id())

    async def roll_out(box: dsec.AsyncSandbox) -> None:
        async with box:
            for _ in range(NOTES):
                await box.note({"role": "assistant", "content": os.urandom(500).hex()})
            await box.record_reward(1, metadata={"why": "it works"})

    async def follow(_: int) -> None:
        if sum([bool(each.step) async for each in job.follow(wait=False)]) != rollouts * NOTES:
            raise RuntimeError("the follower missed steps")

    boxes = await client.create_many(rollouts, "busybox", job=job.name, cpus=0.01, memory_mb=32)
    await asyncio.gather(*map(roll_out, boxes))
    figures = {
        "follow_ms": await median_ms(follow, 3),
        "follow_cli_ms": await median_ms(
            lambda _: command(url, "job", "follow", job.name, "--no-wait", "--json"), 3
        ),
        "export_one_ms": await median_ms(
            lambda _: dsec_replay.export(client, boxes[0].id, folder / "one.dsec", layers=False), 3
        ),
    }
    for suffix in ("jsonl", "parquet"):
        path = folder / f"job.{suffix}"
        figures[f"export_{suffix}_ms"] = await median_ms(
            lambda _, path=path: dsec_replay.export_job(client, job.name, path),  # type: ignore[misc]
            3,
        )
    return figures


async def delay(client: dsec.AsyncClient) -> Figures:
    """From sending a note until a follower that was waiting has it."""
    async with await client.create("busybox", job="live") as box:
        steps = (each async for each in client.job("live").follow() if each.step)

        async def arrive(number: int) -> None:
            await asyncio.gather(anext(steps), box.note(number))

        return {"follow_delay_ms": await median_ms(arrive, 30)}


async def measure(folder: Path) -> Figures:
    with harness.cluster(folder / "home") as url, command_servers() as servers:
        os.environ.update(servers.env)
        await command(url, "ls")  # which starts a command server
        async with dsec.AsyncClient(url) as client:
            figures = await delay(client)
            for name, size in SIZES.items():
                say(f"the {name} inputs")
                found = await reads(client, url, folder, 1 if name == "small" else ROLLOUTS)
                found |= await writes(client, url, size)
                figures |= {f"{name}_{key}": value for key, value in found.items()}
            return figures


if __name__ == "__main__":
    harness.main(__doc__, measure)
