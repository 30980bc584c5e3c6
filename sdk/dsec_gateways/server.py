"""What every gateway needs: a listener, and the token that its callers must present."""

import re
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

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


@asynccontextmanager
async def serving(application: web.Application, host: str, port: int) -> AsyncIterator[str]:
    """Serve HTTP, and yield the origin, such as `http://127.0.0.1:8080`. Port 0 is any free port.

    A caller that hangs up cancels its handler, and so its command.
    """
    family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise Unavailable(
            f"cannot listen on {name}:{port}: {cause}. Try another --host or --port."
        ) from None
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
            yield f"http://{name}:{listener.getsockname()[1]}"
        finally:
            await runner.cleanup()
