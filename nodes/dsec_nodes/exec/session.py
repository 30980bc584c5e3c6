"""Routes the calls on one sandbox."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from dsec_events.api import grading_calls, node_calls, savepoint_calls, wire
from dsec_events.api.assignments import AttemptRef
from dsec_events.api.job_scope import JobScope
from dsec_events.masking.keys import withheld
from dsec_events.masking.shared import untagged
from dsec_events.model.errors import Conflict, InvalidRequest
from dsec_events.model.spec import GRADES
from dsec_events.model.steps import Payload, Rewind, Run, Snapshot, Step
from dsec_nodes.exec import main_control
from dsec_nodes.exec.cases import run_cases
from dsec_nodes.exec.executor import Executor
from dsec_nodes.exec.outline import check_mounts, compare_layers, outline
from dsec_nodes.exec.output import read_output, read_output_file
from dsec_nodes.exec.pipes import PipeCall
from dsec_nodes.exec.programs import PROBE, client_error, printable
from dsec_nodes.exec.recover import pipe_lost, still_recovering, wait_until_restored
from dsec_nodes.exec.savepoints import Savepoints
from dsec_nodes.exec.service_state import main_ports, service_state, start_reads
from dsec_nodes.exec.stats import measure
from dsec_nodes.exec.step_kinds import KINDS, Fields
from dsec_nodes.exec.trajectory import Trajectory
from dsec_nodes.exec.typed_input import should_withhold
from dsec_nodes.exec.vm_connection import Pausable
from dsec_nodes.guest import InitError, UnknownHandle


class Session:
    """Routes one sandbox's calls, wakes it for those that need it, and tracks its idle time.

    While idle it has no task, no timer and no open file, only the stream to the init.
    """

    __slots__ = (
        "_calls",
        "_closed",
        "_context",
        "_on_activity",
        "_on_broken",
        "_on_closed",
        "_pause_blockers",
        "_starting",
        "_wake",
        "executor",
        "idle_since",
        "paused_with_job",
        "trajectory",
    )

    def __init__(
        self,
        executor: Executor,
        wake: Callable[[], Awaitable[None]],
        on_activity: Callable[[], None],
        on_broken: Callable[[str], None],
        on_closed: Callable[["Session", AttemptRef], None],
    ) -> None:
        self.idle_since: float | None = time.monotonic()
        """When the last call or step ended. `None` during any step but the main process's."""
        self.paused_with_job = False
        self.trajectory = Trajectory(executor, self.update_idle_time, self.broken)
        self._context = executor.context
        self.executor = executor
        self._wake = wake
        self._on_activity = on_activity
        executor.init.watch(self.broken)
        self._on_broken = on_broken
        self._on_closed = on_closed
        self._calls = 0
        self._pause_blockers = 0
        self._starting = self._closed = False

    @property
    def has_other_secrets(self) -> bool:
        """Whether its record masks values that its `create` did not give."""
        secrets = self._context.defaults.secrets
        return secrets is not None and secrets.has_others

    async def answer(self, call: node_calls.NodeCall, body: memoryview) -> bytes:
        if isinstance(call, node_calls.Stats):  # watching a sandbox must not keep it from idling
            return wire.encode(await measure(self._context, call))
        if isinstance(call, node_calls.CountSteps):
            return wire.encode(node_calls.StepCount(self._context.journal.count))
        if isinstance(call, node_calls.ListRunning):
            begun = [each for each in self._context.live.values() if each.start_logged.is_set()]
            running = [each.step for each in begun if each.step.result is None]
            return wire.encode(node_calls.RunningSteps(running))
        if isinstance(call, node_calls.MaskJson):
            secrets = self._context.defaults.secrets
            return wire.encode(node_calls.MaskedJson(secrets and secrets.mask_json(body)))
        if isinstance(call, node_calls.WatchMain) and not main_control.is_running(self._context):
            return wire.encode(await main_control.watch(self._context, call))
        self._calls += 1
        self.update_idle_time()
        try:
            reply = await self.executor.answer(call, partial(self._dispatch, call, body))
            return reply if isinstance(reply, bytes) else wire.encode(reply)
        except InitError as error:
            if isinstance(error, UnknownHandle) and self._context.recovering is not None:
                raise pipe_lost(call.sandbox) from None
            raise client_error(error, call.sandbox) from None
        finally:
            self._calls -= 1
            self.update_idle_time()

    async def _dispatch(self, call: node_calls.NodeCall, body: memoryview) -> object:
        context, pipes = self._context, self.executor.pipes
        self.executor.check_call(call)
        if context.recovering is not None:
            await self._wait_until_recovered(call)
        match call:
            case node_calls.RunMany():
                return await run_cases(call, body, self._step)
            case node_calls.StepCall():
                return await self._step(call, body)
            case node_calls.ReadOutputFile():
                return await read_output_file(context, call)
            case node_calls.Wait():
                return await self.trajectory.state(call.id, call.wait)
            case node_calls.WatchMain():
                return await main_control.watch(context, call)
            case node_calls.Output():
                return await read_output(context, call)
            case node_calls.Resize():
                with suppress(UnknownHandle):  # it has ended
                    handle = context.handle(context.find(call.id))
                    await self.executor.init.resize(handle, call.rows, call.columns)
            case node_calls.FindPid():
                handle = context.handle(context.find(call.id))
                return node_calls.Pid(await self.executor.init.pid(handle))
            case node_calls.Put():
                project = context.sandbox.project
                return node_calls.ChunkAck(await context.node.payloads.put(project, call, body))
            case node_calls.Pull(duplex=True):  # it only waits for what a port may send
                return await pipes.pull(call)
            case node_calls.ReadWatch():
                return await pipes.read_watch(call)
            case _ if isinstance(call, PipeCall):
                with self._delaying_pause():
                    await self._enter()
                    return await pipes.answer(call, body)
            case node_calls.Close():
                await pipes.close(call.pipe)
            case savepoint_calls.FindSavepoints():
                return await context.require_savepoints().find(call)
            case savepoint_calls.FindHeldSecrets():
                return await context.require_savepoints().held_secrets(call)
            case node_calls.Describe():
                return await self._describe(call.wait)
            case grading_calls.ListPorts():
                return grading_calls.MainPorts(await main_ports(context))
            case grading_calls.Observe():
                return await service_state(context, call.paths)
            case grading_calls.ListReads():
                return await start_reads(context)
            case node_calls.ReadConsole():
                return await self.executor.console().read(call)
            case node_calls.Screenshot():
                console = self.executor.console("screen")
                with self._delaying_pause():
                    await self._wake()
                    return await console.screenshot()
            case grading_calls.Outline():
                return await outline(context, call)
            case grading_calls.CheckMounts():
                return await check_mounts(context, call)
            case grading_calls.CompareLayers():
                return await compare_layers(context, call)
        return node_calls.Done()

    async def _wait_until_recovered(self, call: node_calls.NodeCall) -> None:
        """No call may find the sandbox without its files, nor a step without its main process."""
        await wait_until_restored(self._context, call.wait)
        if self._starting and isinstance(call, node_calls.StepCall):
            await self._wake()
            raise still_recovering(self._context, "its main process is not ready yet")

    async def _step(self, call: node_calls.StepCall, body: memoryview) -> node_calls.StepState:
        """Turn a call into the action that the log keeps, and hand that to the trajectory."""
        context, kind = self._context, KINDS[call.verb]
        if context.is_main(call.id):
            raise Conflict(f"the id {call.id!r} is kept for the main process; use another")
        if context.secrets is not None:
            await context.secrets.wait(call.wait)
        if isinstance(call, node_calls.Feed | node_calls.WriteConsole) and call.typed:
            fields = await self._receive_typed(call, body)
        else:
            fields = await kind.receive(context, call, body) if kind.receive else {}
        is_guests = isinstance(call, node_calls.Snapshot) and context.gate.is_held_by(call.guest)
        if kind.enters and not (self._closed or is_guests) and context.lookup(call.id) is None:
            with self._delaying_pause():
                await self._enter()
                if context.savepoints is not None:
                    await context.savepoints.settle()
                    context.gate.check(context.sandbox.id)
        if isinstance(call, node_calls.Run) and context.lookup(call.id) is None:
            await main_control.check_takes_commands(context)
        return await self.trajectory.submit(call.id, kind.action_for(call, fields), call.wait)

    async def _enter(self) -> None:
        """Wake the sandbox for a call that acts in it. A guest keeps such calls out."""
        gate, id = self._context.gate, self._context.sandbox.id
        gate.check(id)
        await self._wake()
        gate.check(id)

    def close(self, lost: str | None = None) -> None:
        """The sandbox is ending, or is `lost`: refuse its calls, and interrupt its steps."""
        if not self._closed:
            self.detach()
            self.trajectory.close(lost)
            self._on_closed(self, self._context.sandbox)

    def detach(self) -> None:
        """Disconnect from a sandbox that keeps running. The next agent resumes its steps."""
        self._closed = True
        self.executor.close()

    @property
    def savepoints(self) -> Savepoints | None:
        return self._context.savepoints

    @property
    def workload(self) -> Pausable:
        """What a pause acts on."""
        return self.executor.workload

    def broken(self, error: Exception) -> None:
        if not self._closed:
            self.close(printable(error))
            self._on_broken(printable(error))

    def _keeps_busy(self, step: Step) -> bool:
        """A grader's background command waits for its client, which may have died."""
        is_background = isinstance(step.action, Run) and step.action.background
        is_helper = is_background and GRADES in self._context.spec.labels
        return not (is_helper or self._context.is_main(step.id))

    def update_idle_time(self) -> None:
        steps = any(self._keeps_busy(each.step) for each in self.trajectory.live.values())
        self.idle_since = None if self._calls or self._starting or steps else time.monotonic()
        self._on_activity()

    def set_starting(self, starting: bool) -> None:
        """A sandbox whose main process is not ready yet is not idle."""
        self._starting = starting
        self.update_idle_time()

    def discount_idle_time(self, since: float) -> None:
        """Do not count the time from `since` until now as idle."""
        if self.idle_since is not None:
            self.idle_since += time.monotonic() - max(since, self.idle_since)

    def delays_pause(self) -> bool:
        """Whether a freeze now would catch a file call, a savepoint, or a step's start."""
        if self.savepoints is not None and self.savepoints.is_busy:
            return True
        live = self.trajectory.live.values()
        return self._pause_blockers > 0 or not all(each.start_logged.is_set() for each in live)

    def is_copying(self) -> bool:
        """Whether a snapshot, a savepoint or a rewind is under way."""
        actions = (each.step.action for each in self.trajectory.live.values())
        is_saving = self.savepoints is not None and self.savepoints.is_busy
        return is_saving or any(isinstance(each, Snapshot | Rewind) for each in actions)

    async def service_cgroups(self) -> set[str]:
        """The cgroups of its main process's latest run and of its health check."""
        context, init = self._context, self.executor.init
        run = context.lookup(context.main_run) if context.main_run else None
        handles = [PROBE, context.handle(run)] if run else []
        try:
            return {await init.cgroup_of(each) for each in handles}
        except InitError as error:
            raise client_error(error, context.sandbox.id) from None

    def authorize(self, scope: JobScope, call: node_calls.NodeCall | node_calls.Entrust) -> None:
        """Raise unless a job's credential may make this call."""
        scope.check_owner(self._context.sandbox.id, self._context.spec.job)
        scope.check_node_call(call, self.paused_with_job)

    def set_secrets(self, secrets: dict[str, str], keys: dict[str, str]) -> None:
        if self._context.secrets is None:
            raise InvalidRequest(
                f"sandbox {self._context.sandbox.id} was created without `secret_names`"
            )
        self._context.secrets.accept_keys(keys)
        if secrets or not keys:
            self._context.secrets.accept(secrets)
        self._context.share_secrets()

    async def _receive_typed(
        self, call: node_calls.Feed | node_calls.WriteConsole, body: memoryview
    ) -> Fields:
        """Receive a person's keystrokes. Those that may be a password stay out of the record."""
        if call.upload is not None or (body and call.input is not None):
            raise InvalidRequest("give `typed` input as `input` or as a body, of up to 1 MiB")
        context, data = self._context, bytes(body) or call.input or b""
        with self._delaying_pause():
            await self._enter()
            withheld = bool(data) and await should_withhold(context, self.executor.init, call)
        content = Payload(len(data), data) if withheld else await context.payloads.save(data)
        return {"content": content, "withheld": withheld}

    async def _describe(self, wait: float) -> node_calls.ResolvedSpec:
        defaults, keys, secrets = self._context.defaults, {}, {}
        names = withheld(defaults.spec.env)
        if defaults.secrets is not None and (names or defaults.spec.member):
            await defaults.secrets.wait(wait)
            values = defaults.secrets.values
            keys = {name: values[name] for name in values if name in names}
            if defaults.spec.member:
                secrets = {name: values[name] for name in values if name not in names}
        spec = defaults.spec.given()
        if (network := self._context.journal.network()) is not None:
            spec["network"] = network
        of_layers = tuple(self._context.journal.layer_secrets())
        shared = defaults.secrets.shared if defaults.secrets else ()
        of_members = tuple((untagged(name), value.decode()) for name, value, _ in shared)
        return node_calls.ResolvedSpec(spec, defaults.image, keys, of_layers, secrets, of_members)

    @contextmanager
    def _delaying_pause(self) -> Iterator[None]:
        self._pause_blockers += 1
        try:
            yield
        finally:
            self._pause_blockers -= 1
