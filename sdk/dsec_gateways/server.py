"""What every gateway needs: a listener, and the token that its callers must present."""

import errno
import re
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from aiohttp import web

from dsec import InvalidRequest, Unavailable

BACKLOG = 4096
"""A trainer connects once for each test case, and in bursts."""
SHUTDOWN_SECONDS = 2.0

_TOKEN = re.compile(r"[A-Za-z0-9_-]{16,256}")


class Token:
    """The secret that callers present. Other users, and web pages, can reach even loopback."""

    def __init__(self, text: str | None = None) -> None:
        self.text = text or secrets.token_hex(16)
        if not _TOKEN.fullmatch(self.text):
            raise InvalidRequest(
                "a gateway's token must be 16 to 256 letters, digits, `_` or `-`; "
                "`openssl rand -hex 16` makes one"
            )

    def matches(self, given: str) -> bool:
        return given.isascii() and secrets.compare_digest(given, self.text)


def json_response(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")


@asynccontextmanager
async def serving(application: web.Application, host: str, port: int) -> AsyncIterator[str]:
    """Serve HTTP, and yield the origin, such as `http://127.0.0.1:8080`. Port 0 is any free one."""
    family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise Unavailable(
            f"cannot listen on {name}:{port}: {cause}. Try another --host or --port."
        ) from None
    async with _serving(application, listener):
        yield f"http://{name}:{listener.getsockname()[1]}"


@asynccontextmanager
async def serving_privately(application: web.Application, path: Path | None) -> AsyncIterator[str]:
    """Serve HTTP on a Unix socket that only this user may use, and yield its `unix://` URL.

    Without a path, the socket is in a new temporary folder.
    """
    with ExitStack() as stack:
        path = path or Path(stack.enter_context(TemporaryDirectory(prefix="dsec-")), "docker.sock")
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        try:
            _remove_if_abandoned(path)
            listener.bind(str(path))
        except OSError as error:
            cause = error.strerror or error
            raise Unavailable(f"cannot listen on {path}: {cause}. Try another --socket.") from None
        stack.callback(path.unlink, missing_ok=True)
        path.chmod(0o600)  # nobody can connect before it listens
        async with _serving(application, listener):
            yield f"unix://{path.absolute()}"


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
