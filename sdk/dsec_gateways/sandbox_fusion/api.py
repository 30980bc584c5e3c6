"""SandboxFusion's routes, and which HTTP answer each failure gets.

verl's client decides most of this. It takes only a URL, so the token is in the path. It retries a
504, and scores any other error, or a long silence, as a failed test.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import HttpVersion11, web
from aiohttp.typedefs import Handler

import dsec
from dsec_gateways.sandbox_fusion.messages import RunCode, RunCodeResponse, parse
from dsec_gateways.sandbox_fusion.runner import CannotRun, Runner
from dsec_gateways.server import Token, json_response

MAX_BODY_BYTES = 64 << 20
MAX_HELD_BYTES = 1 << 30
"""The limit on the bodies of all requests under way."""
CLIENT_GRACE_SECONDS = 10.0
"""verl gives up after a silence of a request's two timeouts and this much."""
MAX_INTERIM_RESPONSES = 90
"""Bounds a request's wait. Python's HTTP client skips fewer than 100."""

log = logging.getLogger(__name__)


def application(runner: Runner, token: Token) -> web.Application:
    api = _Api(runner, token)
    app = web.Application(middlewares=[api.guard], client_max_size=MAX_BODY_BYTES)
    app.router.add_post("/{token}/run_code", api.run_code)
    app.router.add_get("/{token}/v1/ping", api.ping)
    app.on_shutdown.append(api.cancel_runs)
    return app


def url(origin: str, token: Token) -> str:
    return f"{origin}/{token.text}/run_code"


class _Api:
    def __init__(self, runner: Runner, token: Token) -> None:
        self._runner = runner
        self._token = token
        self._held_bytes = 0
        self._runs: set[asyncio.Task[RunCodeResponse]] = set()

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Check the token, and turn each failure into SandboxFusion's kind of answer."""
        route = request.match_info
        if route.http_exception is None and route.handler not in (self.run_code, self.ping):
            return await handler(request)  # another API's, on the same listener
        if not self._token.matches(request.path.removeprefix("/").partition("/")[0]):
            return json_response({"detail": "use the whole URL that `dsec gateway` printed"}, 403)
        try:
            return await handler(request)
        except web.HTTPException as error:
            return json_response({"detail": error.text}, error.status)
        except dsec.InvalidRequest as error:
            log.warning("refused a request: %s", error)
            problem = {"type": "value_error", "loc": ["body"], "msg": str(error)}
            return json_response({"detail": [problem]}, 422)
        except CannotRun as error:
            log.warning("could not run a request: %s", error)
            return json_response(RunCodeResponse(status="SandboxError", message=str(error)))
        except Exception as error:  # even a bug of ours is no fault of the code
            log.warning("answered 504: %s", error, exc_info=not isinstance(error, dsec.Error))
            return json_response(RunCodeResponse(status="SandboxError", message=str(error)), 504)

    async def ping(self, _: web.Request) -> web.Response:
        return json_response("pong")

    async def run_code(self, request: web.Request) -> web.Response:
        size = request.content_length
        with self._holding(MAX_BODY_BYTES if size is None else size):
            return json_response(await self._run(request, parse(await request.read())))

    async def cancel_runs(self, _: web.Application) -> None:
        for run in self._runs:
            run.cancel()

    @contextmanager
    def _holding(self, size: int) -> Iterator[None]:
        if size > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, size)
        if self._held_bytes + size > MAX_HELD_BYTES:
            raise dsec.Unavailable(f"the gateway holds {MAX_HELD_BYTES >> 20} MiB of requests")
        self._held_bytes += size
        try:
            yield
        finally:
            self._held_bytes -= size

    async def _run(self, request: web.Request, code: RunCode) -> RunCodeResponse:
        """Run the code, and meanwhile keep the caller from giving up on a queue or an outage.

        HTTP clients skip a `100 Continue`, and it leaves the final status open.
        """
        interval = (code.compile_timeout + code.run_timeout + CLIENT_GRACE_SECONDS) / 2
        self._runs.add(run := asyncio.create_task(self._runner.run(code)))
        try:
            for _ in range(MAX_INTERIM_RESPONSES):
                await asyncio.wait([run], timeout=interval)
                if run.cancelled():
                    raise dsec.Unavailable("the gateway is stopping")
                if run.done():
                    return run.result()
                if request.transport and request.version >= HttpVersion11:
                    request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            raise dsec.Unavailable(
                f"no result in {interval * MAX_INTERIM_RESPONSES:g} s: the cluster is overloaded"
            )
        finally:
            self._runs.remove(run)
            run.cancel()
