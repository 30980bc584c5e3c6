"""The Docker Engine API's routes. Each kind of resource has a module with its own table of them."""

from aiohttp import web

from dsec import AsyncClient
from dsec_gateways.docker import errors, system
from dsec_gateways.docker.state import CLIENT, JOB

_TABLES = [
    system.routes,
]
_PREFIXES = ("", r"/v{api_version:\d+\.\d+}")


def application(client: AsyncClient, job: str | None) -> web.Application:
    app = web.Application(middlewares=[errors.as_docker_answers])
    app[CLIENT], app[JOB] = client, job
    app.add_routes(
        web.route(route.method, prefix + route.path, route.handler)
        for table in _TABLES
        for route in table
        if isinstance(route, web.RouteDef)
        for prefix in _PREFIXES
    )
    return app
