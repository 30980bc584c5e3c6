"""Reads a step's output for a client: from the init while it runs, and then from its result."""

from contextlib import suppress

from dsec_events.api import node_calls, wire
from dsec_events.api.node_calls import CHUNK_BYTES
from dsec_events.model.errors import NotFound
from dsec_events.model.steps import Payload
from dsec_nodes.exec.capture import locate
from dsec_nodes.exec.context import SessionContext
from dsec_nodes.exec.programs import check_command
from dsec_nodes.exec.tasks import wait_at_most
from dsec_nodes.guest import UnknownHandle

Span = tuple[int, bytes]
"""An offset in a stream, and the bytes from there on."""


async def read_output(context: SessionContext, call: node_calls.Output) -> bytes:
    if execution := context.live.get(call.id):
        check_command(execution.step)
        await wait_at_most(call.wait, execution.start_logged)
        if execution.start_logged.is_set() and not execution.ended:
            with suppress(UnknownHandle):  # it has just ended
                progress = await execution.read(call.stdout, call.stderr, call.wait)
                out, err = progress.stdout, progress.stderr
                # A timed reader needs the result anyway, and that has the rest of the output.
                if progress.exit is None or ((out.data or err.data) and not call.timed):
                    hold = node_calls.HOLD_SECONDS if call.hold else 0
                    marks = b""
                    if call.timed:
                        marks = await execution.marks(call.stdout, call.stderr, hold)
                    spans = (out.offset, out.data), (err.offset, err.data)
                    return encode_spans(*spans, last=False, marks=marks)
    _, result = await context.wait_for_result(call.id, call.wait)
    if result is None:
        return encode_spans((call.stdout, b""), (call.stderr, b""), last=False)
    if result.problem is not None:
        raise result.problem.exception()
    stdout = await _read(context, call.stdout, result.stdout, result.stdout_size, result.stdout_cut)
    stderr = await _read(context, call.stderr, result.stderr, result.stderr_size, result.stderr_cut)
    ends = (stdout[0] + len(stdout[1]), stderr[0] + len(stderr[1]))
    last = ends == (result.stdout_size, result.stderr_size)
    marks, code = result.marks if call.timed else b"", result.exit_code if last else None
    return encode_spans(stdout, stderr, last=last, marks=marks, exit_code=code)


async def read_output_file(context: SessionContext, call: node_calls.ReadOutputFile) -> bytes:
    result = step.result if (step := context.journal.find(call.id)) else None
    if result is None or (file := result.files.get(call.path)) is None:
        raise NotFound(f"step {call.id!r} has given no file {call.path!r}")
    data = await context.payloads.read(file, min(call.offset, file.size), CHUNK_BYTES)
    last = call.offset + len(data) >= file.size
    return wire.encode(node_calls.PipeChunk(last, closed=True), data)


def encode_spans(
    stdout: Span, stderr: Span, *, last: bool, marks: bytes = b"", exit_code: int | None = None
) -> bytes:
    out, err = (node_calls.Span(offset, len(data)) for offset, data in (stdout, stderr))
    return wire.encode(node_calls.Spans(out, err, last, exit_code), stdout[1] + stderr[1] + marks)


async def _read(
    context: SessionContext, offset: int, kept: Payload | None, size: int, cut: int | None
) -> Span:
    start, at, length = locate(offset, size, kept.size if kept else 0, cut)
    if kept is None or length == 0:
        return start, b""
    return start, await context.payloads.read(kept, at, min(length, CHUNK_BYTES))
