"""A cluster's life: start its processes, keep them running, and leave nothing behind."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import NoReturn, TypeVar

from dsec_cli.cluster import address, logs, monitoring, roles, server
from dsec_cli.cluster.child import TICK_SECONDS, Child
from dsec_cli.cluster.config import Config, with_port
from dsec_cli.cluster.gate import Gate
from dsec_cli.cluster.headroom import Headroom
from dsec_cli.cluster.home import Home
from dsec_cli.cluster.roster import GRACE_SECONDS, Process, Roster
from dsec_events import projects, requests, subjects
from dsec_events.bus import Bus
from dsec_events.errors import Error, Unavailable
from dsec_events.nodes import NodeInfo

logger = logging.getLogger(__name__)

T = TypeVar("T")

START_SECONDS = 120.0
STOP_SECONDS = 300.0
KEEP_SIGNAL = signal.SIGUSR1
"""Ends the processes, and leaves the sandboxes for the next `up`."""
_FINISH_SECONDS = 10.0
_CALL_SECONDS = 15.0
_STOPS_AT_ONCE = 64


class Supervisor:
    """Whoever makes one holds the home's `supervisor` lock."""

    def __init__(self, home: Home, config: Config, *, separate: bool = False) -> None:
        self._home = home
        self._config = config
        self._groups: dict[str, list[str]] = {}
        for role in roles.roles_of(config):
            together = role in roles.SERVICES and not separate
            self._groups.setdefault("services" if together else role, []).append(role)
        self._children: list[Child] = []
        self._serving = False
        self._keeping = False
        self._stopping = asyncio.Event()
        self._start_limit: asyncio.Timeout | None = None

    def stop(self) -> None:
        """A start that is under way gets a moment to finish, so that the end can be orderly."""
        if self._start_limit and not (self._stopping.is_set() or self._start_limit.expired()):
            self._start_limit.reschedule(asyncio.get_running_loop().time() + _FINISH_SECONDS)
        self._stopping.set()

    def stop_and_keep_sandboxes(self) -> None:
        self._keeping = self._keeping or not self._stopping.is_set()
        self.stop()

    async def run(self, announce: Callable[[], None]) -> None:
        """Serve until `stop` is called or a signal comes. If the start fails, sandboxes stay."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, self.stop)
        asyncio.get_running_loop().add_signal_handler(KEEP_SIGNAL, self.stop_and_keep_sandboxes)
        await end_orphans(self._home)
        try:
            async with monitoring.gathering(self._home, self._take_ports(), self._wanted):
                await self._supervise(announce)
        finally:
            self._home.url.unlink(missing_ok=True)
        if not self._keeping:
            await purge(self._home)

    def _take_ports(self) -> socket.socket:
        """Settle the server's port, and listen for scrapes."""
        last, last_for_metrics = self._home.last_ports()
        self._config = with_port(self._config, last)
        host, port = address.parse(self._config.settings.metrics.listen)
        listener = address.listen(host, port or last_for_metrics, or_any=not port, flag="--metrics")
        self._home.save(self._config, listener.getsockname()[1])
        return listener

    def _wanted(self) -> dict[str, Process | None]:
        return {child.name: child.process for child in self._children if child.wanted}

    async def _supervise(self, announce: Callable[[], None]) -> None:
        home, config = self._home, self._config
        servers, gate, headroom = [], None, None
        if not config.store:
            _purge_caches(home)
        if config.listen:
            servers = [Child(home, "nats", server.command(home), (), self._record)]
            headroom = Headroom(home, config, servers[0].restart)
            gate = Gate(home, config, servers[0])
        command = [sys.executable, "-P", "-m", roles.__name__, str(home.root)]
        workers = [
            Child(home, name, [*command, name], group, self._record)
            for name, group in self._groups.items()
        ]
        self._children = [*servers, *workers]
        # A new cluster's streams need all three servers, and an old one's need two.
        needed = min(len(config.peers), 1 if server.has_log(home) else 2) if gate else 0
        early = await server.reachable(config.peers) < needed if needed else False

        async with asyncio.TaskGroup() as tasks, AsyncExitStack() as in_reverse:
            # The server ends last, so that the others can have their last words stored. The cache
            # outlasts the node, which could not end while it waits for a read.
            caches = [worker for worker in workers if worker.name == "cache"]
            for group in (servers, caches, [each for each in workers if each not in caches]):
                running = [tasks.create_task(child.keep_running()) for child in group]
                in_reverse.push_async_callback(_cancel, running)
            in_reverse.callback(tasks.create_task(self._trim_logs()).cancel)

            async with self._starting():
                await server.listening([config.here] if config.here else config.servers)
                bus = await Bus.connect(config.own_url, name="supervisor")
                in_reverse.push_async_callback(bus.close)
                for worker in () if early else workers:
                    await worker.ready.wait()
                for child in self._children:
                    child.ready.set()
                if headroom:
                    in_reverse.push_async_callback(_cancel, [tasks.create_task(headroom.run(bus))])
                if gate:
                    in_reverse.push_async_callback(_cancel, [tasks.create_task(gate.run(bus))])
                    if not early:
                        await gate.ready.wait()
                    home.announce(home.load())
            if early:
                logger.warning("the cluster serves once the other servers are up")
            self._serving = True
            self._record()
            announce()

            await self._stopping.wait()
            self._serving = False
            self._record()
            if self._keeping:
                logger.info("the sandboxes are kept for the next `dsec up`")
            elif not config.deployed:
                await _stop_sandboxes(bus)
            elif "node" in self._groups:
                await _leave(bus, config.node_name)

    @asynccontextmanager
    async def _starting(self) -> AsyncIterator[None]:
        """The time limit of the start."""
        try:
            async with asyncio.timeout(START_SECONDS) as self._start_limit:
                yield
        except TimeoutError:
            late = [child.name for child in self._children if not child.ready.is_set()]
            late = [name for name in late if name != "nats"] or ["nats"]
            when = "when told to stop" if self._stopping.is_set() else f"after {START_SECONDS:g} s"
            raise Unavailable(
                f"{', '.join(late)} had not started {when} (see {self._home.logs})"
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
        for process in sorted(roster.processes, key=lambda each: each.role in ("cache", "nats")):
            with suppress(TimeoutError):  # a node that waits for a dead cache ends with the next
                await asyncio.wait_for(process.end(), 2 * GRACE_SECONDS)


async def purge(home: Home) -> None:
    """Destroy the sandboxes that stopped nodes left, and then forget that the cluster ran."""
    from dsec_nodes import agent

    _purge_caches(home)  # first, as a sandbox cannot end while it waits for a read
    own = home.load().node_name if home.has_run else None
    for folder in sorted(home.nodes.iterdir()):
        locks = ("node", f"node-{folder.name}") if folder.name == own else (f"node-{folder.name}",)
        if not any(map(home.locked, locks)):  # else `dsec serve` is running it
            await agent.purge(folder)
    Roster.remove(home)


def _purge_caches(home: Home) -> None:
    from dsec_nodes.cache import folder

    for node in home.nodes.iterdir():
        folder.purge(node)


async def _leave(bus: Bus, node: str) -> None:
    """Have the control plane stop this node's sandboxes, and send it no more."""
    subject, call = subjects.leave(node), requests.Call()
    try:
        async with asyncio.timeout(STOP_SECONDS):
            while True:
                left = await bus.call(subject, call, NodeInfo, patience=_CALL_SECONDS, resend=0.5)
                if not left.sandboxes:
                    return
                await asyncio.sleep(TICK_SECONDS)
    except (Error, TimeoutError) as error:
        logger.warning("some sandboxes will be recorded as lost: %r", error)


async def _stop_sandboxes(bus: Bus) -> None:
    """Stop all sandboxes in the ordinary way, so that the history has their ends."""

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
