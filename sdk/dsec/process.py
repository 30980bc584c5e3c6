"""Starting a command, and the handle on a command that has been started."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, TypedDict

from dsec._transport.node_client import NodeClient, as_bytes
from dsec.arguments import check
from dsec.blocking import SyncWrapper, blocking
from dsec.output import Output as Output
from dsec.output import Stream as Stream
from dsec.output import TimedOutput, in_result, read_in_order
from dsec.result import Result, result_of
from dsec_events.api import node_calls
from dsec_events.api.node_calls import StepState, escape, unescape
from dsec_events.model.errors import Error, InvalidRequest
from dsec_events.model.steps import Payload, TimeoutKills

Command = str | Sequence[str | os.PathLike[str]]

BACKGROUND_OUTPUT_BYTES = 16 << 20
"""The default `max_output` of `start`, whose reader may come late."""
PAST_THE_END = 1 << 62


class OutputDropped(Error):
    """Part of a stream was dropped, as it was past `max_output`. The stream resumes at `offset`."""

    code = "output_dropped"
    offset: int


class ShellOptions(TypedDict, total=False):
    """The keyword arguments of a persistent shell's `run`."""

    stdin: bytes | str | None
    timeout: float | None
    cpu_timeout: float | None
    max_output: int
    merge_output: bool
    id: str | None


class ProcessOptions(ShellOptions, total=False):
    """The keyword arguments that `run` and `start` share."""

    env: Mapping[str, str] | None
    cwd: str | os.PathLike[str] | None
    user: str | None
    timeout_kills: TimeoutKills


class RunOptions(ProcessOptions, total=False):
    """The keyword arguments of `run`. Those about files need the function backend."""

    labels: Mapping[str, str]
    files: Mapping[str, bytes | str] | None
    outputs: Sequence[str] | None
    max_files_bytes: int
    preload: Sequence[str] | None


class StartOptions(ProcessOptions, total=False):
    """The keyword arguments of `start`."""

    tty: bool
    rows: int
    columns: int
    lossless: bool


