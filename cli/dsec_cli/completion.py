"""What the shell offers at Tab, beyond the commands and options that Typer knows."""

import asyncio
import io
import itertools
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout

import dsec

_PATIENCE_SECONDS = 2.0
_PLAIN = re.compile(r"\w[\w.:/+-]*", re.ASCII)
"""The shell puts a completion on the line unquoted, so any other name is not offered."""
_BREAKS = (":", "=")


def sandboxes() -> list[str]:
    async def ids(client: dsec.AsyncClient) -> Iterable[str]:
        return (info.id for info in await client.list_info())

    return _offer(ids)


def images() -> list[str]:
    async def names(client: dsec.AsyncClient) -> Iterable[str]:
        return ["busybox", "python", *(image.name for image in await client.list_images())]

    return _offer(names)


def jobs() -> list[str]:
    async def names(client: dsec.AsyncClient) -> Iterable[str]:
        return (job.name for job in await client.list_jobs())

    return _offer(names)


def _offer(ask: Callable[[dsec.AsyncClient], Awaitable[Iterable[str]]]) -> list[str]:
    async def names() -> set[str]:
        async with asyncio.timeout(_PATIENCE_SECONDS), dsec.AsyncClient() as client:
            return set(await ask(client))

    try:
        return sorted(filter(_PLAIN.fullmatch, asyncio.run(names())))
    except (dsec.Error, OSError):  # a message would land in the middle of the person's line
        return []


@contextmanager
def whole_words() -> Iterator[None]:
    """bash hands over `repo:3` as three words, and replaces only what follows the colon."""
    if os.environ.get("_DSEC_COMPLETE") != "complete_bash":
        yield
        return
    pieces = [*os.environ["COMP_WORDS"].split("\n"), ""][: int(os.environ["COMP_CWORD"]) + 1]
    words = rejoined(pieces)
    os.environ.update(COMP_WORDS="\n".join(words), COMP_CWORD=str(len(words) - 1))
    kept = "".join(words[-1].rpartition("=")[2].rpartition(":")[:2])
    offered = io.StringIO()
    try:
        with redirect_stdout(offered):
            yield
    finally:
        for name in offered.getvalue().split():
            print(name.removeprefix(kept))


def rejoined(pieces: list[str]) -> list[str]:
    words = pieces[:1]
    for before, piece in itertools.pairwise(pieces):
        if piece in _BREAKS or (piece and before in _BREAKS):
            words[-1] += piece
        else:
            words.append(piece)
    return words
