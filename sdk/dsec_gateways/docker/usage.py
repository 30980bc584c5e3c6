"""What a container uses and runs: `stats` and `top`."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

import dsec
from dsec_gateways.docker.container import Container
from dsec_gateways.docker.containers import find
from dsec_gateways.docker.parsing import flag, rfc3339
from dsec_gateways.responses import streamed
from dsec_gateways.server import json_response

SAMPLE_SECONDS = 1.0
_TICKS_PER_SECOND = 100
_FORKED_BUT_NOT_EXECUTED = 0x40
_INIT = "dsec-init"

Document = dict[str, Any]

routes = web.RouteTableDef()


@routes.get("/containers/{id}/stats")
async def stats(request: web.Request) -> web.StreamResponse:
    """A client computes the use of CPUs from two samples, which each answer has."""
    container, is_stream = await find(request), flag(request, "stream", default=True)
    if is_stream and flag(request, "one-shot"):
        raise dsec.InvalidRequest("cannot have stream=true and one-shot=true")
    if is_stream:
        return await streamed(request, _samples(container), {"Content-Type": "application/json"})
    sample = await _sample(container, None)
    has_second = container.is_running and not flag(request, "one-shot")
    return json_response(await _sample(container, sample) if has_second else sample)


async def _samples(container: Container) -> AsyncGenerator[bytes, None]:
    sample = None
    while not container.removed:
        with suppress(dsec.SandboxEnded):  # it is being removed
            yield msgspec.json.encode(sample := await _sample(container, sample)) + b"\n"
        await asyncio.sleep(SAMPLE_SECONDS)


async def _sample(container: Container, last: Document | None) -> Document:
    idle = {"cpu_usage": {"total_usage": 0}}
    document: Document = {
        "id": container.id,
        "name": f"/{container.name}",
        "read": rfc3339(None),
        "preread": last["read"] if last else rfc3339(None),
        "cpu_stats": idle,
        "precpu_stats": last["cpu_stats"] if last else idle,
        "memory_stats": {},
        "pids_stats": {},
        "blkio_stats": {},
    }
    if not container.is_running:
        return document
    used, info = await container.sandbox.stats(), container.info
    online = max(round(info.cpus), 1)
    return document | {
        "read": rfc3339(time.time()),
        "cpu_stats": {
            "cpu_usage": {"total_usage": round(used.cpu_seconds * 1e9)},
            "system_cpu_usage": time.monotonic_ns() * online,
            "online_cpus": online,
        },
        "memory_stats": {
            "usage": round(used.memory_mb * 2**20),
            "limit": info.memory_mb << 20,
            "stats": {},
        },
        "pids_stats": {"current": used.processes, "limit": info.pids},
    }


@routes.get("/containers/{id}/top")
async def top(request: web.Request) -> web.Response:
    container = await find(request)
    if request.query.get("ps_args", "") not in ("", "-ef", "aux"):
        raise dsec.InvalidRequest("dsec cannot honour ps_args: it runs no `ps`")
    container.require_running()
    entries = [each for each in await container.sandbox.list("/proc") if each.name.isdecimal()]
    entries.sort(key=lambda each: int(each.name))
    rows = [await _process(container.sandbox, each) for each in entries]
    titles = ["UID", "PID", "PPID", "TIME", "CMD"]
    return json_response({"Titles": titles, "Processes": [row for row in rows if row]})


async def _process(sandbox: dsec.AsyncSandbox, entry: dsec.Entry) -> list[str] | None:
    """Describe a process by its folder in /proc, unless it has ended or is dsec's own."""
    try:
        stat = (await sandbox.read(f"/proc/{entry.name}/stat")).decode(errors="replace")
        words = (await sandbox.read(f"/proc/{entry.name}/cmdline")).decode(errors="replace")
    except (dsec.FileError, dsec.NotFound):
        return None
    name, _, rest = stat.partition("(")[2].rpartition(") ")
    fields = rest.split()
    is_applet = name == _INIT and int(fields[6]) & _FORKED_BUT_NOT_EXECUTED
    if entry.name == "1" or is_applet:
        return None
    minutes, seconds = divmod((int(fields[11]) + int(fields[12])) // _TICKS_PER_SECOND, 60)
    used = f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    command = words.rstrip("\0").replace("\0", " ") or f"[{name}]"
    return [str(entry.uid or "root"), entry.name, fields[1], used, command]
