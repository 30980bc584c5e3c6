"""The state that a session's parts share: that of the node, and that of the sandbox."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from dsec_events.api.assignments import AttemptRef
from dsec_events.log.appender import Appender
from dsec_events.masking.keys import is_key
from dsec_events.masking.masks import NO_MASK, Mask
from dsec_events.model import shell_states
from dsec_events.model.errors import Error, NotFound, SandboxEnded, SandboxLost
from dsec_events.model.main_process import MainStatus, restarts_before
from dsec_events.model.network import Network
from dsec_events.model.savepoints import no_savepoints
from dsec_events.model.spec import Image, Spec
from dsec_events.model.steps import Ending, NetworkChange, Run, Step
from dsec_events.telemetry import metrics
from dsec_events.transport.bus import Bus
from dsec_nodes.audit import Audit
from dsec_nodes.backend import Instance, VolumeSource
from dsec_nodes.exec.deadline import Deadline, LayerWaitSeconds
from dsec_nodes.exec.execution import Execution
from dsec_nodes.exec.faults import FaultSince
from dsec_nodes.exec.file_watch import ReadWatch
from dsec_nodes.exec.guest_gate import GuestGate
from dsec_nodes.exec.inherited_state import InheritedState
from dsec_nodes.exec.journal import Journal
from dsec_nodes.exec.masked_payloads import MaskedPayloads
from dsec_nodes.exec.payloads import Payloads
from dsec_nodes.exec.programs import PROBE, Defaults
from dsec_nodes.exec.savepoint_workers import SavepointWorkers
from dsec_nodes.exec.savepoints import Savepoints
from dsec_nodes.exec.secrets import Secrets, is_masked
from dsec_nodes.exec.snapshots import Snapshots
from dsec_nodes.exec.tasks import Tasks, wait_at_most
from dsec_nodes.guest import InitClient
from dsec_nodes.guest.wire import MAX_WAIT_SECONDS
from dsec_nodes.host.cpu_priority import CpuPriority

SetNetwork = Callable[[Network], Awaitable[None]]
ChangeNetworks = Callable[[InitClient, NetworkChange], Awaitable[None]]
"""Applies a network policy, or raises an `Error`. It is repeated after an agent's restart."""


class MainProcess(Protocol):
    """What a rewind or a grade asks of a main process's supervisor."""

    @property
    def status(self) -> MainStatus: ...

    async def stays_quiet(self) -> bool:
        """Wait for a moment, and return whether its sandbox did next to nothing in it."""

    async def halt(self) -> None:
        """Kill it, whatever its restart policy."""

    async def start_again(self, ports: int) -> None:
        """Start it after `halt`, and return once it is ready and listens on that many ports."""

    async def next_status(self, known: MainStatus | None, seconds: float) -> MainStatus:
        """Its status, once that is no longer the `known` one, or after so many seconds."""


class ManualMainProcess(Protocol):
    """What the steps of a sandbox with `manual_start` ask of its supervisor."""

    @property
    def takes_commands(self) -> bool: ...

    def note_signal(self) -> None:
        """A client is about to signal it, so its death will not be the workload's doing."""

    async def start_main(self, asked_at: float) -> None: ...

    async def stop_main(self, signal: int | None, timeout: float | None) -> None: ...


@dataclass(frozen=True, slots=True)
class NodeContext:
    """What all sessions of one node share."""

    name: str
    bus: Bus
    log: Appender
    payloads: Payloads
    snapshots: Snapshots
    tasks: Tasks
    audit: Audit
    priority: CpuPriority
    savepoints: SavepointWorkers

    def log_interrupted(self, step: Step, lost: str | None = None) -> None:
        """Log a step whose sandbox ended while it ran, or was `lost` for that reason."""
        sandbox, during = f"sandbox {step.sandbox_id}", f"during step {step.step}"
        ended: Error = SandboxEnded(f"{sandbox} ended {during}")
        if lost is not None:
            ended = SandboxLost(f"{sandbox} was lost {during}: {lost}", reason=lost)
        result = step.result or failure(step, "interrupted", ended)
        count_step(step, result)
        self.log.append(replace(step, result=result))


