"""Brings each of a node's sandboxes to the state that its latest assignment wants."""

import asyncio
import dataclasses
import functools
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from dsec_events.api.assignments import Assignment, AttemptRef
from dsec_events.model.errors import Error, InvalidRequest, Problem, Unavailable
from dsec_events.model.events import Failed, Lost, MainFailed, Recovering, Refused, Started, Stopped
from dsec_events.model.interning import intern
from dsec_events.model.spec import MACHINES, Spec, Usage
from dsec_events.telemetry import metrics
from dsec_layers.secret_list import SecretList
from dsec_nodes.agent.admission import Admission
from dsec_nodes.agent.disk_space import DiskSpace
from dsec_nodes.agent.fault_causes import FaultCauses
from dsec_nodes.agent.guests import Guests
from dsec_nodes.agent.layer_secrets import LayerSecrets
from dsec_nodes.agent.layer_source import CACHE_ENDED, LayerSource, Unreadable
from dsec_nodes.agent.layer_waits import LayerWait, LayerWaits
from dsec_nodes.agent.local_sandbox import LocalSandbox, SandboxRecord, decode_record, name_of
from dsec_nodes.agent.main_process.registry import MainProcesses
from dsec_nodes.agent.meters import Meters
from dsec_nodes.agent.network_changes import NetworkChanges
from dsec_nodes.agent.outbox import AnyReport, Entry, LastReport, Outbox
from dsec_nodes.agent.pause import PauseContext, PauseController, Spawn
from dsec_nodes.agent.peers import PeerIndex
from dsec_nodes.agent.sandbox_networks import SandboxNetworks
from dsec_nodes.agent.shared_network import joining_network
from dsec_nodes.agent.start_order import StartOrder
from dsec_nodes.agent.volumes import NodeVolumes, seed_layers
from dsec_nodes.backend import Backend, Machine, StartParams, VolumeSource
from dsec_nodes.exec import ExecServer, Journal, Journals
from dsec_nodes.exec.inherited_state import SavedForkPoint
from dsec_nodes.network.accepted import has_accepted
from dsec_nodes.network.manager import EgressManager
from dsec_nodes.network.private.manager import PrivateNetworks

logger = logging.getLogger(__name__)

R = TypeVar("R", bound=AnyReport)

MAX_STARTING = 32
MAX_STOPPING = 32
REMEMBER_ENDED = 20_000
"""How many ended attempts are remembered, so that a late assignment cannot start one again."""
REMEMBER_LAYERS = 128
_POLL_SECONDS = 0.05


