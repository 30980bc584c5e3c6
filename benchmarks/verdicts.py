"""A judge's mixed calls by plain `asyncio.gather`, beside busy sandboxes. Counts wrong verdicts."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import dsec
from benchmarks import harness
from benchmarks.harness import Figures, say

TIMEOUT_SECONDS = 1.0
MEMORY_MB = 128
_ANSWER = "print(sum(map(int, input().split())))"


class Solution(NamedTuple):
    source: str
    verdict: str
    share: int
    """How many of 100 calls are of this kind."""


SOLUTIONS = {
    "right": Solution(_ANSWER, "accepted", 50),
    "wrong": Solution("print(input())", "wrong_answer", 20),
    "looping": Solution("while True: pass", "timed_out", 5),
    "sleeping": Solution(f"import time\ntime.sleep(9)\n{_ANSWER}", "timed_out", 10),
    "hungry": Solution(f"heap = b'x' * ({4 * MEMORY_MB} << 20)\n{_ANSWER}", "out_of_memory", 5),
    # These two go by their own CPU time, so that they are as near the limit on any machine.
    "heavy": Solution(
        f"import time\nwhile time.process_time() < 0.6: pass\n{_ANSWER}", "accepted", 7
    ),
    "too_slow": Solution(
        f"import time\nwhile time.process_time() < 1.4: pass\n{_ANSWER}", "timed_out", 3
    ),
}


def mixture(calls: int) -> list[str]:
    """The kinds of so many calls, in a seeded order."""
    hundred = [kind for kind, solution in SOLUTIONS.items() for _ in range(solution.share)]
    kinds = [hundred[index * len(hundred) // calls] for index in range(calls)]
    random.Random(0).shuffle(kinds)
    return kinds


async def judge(client: dsec.AsyncClient, kind: str) -> str:
    try:
        result = await client.call(
            "python",
            ["python3", "solve.py"],
            files={"solve.py": SOLUTIONS[kind].source},
            stdin="40 2\n",
            timeout=TIMEOUT_SECONDS,
            memory_mb=MEMORY_MB,
        )
    except dsec.Error as error:
        return f"error: {error}"
    if result.outcome != "exited":
        return result.outcome
    return "accepted" if result.stdout == b"42\n" else "wrong_answer"


async def mistakes(client: dsec.AsyncClient, kinds: Sequence[str]) -> Counter[tuple[str, str]]:
    """Judge all at once. Counts the kinds that got another verdict than theirs, by that verdict."""
    verdicts = await asyncio.gather(*(judge(client, kind) for kind in kinds))
    pairs = zip(kinds, verdicts, strict=True)
    return Counter((kind, verdict) for kind, verdict in pairs if verdict != SOLUTIONS[kind].verdict)


async def measure(folder: Path, calls: int, neighbours: int) -> Figures:
    with harness.cluster(folder / "home") as url:
        async with dsec.AsyncClient(url) as client:
            say("each kind alone, on an idle cluster")
            for kind in SOLUTIONS:
                if wrong := await mistakes(client, [kind]):
                    raise RuntimeError(f"a verdict is wrong on an idle cluster: {wrong}")
            say(f"{calls:,} calls beside {neighbours:,} busy sandboxes")
            for sandbox in await client.create_many(neighbours, "busybox"):
                await sandbox.start("while :; do :; done")
            began = time.perf_counter()
            wrong = await mistakes(client, mixture(calls))
            seconds = time.perf_counter() - began
            [longest] = await client.sql("select max(uncounted_seconds) as seconds from commands")
    for (kind, verdict), count in wrong.items():
        say(f"{count} {kind} calls got: {verdict}")
    errors = sum(count for (_, verdict), count in wrong.items() if verdict.startswith("error"))
    return {
        "calls": calls,
        "wrong_verdicts": wrong.total() - errors,
        "errors": errors,
        "seconds": seconds,
        "longest_uncounted_seconds": longest["seconds"],
    }


if __name__ == "__main__":
    harness.main(__doc__, measure, calls=1000, neighbours=60)
