"""`/events`. As the engine does, the gateway keeps the latest in memory, until it restarts."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
from aiohttp import web

from dsec import InvalidRequest
from dsec_gateways.docker.parsing import Filters, timestamp
from dsec_gateways.server import break_off

MAX_KEPT = 10_000
_KINDS = ("container", "image", "network", "volume")
_FILTERS = (*_KINDS, "event", "label", "scope", "type")

Event = dict[str, Any]

routes = web.RouteTableDef()


class Events:
    def __init__(self) -> None:
        self.count = 0
        self._kept: deque[Event] = deque(maxlen=MAX_KEPT)
        self._added = asyncio.Event()

    def emit(self, kind: str, action: str, id: str, /, **attributes: str) -> None:
        now = time.time_ns()
        event = {"Type": kind, "Action": action, "Actor": {"ID": id, "Attributes": attributes}}
        if kind in ("container", "image"):
            event |= {"status": action, "id": id}
        if kind == "container":
            event["from"] = attributes["image"]
        self._kept.append(event | {"scope": "local", "time": now // 10**9, "timeNano": now})
        self.count += 1
        self._added.set()
        self._added.clear()

    @property
    def oldest(self) -> int:
        """How many are no longer kept."""
        return self.count - len(self._kept)

    def after(self, count: int) -> list[Event]:
        return [*islice(reversed(self._kept), self.count - count)][::-1]

    async def wait(self, count: int) -> None:
        while self.count == count:
            await self._added.wait()


EVENTS = web.AppKey("events", Events)


@routes.get("/events")
async def stream(request: web.Request) -> web.StreamResponse:
    events, filters = request.app[EVENTS], Filters.of(request, _FILTERS)
    since, until = timestamp(request, "since"), timestamp(request, "until")
    if since and until and until < since:
        raise InvalidRequest("`since` time cannot be after `until` time")
    seen = events.count if since is None and until is None else events.oldest
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(request)
    while seen >= events.oldest:
        batch, seen = events.after(seen), events.count
        for event in batch:
            at = event["timeNano"] / 1e9
            if (since or 0) <= at <= (until or at) and _matches(filters, event):
                await response.write(msgspec.json.encode(event) + b"\n")
        if until is not None and time.time() >= until:
            return response
        with suppress(TimeoutError):
            async with asyncio.timeout(until and until - time.time()):
                await events.wait(seen)
    break_off(request)  # it has fallen behind the events that are kept
    return response


def _matches(filters: Filters, event: Event) -> bool:
    action, id, attributes = event["Action"], event["Actor"]["ID"], event["Actor"]["Attributes"]
    name = attributes.get("name", "")
    image = name if event["Type"] == "image" else attributes.get("image", "")
    return (
        filters.matches("type", event["Type"].__eq__)
        and filters.matches("scope", "local".__eq__)
        and filters.matches("event", lambda it: it in (action, action.partition(":")[0]))
        and filters.matches("image", lambda it: it in (id, image, image.rpartition(":")[0]))
        and all(
            filters.matches(kind, lambda it: id.startswith(it) or name.startswith(it))
            for kind in ("container", "network", "volume")
        )
        and filters.matches_labels(attributes)
    )