@dataclass(slots=True, eq=False, kw_only=True)
class SessionContext:
    """What the parts of one sandbox's session share, whatever its backend."""

    sandbox: AttemptRef
    instance: Instance
    defaults: Defaults
    journal: Journal
    inherited: InheritedState
    node: NodeContext
    fault_since: FaultSince
    set_network: SetNetwork
    change_networks: ChangeNetworks
    layer_wait: LayerWaitSeconds
    volume_at: Callable[[str], VolumeSource]
    """Finds the managed volume at a mount point, or raises an `Error`."""
    has_accepted: Callable[[], bool]
    """Whether a container's workload has accepted a TCP connection. It blocks."""
    gate: GuestGate = field(default_factory=GuestGate)
    live: dict[str, Execution] = field(default_factory=dict)
    """The steps whose results the log does not have yet."""
    ended: bool = False
    main_run: str | None = None
    """If it has a main process: the id of its latest run, or of its first if that is to come."""
    main: MainProcess | None = None
    manual_main: ManualMainProcess | None = None
    has_listened: bool = False
    """In a shared network namespace: whether its main process has been seen to listen."""
    reads: ReadWatch | None = None
    """Of a member's `watched` files, from before its main process first starts."""
    savepoints: Savepoints | None = None
    recovering: Execution | None = None
    """Its `Recover` step, if it had one to take when this session began."""
    share_secrets: Callable[[], None] = field(default=lambda: None)
    """Has the other members of its composition mask the secrets that it has now."""
    payloads: Payloads = field(init=False)

    def __post_init__(self) -> None:
        plain, secrets = self.node.payloads, self.defaults.secrets
        self.payloads = plain if secrets is None else MaskedPayloads(plain, secrets)

    @property
    def spec(self) -> Spec:
        return self.defaults.spec

    @property
    def image(self) -> Image:
        return self.defaults.image

    @property
    def secrets(self) -> Secrets | None:
        return self.defaults.secrets

    def check_open(self) -> None:
        if self.ended:
            raise SandboxEnded(f"sandbox {self.sandbox.id} has ended")

    def require_savepoints(self) -> Savepoints:
        if self.savepoints is None:
            raise no_savepoints(self.sandbox.id)
        return self.savepoints

    def shell_state(self, name: str) -> str:
        """The script that a persistent shell starts with, after a rewind or a fork at a step."""
        states = self.savepoints.shells if self.savepoints else self.spec.shells or {}
        state = shell_states.unpacked(states.get(name, ""))
        return (self.mask or NO_MASK).unmask_exact_text(state)

    def is_main(self, id: str) -> bool:
        """Whether the id is one of those that runs of the main process have."""
        return self.main_run is not None and restarts_before(id) is not None

    def lookup(self, id: str) -> Step | None:
        return self.live[id].step if id in self.live else self.journal.find(id)

    def find(self, id: str) -> Step:
        self.check_open()
        if (step := self.lookup(id)) is None:
            raise NotFound(f"sandbox {self.sandbox.id} has had no step with the id {id!r}")
        return step

    async def wait_for_result(self, id: str, seconds: float) -> tuple[int, Ending | None]:
        """A step's number, and its result if the log has that within `seconds`."""
        if (execution := self.live.get(id)) is None:
            step = self.find(id)
            return step.step, step.result
        await wait_at_most(seconds, execution.result_logged)
        self.check_open()
        step = execution.step
        return step.step, step.result if execution.result_logged.is_set() else None

    def handle(self, step: Step) -> int:
        """The handle of a step's process in the init."""
        return self.inherited.handle(step.step)

    def log_start(self, execution: Execution) -> None:
        """Log a step that has no result yet."""

        async def confirm(recorded: asyncio.Event) -> None:
            await recorded.wait()
            execution.start_logged.set()

        self.node.tasks.start(confirm(self.node.log.append(execution.step)))

    async def audit(self, execution: Execution) -> None:
        """Report the system calls that a step's process was refused."""
        for refusal in await execution.refusals():
            self.node.audit.add(self.sandbox, *refusal)

    @property
    def mask(self) -> Mask | None:
        return self.defaults.secrets.mask if self.defaults.secrets else None

    def mask_keys(self, env: dict[str, str], step_id: str) -> None:
        """Keep the keys among a command's variables out of all that is recorded from now on."""
        if not (keys := {name: value for name, value in env.items() if is_key(name, value)}):
            return
        self.check_open()
        self.require_secrets().add_keys(keys, step_id if self.spec.recover else None)
        self.share_secrets()

    def require_secrets(self) -> Secrets:
        """Its `Secrets`. If it had none, its payloads are masked from now on."""
        if self.defaults.secrets is None:
            self.defaults.secrets = Secrets(self.sandbox.id, (), self.journal)
            self.payloads = MaskedPayloads(self.payloads, self.defaults.secrets)
            for execution in self.live.values():
                execution.payloads = self.payloads
        return self.defaults.secrets

    async def is_masked(self, step: Step) -> bool:
        """Whether a step's record may have masked text, which must never run."""
        if (secrets := self.defaults.secrets) is None:
            return False
        await secrets.wait(MAX_WAIT_SECONDS)  # a fork has steps before it has its own secrets
        return is_masked(step.action)

    def deadline(self, run: Run, init: InitClient, handle: int, unwatched: float = 0.0) -> Deadline:
        """The time limits of a command. For a function, `init` is its container's init."""
        return Deadline(
            run,
            init,
            handle,
            spec=self.spec,
            cpu_times=self.instance.cpu_times,
            set_cpu_weight=partial(self.instance.set_cpu_weight, self.spec),
            priority=self.node.priority,
            layer_wait=self.layer_wait,
            unwatched=unwatched,
            frozen_seconds=float if handle == PROBE else self.gate.frozen_seconds,
        )


def count_step(step: Step, result: Ending, backend: str | None = None) -> None:
    """Count a step's end in the metrics, unless an earlier agent did."""
    if step.result is None:
        metrics.STEPS.add(step.action.kind, result.outcome)
        if backend and isinstance(step.action, Run) and result.problem is None:
            metrics.COMMAND_SECONDS.observe(result.duration, backend)


def age(step: Step) -> float:
    """The seconds since a step began."""
    return round(max(time.time() - step.started_at, 0), 6)


def failure(step: Step, outcome: str, error: Error) -> Ending:
    """The result of a step that ended in `error`."""
    return Ending(outcome=outcome, duration=age(step), problem=error.problem())
