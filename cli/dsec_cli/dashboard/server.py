"""The dashboard's web server. Anyone with its link can read all that the project can.

The token is in the path and not in a cookie: a browser sends a host's cookies to each of its
ports, and `dsec forward` puts sandboxes' own servers on this host.
"""

import asyncio
import re
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from dsec_cli.dashboard.panels import PANELS, query
from dsec_cli.dashboard.panels.view import View
from dsec_cli.dashboard.source import ResultCache, Source
from dsec_events.api import wire
from dsec_events.api.control_calls import Sql
from dsec_events.model.errors import Error, InvalidRequest, NotFound, Unavailable

HOST = "127.0.0.1"
REQUEST_BYTES = 1 << 20
ANSWER_SECONDS = 8.0
"""After this long, the page is told that its panel is late. The query keeps running."""

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]+)?")  # any port: ssh may forward another
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@asynccontextmanager
async def serving(source: Source, port: int = 0) -> AsyncIterator[str]:
    """Serve on loopback, and yield the link. Port 0 means any free port."""
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise Unavailable(f"cannot listen on {HOST}:{port}: {cause}. Try another --port.") from None
    site = _Site(source)
    # A page that drops its request cancels the handler, and that ends the reader's query.
    runner = web.AppRunner(
        site.application(), handler_cancellation=True, access_log=None, shutdown_timeout=0.1
    )
    with listener:
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            yield f"http://{HOST}:{listener.getsockname()[1]}/{site.token}/"
        finally:
            await runner.cleanup()


class _Site:
    def __init__(self, source: Source) -> None:
        self.token = secrets.token_hex(16)
        self._source = source
        self._cache = ResultCache()
        self._files = {
            path.relative_to(_STATIC).as_posix(): (path.read_bytes(), _TYPES[path.suffix])
            for path in _STATIC.rglob("*")
            if path.suffix in _TYPES
        }

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=REQUEST_BYTES)
        app.on_response_prepare.append(_add_security_headers)
        app.router.add_get("/{token}", self._add_slash)
        app.router.add_post("/{token}/api/sql", self._sql)
        app.router.add_get("/{token}/api/{panel}", self._panel)
        app.router.add_get("/{token}/{file:.*}", self._file)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "")
        if not _LOOPBACK.fullmatch(host):
            raise web.HTTPForbidden(text=f"The dashboard answers at {HOST} and localhost only.")
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            raise web.HTTPForbidden(text="The dashboard answers its own page only.")
        given = request.path.removeprefix("/").partition("/")[0]
        if not (given.isascii() and secrets.compare_digest(given, self.token)):
            raise web.HTTPForbidden(
                text="Open the link that `dsec dashboard` printed. Each start makes a new one."
            )
        try:
            return await handler(request)
        except Error as error:
            # As on the bus, an error is a normal reply: a typo in a query is not an HTTP failure.
            return _json({"error": error.problem()})

    async def _add_slash(self, _: web.Request) -> web.Response:
        raise web.HTTPFound(f"/{self.token}/")

    async def _file(self, request: web.Request) -> web.Response:
        found = self._files.get(request.match_info["file"] or "index.html")
        if found is None:
            raise web.HTTPNotFound
        return web.Response(body=found[0], content_type=found[1], charset="utf-8")

    async def _panel(self, request: web.Request) -> web.Response:
        name = request.match_info["panel"]
        if name not in PANELS:
            raise NotFound(f"there is no panel {name!r}. There are: {', '.join(PANELS)}")
        try:
            view = msgspec.convert(dict(request.query), View, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"this address is not one of the dashboard's: {error}") from None
        compute = partial(PANELS[name], self._source, view)
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                await self._source.connect()  # the cache may hold a call that still waits for it
                return _json({"data": await self._cache.get((name, view), compute)})
        except TimeoutError:
            raise Unavailable(
                f"no answer in {ANSWER_SECONDS:g} s: the cluster is busy or down. Still trying."
            ) from None

    async def _sql(self, request: web.Request) -> web.Response:
        call = wire.decode_call(await request.read(), Sql)
        return _json({"data": await query.result(self._source, call)})


async def _add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _json(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")
