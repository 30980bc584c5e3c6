"""Declares routes. Each kind checks its credential, and answers a failure in its own form."""

import base64
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from dsec_gateways.e2b import connect, messages
from dsec_gateways.e2b.accounts import Account
from dsec_gateways.e2b.credentials import matches
from dsec_gateways.e2b.errors import Code, Failure, failure_of, sandbox_failure_of
from dsec_gateways.e2b.sandboxes import Sandbox
from dsec_gateways.e2b.state import CREDENTIALS, SANDBOXES
from dsec_gateways.server import json_response

M = TypeVar("M")

API_KEY, ACCESS_TOKEN, SANDBOX_ID = "X-API-Key", "X-Access-Token", "E2b-Sandbox-Id"


@dataclass(frozen=True, slots=True)
class Call:
    """A call of envd's API: its sandbox, and the user that it names, if any."""

    request: web.Request
    sandbox: Sandbox
    user: str | None

    async def account(self) -> Account:
        return await self.sandbox.account(self.user)

    async def resolve(self, path: str | None) -> str:
        """Make a path absolute. An empty one is the template's directory, or else the home."""
        path = path or self.sandbox.record.settings.workdir or "~"
        return (await self.account()).resolve(path)


class Routes:
    """A module's routes. `api.py` adds each `table` to the application."""

    def __init__(self) -> None:
        self.table = web.RouteTableDef()

    def rest(self, method: str, path: str) -> Callable[[Handler], Handler]:
        """A route of the REST API, which needs the API key."""

        def register(handler: Handler) -> Handler:
            self._add(method, path, functools.partial(answer_rest, handler))
            return handler

        return register

    def plain(self, method: str, path: str) -> Callable[[Handler], Handler]:
        """A route outside of Connect that checks a token or a signature by itself."""

        def register(handler: Handler) -> Handler:
            self._add(method, path, functools.partial(answer_plain, handler))
            return handler

        return register

    def unary(
        self, name: str, kind: type[M]
    ) -> Callable[[Callable[[Call, M], Awaitable[object]]], None]:
        def register(method: Callable[[Call, M], Awaitable[object]]) -> None:
            @self.table.post(f"/{name}")
            async def handle(request: web.Request) -> web.StreamResponse:
                async def answer() -> object:
                    return await method(await _call(request), await messages.body(request, kind))

                return await connect.unary(request, answer)

        return register

    def server_stream(
        self, name: str, kind: type[M]
    ) -> Callable[[Callable[[Call, M, connect.Send], Awaitable[None]]], None]:
        def register(method: Callable[[Call, M, connect.Send], Awaitable[None]]) -> None:
            async def answer(request: web.Request, send: connect.Send) -> None:
                call = await _call(request)
                await method(call, await connect.only_message(request.content, kind), send)

            self._add_stream(name, answer)

        return register

    def client_stream(
        self, name: str, kind: type[M]
    ) -> Callable[[Callable[[Call, AsyncIterator[M]], Awaitable[object]]], None]:
        def register(method: Callable[[Call, AsyncIterator[M]], Awaitable[object]]) -> None:
            async def answer(request: web.Request, send: connect.Send) -> None:
                call = await _call(request)
                await send(await method(call, connect.messages(request.content, kind)))

            self._add_stream(name, answer)

        return register

    def _add(self, method: str, path: str, handler: Handler) -> None:
        self.table.route(method, path, **{"allow_head": False} if method == "GET" else {})(handler)

    def _add_stream(
        self, name: str, answer: Callable[[web.Request, connect.Send], Awaitable[None]]
    ) -> None:
        @self.table.post(f"/{name}")
        async def handle(request: web.Request) -> web.StreamResponse:
            return await connect.streaming(request, functools.partial(answer, request))


async def answer_rest(handler: Handler, request: web.Request) -> web.StreamResponse:
    try:
        if not matches(request.headers.get(API_KEY), request.app[CREDENTIALS].api_key):
            raise Failure(Code.UNAUTHENTICATED, "use the E2B_API_KEY that `dsec gateway` printed")
        return await handler(request)
    except Exception as error:
        failure = failure_of(error)
        is_absent = failure.code in (Code.GONE, Code.LOST)
        return _error(failure, 404 if is_absent else failure.code.status)


async def answer_plain(handler: Handler, request: web.Request) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        failure = sandbox_failure_of(error)
        return _error(failure, failure.code.status)


async def authorized_sandbox(request: web.Request, *, fresh: bool = False) -> Sandbox:
    """The running sandbox that the request's headers name, if they also have its token."""
    id = request.headers.get(SANDBOX_ID, "")
    if not matches(request.headers.get(ACCESS_TOKEN), request.app[CREDENTIALS].access_token(id)):
        raise Failure(Code.UNAUTHENTICATED, f"{ACCESS_TOKEN} is not that of the {SANDBOX_ID}")
    return await request.app[SANDBOXES].running(id, fresh=fresh)


async def _call(request: web.Request) -> Call:
    """The user is named as in HTTP's basic authentication."""
    sandbox = await authorized_sandbox(request)
    scheme, _, login = request.headers.get("Authorization", "").partition(" ")
    try:
        user = base64.b64decode(login).decode().partition(":")[0] if scheme == "Basic" else None
    except ValueError:
        raise Failure(Code.UNAUTHENTICATED, "the Authorization header is malformed") from None
    return Call(request, sandbox, user or None)


def _error(failure: Failure, status: int) -> web.Response:
    return json_response({"code": status, "message": str(failure)}, status)
