"""The Docker Engine API's routes. Each kind of resource has a module with its own table of them."""

import logging
from collections.abc import AsyncIterator

from aiohttp import web

import dsec
from dsec_gateways.docker import (
    archives,
    attach,
    binds,
    builds,
    errors,
    events,
    execs,
    image_imports,
    images,
    inspection,
    lifecycle,
    logs,
    networks,
    system,
    usage,
    volumes,
)
from dsec_gateways.docker.attachments import Attachments
from dsec_gateways.docker.containers import CONTAINERS, Containers
from dsec_gateways.docker.events import EVENTS, Events
from dsec_gateways.docker.extensions import EXTENSIONS, Extension
from dsec_gateways.docker.ports import Ports
from dsec_gateways.docker.runtime import RUNTIME, Runtime
from dsec_gateways.docker.state import CLIENT, JOB
from dsec_gateways.docker.volume_mounts import VolumeMounts

log = logging.getLogger(__name__)

_TABLES = [
    system.routes,
    events.routes,
    inspection.routes,
    lifecycle.routes,
    usage.routes,
    images.routes,
    image_imports.routes,
    builds.routes,
    networks.routes,
    volumes.routes,
    execs.routes,
    attach.routes,
    logs.routes,
    archives.routes,
]
_EXTENSIONS: list[type[Extension]] = [
    Attachments,
    VolumeMounts,
    Ports,
    execs.Execs,
    binds.Binds,  # last, as it needs to know all other mounts
]
_PREFIXES = ("", f"/v{system.API_VERSION}", r"/v{api_version:\d+\.\d+}")
"""The router looks up the usual version by its text, where it tries every pattern in turn."""


def application(client: dsec.AsyncClient, job: str | None) -> web.Application:
    app = web.Application(middlewares=[errors.as_docker_answers])
    app[CLIENT], app[JOB] = client, job
    app[EVENTS], app[RUNTIME] = Events(), Runtime(app)
    app[CONTAINERS] = Containers(client, job, app[EVENTS], app[RUNTIME].adopt)
    app[EXTENSIONS] = [kind() for kind in _EXTENSIONS]
    app.cleanup_ctx.append(_running)
    app.add_routes(
        web.route(route.method, prefix + route.path, route.handler)
        for table in _TABLES
        for route in table
        if isinstance(route, web.RouteDef)
        for prefix in _PREFIXES
    )
    return app


async def _running(app: web.Application) -> AsyncIterator[None]:
    app[RUNTIME].spawn(_load(app))
    yield
    await app[RUNTIME].close()


async def _load(app: web.Application) -> None:
    """Ports and `AutoRemove` must not wait for a first request, which tries again."""
    try:
        await app[CONTAINERS].load()
    except dsec.Unauthorized:  # a job's credential, which can still serve the other APIs
        pass
    except dsec.Error as error:
        log.warning("could not look for Docker's containers: %s", error)
