"""Tab completion of sandbox ids, image names and job names. Typer completes the rest."""

import asyncio
import io
import itertools
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout

import dsec

_PATIENCE_SECONDS = 2.0
_SAFE_NAME = re.compile(r"\w[\w.:/+-]*", re.ASCII)
"""The shell puts a completion on the line unquoted, so any other name is not offered."""
_WORD_BREAKS = (":", "=")


def sandboxes() -> list[str]:
    async def ids(client: dsec.AsyncClient) -> Iterable[str]:
        return (info.id for info in await client.list_info())

    return _complete(ids)


def images() -> list[str]:
    async def names(client: dsec.AsyncClient) -> Iterable[str]:
        return [
            "busybox",
            "python",
            "python-science",
            *(image.name for image in await client.list_images()),
        ]

    return _complete(names)


def jobs() -> list[str]:
    async def names(client: dsec.AsyncClient) -> Iterable[str]:
        return (job.name for job in await client.list_jobs())

    return _complete(names)


def _complete(fetch: Callable[[dsec.AsyncClient], Awaitable[Iterable[str]]]) -> list[str]:
    async def names() -> set[str]:
        async with asyncio.timeout(_PATIENCE_SECONDS), dsec.AsyncClient() as client:
            return set(await fetch(client))

    try:
        return sorted(filter(_SAFE_NAME.fullmatch, asyncio.run(names())))
    except (dsec.Error, OSError):  # a message would land in the middle of the person's line
        return []


@contextmanager
def whole_words() -> Iterator[None]:
    """Undo bash's word splitting. It passes `repo:3` as three words, and replaces only the last."""
    if os.environ.get("_DSEC_COMPLETE") != "complete_bash":
        yield
        return
    pieces = [*os.environ["COMP_WORDS"].split("\n"), ""][: int(os.environ["COMP_CWORD"]) + 1]
    words = rejoin_words(pieces)
    os.environ.update(COMP_WORDS="\n".join(words), COMP_CWORD=str(len(words) - 1))
    kept = "".join(words[-1].rpartition("=")[2].rpartition(":")[:2])
    offered = io.StringIO()
    try:
        with redirect_stdout(offered):
            yield
    finally:
        for name in offered.getvalue().split():
            print(name.removeprefix(kept))


def rejoin_words(pieces: list[str]) -> list[str]:
    """Join the words that bash split at `:` and `=`."""
    words = pieces[:1]
    for before, piece in itertools.pairwise(pieces):
        if piece in _WORD_BREAKS or (piece and before in _WORD_BREAKS):
            words[-1] += piece
        else:
            words.append(piece)
    return words
