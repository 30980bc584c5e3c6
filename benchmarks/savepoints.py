"""What savepoints cost a rollout on a large repository, and how soon a fork or a rewind runs.

The rollout is synthetic. A quarter of its steps append a line to three source files, out of 200,
and the others only read. Docker's runs take turns with ours.

For a short run, give `--files 3000 --samples 5`.
"""

import asyncio
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from pathlib import Path

import dsec
from benchmarks import harness, peers
from benchmarks.harness import Figures
from tests.parity.engine import Engine

DOCKER = "docker_commit_and_run"
THINK_SECONDS = 0.02
EDITED_FILES = 200
PAUSE_SECONDS = 0.2
"""Before each fork and rewind, so that what the last one left to do is done."""


def source(number: int) -> str:
    return f"repo/package{number % 300}/module{number}.py"


def make_root(root: Path, files: int) -> Path:
    """Busybox, and source files of 1 to 8 KiB."""
    rng = random.Random(0)
    for number in range(files):
        path = root / source(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = (f"name_{rng.getrandbits(40):x} = call({n})\n" for n in range(rng.randint(40, 320)))
        path.write_text("".join(lines))
    return peers.busybox_root(root)


def command_of(step: int) -> str:
    edited = [f"/{source(n)}" for n in random.Random(step).sample(range(EDITED_FILES), 3)]
    if step % 4:
        return f"read line <{edited[0]}"
    return "; ".join(f"echo 'edit_{step} = 1' >>{path}" for path in edited)


async def timed_ms(act: Awaitable[object]) -> float:
    began = time.perf_counter()
    await act
    return (time.perf_counter() - began) * 1000


async def steps(client: dsec.AsyncClient) -> Figures:
    """100 steps in each kind of sandbox in turn, and again after all files were copied."""
    figures = {}
    async with (
        await client.create("repo") as plain,
        await client.create("repo", savepoints=True) as saving,
        await client.create("repo", recover=True) as recovering,
    ):
        kinds = {plain: "_plain", saving: "", recovering: "_with_recover"}
        for name, gap, in_shell in (
            ("reply", THINK_SECONDS, False),
            ("reply_with_no_pause", 0, False),
            ("shell_reply", THINK_SECONDS, True),
            ("shell_reply_with_no_pause", 0, True),
        ):
            times: dict[dsec.AsyncSandbox, list[float]] = {box: [] for box in kinds}
            for first in range(1, 101, 20):
                for box, taken in times.items():
                    run = box.shell().run if in_shell else box.run
                    for step in range(first, first + 20):
                        await asyncio.sleep(gap)
                        taken.append(await timed_ms(run(command_of(step))))
            figures |= {f"{name}{kinds[box]}_ms": statistics.median(times[box]) for box in kinds}
            if name == "reply":
                figures |= await saved(client, saving, "", 1)
                query = """select
                    (select sum(size) from file_changes where sandbox_id = $1) as changed,
                    (select sum(stored_bytes) from savepoints where sandbox_id = $1) as stored"""
                [row] = await client.sql(query, [saving.id])
                figures |= {f"100_steps_{key}_kib": int(row[key]) / 1024 for key in row}
        await saving.shell().run("exit")
        copied = (await saving.run("busybox cp -a /repo /copy")).step
        for step in range(1, 101):
            await asyncio.sleep(THINK_SECONDS)
            await saving.run(command_of(step))
        figures |= await saved(client, saving, "_after_the_copy", copied + 1)
        query = "select duration from savepoints where sandbox_id = ? and step = ?"
        figures["saved_the_copy_s"] = (await client.sql(query, [saving.id, copied]))[0]["duration"]
    return figures


async def saved(client: dsec.AsyncClient, box: dsec.AsyncSandbox, name: str, first: int) -> Figures:
    await box.diff(first)  # which waits for the last savepoint
    query = """select stored_bytes > 0 as changed, median(duration) * 1000 as ms from savepoints
        where sandbox_id = ? and step >= ? group by all"""
    return {
        f"saved_{'three_files' if row['changed'] else 'no_change'}{name}_ms": row["ms"]
        for row in await client.sql(query, [box.id, first])
    }


async def forks(
    client: dsec.AsyncClient, docker: peers.Docker, count: int, samples: int
) -> Figures:
    """From a random step of a long rollout, until a command has run there.

    Docker can fork only the present, so its container has the files of the rollout's middle.
    """
    rng, times = random.Random(1), defaultdict[str, list[float]](list)
    first, back, after_the_end, from_history = (
        rng.sample(range(1, count + 1), min(samples, count)) for _ in range(4)
    )

    async def sample(name: str, act: Callable[[], Awaitable[object]]) -> None:
        times[name] += await harness.latencies_ms(act, 1, PAUSE_SECONDS)

    async def fork(step: int) -> None:
        await (await box.fork(1, at=step))[0].run("true")

    async def rewind(step: int) -> None:
        await box.rewind(step)
        await box.run("true")

    async with docker.running() as container, await client.create("repo", savepoints=True) as box:
        await docker.shell(container, "\n".join(map(command_of, range(4, count // 2, 4))))
        for step in range(1, count + 1):
            await box.run(command_of(step))
        for fork_step, rewind_step in zip(first, back, strict=True):
            await sample(DOCKER, partial(docker.fork, container, "true"))
            await sample("fork", partial(fork, fork_step))
            await sample("fork_again", partial(fork, fork_step))
            await sample("rewind", partial(rewind, rewind_step))
        await rewind(count)
        for number in range(1, samples + 1):
            await sample("rewind_one_edit", partial(rewind, max(count - 4 * (number % 2), 0)))
    for step in after_the_end:
        await sample("fork_after_the_end", partial(fork, step))
    for step in from_history:
        box = await client.get(box.id)
        await sample("fork_with_a_new_handle", partial(fork, step))
    medians = {name: statistics.median(each) for name, each in times.items()}
    ratios = {f"{name}_vs_docker": medians[DOCKER] / medians[name] for name in medians}
    del ratios[f"{DOCKER}_vs_docker"]
    return {f"{name}_ms": ms for name, ms in medians.items()} | ratios


async def measure(
    folder: Path, phases: Collection[str], files: int, rollout: int, samples: int
) -> Figures:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:  # a disk is slow to free them
        root, figures = make_root(Path(scratch, "root"), max(files, EDITED_FILES)), Figures()
        with harness.cluster(folder / "home") as url:
            async with dsec.AsyncClient(url) as client:
                await client.import_image(root, "repo")
                if "steps" in phases:
                    harness.say("steps")
                    figures |= await steps(client)
                if "forks" in phases:
                    harness.say("forks")
                    with Engine() as engine:
                        figures |= await forks(client, peers.Docker(engine, root), rollout, samples)
    return figures


if __name__ == "__main__":
    phases = dict.fromkeys(("steps", "forks"), True)
    harness.main(__doc__, measure, phases, files=30_000, rollout=1000, samples=15)
