"""The calls that a node makes on an init."""

import asyncio
import math
import os
import signal as signals
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Self, TypeVar

from dsec_nodes.guest import wire
from dsec_nodes.guest.channel import Channel
from dsec_nodes.guest.errors import (
    BadProgram,
    InitClosed,
    InitError,
    InitFull,
    InitViolation,
    NoShell,
    ShellBusy,
    UnknownHandle,
)
from dsec_nodes.guest.process import Program, Progress, StdinState, Terminal, Times
from dsec_nodes.guest.reconnecting import ReconnectingChannel
from dsec_nodes.guest.refusals import Refusal
from dsec_nodes.guest.wire import MAX_FEED, MAX_POLL, MAX_WAIT_SECONDS, Op, Status

T = TypeVar("T")

_KILL_ORPHANS_DELAYS = (0.001, 0.002, 0.005, 0.01, 0.02, *[0.05] * 600)

_REFUSALS: dict[int, tuple[type[InitError], str]] = {
    Status.UNKNOWN_HANDLE: (UnknownHandle, "the sandbox holds no such process"),
    Status.FULL: (InitFull, "the sandbox holds all the processes or output that it can"),
    Status.INVALID: (BadProgram, "the stdin offset leaves a gap, or the process has no terminal"),
    Status.SHELL_BUSY: (ShellBusy, "the shell is still running a command; wait for it or kill it"),
    Status.NO_SHELL: (NoShell, "the shell has ended"),
}


