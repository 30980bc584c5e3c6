"""Supervises a main process that a client starts and stops, as Docker does a container's."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import UNSET
from msgspec.structs import replace

from dsec_events.model import main_process
from dsec_events.model.errors import Error, InvalidRequest, QuotaExceeded, SandboxEnded
from dsec_events.model.main_process import FAILED, MAX_DETAIL, MAX_RESTARTS, MainRun, run_id
from dsec_events.model.steps import Ending, Run
from dsec_nodes.agent.main_process.supervisor import Supervisor, next_backoff
from dsec_nodes.exec.ending import end_commands
from dsec_nodes.guest import UnknownHandle

NOT_STARTED = "not_started"
_EXEC_POLL_SECONDS = 0.001


class ManualSupervisor(Supervisor):
    """The sandbox is ready at once, no exit ends it, and commands live only as long as a run."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._context.manual_main = self
        self._starting = asyncio.Lock()
        self._stopping = self._signalled = False
        command = main_process.command_of(self._context.spec, self._context.image)
        self._only_waits = main_process.only_waits(command)

    def start(self, timeout: float) -> None:
        if self._context.journal.main_status() is None:
            self.service.status = replace(self.status, state="created", ready=True)
            self.report(self.status)
        super().start(timeout)

    @property
    def takes_commands(self) -> bool:
        return self.status.state == "running" and self._is_running()

    def note_signal(self) -> None:
        self._signalled = True
        self.composition.notify()

    def _is_running(self) -> bool:
        """One that only waits counts as running even after the workload has killed it.

        In Docker it would be PID 1, which an agent's `pkill sleep` or `kill -9 -1` cannot end.
        """
        if super()._is_running():
            return True
        if not self._only_waits or self._stopping or self._signalled:
            return False
        run = self._context.lookup(run_id(self.status.restarts))
        return run is not None and (run.result is None or run.result.outcome == "signalled")

    async def start_main(self, asked_at: float) -> None:
        async with self._starting:
            if self.status.state == "running" and not self._is_running():
                await self._until(lambda: self.status.state != "running")
            last = self.status.run
            if self._is_supervised or (last and last.started_at >= asked_at):
                return
            if last and last.number > MAX_RESTARTS:
                raise QuotaExceeded(f"{self._name} has had its {MAX_RESTARTS:,} restarts")
            self._stopping = False
            await self._launch(retries=0)
            self._spawn("runs", self._supervise())

    async def stop_main(self, signal: int | None, timeout: float | None) -> None:
        spec = self._context.spec
        if timeout is None:
            timeout = main_process.STOP_SECONDS if spec.stop_timeout is UNSET else spec.stop_timeout
        async with self._starting:
            self._stopping, run = True, self.status.run
            self.composition.notify()
            if run and self.status.state == "restarting":
                self._tasks["runs"].cancel()
                run = replace(run, retries=run.retries + 1)
                self._update(state="exited", run=run, restarts=run.number - 1)
        if run is None:
            return

        def has_ended() -> bool:
            return self.status.run is not None and (
                self.status.run.id != run.id or self.status.run.ended_at is not None
            )

        init, handle = self.session.executor.init, self._context.handle(self._context.find(run.id))
        with suppress(UnknownHandle):  # it has ended
            if timeout and not has_ended():
                await init.signal(handle, signal or self._stop_signal())
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout):
                        await self._until(has_ended)
            if not has_ended():
                await init.kill(handle)
        await self._until(has_ended)

    @property
    def _is_supervised(self) -> bool:
        return self.status.state in ("running", "restarting")

    async def _supervise(self) -> None:
        backoff = 0.0
        if self._is_supervised and self._checker is None:
            await self._action()  # a new agent needs the health check
        while self._is_supervised:
            if self.status.state == "running":
                self._spawn("watch", self._watch())
                result = await self._result()
                if self._is_running():
                    await self._until(lambda: not self._is_running())
                    result = replace(result, ended_at=round(time.time(), 6))
                self._tasks["watch"].cancel()
                await end_commands(self._context, self.session.executor.init)
                self._record_end(result)
                backoff = next_backoff(backoff, result)
                continue
            await self.clock.sleep(backoff)
            async with self._starting:
                assert self.status.run is not None
                with suppress(Error):  # the status has it
                    await self._launch(self.status.run.retries + 1)

    async def _action(self) -> Run:
        if (secrets := self._context.secrets) is not None:
            await secrets.arrived()
        return self._prepare()

    async def _launch(self, retries: int) -> None:
        """Begin the next run, and raise unless its program is executed."""
        context, before = self._context, self.status
        restarts, self._signalled = before.run.number if before.run else 0, False
        state = "created" if before.state == "created" else "exited"
        try:
            await self._begin(await self._action(), restarts)
        except Error as error:
            self._update(state=state, detail=str(error)[:MAX_DETAIL])
            raise
        step = context.find(run_id(restarts))
        run = MainRun(id=step.id, number=restarts + 1, retries=retries, started_at=step.started_at)
        execution = context.live.get(step.id)
        while execution and not (execution.ended or self._threads.any_has_executed()):
            await asyncio.sleep(_EXEC_POLL_SECONDS)
            context.check_open()
        if execution and execution.ended:
            await execution.result_logged.wait()
        if (result := context.find(step.id).result) and result.not_started:
            said = result.stderr or result.stdout
            why = said.data.decode(errors="replace") if said else ""
            why = why.strip().removeprefix("dsec: ")[:MAX_DETAIL]
            run = replace(run, ended_at=result.ended_at, outcome=NOT_STARTED)
            changes = {"restarts": restarts, "exit_code": result.exit_code, "detail": why}
            self._update(state=state, run=run, **changes)
            raise InvalidRequest(f"{self._name} could not be started: {why}", reason=FAILED)
        health = self._checker and "starting"
        self._update(state="running", run=run, restarts=restarts, health=health, detail="")

    def _record_end(self, result: Ending) -> None:
        run = self.status.run
        assert run is not None
        allowed = main_process.allowed_restarts(self._context.spec, failed=result.exit_code != 0)
        goes_on = run.retries < allowed and run.number <= MAX_RESTARTS and not self._stopping
        self._update(
            state="restarting" if goes_on else "exited",
            run=replace(run, ended_at=result.ended_at, outcome=result.outcome),
            restarts=self.status.restarts + goes_on,
            exit_code=result.exit_code,
            health=None,
            detail=result.problem.message[:MAX_DETAIL] if result.problem else "",
        )

    async def _until(self, is_met: Callable[[], bool]) -> None:
        await self.composition.until(lambda: is_met() or self.service.ending)
        if self.service.ending:
            raise SandboxEnded(f"sandbox {self._context.sandbox.id} is ending")
