"""The REST API's routes that describe sandboxes."""

import math
import time
from datetime import datetime
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from aiohttp import web
from msgspec import Meta

import dsec
from dsec_gateways.e2b.errors import Code, Failure
from dsec_gateways.e2b.lifecycle import access, named_sandbox
from dsec_gateways.e2b.messages import ENVD_VERSION, Message, PageQuery, page, query, timestamp
from dsec_gateways.e2b.routes import Routes
from dsec_gateways.e2b.sandboxes import Record, ends_at, is_paused
from dsec_gateways.e2b.state import SANDBOXES
from dsec_gateways.server import json_response

routes = Routes()


class Filters(PageQuery, frozen=True):
    metadata: str = ""
    state: str = "running,paused"
    template: str | None = None
    started_after: Annotated[datetime, Meta(tz=True)] | None = None
    order: Literal["asc", "desc"] = "desc"


class Interval(Message, frozen=True):
    start: float = 0
    end: float = math.inf


@routes.rest("GET", "/v2/sandboxes")
async def list_pages(request: web.Request) -> web.Response:
    asked = query(request, Filters)
    return page(
        await _matching(request, asked, asked.state.split(",")),
        asked,
        lambda found: (found[0].requested_at, found[0].id),
        lambda found: _describe(*found),
        newest_first=asked.order == "desc",
    )


@routes.rest("GET", "/sandboxes")
async def list_running(request: web.Request) -> web.Response:
    found = await _matching(request, query(request, Filters), ["running"])
    return json_response([_describe(*each) for each in reversed(found)])


@routes.rest("GET", "/sandboxes/{id}")
async def get_info(request: web.Request) -> web.Response:
    sandbox = await named_sandbox(request)
    record, network = sandbox.record, await sandbox.network()
    on_timeout = "pause" if record.auto_pause else "kill"
    details = {
        "allowInternetAccess": network.allow_internet_access,
        "network": network,
        "lifecycle": {"autoResume": record.auto_resume, "onTimeout": on_timeout},
    }
    return json_response(_describe(sandbox.info, record) | access(request, sandbox) | details)


@routes.rest("GET", "/sandboxes/{id}/metrics")
async def metrics(request: web.Request) -> web.Response:
    """dsec keeps no series, so there is one sample, of now."""
    asked, sandbox, now = query(request, Interval), await named_sandbox(request), time.time()
    if not asked.start <= now < asked.end + 2:  # the SDKs round a time to seconds
        return json_response([])
    stats, info = await sandbox.handle.stats(), sandbox.info
    sample = {
        "timestamp": timestamp(now),
        "timestampUnix": int(now),
        "cpuCount": math.ceil(info.cpus),
        "cpuUsedPct": min(100.0, 100 * stats.cpus / info.cpus),
        "memUsed": int(stats.memory_mb * 2**20),
        "memTotal": info.memory_mb << 20,
        "memCache": 0,
        "diskUsed": int(stats.disk_mb * 2**20),
        "diskTotal": (info.disk_limit_mb or info.disk_mb) << 20,
    }
    return json_response([sample])


def metadata_filter(text: str) -> dict[str, str]:
    """The SDKs quote each name and value, and then encode all as a query."""
    try:
        pairs = parse_qsl(text, keep_blank_values=True, strict_parsing=True)
    except ValueError as error:
        raise Failure(Code.INVALID, f"the `metadata` filter is malformed: {error}") from None
    return {unquote(name): unquote(value) for name, value in pairs}


async def _matching(
    request: web.Request, asked: Filters, states: list[str]
) -> list[tuple[dsec.SandboxInfo, Record]]:
    if not {*states} <= {"running", "paused"}:
        raise Failure(Code.INVALID, "a `state` is `running` or `paused`")
    metadata = metadata_filter(asked.metadata)
    since = asked.started_after.timestamp() if asked.started_after else 0
    return [
        (info, record)
        for info, record in await request.app[SANDBOXES].list()
        if _state(info) in states and metadata.items() <= record.metadata.items()
        if asked.template in (None, record.template) and (info.started_at or 0) >= since
    ]


def _state(info: dsec.SandboxInfo) -> str:
    return "paused" if is_paused(info) else "running"


def _describe(info: dsec.SandboxInfo, record: Record) -> dict[str, Any]:
    return {
        "sandboxID": info.id,
        "templateID": record.template,
        "alias": record.template,
        "clientID": "dsec",
        "envdVersion": ENVD_VERSION,
        "state": _state(info),
        "startedAt": timestamp(info.started_at or 0),
        "endAt": timestamp(ends_at(info)),
        "pausedRetentionSeconds": record.retention,
        "expiresAt": info.retained_until and timestamp(info.retained_until),
        "cpuCount": math.ceil(info.cpus),
        "memoryMB": info.memory_mb,
        "diskSizeMB": info.disk_limit_mb or info.disk_mb,
        "metadata": record.metadata,
        "volumeMounts": [{"name": name, "path": path} for path, name in record.volumes.items()],
    }
