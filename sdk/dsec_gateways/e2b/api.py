"""Adds E2B's routes to the gateway's listener."""

from collections.abc import AsyncIterator
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp import web
from aiohttp.typedefs import Handler

from dsec import AsyncClient
from dsec_gateways.e2b import (
    filesystem,
    lifecycle,
    listing,
    ports,
    processes,
    state,
    template_routes,
    transfers,
    watchers,
)
from dsec_gateways.e2b.builds import Builds
from dsec_gateways.e2b.credentials import Credentials
from dsec_gateways.e2b.errors import unsupported
from dsec_gateways.e2b.routes import (
    API_KEY,
    SANDBOX_ID,
    answer_plain,
    answer_rest,
    authorized_sandbox,
)
from dsec_gateways.e2b.sandboxes import Sandboxes
from dsec_gateways.e2b.templates import Templates
from dsec_gateways.e2b.uploads import Uploads
from dsec_gateways.server import Tasks, Token

CLIENT_CONNECTIONS = 20_000
"""The SDKs open 200, with 100 streams of HTTP/2 on each. Without TLS, a stream needs its own."""

_MODULES = (lifecycle, listing, template_routes, processes, filesystem, watchers, transfers)


def add_to(app: web.Application, client: AsyncClient, job: str | None, token: Token) -> None:
    folder = TemporaryDirectory(prefix="dsec-e2b-")
    app[state.CLIENT], app[state.JOB] = client, job
    app[state.CREDENTIALS] = credentials = Credentials(token)
    app[state.TASKS] = tasks = Tasks()
    app[state.SANDBOXES] = sandboxes = Sandboxes(client, job, tasks)
    app[state.TEMPLATES] = templates = Templates(client, tasks)
    app[state.UPLOADS] = uploads = Uploads(Path(folder.name))
    app[state.BUILDS] = Builds(client, job, templates, uploads, tasks)

    async def running(_: web.Application) -> AsyncIterator[None]:
        with folder:
            tasks.start(sandboxes.adopt_all(credentials.gateway_id))
            yield
            await tasks.cancel()

    app.cleanup_ctx.append(running)
    app.middlewares.insert(0, _claim)
    for module in _MODULES:
        app.add_routes(module.routes.table)


def variables(origin: str, token: Token) -> dict[str, str]:
    return {
        "E2B_API_URL": origin,
        "E2B_SANDBOX_URL": origin,
        "E2B_API_KEY": Credentials(token).api_key,
        "E2B_MAX_CONNECTIONS": str(CLIENT_CONNECTIONS),
        "E2B_ENVD_RPC_CONNECTIONS": str(CLIENT_CONNECTIONS),
    }


@web.middleware
async def _claim(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Answer the requests that are E2B's but match no route: for ports, and unsupported ones."""
    if ports.is_for_a_port(request):
        return await answer_plain(ports.relay, request)
    if request.match_info.http_exception is not None:
        if SANDBOX_ID in request.headers:
            return await answer_plain(_refuse_in_sandbox, request)
        if API_KEY in request.headers:
            return await answer_rest(_refuse, request)
    return await handler(request)


async def _refuse(request: web.Request) -> web.Response:
    raise unsupported(f"{request.method} {request.path[:200]}")


async def _refuse_in_sandbox(request: web.Request) -> web.Response:
    await authorized_sandbox(request)
    return await _refuse(request)
