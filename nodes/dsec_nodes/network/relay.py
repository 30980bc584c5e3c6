"""Carrying one TCP connection's bytes, a chunk at a time."""

import asyncio
import socket
import struct
from collections.abc import Callable

CHUNK_BYTES = 128 << 10
"""Each way. The next is read only once this one is sent."""


def prepare(end: socket.socket) -> None:
    """Until both ways have ended well, closing resets, so a cut never looks like an end of file.

    That holds when the agent is killed, too.
    """
    end.setblocking(False)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    reset_on_close(end, True)


async def relay(inner: socket.socket, outer: socket.socket, check: Callable[[bytes], None]) -> None:
    """`check` sees each chunk before it leaves, and ends it all by raising `OSError`."""
    try:
        async with asyncio.TaskGroup() as ways:
            ways.create_task(_carry(inner, outer, check))
            ways.create_task(_carry(outer, inner, lambda _: None))
    except* OSError:
        pass  # one side broke off, and the reset tells the other
    else:
        reset_on_close(inner, False)
        reset_on_close(outer, False)


async def _carry(
    source: socket.socket, sink: socket.socket, check: Callable[[bytes], None]
) -> None:
    loop = asyncio.get_running_loop()
    while chunk := await loop.sock_recv(source, CHUNK_BYTES):
        check(chunk)
        await loop.sock_sendall(sink, chunk)
    sink.shutdown(socket.SHUT_WR)


def reset_on_close(end: socket.socket, reset: bool) -> None:
    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
