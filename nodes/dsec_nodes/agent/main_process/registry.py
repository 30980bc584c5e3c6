"""Connects the supervisors of main processes to a node's sandboxes, and to each other."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import UNSET

from dsec_events.model import main_process
from dsec_events.model.errors import Error, Problem
from dsec_events.model.events import MainChanged
from dsec_events.model.main_process import NOT_STARTED, MainStatus
from dsec_events.model.spec import MACHINES
from dsec_nodes.agent.local_sandbox import LocalSandbox
from dsec_nodes.agent.main_process.dependencies import Composition, Service
from dsec_nodes.agent.main_process.manual import ManualSupervisor
from dsec_nodes.agent.main_process.supervisor import Supervisor
from dsec_nodes.agent.outbox import Entry, Outbox
from dsec_nodes.exec.tasks import wait_at_most


class MainProcesses:
    """A sandbox that has no main process and is in no composition has no entry here."""

    def __init__(self, node: str, outbox: Outbox) -> None:
        self._node = node
        self._outbox = outbox
        self._supervisors: dict[LocalSandbox, Supervisor] = {}
        self._services: dict[LocalSandbox, tuple[Service, Composition]] = {}
        self._compositions = defaultdict[tuple[str, str], Composition](Composition)

    def open(
        self, sandbox: LocalSandbox, timeout: float, on_failed: Callable[[Problem], None]
    ) -> None:
        """Supervise a sandbox that has started, or that an earlier agent left."""
        spec, image, member = sandbox.record.spec, sandbox.record.image, sandbox.record.spec.member
        has_main = bool(main_process.command_of(spec, image))
        if not (has_main or member) or sandbox.session is None or sandbox.pause is None:
            return
        has_check = main_process.healthcheck_of(spec, image) is not None
        assert sandbox.instance is not None
        status = NOT_STARTED if has_main else None
        service = Service(member or None, has_check, status, sandbox.instance.cpu_times)
        composition = Composition()
        if member:
            composition = self._compositions[sandbox.ref.project, member.composition]
            composition.services[member.service] = service
        self._services[sandbox] = service, composition
        if has_main:
            kind = ManualSupervisor if spec.manual_start else Supervisor
            supervisor = self._supervisors[sandbox] = kind(
                session=sandbox.session,
                service=service,
                composition=composition,
                activity=sandbox.activity,
                wait_for_network=sandbox.wait_for_network,
                report=partial(self._report, sandbox),
                on_failed=on_failed,
            )
            self.follow_freezer(sandbox)
            sandbox.pause.on_change = partial(self.follow_freezer, sandbox)
            supervisor.start(timeout)
        composition.notify()

    def follow_freezer(self, sandbox: LocalSandbox) -> None:
        """Hold a main process's health checks, restarts and timeout while it is frozen."""
        if supervisor := self._supervisors.get(sandbox):
            supervisor.clock.set_paused(sandbox.paused or sandbox.is_replaced)

    def report_again(self, sandbox: LocalSandbox) -> None:
        if supervisor := self._supervisors.get(sandbox):
            self._report(sandbox, supervisor.status)

    def begin_ending(self, sandbox: LocalSandbox) -> None:
        if sandbox in self._services:
            self._services[sandbox][0].ending = True
            self._services[sandbox][1].notify()
        if supervisor := self._supervisors.get(sandbox):
            supervisor.cancel()

    async def close(self, sandbox: LocalSandbox, *, lost: bool) -> None:
        """Stop the main process of a sandbox that is about to be destroyed."""
        if sandbox not in self._services:
            return
        service, composition = self._services.pop(sandbox)
        if (supervisor := self._supervisors.pop(sandbox, None)) and not (
            lost or sandbox.is_replaced
        ):
            await _stop(sandbox, supervisor)
        service.stopped.set()
        composition.notify()
        if service.member and all(each.stopped.is_set() for each in composition.services.values()):
            self._compositions.pop((sandbox.ref.project, service.member.composition), None)

    def _report(self, sandbox: LocalSandbox, status: MainStatus) -> None:
        ref = sandbox.ref
        event = MainChanged(ref.project, ref.id, self._node, ref.attempt, status)
        self._outbox.post(Entry(ref.serial, event))


async def _stop(sandbox: LocalSandbox, supervisor: Supervisor) -> None:
    """Stop a main process, after those that depend on it and are stopping too."""
    grace, composition = _grace(sandbox, supervisor.composition), supervisor.composition
    if sandbox.paused and sandbox.pause and sandbox.session:
        if sandbox.record.spec.backend in MACHINES and not grace:
            return  # only its output would be gained by bringing it back from disk
        await sandbox.pause.close()
        with suppress(OSError, Error):
            await sandbox.session.workload.thaw()
    if grace and (member := supervisor.service.member):
        dependants = composition.stopping_dependants(member)
        await asyncio.gather(*(wait_at_most(grace, each.stopped) for each in dependants))
    await supervisor.stop(grace)


def _grace(sandbox: LocalSandbox, composition: Composition) -> float:
    """The seconds that it gets after its stop signal: none, unless asked or files outlive it."""
    record, spec = sandbox.record, sandbox.record.spec
    if spec.stop_timeout is not UNSET:
        return spec.stop_timeout
    others_go_on = not all(each.ending for each in composition.services.values())
    keeps_files = any(
        others_go_on or mount.name not in record.own_volumes
        for mount in spec.volume_mounts()
        if not mount.read_only
    )
    return main_process.STOP_SECONDS if keeps_files or spec.stop_signal is not UNSET else 0.0
