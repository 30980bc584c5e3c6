"""The node agent: joins the cluster, applies placement's assignments, and serves its sandboxes.

Sandboxes do not depend on it. It can be killed at any moment; the next agent finds them, asks the
control plane which of them the log still wants, and only then takes calls again.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import msgspec
from msgspec.structs import replace
from nats.aio.msg import Msg

from dsec_events.api import subjects, wire
from dsec_events.api.assignments import (
    HEARTBEAT_SECONDS,
    Assignments,
    Heartbeat,
    Reconcile,
)
from dsec_events.model.errors import Conflict, Unavailable
from dsec_events.model.events import NodeJoined, VolumesDeleted
from dsec_events.model.spec import MAX_REMARK, Spec
from dsec_events.telemetry import metrics
from dsec_events.transport.bus import Bus
from dsec_layers.limits import DEFAULT_LIMITS, StoreLimits
from dsec_layers.location import Location, open_store
from dsec_nodes.agent import idleness, node_metrics
from dsec_nodes.agent.admission import Admission, Reading
from dsec_nodes.agent.cache_stats import CacheStats
from dsec_nodes.agent.census import Census
from dsec_nodes.agent.disk_space import DiskSpace
from dsec_nodes.agent.layer_secrets import LayerSecrets
from dsec_nodes.agent.layer_source import CachedLayerSource, LayerSource, LocalLayerSource
from dsec_nodes.agent.layer_waits import LayerWaits
from dsec_nodes.agent.meters import Meters
from dsec_nodes.agent.outages import Outages
from dsec_nodes.agent.outbox import Outbox
from dsec_nodes.agent.reconciler import Reconciler
from dsec_nodes.agent.state_folder import NodeFolder
from dsec_nodes.agent.volumes import NodeVolumes
from dsec_nodes.audit import Audit
from dsec_nodes.backend import Backend, Load
from dsec_nodes.cache.folder import CacheFolder
from dsec_nodes.exec import ExecServer, Journals
from dsec_nodes.host import resources
from dsec_nodes.host.contention import CORES
from dsec_nodes.isolation import node_limits
from dsec_nodes.machine.backend import MachineBackend
from dsec_nodes.machine.options import Options
from dsec_nodes.network.manager import EgressManager
from dsec_nodes.network.private.manager import PrivateNetworks
from dsec_nodes.volumes.published import PublishedDirectory

logger = logging.getLogger(__name__)

_JOIN_SECONDS = 30.0
"""How long an agent waits for placement's answer before it says so, and joins again."""
_FRESH_SECONDS = 0.1
"""How long one measurement of memory serves a burst of assignments."""

_decode_assignments = msgspec.json.Decoder(Assignments).decode


@dataclass(frozen=True)
class Settings:
    name: str
    folder: Path
    store: Path
    max_sandboxes: int = 8000 if CORES >= 8 else 5000
    """The kernel's memory for them, and its time to reclaim any, grow with the square of this."""
    shared: Location | None = None
    """With a shared store, `store` holds only work in progress, and layers come from the cache."""
    network: Path | None = None
    """The operator's named services and exceptions. The file need not exist."""
    proxy_log: Path | None = None
    """Where the egress proxies print. They outlive the agent, so they cannot share its stderr."""
    memory_mb: int | None = None
    """A budget for its sandboxes, if they are not to have all of the host's memory."""
    overcommit: float | None = None
    swap_mb: int = 0
    """The size of a swap file of its own."""
    ksm: bool = False
    machines: Options = field(default_factory=Options)
    limits: StoreLimits = DEFAULT_LIMITS
    directories: tuple[PublishedDirectory, ...] = ()


