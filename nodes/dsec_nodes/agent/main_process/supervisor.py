"""Starts one sandbox's main process, watches and restarts it, and stops it."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from dsec_events.api.node_calls import DEFAULT_OUTPUT_BYTES, escape
from dsec_events.masking.keys import MARK
from dsec_events.model import main_process
from dsec_events.model.errors import Error, InvalidRequest, Problem, SandboxEnded, Unavailable
from dsec_events.model.main_process import (
    FAILED,
    MAX_BACKOFF_SECONDS,
    TIMED_OUT,
    MainStatus,
    run_id,
)
from dsec_events.model.steps import Ending, Payload, Run
from dsec_nodes.agent.activity import Activity
from dsec_nodes.agent.main_process.clock import Clock
from dsec_nodes.agent.main_process.dependencies import Composition, Service
from dsec_nodes.agent.main_process.health import HealthChecker
from dsec_nodes.agent.main_process.threads import Threads
from dsec_nodes.exec import Session
from dsec_nodes.exec.file_watch import ReadWatch
from dsec_nodes.exec.service_state import main_ports
from dsec_nodes.exec.tasks import wait_at_most
from dsec_nodes.guest import InitError

logger = logging.getLogger(__name__)

BUSY_SECONDS = 3.0
"""A program that has neither exited nor gone idle after this long counts as started."""
# Docker's backoff: it doubles with each restart, and a long enough run resets it.
MIN_BACKOFF_SECONDS = 0.1
STABLE_SECONDS = 10.0
KILL_SECONDS = 5.0
"""How long a stop waits for the result of a killed process, which has its output."""
QUOTED_BYTES = 2000
"""How much of the end of each stream an error quotes."""
_RETRY_SECONDS = 1.0
_DEPENDENCY_SECONDS = 1.0
_LISTEN_SECONDS, _LISTEN_POLL_SECONDS = 120.0, 0.05
_PORT_GAPS_SECONDS = tuple(0.25 * 1.5**n for n in range(17))
"""The last look is after five minutes."""
_PLACEHOLDER = re.compile(rf"{re.escape(MARK)}(\w+)[\w:]*]")


def next_backoff(last: float, result: Ending) -> float:
    """The seconds to wait before the restart that follows this result."""
    backoff = 0 if result.duration >= STABLE_SECONDS else 2 * last
    return min(max(backoff, MIN_BACKOFF_SECONDS), MAX_BACKOFF_SECONDS)


@dataclass(eq=False, kw_only=True)
class Supervisor:
    """Each run is an ordinary background step, and so happens at most once.

    The status is in the journal. With it, the next agent finds the run that was under way.
    """

    session: Session
    service: Service
    composition: Composition
    activity: Activity
    wait_for_network: Callable[[], Awaitable[None]]
    report: Callable[[MainStatus], None]
    on_failed: Callable[[Problem], None]

    def __post_init__(self) -> None:
        self._context = self.session.executor.context
        self._context.main = self
        self.clock = Clock(self._context)
        command = main_process.command_of(self._context.spec, self._context.image)
        self._threads = Threads(self._context.instance, self.clock, command)
        self._checker: HealthChecker | None = None
        self._tasks: dict[str, asyncio.Task[None]] = {}

    @property
    def status(self) -> MainStatus:
        assert self.service.status is not None
        return self.service.status

    def start(self, timeout: float) -> None:
        """Begin, or continue an earlier agent's work. It has `timeout` seconds to get ready."""
        if saved := self._context.journal.main_status():
            self.service.status = saved
            self.report(saved)
        else:  # a fork with memory continues its parent's run
            inherited = (main_process.restarts_before(id) or 0 for id in self._context.live)
            self.service.status = replace(self.status, restarts=max(inherited, default=0))
        self._context.main_run = run_id(self.status.restarts - (self.status.state == "restarting"))
        self.session.set_starting(not self.status.ready)
        self._spawn("runs", self._supervise())
        if not self.status.ready:
            self._spawn("timeout", self._time_out(timeout))
        if self._context.spec.network_of:
            self._spawn("ports", self._watch_ports())

    def cancel(self) -> None:
        """Stop supervising. The process keeps running."""
        for task in self._tasks.values():
            if task is not asyncio.current_task():
                task.cancel()
        if reads := self._context.reads:
            self._context.reads = None
            reads.close()

    async def next_status(self, known: MainStatus | None, seconds: float) -> MainStatus:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.composition.until(lambda: self.status != known or self.service.ending)
        if self.service.ending and self.status == known:
            raise SandboxEnded(f"sandbox {self._context.sandbox.id} is ending")
        return self.status

    async def stays_quiet(self) -> bool:
        return await self._threads.stay_quiet()

    async def stop(self, grace: float) -> None:
        """End the process: by its stop signal if it gets `grace` seconds, and then by a kill."""
        self.cancel()
        context, id = self._context, run_id(self.status.restarts)
        if (execution := context.live.get(id)) is None or execution.ended:
            return
        execution.stopped = True
        init, handle = self.session.executor.init, context.handle(execution.step)
        with suppress(InitError, OSError, Error):  # then it goes with its sandbox
            await wait_at_most(KILL_SECONDS, execution.start_logged)
            if grace:
                groups, end = await self._threads.groups_with_leaders(), time.monotonic() + grace
                await init.signal(handle, self._stop_signal())
                await wait_at_most(grace, execution.result_logged)
                await self._threads.wait_for_followers(groups, end - time.monotonic())
            if not execution.ended:
                await init.kill(handle)
                await wait_at_most(KILL_SECONDS, execution.result_logged)
            if result := execution.step.result:
                await self._keep_output(result)
                self._update(state="exited", health=None, exit_code=result.exit_code)

    async def halt(self) -> None:
        """Kill it for a rewind, whatever its restart policy."""
        await self.stop(0)
        self._update(state="exited", health=None)

    async def start_again(self, ports: int) -> None:
        """Start it after `halt`, and return once it is ready and listens on that many ports.

        As after any restart, its status stays `ready`, and a failure does not end its sandbox.
        """
        context, member = self._context, self.service.member
        try:
            async with asyncio.timeout(context.spec.start_timeout):
                if member is not None:
                    await self.composition.wait_for_dependencies(member, lambda _: None)
                has_run = context.lookup(run_id(self.status.restarts)) is not None
                self.service.failure = None
                self._update(state="restarting", restarts=self.status.restarts + has_run)
                self._spawn("runs", self._supervise())
                await self.composition.until(lambda: self.status.state != "restarting")
                await self._threads.wait_until_idle(BUSY_SECONDS, outwait_scripts=not self._checker)
                await self.composition.until(lambda: self.status.health != "starting")
        except TimeoutError:
            raise self._failure(f"was not ready again in time: it was {self.status}") from None
        await self._wait_for_ports(ports)
        status = self.status
        if status.health == "unhealthy" or (status.state == "exited" and status.exit_code):
            raise self._failure(f"did not start again: it is {status}.{self.service.output}")

    async def _wait_for_ports(self, count: int) -> None:
        """As in a fork, the wait ends without an error."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(self._context.spec.start_timeout, _LISTEN_SECONDS)):
                while (ports := await main_ports(self._context)) is not None and len(ports) < count:
                    await self.clock.sleep(_LISTEN_POLL_SECONDS)

    def _stop_signal(self) -> int:
        with suppress(ValueError):  # an imported image may name anything
            given = self._context.spec.stop_signal or self._context.image.stop_signal
            return main_process.signal_number(given or "TERM")
        return main_process.signal_number("TERM")

    async def _supervise(self) -> None:
        context, member = self._context, self.service.member
        if context.secrets is not None:
            await context.secrets.arrived()
        if context.recovering is not None:
            await context.recovering.result_logged.wait()
        run = self._prepare()
        if member and self.status.state == "waiting":
            await self.composition.wait_for_dependencies(member, lambda on: self._update(detail=on))
        if member and member.completed:
            self._update(state="exited", ready=True, exit_code=0, detail="")
            return
        if member and member.watched and context.lookup(run_id(0)) is None:
            context.reads = await asyncio.to_thread(ReadWatch, context.instance, member.watched)
        result = await (
            self._result() if self.status.state == "exited" else self._keep_running(run)
        )
        if result.exit_code != 0 and not self.status.ready:
            if result.problem is not None:
                raise result.problem.exception()
            how = " for lack of memory" if result.outcome == "out_of_memory" else ""
            times = f", after {self.status.restarts} restarts" if self.status.restarts else ""
            raise self._failure(f"exited with code {result.exit_code}{how} at its start{times}")
        is_asked = context.spec.healthcheck is not UNSET and member is None
        if self._checker and is_asked and result.exit_code == 0:  # it may have left a daemon
            await self._watch(exited=True)
        else:
            self._update(ready=True)

    async def _keep_running(self, run: Run) -> Ending:
        """Run it for as long as its restart policy says, and return its last result."""
        spec, backoff = self._context.spec, 0.0
        while True:
            await self._begin(run, self.status.restarts)
            if self.status.state != "running":
                self._update(state="running", health=self._checker and "starting", detail="")
            self._spawn("watch", self._watch())
            result = await self._result()
            self._tasks["watch"].cancel()
            code, restarts = result.exit_code, self.status.restarts
            ready = self.status.ready or (code == 0 and self._checker is None)
            ended = partial(self._update, ready=ready, exit_code=code, health=None, detail="")
            if restarts >= main_process.allowed_restarts(spec, failed=code != 0):
                self.service.failure = result.problem  # the platform's, so dependants must say so
                ended(state="exited")
                return result
            ended(state="restarting", restarts=restarts + 1)
            await self.clock.sleep(backoff := next_backoff(backoff, result))

    def _prepare(self) -> Run:
        """Restore the secrets in the spec's commands, and return the action of each run."""
        context, executor = self._context, self.session.executor
        spec = context.spec
        if context.secrets is not None:
            spec = main_process.map_words(spec, context.secrets.mask.unmask_text)
        if spec.origin is None:  # else the process is running already
            main_process.map_words(spec, self._require_unmasked)
        if check := main_process.healthcheck_of(spec, context.image):
            self._checker = HealthChecker(check, executor, self.clock, self._threads, self.activity)
        command = main_process.command_of(spec, context.image)
        rows, columns = spec.tty_size or (24, 80)
        return Run(
            command=escape(command) if isinstance(command, str) else tuple(map(escape, command)),
            max_output=DEFAULT_OUTPUT_BYTES if spec.max_log_bytes is UNSET else spec.max_log_bytes,
            background=True,
            tty=bool(spec.tty),
            rows=rows,
            columns=columns,
            stdin=None if spec.stdin_open or spec.tty else Payload(0),
        )

    def _require_unmasked(self, word: str) -> str:
        if found := _PLACEHOLDER.search(word):
            raise self._failure(f"needs the secret {found[1]}. Give it again in `secrets`.")
        return word

    async def _begin(self, run: Run, restarts: int) -> None:
        """Start the run that follows so many restarts, unless an earlier agent has."""
        context = self._context
        while context.lookup(id := run_id(restarts)) is None:
            await self.wait_for_network()
            await self.clock.sleep(0)
            if last := context.lookup(run_id(max(restarts - 1, 0))):
                await self.session.executor.init.kill_orphans(context.handle(last))
            context.main_run = id
            try:
                await self.session.trajectory.submit(id, run, 0)
            except Unavailable:  # the log is full or far behind
                context.main_run = last.id if last else id
                await self.clock.sleep(_RETRY_SECONDS)
        context.main_run = id

    async def _result(self) -> Ending:
        id = run_id(self.status.restarts)
        if execution := self._context.live.get(id):
            await execution.result_logged.wait()
        _, result = await self._context.wait_for_result(id, 0)
        assert result is not None
        await self._keep_output(result)
        return result

    async def _watch(self, *, exited: bool = False) -> None:
        """Follow one run: until it is ready, and then for as long as it has a health check."""
        checker, began, health = self._checker, self.clock.now(), self.status.health
        if not (self.status.ready or exited):
            await self._threads.wait_until_idle(BUSY_SECONDS, outwait_scripts=checker is None)
            await self._note_listening()
            self.service.started = True
            self.composition.notify()
        if checker is None:
            if self._is_running():
                self._update(ready=True)
            return
        if health is None or health == "starting":
            health = await checker.first_verdict(began, exited=exited)
            if not (exited or self._is_running()):
                return
            if health == "unhealthy" and not self.status.ready:
                how = "exited with code 0, and its check fails" if exited else "is unhealthy"
                raise self._failure(f"{how}: {checker.last_failure}")
            self._set_health(health, checker)
        async for change in checker.changes(health):
            self._set_health(change, checker)

    async def _watch_ports(self) -> None:
        """Look for a server that is slow to listen, less and less often."""
        for gap in _PORT_GAPS_SECONDS:
            await self._note_listening()
            await self.clock.sleep(gap)

    async def _note_listening(self) -> None:
        """In a shared namespace, only this tells a server that has quit from a migration."""
        context = self._context
        if context.spec.network_of and not context.has_listened and await main_ports(context):
            context.has_listened = True

    def _is_running(self) -> bool:
        execution = self._context.live.get(run_id(self.status.restarts))
        return execution is not None and not execution.ended

    def _set_health(self, health: str, checker: HealthChecker) -> None:
        detail = checker.last_failure if health == "unhealthy" else ""
        self._update(ready=True, health=health, detail=detail)

    async def _time_out(self, seconds: float) -> None:
        began, limit = self.clock.now(), self._context.spec.start_timeout

        def is_to_blame() -> bool:
            """Unless the platform used up most of the time. Another member's use is its own."""
            others = self.composition.held_by_others(self.service)
            return self.clock.now() - began + others >= limit / 2

        await self.clock.sleep(seconds)
        for _ in range(main_process.start_timeouts(self._context.spec) - 1):
            if not is_to_blame():
                await self.clock.sleep(limit)
        if self.status.state == "waiting":  # a dependency's own error says more
            await self.clock.sleep(_DEPENDENCY_SECONDS)
        if self._checker is None and self.status.restarts == 0 and self._is_running():
            return self._update(ready=True)  # it is busy, and has not failed
        why = (self._checker and self._checker.last_failure) or f"it was {self.status}"
        if self._context.secrets is not None and not self._context.secrets.has_arrived:
            raise Unavailable(f"{self._name} never got its secrets", reason=TIMED_OUT)
        kind = InvalidRequest if is_to_blame() else Unavailable
        raise kind(f"{self._name} was not ready within {limit:g} s: {why}", reason=TIMED_OUT)

    @property
    def _name(self) -> str:
        if member := self.service.member:
            return f"the main process of service {member.service}"
        return f"the main process of sandbox {self._context.sandbox.id}"

    def _failure(self, what: str) -> Error:
        return InvalidRequest(f"{self._name} {what}", reason=FAILED)

    async def _keep_output(self, result: Ending) -> None:
        """Keep the end of a run's output for errors, as the record has it: with secrets masked."""
        read, ends = self._context.node.payloads.read, []
        for kept in filter(None, (result.stdout, result.stderr)):
            with suppress(OSError, Error):
                end = await read(kept, max(kept.size - QUOTED_BYTES, 0), QUOTED_BYTES)
                ends.append(end.decode(errors="replace").rstrip())
        if ends:
            self.service.output = "\n".join(["\nThe end of its output:", *ends])

    def _update(self, **changes: Any) -> None:
        before = self.status
        status = self.service.status = replace(before, **changes)
        if status.ready and not before.ready:
            self._tasks["timeout"].cancel()
            self.session.set_starting(False)
        if status != before:
            with suppress(Unavailable):  # the next agent then finds the runs by their ids
                self._context.journal.save_main_status(status)
            self.report(status)
            self.composition.notify()

    def _spawn(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        task = self._tasks[name] = self._context.node.tasks.start(self._guard(work))
        task.add_done_callback(lambda _: work.close())

    async def _guard(self, work: Awaitable[None]) -> None:
        """Turn an error before the process is ready into its sandbox's end."""
        try:
            await work
        except (InitError, SandboxEnded):
            pass  # the session notices by itself
        except Exception as error:
            if self._context.ended:
                return
            if self.status.ready or not isinstance(error, Error):
                logger.exception("could not supervise %s", self._name)
            if not self.status.ready:
                cause = error if isinstance(error, Error) else Error(f"the node failed: {error!r}")
                await self.stop(0)
                problem = replace(cause.problem(), message=f"{cause}{self.service.output}")
                self.service.failure = problem
                self.on_failed(problem)
                self.composition.notify()
