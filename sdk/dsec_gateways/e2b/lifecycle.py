"""The REST API's routes that create, change and end a sandbox."""

import hashlib
import secrets
from contextlib import suppress
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, field
from msgspec.structs import replace

import dsec
from dsec.api_keys import with_embedded_keys
from dsec.concurrency import gather
from dsec_gateways.e2b import ports
from dsec_gateways.e2b.errors import Code, Failure, gone, unsupported
from dsec_gateways.e2b.messages import ENVD_VERSION, Message, body
from dsec_gateways.e2b.network import Network, policy_of
from dsec_gateways.e2b.routes import Routes, authorized_sandbox
from dsec_gateways.e2b.sandboxes import (
    DEFAULT_TIMEOUT_SECONDS,
    HELD_SECONDS,
    LABELS,
    MAX_TIMEOUT_SECONDS,
    Record,
    Sandbox,
    is_paused,
)
from dsec_gateways.e2b.state import BUILDS, CLIENT, CREDENTIALS, JOB, SANDBOXES, TASKS, TEMPLATES
from dsec_gateways.e2b.templates import BASE, Template, main_process
from dsec_gateways.server import json_response

MAX_METADATA_LABELS = 56
"""Of dsec's 64. The gateway and forks have some of their own."""

_Timeout = Annotated[int, Meta(ge=0, le=MAX_TIMEOUT_SECONDS)]

routes = Routes()


class AutoResume(Message, frozen=True):
    enabled: bool = False


class VolumeMount(Message, frozen=True):
    name: str
    path: str


class WithTimeout(Message, frozen=True):
    timeout: _Timeout = DEFAULT_TIMEOUT_SECONDS


class WithSize(WithTimeout, frozen=True):
    cpu_count: Annotated[int, Meta(ge=1)] | None = None
    memory_mb: Annotated[int, Meta(ge=1)] | None = field(default=None, name="memoryMB")


class NewSandbox(WithSize, frozen=True, kw_only=True):
    template: str = field(name="templateID")
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume | None = None
    paused_retention_seconds: Annotated[int, Meta(ge=1)] | None = None
    allow_internet_access: bool | None = field(default=None, name="allow_internet_access")
    network: Network | None = None
    volume_mounts: tuple[VolumeMount, ...] | None = None
    mcp: Any = None
    iam: Any = None


class Resume(WithSize, frozen=True):
    memory: bool = True


class Pause(Message, frozen=True):
    memory: bool = True


class Refresh(Message, frozen=True):
    duration: _Timeout = 15


class Fork(WithTimeout, frozen=True):
    count: Annotated[int, Meta(ge=1, le=100)] = 1


