"""A function's sandbox. It borrows one warm container for each call, and adds up their usage."""

import asyncio
import socket
import struct
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn, Self

import msgspec
from msgspec.structs import astuple

from dsec_events.model.errors import InvalidRequest, SandboxEnded, Unavailable
from dsec_events.model.spec import Spec, Usage
from dsec_layers.upper import CopyResult, Selection
from dsec_nodes.backend import Footprint, PageOutResult, StartParams
from dsec_nodes.function.pool import Pool, pool_key
from dsec_nodes.function.preload import Checkpoint, Checkpoints, WarmUp, make_checkpoint
from dsec_nodes.function.queue import Ticket
from dsec_nodes.function.slot import Slot
from dsec_nodes.guest import InitClient
from dsec_nodes.host.contention import CpuTimes

FORMAT = 1
_HEAD = struct.Struct("<Iddd")
"""The start of a record file: its format, and the usage so far. Each call overwrites it."""


class _Record(msgspec.Struct):
    """The rest of a record file, as JSON: what a restarted agent needs to recover the sandbox."""

    project: str
    spec: Spec
    layers: list[str]
    folders: tuple[str, ...] = ()


@dataclass(slots=True)
class Invocation:
    """One call's use of a warm container."""

    init: InitClient
    usage: Usage
    """Set when the invocation ends."""


