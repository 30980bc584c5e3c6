"""Chunks of a command's output, and how its two streams are put back in the order written."""

import itertools
import struct
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from dsec._transport.node_client import NodeClient
from dsec_events.api import node_calls
from dsec_events.model.steps import Ending

Stream = Literal["stdout", "stderr"]

_MARK = struct.Struct("<QQQ")  # as in `Ending.marks`


class Output(NamedTuple):
    """A chunk of a process's output."""

    source: Stream
    offset: int
    """Where `data` is in its stream. It jumps over bytes that were dropped."""
    data: bytes


class TimedOutput(NamedTuple):
    """A chunk of a process's output, and when it was written."""

    source: Stream
    offset: int
    data: bytes
    written_at: float | None
    """When its first byte was written, or a little earlier. `None` if that was not kept."""


async def read_in_order(
    node: NodeClient,
    id: str,
    start: Sequence[int],
    *,
    follow: bool,
    hold: bool,
    on_exit: Callable[[int], None],
) -> AsyncIterator[TimedOutput]:
    offsets = {"stdout": start[0], "stderr": start[1]}
    goal: int | None = None  # without `follow`: the size of both streams at the first read
    while goal is None or sum(offsets.values()) < goal:
        call = node_calls.Output(
            sandbox=node.sandbox,
            id=id,
            stdout=offsets["stdout"],
            stderr=offsets["stderr"],
            wait=node_calls.WAIT_SECONDS if follow else 0,
            timed=True,
            hold=hold,
        )
        spans, body = await node.call(call, node_calls.Spans)
        middle, end = spans.stdout.length, spans.stdout.length + spans.stderr.length
        out = Output("stdout", spans.stdout.offset, bytes(body[:middle]))
        err = Output("stderr", spans.stderr.offset, bytes(body[middle:end]))
        marks = _parse_marks(body[end:])
        for chunk in in_order(out, err, marks, complete=spans.last):
            offsets[chunk.source] = chunk.offset + len(chunk.data)
            yield chunk
        for source, offset, data in (out, err) if spans.last else ():
            if not data and offset > offsets[source]:
                yield TimedOutput(source, offset, b"", None)
        if spans.exit_code is not None:
            on_exit(spans.exit_code)
        if spans.last or not (follow or end):
            return
        if not follow and goal is None and marks:
            goal = sum(marks[-1][1:])


def in_result(ending: Ending | None) -> list[TimedOutput] | None:
    """Return all of a command's output, if its result has that inline."""
    if ending is None or ending.exit_code is None or ending.problem is not None:
        return None
    out, err = (each.data if each else b"" for each in (ending.stdout, ending.stderr))
    if (len(out), len(err)) != (ending.stdout_size, ending.stderr_size):
        return None
    chunks = Output("stdout", 0, out), Output("stderr", 0, err)
    return list(in_order(*chunks, _parse_marks(ending.marks), complete=True))


def _parse_marks(data: bytes | memoryview) -> list[tuple[int, ...]]:
    return list(_MARK.iter_unpack(data[: len(data) - len(data) % _MARK.size]))


def in_order(
    out: Output, err: Output, marks: Sequence[Sequence[int]], *, complete: bool
) -> Iterator[TimedOutput]:
    """Split a chunk of each stream at the marks, and yield the parts by age.

    Unless the chunks are `complete`, it stops where one ends and the rest of the other is newer.
    A sandbox's marks are not trusted: whatever they say, no byte is repeated or skipped.
    """
    chunks, done, time = (out, err), [0, 0], None
    ends = (0, *(each.offset + len(each.data) for each in chunks))
    for microseconds, *sizes in itertools.chain(marks, [ends]):
        for index, (source, offset, data) in enumerate(chunks):
            until = sizes[index] - offset
            if part := data[done[index] : max(until, 0)]:
                yield TimedOutput(source, offset + done[index], part, time)
                done[index] += len(part)
            if until > len(data) and any(done) and not complete:
                return
        time = microseconds / 1e6
