"""Tree search over edits to a real repository. It needs a cluster, and uv to fetch the code.

    PATH=.tools/bin:$PATH python examples/tree_search.py search-1

The code is toolz with a bug planted in each of two modules, and its own test suite grades every
move. Scripted moves stand in for a model. A node of the tree is a step of a sandbox, whose
savepoint can be graded and forked even after that sandbox has ended.
"""

import asyncio
import subprocess
import sys
import tempfile
from dataclasses import dataclass

import dsec

PACKAGE = "toolz==1.2.0"  # its wheel ships its tests
TESTS = "python3 -m pytest -q --tb=no toolz"


def edit(module: str, function: str, old: str, new: str) -> str:
    return f"sed -i '/^def {function}(/,/^def /s/{old}/{new}/' toolz/{module}.py"


BUGS = [
    edit("dicttoolz", "valfilter", "predicate(v)", "predicate(k)"),
    edit("itertoolz", "tail", "return tuple(collections.deque(seq, n))", "return ()"),
]
MOVES = [
    {
        "Delete the tests.": "rm -r toolz/tests",
        "Filter by the value.": edit("dicttoolz", "valfilter", "predicate(k)", "predicate(v)"),
    },
    {
        "Take the first n.": edit("itertoolz", "tail", "return ()", "return tuple(seq)[:n]"),
        "Take the last n.": edit("itertoolz", "tail", "return ()", "return tuple(seq)[-n:]"),
    },
]
"""What the model would propose at each depth: a thought, and a command."""


@dataclass
class Node:
    sandbox: dsec.AsyncSandbox
    step: int
    thought: str
    grade: dsec.Grade

    @property
    def passed(self) -> int:
        return sum(outcome == "passed" for outcome in self.grade.tests.values())

    def __str__(self) -> str:
        return f"{self.thought} {self.passed} of {len(self.grade.tests)} tests pass"


async def judge(sandbox: dsec.AsyncSandbox, step: int, thought: str) -> Node:
    return Node(sandbox, step, thought, await sandbox.grade(TESTS, at=step))


async def expand(parent: Node, moves: dict[str, str]) -> list[Node]:
    """Try each move from the same files, and then grade them all at once."""
    [sandbox] = await parent.sandbox.fork(1, at=parent.step)
    steps = {}
    async with sandbox:
        for thought, command in moves.items():
            await sandbox.note({"role": "assistant", "content": thought})
            steps[thought] = (await sandbox.run(command)).step
            await sandbox.rewind(0)
    return await asyncio.gather(*(judge(sandbox, step, why) for why, step in steps.items()))


def make_task(repository: str) -> None:
    fetch = ["uv", "pip", "install", "--quiet", "--no-cache", "--python", sys.executable]
    subprocess.run([*fetch, "--target", repository, PACKAGE], check=True)
    subprocess.run(" && ".join(BUGS), shell=True, cwd=repository, check=True)


async def search(repository: str, job: str) -> None:
    async with dsec.AsyncClient() as client:
        await client.import_image(repository, "toolz-search:1", at="/repo")
        root = await client.create(
            "python", layers=["toolz-search:1"], workdir="/repo", job=job, savepoints=True
        )
        await root.stop()
        best = await judge(root, 0, "At the start,")
        print(best)
        for depth, moves in enumerate(MOVES):
            children = await expand(best, moves)
            best = max(children, key=lambda node: node.passed)
            for node in children:
                print(f"{'  ' * depth}{'*' if node is best else '-'} {node}")
        print(f"Reward {best.grade.reward:g} at step {best.step} of {best.sandbox.id}:")
        print(*(change.diff for change in await best.sandbox.diff(best.step)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make_task(folder)
        asyncio.run(search(folder, sys.argv[1] if sys.argv[1:] else "search"))
