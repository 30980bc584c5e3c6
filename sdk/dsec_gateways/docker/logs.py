"""A container's logs: the output of all runs of its main process, as lines with times."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import NamedTuple

from aiohttp import web

import dsec
from dsec_gateways.docker.container import Container
from dsec_gateways.docker.containers import find
from dsec_gateways.docker.framing import content_type, framed, split_lines
from dsec_gateways.docker.parsing import flag, integer, rfc3339, timestamp
from dsec_gateways.responses import streamed

_SLICE_BYTES = 64 << 10
"""Splitting more at once would hold up other requests."""

routes = web.RouteTableDef()


class Lines(NamedTuple):
    source: str
    written_at: float
    lines: list[bytes]


@routes.get("/containers/{id}/logs")
async def logs(request: web.Request) -> web.StreamResponse:
    container = await find(request)
    if not (flag(request, "stdout") or flag(request, "stderr")):
        raise dsec.InvalidRequest("Bad parameters: you must choose at least one stream")
    headers = {"Content-Type": content_type(tty=container.config.tty)}
    with container.reading():
        return await streamed(request, _frames(request, container), headers)


async def _frames(request: web.Request, container: Container) -> AsyncGenerator[bytes, None]:
    """Each line is a frame: clients take a frame for a line."""
    since, until = timestamp(request, "since") or 0, timestamp(request, "until") or None
    tail = -1 if request.query.get("tail") == "all" else integer(request, "tail", -1)
    follow, runs, tty = flag(request, "follow"), container.runs, container.config.tty
    follow, skipped = follow and (until is None or until > time.time()), 0
    if tail >= 0:  # counting first takes no memory
        counts = [len(each.lines) async for each in read(container, runs, follow=False)]
        skipped = max(sum(counts) - tail, 0)
    yield b""
    async with aclosing(read(container, runs, follow=follow, until=until)) as batches:
        async for source, written_at, lines in batches:
            lines, skipped = lines[skipped:], max(skipped - len(lines), 0)
            if tail >= 0 and not follow:
                lines, tail = lines[:tail], max(tail - len(lines), 0)
            if flag(request, source) and written_at >= since:
                stamp = f"{rfc3339(written_at)} ".encode() * flag(request, "timestamps")
                yield b"".join(framed(source, stamp + line, tty=tty) for line in lines)


async def read(
    container: Container, runs: int, *, follow: bool, until: float | None = None
) -> AsyncGenerator[Lines, None]:
    """Yield the lines of the first `runs` runs. A line says where output was dropped."""
    written_at = container.info.requested_at
    for run in range(min(runs, 1) if container.fault else runs):
        is_live = container.state in ("running", "paused") and run == container.runs - 1
        offsets, rests = {"stdout": 0, "stderr": 0}, {"stdout": b"", "stderr": b""}
        async for source, offset, data, at in _output(container, run, follow and is_live, until):
            written_at = at or written_at
            if until is not None and written_at > until:
                return
            if offset > offsets[source]:
                note = f"\n[dsec: {dropped(source, offset - offsets[source])}]\n"
                rests[source] += note.encode()
            offsets[source] = offset + len(data)
            for start in range(0, len(data), _SLICE_BYTES):
                part = rests[source] + data[start : start + _SLICE_BYTES]
                lines, rests[source] = split_lines(part)
                yield Lines(source, written_at, lines)
        for name, rest in rests.items():
            if rest and (follow or not is_live):
                yield Lines(name, written_at, [rest])
        if follow and is_live and until is None:
            await container.until_ended(run)


async def _output(
    container: Container, run: int, follow: bool, until: float | None
) -> AsyncIterator[dsec.TimedOutput]:
    if container.fault:  # only the history is left, which has all runs and no times
        async for recorded in container.sandbox.logs():
            yield dsec.TimedOutput(*recorded, None)
    elif not has_failed_to_start(container, run):
        chunks = (await container.process(run)).timed_output(follow=follow)
        left = until - time.time() if follow and until is not None else None
        deadline = left and asyncio.get_running_loop().time() + left
        with suppress(TimeoutError, StopAsyncIteration):
            while True:
                async with asyncio.timeout_at(deadline):
                    chunk = await anext(chunks)
                yield chunk


def has_failed_to_start(container: Container, run: int) -> bool:
    """Then its only output is dsec's message, which the start has given as its error."""
    last = container.main.run
    return last is not None and last.number == run + 1 and last.outcome == "not_started"


def dropped(source: str, count: int) -> str:
    return f"{count:,} bytes of {source} were dropped here, as a run keeps only its head and tail"
