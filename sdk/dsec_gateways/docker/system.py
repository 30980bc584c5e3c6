"""What the engine says about itself."""

import time
from collections import Counter
from importlib import metadata

from aiohttp import web

from dsec_gateways.docker.containers import CONTAINERS
from dsec_gateways.docker.parsing import rfc3339
from dsec_gateways.docker.runtime import RUNTIME
from dsec_gateways.docker.state import CLIENT
from dsec_gateways.server import json_response

API_VERSION, MIN_API_VERSION = "1.45", "1.24"
ENGINE_VERSION = "26.1.0+dsec"
"""The release of Docker that has this API. Clients compare it with the least that they need."""

_GO_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}

routes = web.RouteTableDef()


@routes.get("/_ping")
async def ping(_: web.Request) -> web.Response:
    headers = {"Api-Version": API_VERSION, "Builder-Version": "1", "Ostype": "linux"}
    return web.Response(text="OK", headers=headers)


@routes.get("/version")
async def version(request: web.Request) -> web.Response:
    architecture = await _architecture(request.app)
    details = {
        "ApiVersion": API_VERSION,
        "MinAPIVersion": MIN_API_VERSION,
        "Os": "linux",
        "Arch": _GO_ARCHITECTURES.get(architecture, architecture),
    }
    component = {"Name": "dsec", "Version": metadata.version("dsec"), "Details": details}
    named = {"Platform": {"Name": "dsec"}, "Components": [component], "Version": ENGINE_VERSION}
    return json_response(named | details)


@routes.get("/info")
async def info(request: web.Request) -> web.Response:
    app = request.app
    status, containers = await app[RUNTIME].status(), await app[CONTAINERS].all()
    states = Counter(each.state for each in containers)
    nodes = [each.capacity for each in status.nodes if each.state == "up"]
    return json_response(
        {
            "ID": status.log,
            "Name": "dsec",
            "OperatingSystem": f"dsec {metadata.version('dsec')}",
            "ServerVersion": ENGINE_VERSION,
            "OSType": "linux",
            "Architecture": await _architecture(app),
            "Containers": len(containers),
            "ContainersRunning": states["running"] + states["restarting"],
            "ContainersPaused": states["paused"],
            "ContainersStopped": sum(not each.is_running for each in containers),
            "Images": len(await app[CLIENT].list_images()),
            "NCPU": int(max((each.cpus for each in nodes), default=0)),
            "MemTotal": max((each.memory_mb for each in nodes), default=0) << 20,
            **dict.fromkeys(("MemoryLimit", "CpuCfsPeriod", "CpuCfsQuota", "PidsLimit"), True),
            "Driver": "dsec",
            "LoggingDriver": "json-file",
            "DefaultRuntime": "dsec",
            "Runtimes": {"dsec": {}},
            "Plugins": {"Volume": ["local"], "Network": ["bridge", "null"], "Log": ["json-file"]},
            "SecurityOptions": ["name=seccomp,profile=builtin"],
            "IndexServerAddress": "https://index.docker.io/v1/",
            "Swarm": {"LocalNodeState": "inactive"},
            "Labels": [],
            "SystemTime": rfc3339(time.time()),
        }
    )


@routes.post("/auth")
async def log_in(_: web.Request) -> web.Response:
    raise web.HTTPNotImplemented(
        text="dsec does not check a registry's login. Log in with a real engine, or put the "
        "credential in Docker's config.json."
    )


async def _architecture(app: web.Application) -> str:
    nodes = (await app[RUNTIME].status()).nodes
    return next(filter(None, (each.capacity.architecture for each in nodes)), "x86_64")
