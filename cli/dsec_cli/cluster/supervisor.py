"""A cluster's life: start its processes, keep them running, and leave nothing behind."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from dsec_cli.cluster import logs, monitoring, roles, server
from dsec_cli.cluster.child import TICK_SECONDS, Child
from dsec_cli.cluster.gate import Gate
from dsec_cli.cluster.home import Config, Home
from dsec_cli.cluster.roster import Process, Roster
from dsec_events import projects, requests, subjects
from dsec_events.bus import Bus
from dsec_events.errors import Error, Unavailable

logger = logging.getLogger(__name__)

T = TypeVar("T")

START_SECONDS = 120.0
STOP_SECONDS = 300.0
_FINISH_SECONDS = 10.0
_CALL_SECONDS = 15.0
_STOPS_AT_ONCE = 64


class Supervisor:
    """Whoever makes one holds the home's `supervisor` lock."""

    def __init__(self, home: Home, config: Config, *, separate: bool = False) -> None:
        self._home = home
        self._config = config
        self._groups: dict[str, tuple[str, ...]] = {} if separate else {"services": roles.SERVICES}
        for role in roles.ROLES:
            if (separate or role not in roles.SERVICES) and (role != "cache" or config.store):
                self._groups[role] = (role,)
        self._children: list[Child] = []
        self._serving = False
        self._stopping = asyncio.Event()
        self._start_limit: asyncio.Timeout | None = None

    def stop(self) -> None:
        """A start that is under way gets a moment to finish, so that the end can be orderly."""
        if self._start_limit and not (self._stopping.is_set() or self._start_limit.expired()):
            self._start_limit.reschedule(asyncio.get_running_loop().time() + _FINISH_SECONDS)
        self._stopping.set()

    async def run(self, announce: Callable[[], None]) -> None:
        """Serve until `stop` is called or a signal comes. If the start fails, sandboxes stay."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, self.stop)
        await end_orphans(self._home)
        try:
            async with monitoring.gathering(self._home, self._listen_for_scrapes(), self._wanted):
                await self._supervise(announce)
        finally:
            self._home.url.unlink(missing_ok=True)
        await purge(self._home)

    def _listen_for_scrapes(self) -> socket.socket:
        config = self._config
        listener = server.listen(
            config.metrics_host,
            config.metrics_port,
            fixed=config.fixed_metrics_port,
            flag="--metrics",
        )
        self._config = replace(config, metrics_port=listener.getsockname()[1])
        return listener

    def _wanted(self) -> dict[str, Process | None]:
        return {child.name: child.process for child in self._children if child.wanted}

    async def _supervise(self, announce: Callable[[], None]) -> None:
        home = self._home
        config = self._config = replace(self._config, port=server.free_port(self._config))
        home.save(config)
        nats = Child(home, "nats", server.command(home), (), self._record)
        gate = Gate(home, config, nats.hang_up)
        command = [sys.executable, "-P", "-m", roles.__name__, str(home.root)]
        workers = [
            Child(home, name, [*command, name], group, self._record)
            for name, group in self._groups.items()
        ]
        self._children = [nats, *workers]

        async with asyncio.TaskGroup() as tasks, AsyncExitStack() as in_reverse:
            # The server ends last, so that the others can have their last words stored.
            for group in ([nats], workers):
                running = [tasks.create_task(child.keep_running()) for child in group]
                in_reverse.push_async_callback(_cancel, running)
            in_reverse.callback(tasks.create_task(self._trim_logs()).cancel)

            async with self._starting(nats, workers):
                await server.listening(config)
                bus = await Bus.connect(config.platform_url, name="supervisor")
                in_reverse.push_async_callback(bus.close)
                for worker in workers:
                    await worker.ready.wait()
                nats.ready.set()
                in_reverse.push_async_callback(_cancel, [tasks.create_task(gate.run(bus))])
                await gate.ready.wait()
            home.announce(home.load())
            self._serving = True
            self._record()
            announce()

            await self._stopping.wait()
            self._serving = False
            self._record()
            await _stop_sandboxes(bus)

    @asynccontextmanager
    async def _starting(self, nats: Child, workers: list[Child]) -> AsyncIterator[None]:
        """The time limit of the start."""
        try:
            async with asyncio.timeout(START_SECONDS) as self._start_limit:
                yield
        except TimeoutError:
            late = ", ".join(child.name for child in workers if not child.ready.is_set())
            when = "when told to stop" if self._stopping.is_set() else f"after {START_SECONDS:g} s"
            raise Unavailable(
                f"{late or nats.name} had not started {when} (see {self._home.logs})"
            ) from None
        finally:
            self._start_limit = None

    def _record(self) -> None:
        processes = [child.process for child in self._children if child.process]
        try:
            Roster(Process.of("supervisor", os.getpid()), self._serving, processes).write(
                self._home
            )
        except OSError as error:  # a full disk is no reason to end what is running
            logger.warning("could not write the roster: %s", error)

    async def _trim_logs(self) -> NoReturn:
        while True:
            await asyncio.sleep(1)
            for path in self._home.logs.glob("*.log"):
                try:
                    logs.trim(path)
                except OSError as error:
                    logger.warning("could not trim %s: %s", path, error)


async def end_orphans(home: Home) -> None:
    """End the processes of a supervisor that was killed. Their sandboxes live on."""
    if roster := Roster.read(home):
        for process in reversed(roster.processes):  # the server is the first
            await process.end()


async def purge(home: Home) -> None:
    """Destroy the sandboxes that stopped nodes left, and then forget that the cluster ran."""
    from dsec_nodes import agent
    from dsec_nodes.cache import server as cache

    for folder in sorted(home.nodes.iterdir()):
        if not home.locked(roles.lock_of("node", folder.name)):  # else `dsec serve` is running it
            await agent.purge(folder)
        cache.purge(folder)
    Roster.remove(home)


async def _stop_sandboxes(bus: Bus) -> None:
    """Stop every sandbox in the ordinary way, so that the history has its end and its usage."""

    async def stop(ids: list[tuple[str, str]]) -> None:
        while ids:
            project, id = ids.pop()
            await _ask(bus, project, subjects.STOP, requests.Identify(id=id), requests.SandboxInfo)

    try:
        async with asyncio.timeout(STOP_SECONDS):
            while ids := await _some_live_sandboxes(bus):
                logger.info("stopping %d sandboxes", len(ids))
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(_STOPS_AT_ONCE):
                        tasks.create_task(stop(ids))
    except* (Error, TimeoutError) as errors:
        logger.warning("some sandboxes will be recorded as lost: %r", errors.exceptions[0])


async def _some_live_sandboxes(bus: Bus) -> list[tuple[str, str]]:
    root = subjects.DEFAULT_PROJECT
    tree = await _ask(bus, root, subjects.PROJECT_LIST, requests.Call(), projects.Projects)
    found = []
    for project in tree.projects:
        page = await _ask(bus, project.id, subjects.LIST, requests.List(), requests.Page)
        found += [(project.id, sandbox.id) for sandbox in page.sandboxes]
    return found


async def _ask(bus: Bus, project: str, name: str, call: requests.Call, kind: type[T]) -> T:
    subject = subjects.served(name, project)
    return await bus.call(subject, call, kind, patience=_CALL_SECONDS, resend=0.5)


async def _cancel(tasks: list[asyncio.Task[NoReturn]]) -> None:
    """It looks again, as a task also counts as `cancelling` while a timeout of its own expires."""
    while tasks := [task for task in tasks if not task.done()]:
        for task in tasks:
            if not task.cancelling():  # a second cancellation would cut its orderly end short
                task.cancel()
        await asyncio.wait(tasks, timeout=TICK_SECONDS)