class NodeAgent:
    """Connects the parts of a node, and talks to placement: joins, assignments and heartbeats."""

    def __init__(
        self,
        bus: Bus,
        settings: Settings,
        backends: Mapping[str, Backend],
        journals: Journals,
        missing: dict[str, str],
    ) -> None:
        store = open_store(settings.store, settings.shared, settings.limits)
        self._layer_secrets = LayerSecrets()
        self._layer_source: LayerSource = (
            CachedLayerSource(CacheFolder(settings.folder))
            if settings.shared
            else LocalLayerSource(store)
        )
        self._bus = bus
        self._name = settings.name
        self._folder = NodeFolder(settings.folder)
        self._backends = backends
        self._memory = node_limits.memory()
        whole = resources.capacity(
            settings.folder,
            tuple(backends),
            settings.max_sandboxes,
            cpus=node_limits.cores(),
            memory_mb=min(self._memory.total_mb, settings.memory_mb or self._memory.total_mb),
        )
        self._capacity = replace(
            whole,
            overcommit=settings.overcommit,
            missing=missing,
            directories={each.name: each.access for each in settings.directories},
        )
        self._admission = Admission(self._capacity)
        self._load, self._measured_at = Load(0.0, 0.0), 0.0
        self._tasks = asyncio.TaskGroup()
        self._outbox = Outbox(bus, settings.name, self._folder.outbox)
        self._audit = Audit(settings.name, self._outbox.append)
        self._exec_server = ExecServer(bus, settings.name, store, self._audit)
        self._egress_manager = EgressManager(
            settings.folder,
            settings.network,
            settings.proxy_log,
            self._audit,
            self._tasks.create_task,
        )
        self._private_networks = PrivateNetworks()
        self._meters = Meters(settings.name, self._folder.meters)
        self._cache_stats = CacheStats(settings.name, CacheFolder(settings.folder).stats)
        self._disk_space = DiskSpace(settings.folder, settings.limits.log_reserve, self._evict)
        self._volumes = NodeVolumes(self._folder.volumes, settings.directories, self._disk_space)
        self._layer_waits = LayerWaits(CacheFolder(settings.folder).liveness)
        self._outages = Outages(bus, self._after_outage)
        self._sandboxes = Reconciler(
            node=settings.name,
            journals=journals,
            backends=backends,
            layer_source=self._layer_source,
            layer_secrets=self._layer_secrets,
            layer_waits=self._layer_waits,
            disk_space=self._disk_space,
            volumes=self._volumes,
            exec_server=self._exec_server,
            egress_manager=self._egress_manager,
            private_networks=self._private_networks,
            outbox=self._outbox,
            admission=self._admission,
            meters=self._meters,
            on_ended=self._cache_stats.ended,
            refusal=self._refusal,
            hold_call=self._outages.hold_call,
            spawn=self._tasks.create_task,
        )
        self._census = Census(self._sandboxes)
        self._log_name: str | None = None  # the log whose assignments apply; None while joining
        self._must_rejoin = asyncio.Event()

    async def run(self, ready: Callable[[], None]) -> NoReturn:
        await self._sandboxes.recover()
        unsent, earlier_log = self._outbox.read_unsent(), self._folder.log
        await self._bus.subscribe(subjects.assignments(self._name), self._receive_assignments)
        await self._outages.listen()
        async with self._tasks:
            self._tasks.create_task(self._outbox.run())
            self._tasks.create_task(self._send_heartbeats())
            self._tasks.create_task(self._disk_space.run())
            self._tasks.create_task(self._layer_waits.run())
            answer = await self._join()
            self._tasks.create_task(self._audit.run())
            await self._egress_manager.adopt(self._sandboxes.refs())
            unsent = unsent if answer.log == earlier_log else []
            await self._sandboxes.take_over(unsent, answer.orders)
            self._apply(answer, reconciling=True)
            self._tasks.create_task(self._meters.keep_sampling())
            self._tasks.create_task(self._meters.keep_reporting(self._outbox.append))
            self._tasks.create_task(
                self._cache_stats.keep_reporting(self._sandboxes, self._outbox.append)
            )

            serving = asyncio.Event()
            self._tasks.create_task(self._exec_server.run(serving.set))
            await serving.wait()
            await self._send_heartbeat()
            ready()
            while True:
                await self._must_rejoin.wait()
                self._apply(await self._join(), reconciling=True)

    async def close(self) -> None:
        await self._egress_manager.close()
        self._private_networks.close()
        self._layer_source.close()
        self._layer_secrets.close()
        self._disk_space.close()

    def _evict(self, name: str, reason: str) -> bool:
        evicted = [self._sandboxes.evict(each, reason) for each in self._volumes.users_of(name)]
        return any(evicted)

    async def _delete_volumes(self, ids: list[str]) -> None:
        if deleted := await self._volumes.delete(ids):
            await self._outbox.append([VolumesDeleted(self._name, deleted)])

    async def _send_heartbeats(self) -> NoReturn:
        """Send heartbeats, even while joining, so that the node survives placement's absence."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._sandboxes.lose_unreadable()
            self._egress_manager.refresh()
            self._withdraw_failed_backends()
            await self._send_heartbeat()

    def _withdraw_failed_backends(self) -> None:
        """Stop offering a backend whose trial boot failed, so that requests learn why at once."""
        for name in self._capacity.backends:
            if (
                isinstance(backend := self._backends[name], MachineBackend)
                and backend.unavailable_reason
            ):
                self._capacity = replace(
                    self._capacity,
                    backends=tuple(each for each in self._capacity.backends if each != name),
                    missing={
                        **self._capacity.missing,
                        name: backend.unavailable_reason[:MAX_REMARK],
                    },
                )
                self._rejoin()

    def _after_outage(self, began: float) -> None:
        """Rejoin, as the node may have been declared lost meanwhile.

        Asking placement would not do, as it may lag behind the log. It answers a join only once it
        has read that event, and so every loss before it.
        """
        idleness.discount_idle_time(self._sandboxes, began)
        self._rejoin()

    def _rejoin(self) -> None:
        self._log_name = None
        self._must_rejoin.set()

    async def _join(self) -> Assignments:
        """Take the node's role in the log, and learn what the node should hold."""
        while True:
            await self._outbox.join(NodeJoined(self._name, self._capacity))
            held = self._sandboxes.refs()
            request = Reconcile(self._name, self._outbox.writer.name, held)
            subject = subjects.reconcile(self._name)
            try:
                answer = await self._bus.call(
                    subject, request, Assignments, patience=_JOIN_SECONDS, resend=0.2
                )
                break
            except Unavailable as error:
                logger.warning("waiting for placement: %s", error)
        if answer.log != self._folder.log:
            # Without a node.json, the sandboxes belong to a log that wants any of them.
            wanted = {
                assignment.sandbox for assignment in answer.orders if assignment.want != "ended"
            }
            is_theirs = self._folder.log is None and not wanted.isdisjoint(held)
            if len(self._sandboxes) and not is_theirs:
                raise Conflict(
                    f"the sandboxes in {self._folder.path} belong to the log "
                    f"{self._folder.log or 'that its damaged node.json named'}, "
                    f"but {self._bus.address} has the log {answer.log}. They were left running. "
                    "Point the node at their cluster, or end them with `dsec down`."
                )
            self._folder.belong_to(answer.log)
            self._sandboxes.forget_ended()
        return answer

    async def _receive_assignments(self, message: Msg) -> None:
        assignments = _decode_assignments(message.data)
        if assignments.rejoin:
            self._rejoin()
        elif assignments.log == self._log_name and assignments.writer == self._outbox.writer.name:
            self._apply(assignments)

    def _apply(self, assignments: Assignments, *, reconciling: bool = False) -> None:
        self._log_name = assignments.log
        self._must_rejoin.clear()  # if a request made meanwhile still stands, it is made again
        for assignment in assignments.orders:
            self._sandboxes.apply(assignment, reconciling=reconciling)
        if assignments.delete_volumes:
            self._tasks.create_task(self._delete_volumes(assignments.delete_volumes))
        if reconciling:
            self._outages.release_calls()

    async def _send_heartbeat(self) -> None:
        if not self._bus.connected:  # it would be stale by the time that it was sent
            return
        self._measure()
        reading = self._reading()
        pressure_mb = self._admission.pressure_mb(reading)
        refusing = self._admission.refusal(reading)
        totals = self._census.totals(self._outbox.posted)
        idle, cold = self._census.idle(
            may_end=self._outages.reachable,
            may_pause=bool(pressure_mb or self._memory.swap_free_mb),
            urgent=bool(pressure_mb),
        )
        heartbeat = Heartbeat(
            node=self._name,
            writer=self._outbox.writer.name,
            sandboxes=len(self._sandboxes),
            cpu_seconds=self._load.cpu_seconds,
            memory_mb=self._load.memory_mb,
            refusing=None if refusing == "full" else refusing,  # placement's count is fresher
            layers=self._sandboxes.recent_layers(),
            idle=idle,
            cold=cold,
            pressure_mb=pressure_mb,
            swap_free_mb=self._memory.swap_free_mb,
            paused=totals.paused,
            asked_cpus=totals.asked_cpus,
            asked_memory_mb=totals.asked_memory_mb,
            checks_jobs=True,
        )
        node_metrics.update(self._capacity, reading, heartbeat, refusing=refusing is not None)
        await self._bus.publish(subjects.heartbeat(self._name), wire.encode(heartbeat))
        await self._outages.probe()

    def _refusal(self, spec: Spec) -> str | None:
        if time.monotonic() - self._measured_at > _FRESH_SECONDS:
            # Without a budget the host's own figure decides, which is cheaper to read.
            self._measure(sandboxes=self._capacity.memory_mb < self._memory.total_mb)
        if reason := self._admission.refusal(self._reading(), spec):
            metrics.NODE_REFUSALS.add(reason.replace(" ", "_"))
        return reason

    def _measure(self, *, sandboxes: bool = True) -> None:
        """Read the host's memory, which visits every loop device, and what sandboxes use."""
        self._memory, self._measured_at = node_limits.memory(), time.monotonic()
        if sandboxes:
            loads = [backend.load() for backend in self._backends.values()]
            self._load = Load(
                sum(load.cpu_seconds for load in loads), sum(load.memory_mb for load in loads)
            )

    def _reading(self) -> Reading:
        capped = self._sandboxes if self._capacity.overcommit is not None else ()
        return Reading(
            host_mb=self._memory.total_mb,
            available_mb=self._memory.available_mb,
            stalled_percent=resources.stalled_percent(),
            disk_free_mb=resources.disk_free_mb(self._folder.path),
            used_mb=self._load.memory_mb,
            asked_mb=sum(each.record.spec.memory_mb for each in capped if not each.paused),
            sandboxes=len(self._sandboxes),
        )