class StatelessSandbox:
    """Implements `Instance` by delegating to the current call's container, if there is one."""

    disk = None  # a warm container's files are in its memory

    def __init__(
        self,
        record: Path,
        params: StartParams | None,
        pool: Callable[[StartParams], Pool],
        checkpoints: Checkpoints,
        usage: Usage,
    ) -> None:
        self._record = record
        self._params = params
        self._pool = pool
        self._checkpoints = checkpoints
        self._usage = usage
        self._call_lock = asyncio.Lock()
        self._awake = asyncio.Event()
        self._awake.set()
        self._current: Slot | None = None
        self._leave_queue: Callable[[], None] = lambda: None
        self._ran_seconds, self._running_since = 0.0, 0.0  # of the call, without its pauses
        self._pausing = asyncio.Lock()  # the slot's next container has this one's name
        self._ended = False

    @classmethod
    def create(
        cls,
        record: Path,
        params: StartParams,
        pool: Callable[[StartParams], Pool],
        checkpoints: Checkpoints,
    ) -> Self:
        stored = _Record(params.project, params.spec, [*map(str, params.layers)], params.folders)
        record.write_bytes(_HEAD.pack(FORMAT, 0, 0, 0) + msgspec.json.encode(stored))
        return cls(record, params, pool, checkpoints, Usage())

    @classmethod
    def recover(
        cls, record: Path, pool: Callable[[StartParams], Pool], checkpoints: Checkpoints
    ) -> Self:
        data = record.read_bytes()
        with suppress(struct.error, msgspec.DecodeError):
            found, *usage = _HEAD.unpack_from(data)
            if found > FORMAT:
                raise Unavailable(f"{record} was written by a newer dsec; upgrade this node")
            stored = msgspec.json.decode(data[_HEAD.size :], type=_Record)
            layers = tuple(map(Path, stored.layers))
            params = StartParams(
                record.name,
                record.name,
                stored.spec,
                layers,
                stored.project,
                folders=stored.folders,
            )
            return cls(record, params, pool, checkpoints, Usage(*usage))
        return cls(record, None, pool, checkpoints, Usage())  # half written, so it never started

    @asynccontextmanager
    async def invoke(self) -> AsyncIterator[Invocation]:
        """Wait for the earlier calls to end and for a CPU, and then borrow a fresh container.

        A queued call holds none, as each container makes the kernel slower at making the others.
        """
        async with (
            self._call_lock,
            self._queue() as ticket,
            self._pool(params := self._unless_ended()).borrow() as warm,
        ):
            await self._awake.wait()
            self._unless_ended()
            container = warm.container
            ticket.attach(container.cpu_times, partial(container.set_cpu_weight, params.spec))
            self._current, self._ran_seconds, self._running_since = warm, 0.0, time.monotonic()
            invocation = Invocation(warm.init, Usage())
            try:
                yield invocation
            finally:
                self._current = None
                async with self._pausing:
                    invocation.usage = container.usage()
                    self._count(invocation.usage)

    async def checkpoint(self, warm_up: WarmUp) -> Checkpoint | None:
        """The node's checkpoint for such calls. Making it counts as this sandbox's use."""
        params = self._unless_ended()
        make = partial(make_checkpoint, warm_up, self._borrow_init)
        return await self._checkpoints.get(params.project, (pool_key(params), warm_up), make)

    @asynccontextmanager
    async def _borrow_init(self) -> AsyncIterator[InitClient]:
        async with self.invoke() as invocation:
            yield invocation.init

    @asynccontextmanager
    async def _queue(self) -> AsyncIterator[Ticket]:
        await self._awake.wait()
        params = self._unless_ended()
        queue, ticket = self._pool(params).queue, Ticket(params.project, params.spec.cpus)
        self._leave_queue = partial(queue.withdraw, ticket)
        async with queue.cpu_slot(ticket):
            yield ticket

    async def connect(self) -> socket.socket:
        _refuse("an init of its own")

    def network_namespace(self) -> AbstractContextManager[int]:
        _refuse("a network")

    def copy_changes(
        self, target: Path, selection: Selection, check: Callable[[], None]
    ) -> CopyResult:
        _refuse("files to keep")

    async def freeze(self) -> None:
        self._ran_seconds = self._call_seconds()
        self._awake.clear()
        async with self._pausing:
            if self._current is not None:
                self._current.is_renewable = False  # on v1, it cannot kill a frozen process
                await self._current.container.freeze()

    async def page_out(self) -> PageOutResult:
        async with self._pausing:
            return (
                await self._current.container.page_out()
                if self._current
                else PageOutResult(0.0, 0.0)
            )

    async def thaw(self) -> None:
        if self._params is None:
            raise Unavailable(f"its record, {self._record}, is damaged")
        self._wake()
        if self._current is not None:
            await self._current.container.thaw()

    def memory_mb(self) -> float:
        return self._current.container.memory_mb() if self._current else 0.0

    async def footprint(self) -> Footprint:
        return Footprint(0, len(self.threads()))

    def usage(self) -> Usage:
        return self._with_call(self._current.container.usage()) if self._current else self._usage

    def cpu_times(self) -> CpuTimes:
        """The CPU times of the current call."""
        return self._current.container.cpu_times() if self._current else CpuTimes()

    def set_cpu_weight(self, spec: Spec, sandboxes: float) -> None:
        if self._current is not None:
            self._current.container.set_cpu_weight(spec, sandboxes)

    def threads(self) -> list[str]:
        return self._current.container.threads() if self._current else []

    async def destroy(self) -> Usage:
        self._ended = True
        self._leave_queue()
        self._wake()
        if self._current is not None:
            self._current.init.close()  # which ends its call, and so the container
        async with self._call_lock:
            self._record.unlink(missing_ok=True)
        return self._usage

    def _unless_ended(self) -> StartParams:
        if self._ended or self._params is None:
            raise SandboxEnded("the function's sandbox has ended")
        return self._params

    def _wake(self) -> None:
        self._ran_seconds, self._running_since = self._call_seconds(), time.monotonic()
        self._awake.set()

    def _call_seconds(self) -> float:
        running = time.monotonic() - self._running_since if self._awake.is_set() else 0.0
        return self._ran_seconds + running

    def _with_call(self, used: Usage) -> Usage:
        """Add a call's use to the total.

        Most calls are too short to be sampled, so each counts its peak memory for as long as it
        ran.
        """
        return Usage(
            self._usage.cpu_seconds + used.cpu_seconds,
            max(self._usage.peak_memory_mb, used.peak_memory_mb),
            self._usage.memory_mb_seconds + used.peak_memory_mb * self._call_seconds(),
        )

    def _count(self, used: Usage) -> None:
        self._usage = self._with_call(used)
        # Only a later agent would miss it, so a full disk does not fail the call.
        with suppress(OSError), self._record.open("r+b", buffering=0) as file:
            file.write(_HEAD.pack(FORMAT, *astuple(self._usage)[:3]))


def _refuse(what: str) -> NoReturn:
    raise InvalidRequest(f"a function's sandbox is stateless, and does not have {what}")
