"""envd's two ways to watch a folder: a stream of events, and a watcher that its client polls."""

import base64
from contextlib import suppress
from typing import Any

import msgspec

import dsec
from dsec_gateways.e2b import connect
from dsec_gateways.e2b.accounts import ROOT
from dsec_gateways.e2b.entries import entry_at, text
from dsec_gateways.e2b.errors import Code, Failure
from dsec_gateways.e2b.messages import Message
from dsec_gateways.e2b.routes import Call, Routes
from dsec_gateways.e2b.sandboxes import is_paused
from dsec_gateways.e2b.state import TASKS

MAX_POLLED_EVENTS = 100_000

_TYPES = {
    "added": "EVENT_TYPE_CREATE",
    "modified": "EVENT_TYPE_WRITE",
    "attributes": "EVENT_TYPE_CHMOD",
    "deleted": "EVENT_TYPE_REMOVE",
    "moved": "EVENT_TYPE_RENAME",
}

routes = Routes()


class WatchDir(Message, frozen=True):
    path: str = ""
    recursive: bool = False
    include_entry: bool = False


class ByWatcher(Message, frozen=True):
    watcher_id: str


class Watcher(msgspec.Struct, frozen=True, array_like=True):
    """A watcher's id holds all of this, so any gateway can serve it."""

    watch: str
    path: str
    include_entry: bool


@routes.server_stream("filesystem.Filesystem/WatchDir", WatchDir)
async def watch_dir(call: Call, asked: WatchDir, send: connect.Send) -> None:
    watch, watcher = await _start(call, asked)
    try:
        await send({"start": {}})
        while True:
            events = await watch.read(wait=connect.KEEPALIVE_SECONDS)
            for event in events:
                await send({"filesystem": await _describe(call, watcher, event)})
            if not events:
                await send({"keepalive": {}})
    finally:
        call.request.app[TASKS].start(watch.close())


@routes.unary("filesystem.Filesystem/CreateWatcher", WatchDir)
async def create_watcher(call: Call, asked: WatchDir) -> object:
    _, watcher = await _start(call, asked)
    return {"watcherId": msgspec.json.encode(watcher)}  # bytes become base64


@routes.unary("filesystem.Filesystem/GetWatcherEvents", ByWatcher)
async def get_watcher_events(call: Call, asked: ByWatcher) -> object:
    watch, watcher = await _find(call, asked)
    events = await watch.read()
    with suppress(dsec.FileError):  # the next poll raises it, after these events
        while events and len(events) < MAX_POLLED_EVENTS and (more := await watch.read()):
            events += more
    return {"events": [await _describe(call, watcher, event) for event in events]}


@routes.unary("filesystem.Filesystem/RemoveWatcher", ByWatcher)
async def remove_watcher(call: Call, asked: ByWatcher) -> object:
    watch, _ = await _find(call, asked)
    await watch.close()
    return {}


async def _start(call: Call, asked: WatchDir) -> tuple[dsec.AsyncWatch, Watcher]:
    path = await call.resolve(asked.path)
    watch = await call.sandbox.handle.watch(path, recursive=asked.recursive, user=ROOT)
    return watch, Watcher(watch.id, path, asked.include_entry)


async def _find(call: Call, asked: ByWatcher) -> tuple[dsec.AsyncWatch, Watcher]:
    try:
        watcher = msgspec.json.decode(base64.b64decode(asked.watcher_id), type=Watcher)
        return await call.sandbox.handle.get_watch(watcher.watch), watcher
    except (ValueError, msgspec.DecodeError, dsec.NotFound, dsec.InvalidRequest):
        why = "it was removed, or not polled for 10 minutes"
        raise Failure(Code.NOT_FOUND, f"watcher not found: {why}") from None


async def _describe(call: Call, watcher: Watcher, event: dsec.FileEvent) -> dict[str, Any]:
    described: dict[str, Any] = {"name": text(event.path), "type": _TYPES[event.kind]}
    is_there = event.kind not in ("deleted", "moved")
    if watcher.include_entry and is_there and not is_paused(call.sandbox.info):
        with suppress(dsec.NotFound, dsec.FileError):
            path = f"{watcher.path.rstrip('/')}/{event.path}"
            described["entry"] = await entry_at(call.sandbox, path)
    return described
