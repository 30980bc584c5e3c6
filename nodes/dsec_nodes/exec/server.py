"""Receives clients' calls from the bus, and hands each to its sandbox's `Session`."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from nats.aio.msg import Msg

from dsec_events.api import node_calls, node_verbs, subjects, wire
from dsec_events.api.assignments import AttemptRef
from dsec_events.api.job_scope import JobScope
from dsec_events.api.projects import direct, job_of
from dsec_events.log.appender import Appender
from dsec_events.log.stream import TRAJECTORIES
from dsec_events.model.errors import Error, InvalidRequest, SandboxEnded, Unavailable
from dsec_events.model.spec import MACHINES, Image, Spec
from dsec_events.telemetry import metrics
from dsec_events.transport.backpressure import InFlightLimiter
from dsec_events.transport.bus import Bus
from dsec_events.transport.unanswered import log_refusal
from dsec_layers.store import Store
from dsec_layers.uploads import Uploads
from dsec_nodes.audit import Audit
from dsec_nodes.backend import Instance, Machine, VolumeSource
from dsec_nodes.exec.composition_savepoints import SavedCompositions
from dsec_nodes.exec.context import ChangeNetworks, NodeContext, SessionContext, SetNetwork
from dsec_nodes.exec.deadline import LayerWaitSeconds
from dsec_nodes.exec.executor import ContainerExecutor, Executor
from dsec_nodes.exec.faults import FaultSince, no_faults
from dsec_nodes.exec.function_executor import FunctionExecutor
from dsec_nodes.exec.guest_gate import GuestGate
from dsec_nodes.exec.inherited_state import NOTHING_INHERITED
from dsec_nodes.exec.journal import Journal
from dsec_nodes.exec.payloads import Payloads
from dsec_nodes.exec.programs import Defaults, printable
from dsec_nodes.exec.savepoint_workers import SavepointWorkers
from dsec_nodes.exec.savepoints import Savepoints
from dsec_nodes.exec.secrets import Secrets
from dsec_nodes.exec.session import Session
from dsec_nodes.exec.shared_secrets import SharedSecrets
from dsec_nodes.exec.snapshots import Snapshots
from dsec_nodes.exec.takeover import Takeovers
from dsec_nodes.exec.tasks import Tasks
from dsec_nodes.exec.vm_executor import VmExecutor
from dsec_nodes.function.instance import StatelessSandbox
from dsec_nodes.host.cpu_priority import CpuPriority
from dsec_nodes.isolation import node_limits

logger = logging.getLogger(__name__)

MAX_CALL_BYTES = 4 << 20
"""The most JSON in a call. Its step has to fit in a message too, together with the result."""
MAX_HELD_CALLS = 100_000
MAX_HELD_BYTES = 512 << 20
"""Limits on calls that are not yet answered. One project may have half of either."""


async def _refuse_network_change(*_: object) -> None:
    raise InvalidRequest("this sandbox's backend cannot change its network")


def _no_volume(target: str) -> VolumeSource:
    raise InvalidRequest("the sandbox has no volumes")


async def _awake() -> None:
    """For a sandbox that nothing pauses."""


class ExecServer:
    def __init__(self, bus: Bus, node: str, store: Store, audit: Audit) -> None:
        self._bus = bus
        self._node = NodeContext(
            node,
            bus,
            Appender(bus, TRAJECTORIES, node),
            Payloads(store, Uploads(store)),
            Snapshots(bus, node, store),
            Tasks(),
            audit,
            CpuPriority(node_limits.cores()),
            SavepointWorkers(Appender(bus, TRAJECTORIES, node)),
        )
        self.takeovers = Takeovers(self._node)
        self._saved_compositions = SavedCompositions()
        self._shared_secrets = SharedSecrets()
        self._sessions: dict[tuple[str, str], Session] = {}
        self._in_flight = InFlightLimiter(f"node {node}", MAX_HELD_CALLS, MAX_HELD_BYTES)

    async def run(self, ready: Callable[[], None]) -> None:
        """Serve until cancelled. Sandboxes and their commands go on, for the next agent."""
        wire.keep_chunks_in_the_heap()
        call = subjects.node_call(self._node.name, "*")
        subscriptions = [
            await self._bus.subscribe(route(call), self._receive)
            for route in (subjects.served, direct)
        ]
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._node.log.run())
                group.create_task(self._node.savepoints.log.run())
                group.create_task(self.takeovers.log.run())
                group.create_task(self._node.payloads.expire_uploads())
                ready()
        finally:
            if not self._bus.nats.is_closed:
                for subscription in subscriptions:
                    await subscription.unsubscribe()
            await self._node.tasks.cancel()
            await self._node.snapshots.close()
            await self._node.savepoints.close()
            for session in self._sessions.values():
                session.detach()

    async def open(
        self,
        sandbox: AttemptRef,
        spec: Spec,
        image: Image,
        instance: Instance,
        journal: Journal,
        on_broken: Callable[[str], None],
        fault_since: FaultSince = no_faults,
        set_network: SetNetwork = _refuse_network_change,
        change_networks: ChangeNetworks = _refuse_network_change,
        *,
        fresh_fork: bool = False,
        volume_at: Callable[[str], VolumeSource] = _no_volume,
        has_accepted: Callable[[], bool] = lambda: False,
        layer_wait: LayerWaitSeconds = lambda: (0.0, 0.0),
        services: Callable[[], set[str]] = set,
        gate: GuestGate | None = None,
        wake: Callable[[], Awaitable[None]] = _awake,
        on_activity: Callable[[], None] = lambda: None,
    ) -> Session:
        """Serve a sandbox, resuming the steps that `journal` shows to be under way.

        `on_broken` is called once, if the init dies or breaks the protocol. A step or a read
        for whose time `fault_since` gives a cause ends in `Unavailable`. `wake` is awaited before
        whatever needs the workload to run.
        `on_activity` is called when a call or a step begins or ends. `services` names those of its
        composition that are on the node or about to be, and are not ending.
        """
        unlogged = journal.recover()
        from_parent = journal.layer_secrets() or (spec.origin and journal.inherited_secrets())
        later = journal.passed_keys() or journal.key_sources() or journal.shared_secrets()
        has_secrets = spec.secret_names or from_parent or later
        secrets = Secrets(sandbox.id, spec.secret_names, journal) if has_secrets else None
        context = SessionContext(
            sandbox=sandbox,
            instance=instance,
            defaults=Defaults(spec, image, secrets),
            journal=journal,
            inherited=NOTHING_INHERITED if spec.origin is None else journal.inherited_state(),
            node=self._node,
            fault_since=fault_since,
            set_network=set_network,
            change_networks=change_networks,
            layer_wait=layer_wait,
            volume_at=volume_at,
            has_accepted=has_accepted,
            gate=gate or GuestGate(),
        )
        try:
            executor = await _connect(context, fresh_fork=fresh_fork)
            self._shared_secrets.join(context)
        except (OSError, Unavailable) as error:
            for step in unlogged:
                self._node.log_interrupted(step, str(error))
            raise
        if spec.savepoints and spec.member:
            context.savepoints = self._saved_compositions.join(context, executor.init, services)
        elif spec.savepoints:
            context.savepoints = Savepoints(context, executor.init)
        if context.savepoints is not None:
            context.savepoints.recover()
        session = Session(executor, wake, on_activity, on_broken, self._drop)
        for step in unlogged:
            session.trajectory.take_over(step)
        session.update_idle_time()
        self._sessions[sandbox.project, sandbox.id] = session
        return session

    def _drop(self, session: Session, sandbox: AttemptRef) -> None:
        self._shared_secrets.leave(session.executor.context)
        if self._sessions.get((sandbox.project, sandbox.id)) is session:
            del self._sessions[sandbox.project, sandbox.id]

    async def _receive(self, message: Msg) -> None:
        try:
            self._in_flight.acquire(subjects.project_of(message.subject), len(message.data))
        except Unavailable as refusal:
            await self._reply(message, wire.encode(refusal), time.monotonic())
        else:
            self._node.tasks.start(self._serve(message))

    async def _serve(self, message: Msg) -> None:
        began = time.monotonic()
        try:
            reply = await self._answer(message)
        except Error as error:
            reply = wire.encode(error)
        except Exception as error:
            logger.exception("a call on %s failed", message.subject)
            reply = wire.encode(Error(f"the node failed: {printable(repr(error))}"))
        finally:
            self._in_flight.release(subjects.project_of(message.subject), len(message.data))
        await self._reply(message, reply, began)

    async def _reply(self, message: Msg, reply: bytes, began: float) -> None:
        metrics.record_call(message.subject, reply, began)
        if message.reply:
            try:
                await self._bus.publish(message.reply, reply)
            except InvalidRequest as too_large:
                await self._bus.publish(message.reply, wire.encode(too_large))
        elif wire.is_failure(reply):
            try:
                wire.decode_reply(reply, object)
            except Error as error:
                log_refusal(message.subject, wire.split(message.data)[0], error)

    async def _answer(self, message: Msg) -> bytes:
        verb = message.subject.rpartition(".")[2]
        if verb not in node_verbs.BY_VERB:
            raise InvalidRequest(
                f"a node has no call {verb!r}; it has {', '.join(node_verbs.BY_VERB)}"
            )
        head, body = wire.split(message.data)
        if len(head) > MAX_CALL_BYTES:
            raise InvalidRequest(
                f"the call has {len(head):,} bytes of JSON, over the limit of {MAX_CALL_BYTES:,}; "
                "pass large data in a file or on stdin"
            )
        call = wire.decode_call(head, node_verbs.BY_VERB[verb])
        project = subjects.project_of(message.subject)
        if (job := job_of(message.subject)) is not None:
            for id in call.sandboxes if isinstance(call, node_calls.Entrust) else (call.sandbox,):
                if session := self._sessions.get((project, id)):
                    session.authorize(JobScope(job), call)
        if isinstance(call, node_calls.Entrust):
            for id in call.sandboxes:
                if session := self._sessions.get((project, id)):  # else it has ended
                    session.set_secrets(call.secrets, call.keys)
            return wire.encode(node_calls.Done())
        assert isinstance(call, node_calls.NodeCall)
        session = self._sessions.get((project, call.sandbox))
        if session is None:
            raise SandboxEnded(f"node {self._node.name} does not hold sandbox {call.sandbox}")
        return await session.answer(call, body)


async def _connect(context: SessionContext, *, fresh_fork: bool) -> Executor:
    """Choose the executor for the sandbox's backend, and connect it."""
    instance = context.instance
    if isinstance(instance, StatelessSandbox):
        return FunctionExecutor(context, instance)
    if context.spec.backend in MACHINES and isinstance(instance, Machine):
        return await VmExecutor.connect(context, instance, fresh_fork=fresh_fork)
    return await ContainerExecutor.connect(context)