class AsyncProcess:
    """A handle on a command in a sandbox.

    The command outlives the handle. Any client can get another with `sandbox.process(id)`.
    """

    def __init__(self, node: NodeClient, state: StepState) -> None:
        self.id = state.id
        self.step = state.step
        self._node = node
        self._state = state
        self._exit_code: int | None = None

    def __repr__(self) -> str:
        return f"<AsyncProcess {self.id} in {self._node.sandbox}>"

    async def wait(self, timeout: float | None = None) -> Result:
        """Wait for the process to end, and return its result.

        After `timeout` seconds, raise `TimeoutError` and leave the process running.
        """
        check("timeout", timeout)
        async with asyncio.timeout(timeout):
            ending = await self._node.wait_for_step(self._state)
        if ending.exit_code is None:
            raise InvalidRequest(f"step {self.id!r} is not a command")
        kept = {"stdout": ending.stdout, "stderr": ending.stderr}
        parts = {source: [each.data] if each else [] for source, each in kept.items()}
        if any(each and each.blob for each in kept.values()):
            parts = {"stdout": [], "stderr": []}
            async for output in self.output():
                parts[output.source].append(output.data)
        stdout, stderr = b"".join(parts["stdout"]), b"".join(parts["stderr"])
        result = result_of(ending, self._node.sandbox, self.step, self.id, stdout, stderr)
        for path, file in ending.files.items():
            result.files[unescape(path)] = await self._read_output_file(path, file)
        return result

    async def _read_output_file(self, path: str, file: Payload) -> bytes:
        content = bytearray(file.data)
        while len(content) < file.size:
            call = node_calls.ReadOutputFile(
                sandbox=self._node.sandbox, id=self.id, path=path, offset=len(content)
            )
            content += (await self._node.call(call, node_calls.PipeChunk))[1]
        return bytes(content)

    async def poll(self) -> Result | None:
        """Return the result if the process has ended, else `None`."""
        self._state = await self._node.step_state(self.id)
        return None if self._state.result is None else await self.wait()

    async def output(self, stdout: int = 0, stderr: int = 0) -> AsyncIterator[Output]:
        """Yield chunks of stdout and stderr from these offsets, until the process has ended."""
        async for output in self._chunks(stdout, stderr):
            if output.data:
                yield output

    async def timed_output(
        self, stdout: int = 0, stderr: int = 0, *, follow: bool = True, hold: bool = False
    ) -> AsyncIterator[TimedOutput]:
        """Like `output`, but in the order in which the chunks were written, and with their times.

        Without `follow`, it ends with what has been written so far. With `hold`, a process that is
        far ahead waits for this reader, for up to 30 s at a time, so that no output is dropped.
        Offsets show what was dropped. If that is a stream's end, its last chunk is empty.
        """
        if not (stdout or stderr) and (known := in_result(self._state.result)) is not None:
            for output in known:
                yield output
            return
        async for output in read_in_order(
            self._node, self.id, (stdout, stderr), follow=follow, hold=hold, on_exit=self._note_exit
        ):
            yield output

    def _note_exit(self, code: int) -> None:
        self._exit_code = code

    async def exit_code(self) -> int:
        """Wait for the process to end, and return its exit code without fetching its output."""
        if self._exit_code is None:
            self._exit_code = (await self._node.wait_for_step(self._state)).exit_code
        if self._exit_code is None:
            raise InvalidRequest(f"step {self.id!r} is not a command")
        return self._exit_code

    async def output_sizes(self) -> tuple[int, int]:
        """Return how many bytes the process has written to stdout and to stderr so far.

        Of a `lossless` process, that output then counts as read.
        """
        (out, err), _ = await read_output(self._node, self.id, PAST_THE_END, PAST_THE_END, 0)
        return out.offset, err.offset

    async def pid(self) -> int | None:
        """Return the process's id inside the sandbox, or `None` once it has ended."""
        call = node_calls.FindPid(sandbox=self._node.sandbox, id=self.id)
        return (await self._node.call(call, node_calls.Pid))[0].pid

    async def stream(self, offset: int = 0, source: Stream = "stdout") -> AsyncIterator[bytes]:
        """Yield one stream's bytes from `offset`, until the process has ended.

        Raise `OutputDropped` where output was dropped for being past `max_output`.
        """
        async for output in self._chunks(**{source: offset}):
            if output.source != source:
                continue
            if output.offset > offset:
                gap = OutputDropped(
                    f"bytes {offset:,} to {output.offset:,} of the {source} of {self.id!r} were "
                    f"dropped; go on with stream({output.offset}, {source!r}), or start it with a "
                    "larger max_output or with lossless=True"
                )
                gap.offset = output.offset
                raise gap
            if output.data:
                offset += len(output.data)
                yield output.data

    async def _chunks(self, stdout: int = 0, stderr: int = 0) -> AsyncIterator[Output]:
        """Like `output`, with the empty chunks too, whose offsets show a gap at the very end."""
        while True:
            (out, err), last = await read_output(self._node, self.id, stdout, stderr)
            yield out
            yield err
            if last:
                return
            stdout = max(stdout, out.offset + len(out.data))
            stderr = max(stderr, err.offset + len(err.data))

    async def write(
        self, data: bytes | str = b"", *, close: bool = False, typed: bool = False
    ) -> None:
        """Write to the process's stdin and, with `close`, close it.

        This waits while the process does not read. Set `typed` for a person's keystrokes, which are
        not recorded while the terminal hides them.
        """
        call = node_calls.Feed(
            sandbox=self._node.sandbox, process=self.id, close=close, typed=typed
        )
        await self._node.run_step(call, as_bytes(data))

    async def close_stdin(self) -> None:
        """Close the process's stdin, so that it reads the end of its input."""
        await self.write(close=True)

    async def kill(self) -> None:
        """Kill the process and all that it started, and return once they are gone.

        This works even after the process itself has ended.
        """
        await self._node.run_step(node_calls.Signal(sandbox=self._node.sandbox, process=self.id))

    async def signal(self, number: int) -> None:
        """Send a signal, by its number on Linux, to the process's group."""
        call = node_calls.Signal(sandbox=self._node.sandbox, process=self.id, signal=int(number))
        await self._node.run_step(call)

    async def resize(self, rows: int, columns: int) -> None:
        """Change the size of the process's terminal."""
        call = node_calls.Resize(sandbox=self._node.sandbox, id=self.id, rows=rows, columns=columns)
        await self._node.call(call, node_calls.Done)


async def read_output(
    node: NodeClient, id: str, stdout: int, stderr: int, wait: float = node_calls.WAIT_SECONDS
) -> tuple[tuple[Output, Output], bool]:
    """Return the next chunk of each of a command's streams, and whether they are the last."""
    call = node_calls.Output(sandbox=node.sandbox, id=id, stdout=stdout, stderr=stderr, wait=wait)
    spans, body = await node.call(call, node_calls.Spans)
    out = Output("stdout", spans.stdout.offset, bytes(body[: spans.stdout.length]))
    err = Output("stderr", spans.stderr.offset, bytes(body[spans.stdout.length :]))
    return (out, err), spans.last


