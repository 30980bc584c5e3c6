"""Takes a connection over from HTTP, for the raw streams of an exec or an attach."""

import asyncio
import logging
import os
import select
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from aiohttp import web

import dsec
from dsec_gateways.docker.framing import DetachKeys, content_type, framed

log = logging.getLogger(__name__)

_INPUT_BYTES = 512 << 10
_HANG_UP_SECONDS = 1.0


class Connection:
    """A hijacked connection. Once its client has gone, what is sent is dropped."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, tty: bool):
        self._reader, self._writer, self._tty = reader, writer, tty

    async def send(self, source: str, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(framed(source, data, tty=self._tty))
            with suppress(OSError):
                await self._writer.drain()

    def fail(self, error: object) -> None:
        """Tell the client that the output is not complete."""
        if not self._writer.is_closing():
            message = f"dsec: {error}\r\n".encode(errors="replace")
            self._writer.write(framed("error", message, tty=self._tty))

    def close(self) -> None:
        """Input that is left unread would make the end of the output an error for the client."""
        if not self._writer.is_closing():
            with _socket_of(self._writer.transport) as stream, suppress(OSError):
                stream.shutdown(socket.SHUT_RD)
                while stream.recv(_INPUT_BYTES, socket.MSG_DONTWAIT):
                    pass
            self._writer.close()

    async def forward_input(
        self,
        process: dsec.AsyncProcess,
        keys: DetachKeys,
        *,
        closes: bool,
        typed: bool,
        on_error: Callable[[dsec.Error], None] = lambda _: None,
    ) -> None:
        """Send the client's input to the process.

        At its end, close the process's stdin if `closes`. Otherwise, or at the keys, detach.
        """
        try:
            while not keys.were_pressed and (data := await self._read()):
                if data := keys.filter(data) if self._tty else data:
                    await process.write(data, typed=typed)
            if closes and not self._tty:
                return await process.close_stdin()
        except dsec.Error as error:
            on_error(error)
            self.fail(error)
            if closes:  # it would take part of its input for the whole, or wait for ever
                with suppress(dsec.Error):
                    await process.kill()
        return self.close()

    async def notice_hang_up(self) -> None:
        """A client that has gone looks like one that has only ended its input."""
        while not self._writer.is_closing():
            poll = select.poll()
            poll.register(self._writer.get_extra_info("socket").fileno(), select.POLLHUP)
            if self._reader.at_eof() and poll.poll(0):
                self._writer.transport.abort()
            await asyncio.sleep(_HANG_UP_SECONDS)

    async def _read(self) -> bytes:
        with suppress(OSError):
            return await self._reader.read(_INPUT_BYTES)
        return b""


class _Protocol(asyncio.StreamReaderProtocol):
    """The server still hears of the connection's end, and then cancels the handler."""

    def __init__(self, reader: asyncio.StreamReader, server: asyncio.BaseProtocol) -> None:
        super().__init__(reader)
        self._server = server

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(None)  # so that input which has arrived can still be read
        self._server.connection_lost(error)


@asynccontextmanager
async def hijacked(request: web.Request, *, tty: bool) -> AsyncIterator[Connection]:
    """Answer the request, and close its connection in the end.

    Raises `ConnectionError` if the client has gone.
    """
    if (transport := request.transport) is None or transport.is_closing():
        raise ConnectionResetError
    _send_head(transport, _head(request, tty))
    reader = asyncio.StreamReader(limit=_INPUT_BYTES)
    transport.set_protocol(protocol := _Protocol(reader, request.protocol))
    protocol.connection_made(transport)
    writer = asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())
    connection = Connection(reader, writer, tty)
    watcher = asyncio.create_task(connection.notice_hang_up())
    try:
        yield connection
    except Exception as error:
        if not isinstance(error, dsec.Error):
            log.exception("%s %s failed", request.method, request.path)
        connection.fail(error)
    finally:
        watcher.cancel()
        connection.close()


def is_typed(request: web.Request, *, tty: bool) -> bool:
    """Whether the input is a person's: the `docker` command takes `-it` only on a terminal."""
    return tty and is_docker_command(request)


def is_docker_command(request: web.Request) -> bool:
    return request.headers.get("User-Agent", "").startswith("Docker-Client/")


def _head(request: web.Request, tty: bool) -> bytes:
    lines = ["HTTP/1.1 200 OK", f"Content-Type: {content_type(tty=True)}"]
    if "Upgrade" in request.headers:
        kind = f"Content-Type: {content_type(tty=tty)}"
        lines = ["HTTP/1.1 101 UPGRADED", kind, "Connection: Upgrade", "Upgrade: tcp"]
    return "\r\n".join([*lines, "", ""]).encode()


def _send_head(transport: asyncio.Transport, head: bytes) -> None:
    """Send the response's head so that no read gets both that and what follows.

    docker-py reads the head through a buffer and the rest from the socket, so it loses what is in
    the buffer. On a Unix socket, a read ends at bytes that came with a descriptor, as unix(7) says.
    The kernel drops the descriptor, as no client asks for it.
    """
    with _socket_of(transport) as stream, open(os.devnull, "rb", buffering=0) as nothing:
        socket.send_fds(stream, [head], [nothing.fileno()])


def _socket_of(transport: asyncio.BaseTransport) -> socket.socket:
    """A copy, as the transport's own allows neither sending nor receiving."""
    return socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno()))