@dataclass(eq=False, kw_only=True)
class Reconciler:
    """The collection of a node's sandboxes. Start reading at `apply`."""

    node: str
    journals: Journals
    backends: Mapping[str, Backend]
    layer_source: LayerSource
    layer_secrets: LayerSecrets
    layer_waits: LayerWaits
    disk_space: DiskSpace
    volumes: NodeVolumes
    exec_server: ExecServer
    egress_manager: EgressManager
    private_networks: PrivateNetworks
    outbox: Outbox
    admission: Admission
    meters: Meters
    on_ended: Callable[[SandboxRecord], None]
    refusal: Callable[[Spec], str | None]
    """Why the node cannot take such a sandbox now, if it cannot."""
    hold_call: Callable[[], Awaitable[None]]
    """Waits while it is not known whether the cluster has declared the node lost."""
    spawn: Spawn

    def __post_init__(self) -> None:
        self._sandboxes: dict[str, LocalSandbox] = {}
        self._peers = PeerIndex[LocalSandbox]()
        self._start_order = StartOrder()
        self._faults = FaultCauses(self.layer_source, self.disk_space, self.volumes)
        journal_of = functools.partial(Journal, self.journals)
        self._networks = SandboxNetworks(self.egress_manager, self.private_networks, journal_of)
        self._network_changes = NetworkChanges(
            self.node, self.private_networks, self._peers, self.journals, self.outbox
        )
        self._ended: OrderedDict[str, AnyReport] = OrderedDict()
        self._layers: OrderedDict[str, None] = OrderedDict()
        self._mounts: set[str | None] = set()
        """The layer cache's mounts that running sandboxes may be reading from."""
        self._starting = asyncio.Semaphore(MAX_STARTING)
        self._stopping = asyncio.Semaphore(MAX_STOPPING)
        self._pause_context = PauseContext(self.node, self.outbox, self.spawn)
        self._main_processes = MainProcesses(self.node, self.outbox)
        self._guests = Guests(
            self.private_networks, self._main_processes, self._networks, self.volumes
        )

    def __len__(self) -> int:
        return len(self._sandboxes)

    def __iter__(self) -> Iterator[LocalSandbox]:
        return iter(self._sandboxes.values())

    def refs(self) -> list[AttemptRef]:
        return [sandbox.ref for sandbox in self._sandboxes.values()]

    def recent_layers(self) -> frozenset[str]:
        return frozenset(self._layers)

    def lose_unreadable(self) -> None:
        """End the sandboxes whose layers went with the cache that served them."""
        if gone := {mount for mount in self._mounts if not self.layer_source.serves(mount)}:
            self._mounts -= gone
            for sandbox in self._sandboxes.values():
                if sandbox.session is not None and sandbox.record.mount in gone:
                    self._begin_ending(sandbox, CACHE_ENDED)

    def evict(self, name: str, reason: str) -> bool:
        """End a sandbox as lost, to free what it holds. False if it is not being served."""
        if (sandbox := self._sandboxes.get(name)) is None or sandbox.session is None:
            return False
        self._begin_ending(sandbox, reason)
        return True

    def forget_ended(self) -> None:
        """Forget the ended attempts, as a new log numbers its sandboxes from the start again."""
        self._ended.clear()

    async def recover(self) -> None:
        """Find the sandboxes of an earlier agent, and clear away what it left half started."""
        try:
            records = {name: decode_record(data) for name, data in self.journals.records().items()}
        except msgspec.DecodeError as error:
            raise self.journals.unreadable(error) from error
        for backend in self.backends.values():
            for name, instance in (await backend.recover()).items():
                if name in records:
                    sandbox = self._add(LocalSandbox(records[name], instance=instance))
                    await self._watch_disk(sandbox, fresh=False)
                else:  # the log does not know that it started, so nobody has used it
                    await instance.destroy()
        for name in records.keys() - self._sandboxes.keys():
            await self.journals.delete(name)
        await self._networks.recover_endpoints(self)
        await self._guests.recover(self)

    async def take_over(self, unsent: list[Entry], assignments: list[Assignment]) -> None:
        """Continue the earlier agent's work: send its reports, and serve its sandboxes."""
        can_recover = {each.sandbox for each in assignments if each.can_recover}
        for entry in unsent:
            self.outbox.post(entry)
            if isinstance(entry.report, LastReport):
                self._ended[f"{entry.serial}-{entry.report.attempt}"] = entry.report
        for sandbox in list(self._sandboxes.values()):
            try:
                await self.volumes.adopt(sandbox)
                if not sandbox.gate.guest:
                    await self._guests.return_files(sandbox)
                await self._networks.recover_egress(sandbox)
                await (await self._open_session(sandbox, recovered=True)).recover()
                self._supervise(sandbox, sandbox.record.spec.start_timeout)
            except (OSError, Error) as error:
                why = f"it broke while the node agent was away ({error})"
                if (ref := sandbox.ref) in can_recover:
                    await self._destroy(sandbox, why)
                    self._report_end(ref, self._event(ref, Recovering, why))
                else:
                    await self._end(sandbox, why)

    def apply(self, assignment: Assignment, *, reconciling: bool = False) -> None:
        """Act on one assignment, which may be late or a duplicate."""
        ref, name = assignment.sandbox, name_of(assignment.sandbox)
        sandbox = self._sandboxes.get(name)
        if sandbox is not None:
            if assignment.generation < sandbox.generation:
                return
            sandbox.generation = assignment.generation
            if assignment.want == "ended":
                self._begin_ending(sandbox, assignment.lost)
            elif sandbox.pause is not None and not sandbox.ending:
                if assignment.spec is None:
                    sandbox.pause.apply(assignment, reconciling=reconciling)
                    self.meters.sample_soon(sandbox)
                elif ref.serial not in self.outbox:
                    self._report_again(ref, self._started(sandbox))
                    self._main_processes.report_again(sandbox)
        elif name in self._ended:
            self._report_again(ref, self._ended[name])
        elif assignment.want == "ended":
            self._report_end(ref, self._event(ref, Stopped, Usage()))
        elif assignment.spec is None or assignment.image is None:
            gone = Recovering if assignment.can_recover else Lost
            self._report_end(ref, self._event(ref, gone, "its node no longer has it"))
        elif reason := self.refusal(assignment.spec):
            self._report_end(ref, self._event(ref, Refused, reason))
        else:
            record = SandboxRecord(
                ref, intern(assignment.spec), intern(assignment.image), volumes=assignment.volumes
            )
            sandbox = self._add(LocalSandbox(record, assignment.generation))
            self.admission.begin_start()
            ready_by = time.monotonic() + (assignment.ready_within or 0.0)
            starting = self.spawn(self._start(sandbox, ready_by, assignment.takes_over))
            starting.add_done_callback(lambda _: self.admission.end_start())

    def _add(self, sandbox: LocalSandbox) -> LocalSandbox:
        self._sandboxes[sandbox.name] = sandbox
        sandbox.groups = self._peers.add(sandbox, sandbox.ref.project, sandbox.record.shared())
        return sandbox

    async def _start(self, sandbox: LocalSandbox, ready_by: float, takes_over: bool) -> None:
        ref = sandbox.ref
        try:
            self.egress_manager.check(sandbox.record.spec.network)
            if takes_over:
                await self._copy_journal(sandbox)
            # Outside the semaphore, so that waiting for one layer holds up no other sandbox.
            fork_point = self._fork_point(sandbox.record)
            layers, mount, revisions = await self.layer_source.files(sandbox.record.image.layers)
            sandbox.record = replace(sandbox.record, mount=mount, revisions=revisions)
            seeds = seed_layers(sandbox)
            seed_files = (await self.layer_source.files(seeds)).files if seeds else ()
            digests = sandbox.record.image.layers + seeds
            secrets = await self.layer_secrets.of(digests, layers + seed_files)
            volumes = await self.volumes.attach(sandbox, dict(zip(seeds, seed_files, strict=True)))
            await self._guests.enter(sandbox)
            await self._start_order.wait_for_turn(sandbox)
            async with self._starting:
                if not sandbox.ending:
                    await self._create(sandbox, layers, volumes, secrets, fork_point)
        except (OSError, Error) as error:
            logger.warning("could not start sandbox %s: %s", ref.id, error, extra=ref.tags)
            await self._destroy(sandbox)
            if isinstance(error, InvalidRequest | Unreadable):
                self._report_end(ref, self._event(ref, Failed, error.problem()))
            else:
                metrics.NODE_REFUSALS.add("could_not_start")
                self._report_end(ref, self._event(ref, Refused, str(error)))
            return
        if sandbox.ending:
            await self._end(sandbox)
        else:
            self.outbox.post(Entry(ref.serial, self._started(sandbox)))
            self._supervise(sandbox, ready_by - time.monotonic())

    async def _copy_journal(self, sandbox: LocalSandbox) -> None:
        """Fill a recovered sandbox's journal from the log, once no earlier attempt is left here."""
        ref = sandbox.ref
        for attempt in range(1, ref.attempt):
            while earlier := self._sandboxes.get(name_of(replace(ref, attempt=attempt))):
                self._begin_ending(earlier, "it starts again from its last savepoint")
                await asyncio.sleep(_POLL_SECONDS)
        await self.journals.delete(sandbox.name)  # what an earlier agent had copied
        journal = Journal(self.journals, sandbox.name)
        await self.exec_server.takeovers.take(ref, sandbox.record.spec, journal)

    def _supervise(self, sandbox: LocalSandbox, timeout: float) -> None:
        def fail(problem: Problem) -> None:
            sandbox.failure = problem
            self._begin_ending(sandbox)

        if not sandbox.ending:
            self._main_processes.open(sandbox, timeout, fail)

    def _started(self, sandbox: LocalSandbox) -> Started:
        instance, is_machine = sandbox.instance, sandbox.record.spec.backend in MACHINES
        vmm = instance.vmm if is_machine and isinstance(instance, Machine) else None
        addresses = sandbox.endpoints.addresses() if sandbox.endpoints else msgspec.UNSET
        others = (sandbox.session and sandbox.session.has_other_secrets) or msgspec.UNSET
        return self._event(sandbox.ref, Started, vmm, sandbox.disk_limit_mb, addresses, others)

    def _fork_point(self, record: SandboxRecord) -> SavedForkPoint | None:
        if record.spec.origin is None:
            return None
        fork_point = self.journals.fork_point(record.sandbox.project, record.spec.origin)
        fork_point.check(record.spec, record.image)
        return fork_point

    async def _create(
        self,
        sandbox: LocalSandbox,
        layers: tuple[Path, ...],
        volumes: Mapping[str, VolumeSource],
        secrets: SecretList,
        fork_point: SavedForkPoint | None,
    ) -> None:
        record, name, ref, spec = sandbox.record, sandbox.name, sandbox.ref, sandbox.record.spec
        backend = self.backends.get(spec.backend)
        if backend is None:
            raise Error(f"node {self.node} has no {spec.backend} backend")
        revisions = tuple(zip(layers, record.revisions, strict=False))  # cached files have none
        params = StartParams(
            name,
            spec.hostname or ref.id,
            spec,
            layers,
            ref.project,
            record.image.disk,
            revisions=revisions,
            volumes=volumes,
            workdir=spec.workdir or record.image.workdir or "/",
            folders=record.image.volumes,
        )
        if fork_point is not None:
            files = dict(zip(record.image.layers, layers, strict=True))
            base = tuple(files[each] for each in fork_point.lineage.base)
            params = dataclasses.replace(params, layers=base, snapshot_base=layers)
        with joining_network(sandbox, await self._networks.reserve(sandbox, params)) as params:
            sandbox.instance = await backend.start(params)
        if sandbox.endpoints is not None:
            await self.private_networks.connect(sandbox.endpoints, sandbox.instance)
        await self._watch_disk(sandbox, fresh=fork_point is None)
        record = sandbox.record = replace(sandbox.record, began=time.monotonic())
        if spec.network != "none" and not spec.network_owner:
            await self._networks.open_egress(sandbox, spec.network)
        self.journals.begin(name, msgspec.json.encode(record))
        if secrets:
            Journal(self.journals, name).save_layer_secrets(secrets)
        if fork_point is not None and spec.origin is not None:
            Journal(self.journals, name).inherit(ref, spec.origin, fork_point)
        await self._open_session(sandbox, fresh_fork=fork_point is not None)
        for layer in record.image.layers:
            self._layers[layer] = None
            self._layers.move_to_end(layer)
        while len(self._layers) > REMEMBER_LAYERS:
            self._layers.popitem(last=False)

    async def _watch_disk(self, sandbox: LocalSandbox, *, fresh: bool) -> None:
        record = sandbox.record
        assert sandbox.instance is not None
        if (disk := sandbox.instance.disk) is not None:
            baseline = await self.disk_space.add(
                sandbox.name, disk, record.spec.disk_mb, record.disk_baseline, fresh=fresh
            )
            sandbox.record = replace(record, disk_baseline=baseline)
            sandbox.disk_limit_mb = self.disk_space.limit_mb(sandbox.name)

    async def _open_session(
        self, sandbox: LocalSandbox, *, fresh_fork: bool = False, recovered: bool = False
    ) -> PauseController:
        record = sandbox.record
        self._faults.watch(sandbox, recovered=recovered)
        journal = Journal(self.journals, sandbox.name)
        on_broken = functools.partial(self._begin_ending, sandbox)
        assert sandbox.instance is not None
        session = sandbox.session = await self.exec_server.open(
            sandbox.ref,
            record.spec,
            record.image,
            sandbox.instance,
            journal,
            on_broken=on_broken,
            fault_since=functools.partial(self._faults.since, sandbox),
            set_network=functools.partial(self._networks.set_policy, sandbox),
            change_networks=functools.partial(self._network_changes.apply, sandbox),
            fresh_fork=fresh_fork,
            volume_at=functools.partial(self.volumes.mounted_at, sandbox),
            has_accepted=functools.partial(has_accepted, sandbox.instance, sandbox.record.spec),
            services=sandbox.fellow_services,
            layer_wait=functools.partial(self.layer_waits.read, sandbox, LayerWait()),
            gate=sandbox.gate,
            wake=functools.partial(self._wake, sandbox),
            on_activity=functools.partial(self.meters.sample_soon, sandbox),
        )
        sandbox.pause = PauseController(
            self._pause_context,
            sandbox.ref,
            session.workload,
            session,
            journal,
            on_broken,
            lambda: sandbox.idle_since,
        )
        self._mounts.add(record.mount)
        self.meters.open(sandbox)
        self._start_order.notify(sandbox)
        return sandbox.pause

    async def _wake(self, sandbox: LocalSandbox) -> None:
        """Return once a sandbox is ready for a call: it runs, and has its network if it should."""
        await self.hold_call()
        await sandbox.wait_for_network()
        for resuming in [each.wake() for each in sandbox.pauses_to_end()]:
            await resuming

    def _begin_ending(self, sandbox: LocalSandbox, lost: str | None = None) -> None:
        if not sandbox.ending:
            sandbox.ending = True
            self._start_order.notify(sandbox)
            self._main_processes.begin_ending(sandbox)
            if sandbox.session is not None:  # else it is starting, and `_start` will end it
                self.spawn(self._end(sandbox, lost))
            # At once, or a command in another member could fail for the lack of this one.
            if lost and (member := sandbox.record.spec.member):
                for each in sandbox.own_members() if member.guest_of else sandbox.with_peers:
                    self._begin_ending(each, f"service {member.service} was lost: {lost}")

    async def _end(self, sandbox: LocalSandbox, lost: str | None = None) -> None:
        ref, session = sandbox.ref, sandbox.session
        usage = await self._destroy(sandbox, lost)
        if sandbox.failure is not None:
            self._report_end(ref, self._event(ref, MainFailed, sandbox.failure, usage))
        elif lost is None:
            others = session.has_other_secrets if session else msgspec.UNSET
            self._report_end(ref, self._event(ref, Stopped, usage, others))
        else:
            self._report_end(ref, self._event(ref, Lost, lost, usage))

    async def _destroy(self, sandbox: LocalSandbox, lost: str | None = None) -> Usage:
        sandbox.ending = True
        self._start_order.notify(sandbox)
        savepoints = sandbox.session and sandbox.session.savepoints
        if savepoints:
            savepoints.begin_ending()
        if savepoints and lost is None and sandbox.record.spec.member:
            await savepoints.flush()  # a step's savepoint must not show its services stopping
        await self._main_processes.close(sandbox, lost=lost is not None)
        if savepoints and lost is None:
            await savepoints.flush()
        if sandbox.session is not None:
            sandbox.session.close(lost)
            sandbox.session = None
        if savepoints:
            await savepoints.close()
        if sandbox.pause is not None:
            await sandbox.pause.close()
            sandbox.pause = None
        if sandbox.egress is not None:
            await self.egress_manager.detach(sandbox.egress)
        if sandbox.instance is not None and sandbox.lends_network:
            await self.private_networks.cut_off(sandbox.instance)
        usage, name = Usage(), sandbox.name
        self.disk_space.remove(name)
        if sandbox.instance is not None:
            try:
                async with self._stopping:
                    usage = await sandbox.instance.destroy()
            except (OSError, Error):
                logger.exception(
                    "could not free all of %s; the next agent will try again",
                    name,
                    extra=sandbox.ref.tags,
                )
        if sandbox.gate.guest:
            await self._guests.return_files(sandbox)
        await self.volumes.detach(sandbox)
        if sandbox.endpoints is not None:
            await self.private_networks.leave(sandbox.endpoints)
        await self._guests.leave(sandbox)
        try:
            await self.journals.delete(name, has_savepoints=bool(sandbox.record.spec.savepoints))
        except Unavailable as error:
            logger.warning("the journal of %s is left for the next agent: %s", name, error)
        del self._sandboxes[name]
        self._peers.remove(sandbox, sandbox.ref.project, sandbox.record.shared())
        self._faults.forget(sandbox)
        self.on_ended(sandbox.record)
        return self.meters.close(sandbox, usage)

    def _event(self, ref: AttemptRef, kind: Callable[..., R], *details: object) -> R:
        return kind(ref.project, ref.id, self.node, ref.attempt, *details)

    def _report_end(self, ref: AttemptRef, report: AnyReport) -> None:
        """Post an attempt's last report, and remember it for repeated assignments."""
        self._ended[name_of(ref)] = report
        if len(self._ended) > REMEMBER_ENDED:
            self._ended.popitem(last=False)
        self.outbox.post(Entry(ref.serial, report))

    def _report_again(self, ref: AttemptRef, report: AnyReport) -> None:
        """Answer a repeated assignment, unless the last report may still be on its way."""
        if ref.serial not in self.outbox:
            self.outbox.post(Entry(ref.serial, replace(report)))
