"""Keeps the networks and volumes of one job's gateway from those of another's.

dsec's names are the project's. So what a gateway makes has its job in a label, and the job's digest
at the end of its name. What was made with dsec itself is seen by all gateways, and pruned by none.
"""

import hashlib
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TypeVar

from aiohttp import web

import dsec
from dsec_gateways.docker.state import JOB

OWNER = "dsec.docker.job"

Info = TypeVar("Info", dsec.NetworkInfo, dsec.VolumeInfo)


def stored_name(app: web.Application, name: str) -> str:
    return name + _suffix(app[JOB])


def stored_labels(app: web.Application, labels: Mapping[str, str]) -> dict[str, str]:
    return {**labels, OWNER: app[JOB] or ""}


def shown_name(info: Info) -> str:
    return info.name.removesuffix(_suffix(info.labels.get(OWNER)))


def shown_labels(info: Info) -> dict[str, str]:
    return {key: value for key, value in info.labels.items() if not key.startswith("dsec.")}


def is_own(app: web.Application, info: Info) -> bool:
    return info.labels.get(OWNER) == (app[JOB] or "")


def is_visible(app: web.Application, info: Info) -> bool:
    return OWNER not in info.labels or is_own(app, info)


async def find(
    app: web.Application, get: Callable[[str], Awaitable[Info]], name: str
) -> Info | None:
    for stored in dict.fromkeys((stored_name(app, name), name)):
        with suppress(dsec.NotFound, dsec.InvalidRequest):
            if is_visible(app, info := await get(stored)):
                return info
    return None


def _suffix(job: str | None) -> str:
    return f".{hashlib.sha256(job.encode()).hexdigest()[:12]}" if job else ""
