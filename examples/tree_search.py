"""Tree search over edits to real code. It needs a cluster: `dsec up --detach`.

    python examples/tree_search.py search-1

The code is CPython's `statistics` module with two bugs planted, and its tests are the examples in
its own docstrings. Scripted moves stand in for a model. A node of the tree is a step of a sandbox,
whose savepoint can be graded and forked even after that sandbox has ended.
"""

import asyncio
import sys
from dataclasses import dataclass

import dsec

SETUP = r"""
cp "$(python3 -c 'import statistics; print(statistics.__file__)')" stats.py
sed -i 's|(data\[i - 1\] + data\[i\]) / 2|data[i]  # middle|' stats.py
sed -i 's|data\[n // 2 - 1\]|data[0]  # low|' stats.py
"""
PYTEST = "python3 -m pytest -q --tb=no"
TESTS = """
import doctest, statistics, pytest, stats

EXAMPLES = [each for each in doctest.DocTestFinder().find(statistics) if each.examples]

@pytest.mark.parametrize("example", EXAMPLES, ids=lambda each: each.name)
def test_docstring(example):
    example.globs = dict(vars(stats))
    assert not doctest.DocTestRunner().run(example).failed
"""


def edit(pattern: str, code: str) -> str:
    return f"sed -i 's|{pattern}|{code}|' stats.py"


MOVES = [
    {
        "Delete the tests.": "rm -r tests",
        "Average the two middle values.": edit("data.i.  # middle", "(data[i - 1] + data[i]) / 2"),
    },
    {
        "Take the upper middle value.": edit("data.0.  # low", "data[n // 2]"),
        "Take the lower middle value.": edit("data.0.  # low", "data[n // 2 - 1]"),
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


async def expand(parent: dsec.AsyncSandbox, at: int, moves: dict[str, str]) -> list[Node]:
    """Try each move from the same files, and then grade them all at once."""
    [sandbox] = await parent.fork(1, at=at)
    steps = {}
    async with sandbox:
        for thought, command in moves.items():
            await sandbox.note({"role": "assistant", "content": thought})
            steps[thought] = (await sandbox.run(command)).step
            await sandbox.rewind(0)

    async def judge(thought: str, step: int) -> Node:
        return Node(sandbox, step, thought, await sandbox.grade(PYTEST, at=step))

    return await asyncio.gather(*map(judge, steps, steps.values()))


async def make_task(client: dsec.AsyncClient) -> str:
    async with await client.create("python", workdir="/repo") as sandbox:
        await sandbox.run(SETUP)
        await sandbox.write("tests/test_stats.py", TESTS)
        return (await sandbox.snapshot("stats-task", trusted=True)).name


async def search(job: str) -> None:
    async with dsec.AsyncClient() as client:
        image = await make_task(client)
        sandbox, step = await client.create(image, workdir="/repo", job=job, savepoints=True), 0
        await sandbox.stop()
        for depth, moves in enumerate(MOVES):
            children = await expand(sandbox, step, moves)
            best = max(children, key=lambda node: node.passed)
            for node in children:
                score = f"{node.passed} of {len(node.grade.tests)} tests pass"
                print(f"{'  ' * depth}{'*' if node is best else '-'} {node.thought} {score}")
            sandbox, step = best.sandbox, best.step
        print(f"Reward {best.grade.reward:g} at step {step} of {sandbox.id}, whose move was:")
        print(*(change.diff for change in await sandbox.diff(step)))


if __name__ == "__main__":
    asyncio.run(search(sys.argv[1] if sys.argv[1:] else "search"))
