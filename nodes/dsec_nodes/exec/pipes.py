"""Unrecorded transfers: reads of files and folders, watches, and connections to ports.

A pipe's state is all in the init, so a transfer goes on through a restart of the agent.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from dsec_events.api import node_calls, wire
from dsec_events.api.node_calls import (
    CHUNK_BYTES,
    Entry,
    FileEvent,
    FileEvents,
    PipeChunk,
    escape,
    unescape,
)
from dsec_events.model.errors import FileError, InvalidRequest, NotFound
from dsec_nodes.exec.context import SessionContext
from dsec_nodes.exec.faults import check_faults
from dsec_nodes.exec.programs import PIPES, SHELLS, check_applet, handle_of
from dsec_nodes.guest import InitClient, InitError, InitViolation, Program, Progress, applets

IDLE_SECONDS = 600.0
"""A pipe that nobody has used for this long is closed."""
MAX_LISTING_BYTES = 4 << 20
_LISTING_SECONDS = 30.0
_EVENT_BYTES = 64 << 10
_REFUSAL_SECONDS = 0.25

PipeCall = (
    node_calls.Read
    | node_calls.Connect
    | node_calls.Pull
    | node_calls.Push
    | node_calls.Stat
    | node_calls.Watch
)


class Pipes:
    """One sandbox's open transfers. Each is an applet in the init."""

    __slots__ = ("_context", "_expiry", "_init", "_listings", "_read_since", "_watched_to")

    def __init__(self, context: SessionContext, init: InitClient) -> None:
        self._context = context
        self._init = init
        self._listings: dict[node_calls.Stat, asyncio.Task[node_calls.Listing]] | None = None
        self._read_since: dict[int, float] = {}  # when each pipe from a file was opened
        self._watched_to: dict[int, int] = {}  # how far each watch has been read
        self._expiry: dict[int, asyncio.TimerHandle] = {}

    def adopt(self, handles: list[int]) -> None:
        for handle in handles:
            if PIPES <= handle < SHELLS:
                self._touch(handle)

    async def adopt_on_waking(self) -> None:
        with suppress(InitError):  # the session notices a broken init by itself
            self.adopt(await self._init.handles())

    def cancel_timers(self) -> None:
        while self._expiry:
            self._expiry.popitem()[1].cancel()

    async def answer(self, call: PipeCall, body: memoryview) -> object:
        match call:
            case node_calls.Read():
                return await self.read(call)
            case node_calls.Connect():
                return await self.connect(call)
            case node_calls.Pull():
                return await self.pull(call)
            case node_calls.Push():
                return await self.push(call, body)
            case node_calls.Stat():
                return await self.stat(call)
            case node_calls.Watch():
                return await self.watch(call)

    async def read(self, call: node_calls.Read) -> bytes:
        path = unescape(call.path)
        applet = applets.pack(path, exact=call.exact) if call.archive else applets.read(path)
        # Two chunks of window: the init fills one while the other is on its way.
        applet = replace(
            self._context.defaults.for_applet(applet, path, call.user), max_output=2 * CHUNK_BYTES
        )
        asked_at = time.time()
        progress = await self._open(call.pipe, applet, call.wait)
        since = self._read_since.setdefault(handle_of(call.pipe, PIPES), asked_at)
        if progress.done:  # a repeat of the call would read the file again, which does no harm
            await self.close(call.pipe)
        if progress.exit is not None:
            await check_faults(self._context.fault_since, since)
        return _encode_chunk(progress, closed=progress.done)

    async def connect(self, call: node_calls.Connect) -> bytes:
        return _encode_chunk(await self._open(call.pipe, applets.connect(call.port), 0))

    async def pull(self, call: node_calls.Pull) -> bytes:
        # The offset on stderr is never reached, so only the pipe's own bytes end the wait.
        handle = self._use(call.pipe)
        progress = await self._init.poll(handle, call.offset, (1 << 63) - 1, wait=call.wait)
        if progress.stdout.last and progress.exit is None:
            if call.duplex and progress.stdout.size:
                return wire.encode(PipeChunk(last=True), progress.stdout.data)
            # Only the exit tells the end of a file from a failure, or silence from a refusal.
            wait = _REFUSAL_SECONDS if call.duplex else call.wait
            progress = await self._init.poll(handle, call.offset, wait=wait, until_end=True)
            if call.duplex and progress.exit is None:
                return wire.encode(PipeChunk(last=True))
        if progress.exit is not None and not call.duplex:
            await check_faults(self._context.fault_since, self._read_since.get(handle, 0))
        return _encode_chunk(progress)

    async def push(self, call: node_calls.Push, data: memoryview) -> node_calls.ChunkAck:
        fed = await self._init.feed(
            self._use(call.pipe), call.offset, bytes(data), close=call.close, wait=call.wait
        )
        return node_calls.ChunkAck(fed.offset, fed.closed)

    async def watch(self, call: node_calls.Watch) -> FileEvents:
        path, handle = unescape(call.path), handle_of(call.pipe, PIPES)
        applet = applets.watch(path, recursive=call.recursive)
        await self._open(call.pipe, self._context.defaults.for_applet(applet, path, call.user), 0)
        progress = await self._init.poll(handle, wait=call.wait, limit=1)
        if progress.exit is not None:
            await self.close(call.pipe)
            check_applet(progress.exit)
        return FileEvents([], self._watched_to.setdefault(handle, 1) if progress.stdout.data else 0)

    async def read_watch(self, call: node_calls.ReadWatch) -> FileEvents:
        handle = self._use(call.pipe)
        if call.offset is None:
            if handle not in self._watched_to:
                raise NotFound(f"sandbox {call.sandbox} has no watch {call.pipe}")
            return FileEvents([], self._watched_to[handle])
        progress = await self._init.poll(handle, call.offset, wait=call.wait, limit=_EVENT_BYTES)
        try:
            found, size = applets.parse_events(progress.stdout.data)
        except InitViolation as error:  # the workload may have tampered with the applet
            raise FileError(f"the sandbox's watch is damaged: {error}", reason="EBADMSG") from None
        if progress.exit is not None and not found:
            check_applet(progress.exit)
        self._watched_to[handle] = offset = call.offset + size
        return FileEvents([FileEvent(escape(path), kind) for path, kind in found], offset)

    async def close(self, pipe: str) -> None:
        await self._release(handle_of(pipe, PIPES))

    async def stat(self, call: node_calls.Stat) -> node_calls.Listing:
        """List a path. A retry joins the listing under way, as only its own reply counts."""
        listings = self._listings = self._listings or {}
        if call in listings:
            return await listings[call]
        listings[call] = asyncio.create_task(self._list(call))
        try:
            return await listings[call]
        finally:
            del listings[call]
            self._listings = listings or None

    async def _list(self, call: node_calls.Stat) -> node_calls.Listing:
        path, pipe = unescape(call.path), wire.new_id()
        describe = applets.list_folder if call.children else applets.stat
        applet = (
            applets.list_tree(path) if call.tree else describe(path, attributes=call.attributes)
        )
        applet = self._context.defaults.for_applet(applet, path, call.user)
        listing, since = bytearray(), time.time()
        try:
            async with asyncio.timeout(_LISTING_SECONDS):
                progress = await self._open(pipe, applet, call.wait)
                while True:
                    listing += progress.stdout.data
                    if len(listing) > MAX_LISTING_BYTES:
                        raise FileError(
                            f"the listing of {path!r} is over {MAX_LISTING_BYTES:,} bytes; "
                            "run `find` there instead",
                            reason="EFBIG",
                        )
                    if progress.exit is not None and progress.stdout.last:
                        break
                    progress = await self._init.poll(
                        self._use(pipe), len(listing), wait=call.wait, until_end=True
                    )
            await check_faults(self._context.fault_since, since)
            check_applet(progress.exit)
            return node_calls.Listing(await asyncio.to_thread(_entries, bytes(listing), call))
        except TimeoutError:
            await check_faults(self._context.fault_since, since)
            late = f"{path!r} was not listed within {_LISTING_SECONDS:g} s"
            raise FileError(late, reason="ETIMEDOUT") from None
        finally:
            await self.close(pipe)

    async def _open(self, pipe: str, applet: Program, wait: float) -> Progress:
        handle = handle_of(pipe, PIPES)
        progress = await self._init.spawn(handle, applet, wait=wait)
        self._touch(handle)
        return progress

    def _use(self, pipe: str) -> int:
        handle = handle_of(pipe, PIPES)
        if handle in self._expiry:
            self._touch(handle)
        return handle

    def _touch(self, handle: int) -> None:
        if timer := self._expiry.get(handle):
            timer.cancel()
        self._expiry[handle] = asyncio.get_running_loop().call_later(
            IDLE_SECONDS, lambda: self._context.node.tasks.start(self._release(handle))
        )

    async def _release(self, handle: int) -> None:
        self._read_since.pop(handle, None)
        self._watched_to.pop(handle, None)
        if timer := self._expiry.pop(handle, None):
            timer.cancel()
        with suppress(InitError):  # the session notices a broken init by itself
            await self._init.release(handle)


def _encode_chunk(progress: Progress, *, closed: bool = False) -> bytes:
    last = progress.exit is not None and progress.stdout.last
    if last and progress.exit is not None:
        check_applet(progress.exit)
    return wire.encode(PipeChunk(last, closed), progress.stdout.data)


def _entries(listing: bytes, call: node_calls.Stat) -> list[Entry]:
    attributes = call.attributes and not call.tree
    try:
        return [
            Entry(
                escape(each.name),
                *(each.kind, each.size, each.mode, each.uid, each.gid, each.modified),
                each.target and escape(each.target),
                each.changed,
                each.attributes,
            )
            for each in applets.parse_entries(listing, tree=call.tree, attributes=attributes)
        ]
    except (InitViolation, InvalidRequest) as error:
        # The applet runs as the workload's user, who may have tampered with it.
        raise FileError(f"the sandbox's listing is damaged: {error}", reason="EBADMSG") from None
