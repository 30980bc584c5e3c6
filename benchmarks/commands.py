"""Recorded commands a second over many sandboxes, and file transfer each way, through the SDK."""

import filecmp
import os
import statistics
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import dsec
from benchmarks import harness
from benchmarks.harness import Figures, rate, say
from benchmarks.lifecycle import run_true

ROUNDS = 3
SANDBOXES = 100
ROUND_SECONDS = 5.0
FILE_MB = 256


async def commands(client: dsec.AsyncClient) -> Figures:
    say(f"commands over {SANDBOXES} sandboxes")
    sandboxes = await client.create_many(SANDBOXES, "busybox")
    sent = 0

    async def run(worker: int) -> None:
        nonlocal sent
        sent += 1
        await run_true(sandboxes[worker])

    rates = [await rate(run, SANDBOXES, ROUND_SECONDS) for _ in range(ROUNDS)]
    (row,) = await client.sql("select count(*) as n from commands where exit_code = 0")
    if row["n"] != sent:
        raise RuntimeError(f"{sent} commands ran, but {row['n']} were recorded")
    for sandbox in sandboxes:
        await sandbox.stop()
    return {"commands_per_second": statistics.median(rates)}


async def transfers(client: dsec.AsyncClient, folder: Path) -> Figures:
    say(f"files of {FILE_MB} MiB")
    sent, received = folder / "sent", folder / "received"

    async def speed(transfer: Callable[[], Awaitable[object]]) -> float:
        began = time.perf_counter()
        await transfer()
        return FILE_MB / (time.perf_counter() - began)

    rounds = []
    async with await client.create("busybox") as sandbox:
        for _ in range(ROUNDS):
            sent.write_bytes(os.urandom(FILE_MB << 20))  # new bytes, which no store has yet
            up = await speed(lambda: sandbox.upload(sent, "/file"))
            down = await speed(lambda: sandbox.download("/file", received))
            if not filecmp.cmp(sent, received, shallow=False):
                raise RuntimeError("the file came back changed")
            rounds.append((up, down))
    up, down = map(statistics.median, zip(*rounds, strict=True))
    return {"upload_mb_per_second": up, "download_mb_per_second": down}


async def measure(folder: Path) -> Figures:
    with harness.cluster(folder / "home") as url:
        async with dsec.AsyncClient(url) as client:
            return await commands(client) | await transfers(client, folder)


if __name__ == "__main__":
    harness.main(__doc__, measure)