@routes.rest("POST", "/sandboxes")
@routes.rest("POST", "/v2/sandboxes")
async def create(request: web.Request) -> web.Response:
    app, asked = request.app, await body(request, NewSandbox)
    if asked.mcp is not None or asked.iam:
        raise unsupported("`iam`" if asked.iam else "`mcp`")
    if not asked.auto_pause_memory:
        raise unsupported("a pause that drops the memory")
    network = replace(asked.network or Network(), allow_internet_access=asked.allow_internet_access)
    policy, env = policy_of(network), asked.env_vars or {}
    key = request.headers.get("Idempotency-Key")
    template = await _template(app, asked)
    limits = await app[TEMPLATES].limits(template.settings, asked.cpu_count, asked.memory_mb)
    record = Record(
        id=_new_id(key and f"{app[JOB]} {key}"),
        gateway=app[CREDENTIALS].gateway_id,
        template=template.id,
        settings=replace(template.settings, cpus=limits["cpus"], memory_mb=limits["memory_mb"]),
        metadata=asked.metadata or {},
        network=network,
        auto_pause=asked.auto_pause,
        auto_resume=bool(asked.auto_resume and asked.auto_resume.enabled),
        timeout=asked.timeout,
        retention=asked.paused_retention_seconds,
        volumes={mount.path: mount.name for mount in asked.volume_mounts or ()},
    )
    options = limits | main_process(template)
    if record.volumes:
        options["volumes"] = record.volumes
    own_env = {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": record.id, "E2B_TEMPLATE_ID": template.id}
    try:
        handle = await app[CLIENT].create(
            template.image,
            id=record.id,
            job=app[JOB],
            env=own_env | env,
            labels=_labels(record, env),
            annotations=record.annotations(),
            network=policy,
            lifetime=record.lifetime(asked.timeout),
            idle_timeout=None,
            retention=record.retention and min(record.retention, HELD_SECONDS),
            **options,
        )
        sandbox = await app[SANDBOXES].add(handle, is_new=not key)
        if template.info and not (key or template.settings.starts or record.volumes):
            await app[SANDBOXES].learn_accounts(sandbox, template.info.layers)  # nothing has run
    except BaseException:
        if not key:  # nobody has seen the id, so nobody else would stop it
            app[TASKS].start(_abandon(app[CLIENT], record.id))
        raise
    return json_response(access(request, sandbox), 201)


@routes.rest("DELETE", "/sandboxes/{id}")
async def kill(request: web.Request) -> web.Response:
    await request.app[SANDBOXES].stop(await named_sandbox(request))
    return web.Response(status=204)


@routes.plain("GET", "/health")
async def health(request: web.Request) -> web.Response:
    try:
        await authorized_sandbox(request, fresh=True)
    except Failure as failure:
        raise (gone(failure) if failure.code is Code.LOST else failure) from None
    return web.Response(status=204)


@routes.rest("POST", "/sandboxes/{id}/timeout")
async def set_timeout(request: web.Request) -> web.Response:
    asked = await body(request, WithTimeout)
    await request.app[SANDBOXES].set_timeout(await named_sandbox(request), asked.timeout)
    return web.Response(status=204)


@routes.rest("POST", "/sandboxes/{id}/refreshes")
async def refresh(request: web.Request) -> web.Response:
    asked = await body(request, Refresh)
    await request.app[SANDBOXES].resume(await running_sandbox(request), asked.duration)
    return web.Response(status=204)


@routes.rest("POST", "/sandboxes/{id}/pause")
async def pause(request: web.Request) -> web.Response:
    if not (await body(request, Pause)).memory:
        raise unsupported("a pause that drops the memory")
    if is_paused((sandbox := await named_sandbox(request)).info):
        raise Failure(Code.EXISTS, f"sandbox {sandbox.id} is already paused")
    await request.app[SANDBOXES].pause(sandbox)
    return web.Response(status=204)


@routes.rest("POST", "/sandboxes/{id}/resume")
@routes.rest("POST", "/sandboxes/{id}/connect")
@routes.rest("POST", "/v2/sandboxes/{id}/connect")
async def connect(request: web.Request) -> web.Response:
    asked, sandbox = await body(request, Resume), await named_sandbox(request)
    info = sandbox.info
    if asked.cpu_count not in (None, info.cpus) or asked.memory_mb not in (None, info.memory_mb):
        raise unsupported("changing the size of a sandbox")
    if is_paused(info) and not asked.memory:
        raise unsupported("a resume that drops the memory")
    if not is_paused(info) and request.path.endswith("/resume"):
        raise Failure(Code.EXISTS, f"sandbox {sandbox.id} is already running")
    await request.app[SANDBOXES].resume(sandbox, asked.timeout)
    return json_response(access(request, sandbox), 201 if is_paused(info) else 200)


@routes.rest("PUT", "/sandboxes/{id}/network")
async def update_network(request: web.Request) -> web.Response:
    asked, sandbox = await body(request, Network), await running_sandbox(request)
    policy, created = policy_of(asked), sandbox.record.network
    network = replace(
        asked,
        allow_public_traffic=created.allow_public_traffic,
        mask_request_host=created.mask_request_host,
    )
    async with sandbox.changing:
        await sandbox.handle.set_network(policy)
        await sandbox.note_network(network)
    return web.Response(status=204)


@routes.rest("POST", "/sandboxes/{id}/fork")
async def fork(request: web.Request) -> web.Response:
    asked, parent = await body(request, Fork), await running_sandbox(request)
    network = await parent.network()
    record = replace(
        parent.record,
        id=_new_id(),
        gateway=request.app[CREDENTIALS].gateway_id,
        network=network,
        timeout=asked.timeout,
    )

    async def make() -> list[Sandbox]:
        handles = await parent.handle.fork(
            asked.count,
            id=record.id,
            annotations=record.annotations(),
            lifetime=record.lifetime(asked.timeout),
        )
        return await gather(request.app[SANDBOXES].add(each, is_new=True) for each in handles)

    forks = await request.app[TASKS].finish(make())  # each needs its timer
    return json_response([{"sandbox": access(request, each)} for each in forks], 201)


async def named_sandbox(request: web.Request) -> Sandbox:
    return await request.app[SANDBOXES].get(request.match_info["id"], fresh=True)


async def running_sandbox(request: web.Request) -> Sandbox:
    return await request.app[SANDBOXES].running(request.match_info["id"], fresh=True)


def access(request: web.Request, sandbox: Sandbox) -> dict[str, object]:
    """What a client needs to call into the sandbox."""
    credentials = request.app[CREDENTIALS]
    return {
        "sandboxID": sandbox.id,
        "templateID": sandbox.record.template,
        "alias": sandbox.record.template,
        "clientID": "dsec",
        "envdVersion": ENVD_VERSION,
        "envdAccessToken": credentials.access_token(sandbox.id),
        "trafficAccessToken": credentials.traffic_token(sandbox.id),
        "domain": ports.domain(request, sandbox.id),
    }


async def _template(app: web.Application, asked: NewSandbox) -> Template:
    """slime leaves the template at its default, and names an image in the metadata."""
    if asked.template != BASE:
        return await app[TEMPLATES].find(asked.template)
    for name, value in (asked.metadata or {}).items():
        if name.rpartition("/")[2] == "image":
            try:
                return await app[TEMPLATES].of_image(value)
            except (dsec.NotFound, dsec.InvalidRequest) as error:
                raise Failure(
                    Code.NOT_FOUND, f"the metadata's `{name}` is no image: {error}"
                ) from None
    return await app[BUILDS].base()


def _new_id(key: str | None = None) -> str:
    seed = key.encode(errors="surrogateescape") if key else secrets.token_bytes(16)
    return "i" + hashlib.sha256(seed).hexdigest()[:20]


def _labels(record: Record, env: dict[str, str]) -> dict[str, str]:
    """The metadata that labels can hold, for SQL. The cluster masks keys only in annotations."""
    usable = [
        (name, value)
        for name, value in record.metadata.items()
        if 0 < len(name) <= 256 and len(value) <= 1024 and "\0" not in name
        if not name.startswith("dsec.") and not with_embedded_keys([name, value], None, env)
    ]
    return dict(usable[:MAX_METADATA_LABELS]) | LABELS | {"dsec.e2b.template": record.template}


async def _abandon(client: dsec.AsyncClient, id: str) -> None:
    with suppress(dsec.Error):
        await (await client.get(id)).stop()
