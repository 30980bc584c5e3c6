"""Sixteen rollouts on a real Python package, from import to SQL.

The task: rewrite `tail(n, seq)` in toolz so that its own tests still pass. A scripted policy stands
in for the model, and some of its attempts are wrong, hang, or eat all memory, as a model's do.
The demo has a cluster of its own in a temporary folder, and takes it down at the end.
"""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

import dsec

PACKAGE = "toolz==1.2.0"  # its wheel ships its tests
SOURCE = "toolz/itertoolz.py"
TESTS = "pytest -q -p no:cacheprovider toolz/tests/test_itertoolz.py"

ATTEMPTS = [
    "return tuple(collections.deque(seq, n))",
    "return list(seq)[-n:]",
    "return tuple(seq)[len(tuple(seq)) - n:]",
    "return seq[-n:]",
    "return tuple(seq)[:n]",
    "return tuple(seq)[n:]",
    "return tuple(reversed(tuple(take(n, reversed(tuple(seq))))))",
    "return tuple(take(n, reversed(tuple(seq))))",
    "return tuple(seq)[-n - 1:]",
    "return last(sliding_window(n, seq))",
    "return tuple(sorted(seq, reverse=True)[:n])",
    "return tail(n, seq)",
    "return None",
    "return tuple(seq)[-n:",
    "while True: __import__('time').sleep(1)",
    "return b'x' * (1 << 30)",
]

console = Console(highlight=False)


async def rollout(sandbox: dsec.AsyncSandbox, attempt: str) -> dsec.Result:
    async with sandbox:
        source = await sandbox.read(SOURCE)
        await sandbox.write(SOURCE, source + f"\n\ndef tail(n, seq):\n    {attempt}\n".encode())
        return await sandbox.run(TESTS, timeout=30)


async def train(workspace: Path) -> str:
    """Run the rollouts and show their rewards. Returns the id of one, to look into."""
    async with dsec.AsyncClient() as client:
        await client.import_image(workspace, "toolz:1", at="/repo")
        with console.status("Making the built-in python image (first use only: about 30 s)"):
            await (await client.create("python")).stop()

        began = time.perf_counter()
        sandboxes = await client.create_many(
            len(ATTEMPTS), "python", layers=["toolz:1"], workdir="/repo", memory_mb=256, job="demo"
        )
        console.print(f"{len(sandboxes)} sandboxes ran after {time.perf_counter() - began:.2f} s.")
        with console.status("Running the tests in each"):
            results = await asyncio.gather(*map(rollout, sandboxes, ATTEMPTS))

    table = Table("sandbox", "def tail(n, seq):", "outcome", "tests", "reward", box=None)
    for sandbox, attempt, result in zip(sandboxes, ATTEMPTS, results, strict=True):
        counts = re.findall(r"\d+ (?:passed|failed|error)", result.text.rstrip().split("\n")[-1])
        reward = float(result.exit_code == 0)
        row = (sandbox.id[-7:], Text(attempt), result.outcome, ", ".join(counts), f"{reward:.0f}")
        table.add_row(*row, style="green" if reward else None)
    console.rule("Rewards")
    console.print(table)
    return sandboxes[0].id


def command(*arguments: str) -> None:
    subprocess.run([Path(sys.executable).with_name("dsec"), *arguments], check=True)


@contextlib.contextmanager
def own_cluster(home: Path) -> Iterator[None]:
    os.environ["DSEC_HOME"] = str(home)
    os.environ.pop("DSEC_URL", None)
    try:
        command("up", "--detach")
        yield
    finally:
        command("down")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="dsec-demo-") as folder:
        workspace = Path(folder, "workspace")
        console.print(f"Fetching {PACKAGE}, with its tests.")
        fetch = ["uv", "pip", "install", "--quiet", "--no-cache", "--python", sys.executable]
        subprocess.run([*fetch, "--target", workspace, PACKAGE], check=True)

        with own_cluster(Path(folder, "home")):
            id = asyncio.run(train(workspace))
            console.rule(f"dsec history {id}")
            command("history", id)
            console.rule("dsec sql")
            command(
                "sql",
                """select outcome, exit_code, count(*) as rollouts,
                          round(avg(sandboxes.cpu_seconds), 2) as mean_cpu_seconds,
                          round(max(peak_memory_mb)) as peak_memory_mb
                   from commands join sandboxes on sandboxes.id = commands.sandbox_id
                   where job = 'demo' group by all order by all""",
            )


if __name__ == "__main__":
    main()