def prepare(
    sandbox: str, command: Command, options: Mapping[str, Any], **fixed: Any
) -> tuple[node_calls.Run, bytes | None, dict[str, bytes]]:
    """Return a command's call, stdin and files. An option that is `None` has its default."""
    given = {name: value for name, value in options.items() if value is not None}
    stdin = as_bytes(given.pop("stdin")) if "stdin" in given else None
    if fixed.get("background") and not given.get("lossless"):
        given.setdefault("max_output", BACKGROUND_OUTPUT_BYTES)
    if "cwd" in given:
        given["cwd"] = escape(os.fsdecode(given["cwd"]))
    files = contents(given.pop("files", {}))
    if isinstance(given.get("outputs"), str):
        raise InvalidRequest("`outputs` takes a list of paths, and not one string")
    if "outputs" in given:
        given["outputs"] = tuple(escape(os.fsdecode(path)) for path in given["outputs"])
    if isinstance(given.get("preload"), str):
        raise InvalidRequest("`preload` takes a list of modules, and not one string")
    for name in given.keys() & {"env", "labels"}:
        given[name] = dict(given[name])
    if isinstance(command, str):
        given["command"] = escape(command)
    else:
        given["command"] = tuple(escape(os.fsdecode(word)) for word in command)
    return node_calls.Run(sandbox=sandbox, **given, **fixed), stdin, files


def contents(files: Mapping[Any, Any]) -> dict[str, bytes]:
    try:
        return {escape(os.fsdecode(path)): as_bytes(content) for path, content in files.items()}
    except (AttributeError, TypeError) as error:
        raise InvalidRequest(f"`files` maps each path to its bytes or text: {error}") from None


async def find_process(node: NodeClient, id: str, *, latest: bool = True) -> AsyncProcess:
    state = await node.step_state(id)
    if latest and state.latest_run is not None:
        state = await node.step_state(state.latest_run)
    return AsyncProcess(node, state)


async def launch(
    node: NodeClient, command: Command, options: Mapping[str, Any], **fixed: Any
) -> AsyncProcess:
    """Start a command, and return a handle on it."""
    call, stdin, files = prepare(node.sandbox, command, options, **fixed)
    state = await (node.begin_with_files(call, stdin, files) if files else node.begin(call, stdin))
    if state.result is not None and state.result.problem is not None:
        raise state.result.problem.exception()
    return AsyncProcess(node, state)


class Process(SyncWrapper[AsyncProcess]):
    """A handle on a command in a sandbox.

    The command outlives the handle. Any client can get another with `sandbox.process(id)`.
    """

    @property
    def id(self) -> str:
        return self._inner.id

    @property
    def step(self) -> int:
        return self._inner.step

    def output(self, stdout: int = 0, stderr: int = 0) -> Iterator[Output]:
        """Yield chunks of stdout and stderr from these offsets, until the process has ended."""
        return self._portal.iterate(self._inner.output(stdout, stderr))

    def stream(self, offset: int = 0, source: Stream = "stdout") -> Iterator[bytes]:
        """Yield one stream's bytes from `offset`, until the process has ended.

        Raise `OutputDropped` where output was dropped for being past `max_output`.
        """
        return self._portal.iterate(self._inner.stream(offset, source))

    def timed_output(
        self, stdout: int = 0, stderr: int = 0, *, follow: bool = True, hold: bool = False
    ) -> Iterator[TimedOutput]:
        """Like `output`, but in the order in which the chunks were written, and with their times.

        Without `follow`, it ends with what has been written so far. With `hold`, a process that is
        far ahead waits for this reader, for up to 30 s at a time, so that no output is dropped.
        Offsets show what was dropped. If that is a stream's end, its last chunk is empty.
        """
        chunks = self._inner.timed_output(stdout, stderr, follow=follow, hold=hold)
        return self._portal.iterate(chunks)

    output_sizes = blocking(AsyncProcess.output_sizes)
    exit_code = blocking(AsyncProcess.exit_code)
    pid = blocking(AsyncProcess.pid)
    wait = blocking(AsyncProcess.wait)
    poll = blocking(AsyncProcess.poll)
    write = blocking(AsyncProcess.write)
    close_stdin = blocking(AsyncProcess.close_stdin)
    kill = blocking(AsyncProcess.kill)
    signal = blocking(AsyncProcess.signal)
    resize = blocking(AsyncProcess.resize)