class InitClient:
    """A connection to one sandbox's init.

    A process is named by a handle, a 64-bit number that the caller picks. The init holds it and
    its output until `release`, across connections. Calls may overlap and may be cancelled, and all
    but `signal` and `refusals` are safe to repeat. A `wait` is in seconds, and is cut to
    `MAX_WAIT_SECONDS`.
    """

    __slots__ = ("_channel",)

    def __init__(self, channel: Channel | ReconnectingChannel) -> None:
        self._channel = channel

    @classmethod
    async def attach(cls, stream: socket.socket) -> Self:
        """Take over `stream` and send `HELLO` to the init, which drops any earlier connection."""
        loop = asyncio.get_running_loop()
        _, channel = await loop.create_unix_connection(Channel, sock=stream)
        init = cls(channel)
        try:
            await init._request(Op.HELLO, b"", wire.decode_hello, wire.HELLO.size)
        except BaseException:
            init.close()
            raise
        init.check_open()
        return init

    @classmethod
    def absent(cls) -> Self:
        """For a sandbox that has no init of its own: it is closed from the start."""
        channel = Channel()
        channel.error = InitClosed("the sandbox has no init")
        return cls(channel)

    @property
    def closed(self) -> bool:
        return self._channel.error is not None

    @property
    def idle(self) -> bool:
        """Whether another init could take over the stream: every request has had its reply."""
        return isinstance(self._channel, Channel) and self._channel.idle

    def check_open(self) -> None:
        if (error := self._channel.error) is not None:
            raise type(error)(*error.args)

    def watch(self, on_close: Callable[[InitError], None]) -> None:
        """Have `on_close` called once if the connection ends from now on, other than by `close`."""
        self._channel.on_close = on_close

    def close(self) -> None:
        """Disconnect. Processes keep running."""
        self._channel.on_close = None
        self._channel.fail(InitClosed("the connection to the sandbox's init was closed"))

    async def spawn(
        self,
        handle: int,
        program: Program,
        *,
        stdin: bytes = b"",
        wait: float = 0,
        limit: int = MAX_POLL,
    ) -> Progress:
        """Start `program` unless `handle` is held, then poll from offset 0 with `until_end`.

        `stdin`, of at most `MAX_FEED` bytes, is all of the input, or with `program.open_stdin` its
        start. A bad user or directory shows in `exit.failure`.
        """
        limit = min(limit, MAX_POLL)
        new_option = _option_that_older_inits_lack(program)
        if new_option and program.backstop is None:  # they would ignore its flag in a plain SPAWN
            program = replace(program, backstop=program.timeout or math.inf)
        body = wire.encode_spawn(handle, program, stdin, limit, wait)
        if program.executable is not None:
            assert isinstance(self._channel, Channel), "no descriptor can enter a machine"
            self._channel.pass_with_next(program.executable)
        if wire.spawn_op(program) is Op.SPAWN_TIMED:
            with suppress(BadProgram):  # an older init, which can only keep the timeout itself
                return await self._request_progress(Op.SPAWN_TIMED, body, 0, 0, limit, wait)
            if new_option:
                raise BadProgram(
                    f"`{new_option}` needs a newer init than this sandbox has; create a new "
                    "sandbox, and in a disk image of your own, install dsec's agent again"
                )
            program = replace(program, backstop=None)
            body = wire.encode_spawn(handle, program, stdin, limit, wait)
        return await self._request_progress(wire.spawn_op(program), body, 0, 0, limit, wait)

    async def poll(
        self,
        handle: int,
        stdout_offset: int = 0,
        stderr_offset: int = 0,
        *,
        wait: float = 0,
        until_end: bool = False,
        limit: int = MAX_POLL,
    ) -> Progress:
        """Read up to `limit` bytes of each stream, once there are some or the process has ended.

        With `until_end`, only the end or a full `lossless` window cuts the wait short. For a
        `lossless` process, the offsets let the init forget all that is before them, and the end of
        a stream wakes one poll.
        """
        _check_offsets(stdout_offset, stderr_offset)
        limit = min(limit, MAX_POLL)
        offsets = (stdout_offset, stderr_offset)
        body = wire.POLL.pack(handle, *offsets, limit, wire.wait_ms(wait), until_end)
        return await self._request_progress(Op.POLL, body, *offsets, limit, wait)

    async def follow(
        self, handle: int, stdout_offset: int = 0, stderr_offset: int = 0
    ) -> AsyncIterator[Progress]:
        """Poll from these offsets until the process is `done`."""
        while True:
            progress = await self.poll(handle, stdout_offset, stderr_offset, wait=MAX_WAIT_SECONDS)
            yield progress
            if progress.done:
                return
            stdout_offset, stderr_offset = progress.stdout.end, progress.stderr.end

    async def feed(
        self, handle: int, offset: int, data: bytes, *, close: bool = False, wait: float = 0
    ) -> StdinState:
        """Offer the stdin that starts at `offset`; `close` takes effect once all of it is taken.

        The init skips what it already has, takes up to `MAX_FEED` bytes if it has room, and
        answers when it has room for as much again. Continue from the offset that comes back.
        """
        _check_offsets(offset)
        head = wire.FEED.pack(handle, offset, wire.wait_ms(wait), close and len(data) <= MAX_FEED)
        body = head + data[:MAX_FEED]
        return await self._request(
            Op.FEED, body, wire.decode_stdin_state, wire.STDIN_STATE.size, wait
        )

    async def feed_all(
        self, handle: int, offset: int, data: bytes, *, close: bool = False
    ) -> StdinState:
        """Feed until all of `data` is taken, or the process stops reading or ends."""
        taken = 0
        while True:
            piece = data[taken : taken + MAX_FEED]
            final = close and taken + len(piece) == len(data)
            fed = await self.feed(handle, offset + taken, piece, close=final, wait=MAX_WAIT_SECONDS)
            taken = min(max(fed.offset - offset, taken), len(data))
            if fed.closed or (taken == len(data) and not close):
                return fed

    async def signal(self, handle: int, number: int) -> None:
        """Send a signal to the process's group, if it still runs."""
        if not 0 < number < signals.NSIG:
            raise BadProgram(f"there is no signal {number}")
        await self._request(Op.SIGNAL, wire.SIGNAL.pack(handle, number), bytes)

    async def kill(self, handle: int) -> None:
        """Begin to end a running process and its whole tree. `poll` tells when all are gone."""
        await self._request(Op.KILL, wire.HANDLE.pack(handle), bytes)

    async def expire(self, handle: int, limit: float) -> Times | None:
        """As `kill`, if the process has run for `limit` seconds. It then ends as timed out.

        Gives `None` if the init is too old for this.
        """
        with suppress(BadProgram):
            body = wire.encode_expire(handle, limit)
            return await self._request(Op.EXPIRE, body, wire.decode_times, wire.TIMES.size)
        return None

    async def kill_orphans(self, handle: int) -> None:
        """End what a process left behind when it ended, even if it has been released since.

        Returns once that is gone, or after 30 s: what is left by then has been sent SIGKILL.
        """
        for pause in _KILL_ORPHANS_DELAYS:
            if not await self._request(Op.SWEEP, wire.HANDLE.pack(handle), any, 1):
                return
            await asyncio.sleep(pause)

    async def cgroup_of(self, handle: int) -> str:
        """The cgroup of a process and of all that it started, such as `work/0`. Empty if none."""
        body = wire.HANDLE.pack(handle)
        return os.fsdecode(await self._request(Op.CGROUP, body, bytes, wire.MAX_CGROUP_PATH))

    async def resize(self, handle: int, rows: int, columns: int) -> None:
        wire.check_terminal_size((rows, columns))
        await self._request(Op.RESIZE, wire.RESIZE.pack(handle, rows, columns), bytes)

    async def terminal(self, handle: int) -> Terminal | None:
        """Its terminal's state, unless the process is gone or has none, or the init is old."""
        with suppress(BadProgram, UnknownHandle):
            body = wire.HANDLE.pack(handle)
            return await self._request(Op.TERMINAL, body, wire.decode_terminal, wire.TERMINAL.size)
        return None

    async def marks(
        self, handle: int, stdout_offset: int = 0, stderr_offset: int = 0, *, hold: float = 0
    ) -> bytes:
        """When its output from these offsets on was written, as `MARK`s. An old init has none.

        For `hold` seconds, the process then waits for its reader where output would be dropped.
        """
        with suppress(BadProgram):
            body = wire.MARKS_QUERY.pack(handle, stdout_offset, stderr_offset, wire.wait_ms(hold))
            return await self._request(Op.MARKS, body, bytes, (wire.MAX_MARKS + 1) * wire.MARK.size)
        return b""

    async def pid(self, handle: int) -> int | None:
        """Its id inside the sandbox, unless the process is gone or the init is old."""
        with suppress(BadProgram, UnknownHandle):
            reply = await self._request(Op.PID, wire.HANDLE.pack(handle), bytes, wire.PID.size)
            return int.from_bytes(reply, "little") or None
        return None

    async def release(self, handle: int) -> None:
        """Forget a process, if it is held. One that still runs is killed; orphans live on."""
        await self._request(Op.RELEASE, wire.HANDLE.pack(handle), bytes)

    async def handles(self) -> list[int]:
        """List the held processes, oldest first, persistent shells included."""
        max_size = wire.MAX_PROCESSES * wire.HANDLE.size
        return await self._request(Op.LIST, b"", wire.decode_handles, max_size)

    async def refusals(self) -> list[Refusal]:
        """Fetch and reset the counts of suspicious system calls that the init refused."""
        max_size = wire.MAX_REFUSALS * wire.REFUSAL.size
        return await self._request(Op.REFUSALS, b"", wire.decode_refusals, max_size)

    async def hold_network_file(
        self, index: int, fd: int | None, server: tuple[str, int], upstream: str
    ) -> int:
        """Have the init keep a private network's file, or drop it. Return the init's descriptor.

        Network n has its table of names at the index 2n, and its namespace at the next. The init
        starts its DNS `server` if it has none yet.
        """
        assert isinstance(self._channel, Channel), "no descriptor can enter a machine"
        addresses = socket.inet_aton(server[0]), socket.inet_aton(upstream)
        body = wire.NAMES.pack(index, fd is not None, server[1], *addresses)
        await self._channel.drain()
        self.check_open()
        if fd is not None:
            self._channel.pass_with_next(fd)
        try:
            return await self._request(Op.NAMES, body, lambda b: int.from_bytes(b, "little"), 4)
        except BadProgram:
            raise BadProgram(
                "the sandbox's init cannot take a network: it is from before an upgrade, or the "
                f"port {server[1]} is in use. Create a new sandbox"
            ) from None

    async def _request_progress(
        self, op: Op, body: bytes, stdout_offset: int, stderr_offset: int, limit: int, wait: float
    ) -> Progress:
        def decode(reply: bytes) -> Progress:
            return wire.decode_progress(reply, stdout_offset, stderr_offset, limit)

        return await self._request(op, body, decode, wire.PROGRESS_OVERHEAD + 2 * limit, wait)

    async def _request(
        self, op: Op, body: bytes, decode: Callable[[bytes], T], max_size: int = 0, wait: float = 0
    ) -> T:
        status, reply = await self._channel.request(op, body, max_size, wire.wait_ms(wait) / 1000)
        if status in _REFUSALS:
            refusal, message = _REFUSALS[status]
            raise refusal(message)
        try:
            if status != Status.OK:
                raise InitViolation(f"the init answered {op.name} with unknown status {status}")
            return decode(reply)
        except InitViolation as violation:
            self._channel.fail(violation)
            raise


def _option_that_older_inits_lack(program: Program) -> str | None:
    """The user's name for one, if the program has any."""
    options = {
        "cpu_timeout": program.count_cpu,
        "merge_output": program.merge_output,
        "timeout_kills": program.timeout_kills != "tree",
    }
    return next((name for name, is_given in options.items() if is_given), None)


def _check_offsets(*offsets: int) -> None:
    for offset in offsets:
        if not 0 <= offset < 1 << 63:
            raise BadProgram(f"{offset} is not an offset in a stream")
