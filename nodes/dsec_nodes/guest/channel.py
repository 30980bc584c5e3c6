"""Matches requests to replies on one stream to an init, which may be hostile."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, cast

from dsec_nodes.guest.errors import InitClosed, InitError, InitFull, InitViolation
from dsec_nodes.guest.wire import HEADER, Op

STALL_SECONDS = 30.0
"""How late a reply may be, past the wait that its request allowed."""
MAX_IN_FLIGHT = 4096


class _Pending(NamedTuple):
    reply: asyncio.Future[tuple[int, bytes]]
    max_size: int
    stall: asyncio.TimerHandle


class Channel(asyncio.Protocol):
    """One stream to an init. While idle it has no task, no timer and no buffer."""

    __slots__ = ("_buffer", "_last_id", "_passing", "_pending", "_transport", "error", "on_close")

    def __init__(self) -> None:
        self.error: InitError | None = None
        self.on_close: Callable[[InitError], None] | None = None
        self._buffer = bytearray()
        self._last_id = 0
        self._passing: int | None = None
        self._pending: dict[int, _Pending] = {}

    @property
    def idle(self) -> bool:
        """Whether the stream is open, and between two requests."""
        return not (self.error or self._pending or self._buffer)

    def request(
        self, op: Op, body: bytes, max_size: int, wait: float
    ) -> asyncio.Future[tuple[int, bytes]]:
        """Send at once. The future gives the reply's status and body, and may be cancelled."""
        if self.error is not None:
            raise type(self.error)(*self.error.args)
        if len(self._pending) >= MAX_IN_FLIGHT:
            raise InitFull(f"{MAX_IN_FLIGHT} requests are already waiting on this sandbox")
        loop = asyncio.get_running_loop()
        self._last_id = (self._last_id + 1) & 0xFFFFFFFF
        stall = loop.call_later(wait + STALL_SECONDS, self._stalled, op)
        pending = self._pending[self._last_id] = _Pending(loop.create_future(), max_size, stall)
        frame = HEADER.pack(len(body), self._last_id, op) + body
        self._transport.write(frame if self._passing is None else frame[self._send_fd(frame) :])
        return pending.reply

    def pass_with_next(self, fd: int) -> None:
        """Send a descriptor with the next request, which no unsent one may be ahead of."""
        assert not self._transport.get_write_buffer_size()
        self._passing = fd

    async def drain(self) -> None:
        """Wait until all requests have been sent. An init that does not read them is stalled."""
        while self._transport.get_write_buffer_size():  # noqa: ASYNC110  # asyncio has no event
            await asyncio.sleep(0.001)

    def _send_fd(self, frame: bytes) -> int:
        """Send the descriptor with the frame's first bytes, and return how many those were."""
        assert self._passing is not None
        fds, self._passing = [self._passing], None
        own = self._transport.get_extra_info("socket").fileno()
        with suppress(OSError), socket.socket(fileno=os.dup(own)) as stream:
            return socket.send_fds(stream, [frame], fds)
        return 0  # the init has gone, as the transport will find, or the spawn will fail

    def fail(self, error: InitError) -> None:
        """End the connection, and give `error` to all who wait now or ask later."""
        if self.error is not None:
            return
        self.error = error
        self._transport.abort()
        self._buffer.clear()
        for pending in self._pending.values():
            pending.stall.cancel()
            if not pending.reply.done():
                pending.reply.set_exception(type(error)(*error.args))
        self._pending.clear()
        if self.on_close is not None:
            self.on_close(error)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.fail(InitClosed(f"the connection to the sandbox's init ended: {exc or 'EOF'}"))

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= HEADER.size:
            size, request_id, status = HEADER.unpack_from(buffer)
            pending = self._pending.get(request_id)
            # Checked on the header alone, so that nothing unrequested is ever buffered.
            if pending is None or size > pending.max_size:
                self.fail(InitViolation(f"the init sent {size} bytes that no request asked for"))
                return
            end = HEADER.size + size
            if len(buffer) < end:
                return
            del self._pending[request_id]
            pending.stall.cancel()
            if not pending.reply.done():
                pending.reply.set_result((status, bytes(memoryview(buffer)[HEADER.size : end])))
            del buffer[:end]

    def _stalled(self, op: Op) -> None:
        self.fail(InitViolation(f"the init's answer to {op.name} is {STALL_SECONDS:g} s late"))
