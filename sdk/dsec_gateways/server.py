"""What every gateway needs: a listener, and the token that its callers must present."""

import asyncio
import errno
import hmac
import logging
import re
import secrets
import socket
import struct
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from dsec import InvalidRequest, Unavailable

T = TypeVar("T")

BACKLOG = 4096
"""A trainer connects once for each test case, and in bursts."""
SHUTDOWN_SECONDS = 2.0

_TOKEN = re.compile(r"[A-Za-z0-9_-]{16,256}")

_log = logging.getLogger(__name__)
# aiohttp logs the line of a request that it cannot parse, and that may hold a secret.
_log.addFilter(lambda it: not (it.exc_info and isinstance(it.exc_info[1], HttpProcessingError)))


class Token:
    """The secret that callers present. Other users, and web pages, can reach even loopback."""

    def __init__(self, text: str | None = None) -> None:
        self.text = text or secrets.token_hex(16)
        if not _TOKEN.fullmatch(self.text):
            raise InvalidRequest(
                "a gateway's token must be 16 to 256 letters, digits, `_` or `-`; "
                "`openssl rand -hex 16` makes one"
            )

    def derive(self, purpose: str) -> str:
        """Return a secret for one purpose, from which the token cannot be told."""
        message = purpose.encode(errors="surrogateescape")
        return hmac.digest(self.text.encode(), message, "sha256").hex()[:40]

    def matches(self, given: str) -> bool:
        return given.isascii() and secrets.compare_digest(given, self.text)


class Tasks:
    """A gateway's background tasks. Unlike in a `TaskGroup`, one's failure ends no other."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._running.add(task := asyncio.create_task(work))
        task.add_done_callback(self._running.discard)
        return task

    async def finish(self, work: Coroutine[Any, Any, T]) -> T:
        """Await work that goes on if its client hangs up."""
        return await asyncio.shield(self.start(work))

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)


def break_off(request: web.Request) -> None:
    """Reset the connection, so that the caller cannot take an answer's start for all of it."""
    if (transport := request.transport) and not transport.is_closing():
        no_linger = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, no_linger
        )
        transport.abort()


def json_response(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


def listen(host: str, port: int) -> socket.socket:
    """Listen on a TCP port. Port 0 is any free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise Unavailable(
            f"cannot listen on port {port} of {host}: {cause}. Try another --host or --port."
        ) from None


@asynccontextmanager
async def serving(application: web.Application, listener: socket.socket) -> AsyncIterator[str]:
    """Serve HTTP on a TCP listener, and yield the origin, such as `http://127.0.0.1:8080`."""
    host, port = listener.getsockname()[:2]
    async with _serving(application, listener):
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@asynccontextmanager
async def serving_privately(application: web.Application, path: Path) -> AsyncIterator[str]:
    """Serve HTTP on a Unix socket that only this user may use, and yield its `unix://` URL."""
    with _private_socket(path) as listener:
        async with _serving(application, listener):
            yield f"unix://{Path.cwd() / path}"


@contextmanager
def _private_socket(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            _remove_if_abandoned(path)
            listener.bind(str(path))
        except OSError as error:
            cause = error.strerror or error
            raise Unavailable(f"cannot listen on {path}: {cause}. Try another --socket.") from None
        try:
            path.chmod(0o600)  # nobody can connect before it listens
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _remove_if_abandoned(path: Path) -> None:
    """Remove the socket that a killed gateway left."""
    with socket.socket(socket.AF_UNIX) as probe:
        if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
            path.unlink()


@asynccontextmanager
async def _serving(application: web.Application, listener: socket.socket) -> AsyncIterator[None]:
    """A caller that hangs up cancels its handler."""
    runner = web.AppRunner(
        application,
        handler_cancellation=True,
        logger=_log,
        access_log=None,  # it would hold the token
        auto_decompress=False,
        shutdown_timeout=SHUTDOWN_SECONDS,
    )
    with listener:
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=BACKLOG).start()
            yield
        finally:
            await runner.cleanup()
