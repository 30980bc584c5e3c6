"""Carries out `depends_on` among a composition's members, which are all on one node."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from dsec_events.model.errors import Error, InvalidRequest, Problem
from dsec_events.model.main_process import FAILED, MainStatus
from dsec_events.model.spec import Condition, Membership
from dsec_nodes.host.contention import CpuTimes
from dsec_nodes.isolation import node_limits

_GOALS = {"started": "start", "healthy": "be healthy", "completed": "complete"}


@dataclass(eq=False, slots=True)
class Service:
    """What the other members need to know of one. A sandbox outside a composition has one too."""

    member: Membership | None
    has_check: bool
    status: MainStatus | None
    """`None` if it has no main process."""
    cpu_times: Callable[[], CpuTimes]
    started: bool = False
    """Whether its main process has gone idle, which a server does once it listens."""
    output: str = ""
    """The end of what its main process printed in its last run, with secrets masked."""
    failure: Problem | None = None
    ending: bool = False
    stopped: asyncio.Event = field(default_factory=asyncio.Event)

    def meets(self, condition: Condition) -> bool:
        """Whether it meets the condition now. Raises `ValueError` if it never will."""
        if self.failure is not None:
            raise ValueError(f"failed: {self.failure.message}")
        if (status := self.status) is None:
            if condition != "started":
                raise ValueError("has no main process")
            return True
        if condition == "healthy" and not self.has_check:
            raise ValueError("has no health check")
        if {
            "started": self.started or status.ready,
            "healthy": status.health == "healthy",
            "completed": status.state == "exited" and status.exit_code == 0,
        }[condition]:
            return True
        if self.ending:
            raise ValueError("was stopped")
        if status.ready and status.state == "exited":
            raise ValueError(f"exited with code {status.exit_code}.{self.output}")
        if status.ready and condition == "healthy" and status.health == "unhealthy":
            raise ValueError(f"is unhealthy: {status.detail}")
        return False


class Composition:
    """The members of one composition that have reached this node."""

    def __init__(self) -> None:
        self.services: dict[str, Service] = {}
        self._changed = asyncio.Event()

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def until(self, is_met: Callable[[], bool]) -> None:
        while not is_met():
            await self._changed.wait()

    async def wait_for_dependencies(self, own: Membership, on_wait: Callable[[str], None]) -> None:
        """Return once each dependency has met its condition, or raise once one never can."""
        pending = dict(own.depends_on)
        while True:
            for name, condition in list(pending.items()):
                try:
                    if name in self.services and self.services[name].meets(condition):
                        del pending[name]
                except ValueError as why:
                    message = f"service {own.service} depends on {name}, which {why}"
                    failure = self.services[name].failure
                    cause = failure.exception() if failure else InvalidRequest("", reason=FAILED)
                    raise type(cause)(message, reason=cause.reason) from None
            if not pending:
                return
            name, condition = next(iter(pending.items()))
            on_wait(f"waiting for {name} to {_GOALS[condition]}")
            await self._changed.wait()

    def held_by_others(self, own: Service) -> float:
        """For how many seconds the other members' use so far would fill the node's CPUs."""
        seconds = 0.0
        for each in self.services.values():
            with suppress(OSError, Error):  # it has ended
                seconds += 0.0 if each is own else each.cpu_times().used
        return seconds / node_limits.cores()

    def stopping_dependants(self, own: Membership) -> list[Service]:
        return [
            each
            for each in self.services.values()
            if each.ending and each.member and own.service in each.member.depends_on
        ]
