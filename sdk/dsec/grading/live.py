"""Decides which of a composition's services a grade restarts, and which its tests find live.

A restart from reviewed files undoes tampering and loads an edit, but loses what the service held
in memory. So a service is restarted only for one of those causes. If no other service can lack
anything in a copy, all are restarted, which leaves the rollout alone.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

from dsec._transport.connection import Connection
from dsec.grading import edits
from dsec.grading.composed import Layout
from dsec.grading.rewrites import Change, Nodes, Rewrite, Rewrites, named
from dsec.members import Saved
from dsec_events.api.grades import GradeRequest
from dsec_events.api.grading_calls import ServiceState
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.main_process import command_of, only_waits

Save = Callable[[str, str | None], Awaitable[Saved]]
"""Reviews and saves the rollout, given an id and the guest that it has, if any."""


class Call(NamedTuple):
    client: str
    server: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    """What the start of a whole copy has shown."""

    rewrites: Rewrites = field(default_factory=dict)
    loaded: Mapping[str, Change] = field(default_factory=dict)
    """The services whose start reads an edit, each with one."""
    callers: frozenset[str] = frozenset()
    """The services that may have written to a database, as they exchanged packets or have one."""
    at_stake: Sequence[Change] = ()
    """The databases that lost rows, unless the rollout is known not to have written to them."""
    is_seed: bool = False
    """The graded service called another or overwrote a shared file, and kept no socket."""
    calls: Sequence[Call] = ()
    """Those that the starts made, unless the server is known to have kept its data."""


@dataclass(frozen=True, kw_only=True)
class LiveServices:
    """What is known of the rollout's services before a copy of them has started."""

    layout: Layout
    states: Mapping[str, ServiceState]
    active: frozenset[str]
    """Those with a main process that has not completed."""
    changes: Sequence[Change]
    """What the rollout changed, and a start could overwrite."""
    edits: Mapping[str, Sequence[Change]]
    """For each other active service: the changes in its files that the agent may have made."""
    tampered: Mapping[str, str]
    """The other services that the agent may have tampered with, and how."""
    first: Saved
    """The task's first start."""
    save: Save
    asked: bool | None
    obstacle: str | None
    """Why the tests cannot use live services."""

    @classmethod
    async def observe(
        cls,
        connection: Connection,
        layout: Layout,
        request: GradeRequest,
        first: Saved,
        saved: Saved,
        save: Save,
    ) -> Self:
        members, changes = layout.members, await layout.changes(first, saved)
        if (obstacle := _obstacle(layout, request)) and request.live:
            raise InvalidRequest(f"the tests cannot use the live services: {obstacle}")
        active = frozenset(
            name
            for name, each in members.items()
            if command_of(each.spec, each.resolved.image)
            and not members.has_completed(name, saved.endings[name])
        )
        editable = () if obstacle or request.live is False else active - {layout.service}
        states, edited = await edits.observe(connection, members, changes, editable)
        tampered = {
            name: "a command may have replaced its server"
            for name, state in states.items()
            if state.is_replaced
        } | {name: f"{path!r} was dropped" for name, path in layout.tampering(first, saved)}
        tampered.pop(layout.service, None)
        return cls(
            layout=layout,
            states=states,
            active=active,
            changes=changes,
            edits=edited,
            tampered=tampered,
            first=first,
            save=save,
            asked=request.live,
            obstacle=obstacle,
        )

    @cached_property
    def nodes(self) -> Nodes:
        return self.layout.members.nodes()

    @cached_property
    def in_memory(self) -> set[str]:
        """The other services that may hold something which their files lack."""
        logged = {name: not c.is_unlogged for c in self.changes if not c.file for name in c.paths}
        return {
            name
            for name in self.active - {self.layout.service}
            if self.states[name].was_reached
            and not (self.states[name].is_postgresql and logged.get(name))
        }

    @property
    def may_be_used(self) -> bool:
        return self.obstacle is None and self.asked is not False

    @property
    def may_be_seed(self) -> bool:
        """Whether only a trial can tell the grader's main process from a seed."""
        has_sockets = self.states[self.layout.service].has_sockets
        return self.may_be_used and self.runs_main(Trial()) and not has_sockets

    def runs_main(self, trial: Trial) -> bool:
        """Whether the grader's main process runs beside live services."""
        service = self.layout.service
        if service not in self.active or trial.is_seed:
            return False
        graded = self.layout.members[service]
        return not only_waits(command_of(graded.spec, graded.resolved.image))

    def needs_trial(self) -> bool:
        return bool(self.runs_main(Trial()) or self.tampered or self.edits or self.is_copy(Trial()))

    def unsettled(self, trial: Trial) -> dict[str, Sequence[Change]]:
        """The edits that call for a restart only if the service's start reads them."""
        restarts = self.restarts(trial)
        return {name: each for name, each in self.edits.items() if name not in restarts}

    def is_copy(self, trial: Trial) -> bool:
        """Whether the tests run in a whole copy."""
        if self.obstacle or self.asked is not None:
            return not self.asked
        overwritten = {name for each in trial.rewrites for name in each.paths} & self.active
        return self.in_memory | overwritten <= self.restarts(trial).keys()

    def restarts(self, trial: Trial) -> dict[str, str]:
        """The services that start again from their reviewed files, and why."""
        members, service, held = self.layout.members, self.layout.service, self.held(trial)
        why = {service: "it is the grader"} | dict(self.tampered)
        for name, change in self._loading(trial).items():
            if name not in held:
                why.setdefault(name, f"{str(change)!r} was edited")
        if writers := trial.callers & self._starting(trial, why):
            for name in (n for each in trial.rewrites if not each.file for n in each.paths):
                if self.states[name].is_serving:  # the live one keeps its rows
                    why.setdefault(name, f"the start of {min(writers)} may write to it")
        for name in sorted(self._starting(trial, why)):
            state, owner = self.states[name], members[name].spec.network_of
            if owner and (state.is_serving or state.is_replaced):  # the original keeps its ports
                for other in (n for n, each in members.items() if each.spec.network_of == owner):
                    why.setdefault(other, f"it shares its localhost with {name}")
        return why

    def held(self, trial: Trial) -> set[str]:
        """The services that stay live despite an edit, as their start may delete the agent's rows.

        That is no use if such a start happens anyway.
        """
        forced = self._starting(trial, [self.layout.service, *self.tampered])
        if not trial.at_stake or trial.callers & forced:
            return set()
        return self._loading(trial).keys() & trial.callers

    def _loading(self, trial: Trial) -> dict[str, Change]:
        """The services with an edit to load. One that nothing has reached has nothing to lose."""
        unreached = {n: each[0] for n, each in self.edits.items() if not self.states[n].was_reached}
        return unreached | dict(trial.loaded)

    def _starting(self, trial: Trial, restarts: Iterable[str]) -> frozenset[str]:
        """Those of the restarted services whose main process runs."""
        idle = () if self.runs_main(trial) else (self.layout.service,)
        return self.active.intersection(restarts).difference(idle)

    def seeds(self, trial: Trial) -> list[Call]:
        """The calls by which a restarted service's start may overwrite a live one's memory."""
        restarts = self.restarts(trial)
        starting, live = self._starting(trial, restarts), self.in_memory - restarts.keys()
        return [each for each in trial.calls if each.client in starting and each.server in live]

    def shared_volumes(self, trial: Trial) -> set[str]:
        """Those that a live service mounts. But no database's files can have a second server."""
        live = self.active - self.restarts(trial).keys()
        moved = {
            each.volume
            for each in self.changes
            if not each.file and any(self.states[n].is_serving for n in each.paths.keys() - live)
        }
        return {m.name for name, m in self.layout.members.mounts() if name in live} - moved

    async def late_tampering(self, trial: Trial, guest: str) -> str | None:
        """Review the live services again, now that the guest has frozen the agent's processes."""
        if not any(each.has_commands for each in self.states.values()):
            return None
        live = self.active - self.restarts(trial).keys()
        found = self.layout.tampering(self.first, await self.save(guest, guest))
        return next((path for name, path in found if name in live), None)

    def is_in_doubt(self, trial: Trial, rewrites: Rewrites) -> bool:
        """Whether tests that fail may not have seen the rollout's work."""
        is_at_risk = not self.is_copy(trial) and bool(self.held(trial) or self.seeds(trial))
        return is_at_risk or Rewrite.UNDONE in rewrites.values()

    def notes(self, trial: Trial) -> Iterator[str]:
        """Say what the tests had."""
        restarts, is_copy = self.restarts(trial), self.is_copy(trial)
        if is_copy and (self.obstacle or self.asked is False):
            if names := ", ".join(sorted(self.in_memory)):
                why = f", as {self.obstacle}" if self.obstacle else ""
                yield f"The tests had a copy of {names}, without what it held in memory{why}."
            return
        live = () if is_copy else sorted(self.active - restarts.keys())
        if live:
            yield f"The tests used the rollout's live services: {', '.join(live)}."
        for name, why in restarts.items():
            if name != self.layout.service and (live or name in self.in_memory):
                lost = ", without what it held in memory" * (name in self.in_memory)
                yield f"The service {name} was restarted{lost}, as {why}."
        for client, server in self.seeds(trial):
            yield (
                f"The start of {client} called {server}, and may have overwritten the rollout's "
                "work there. If it seeds that service, move the seed to one that completes."
            )
        if live and trial.is_seed:
            yield f"The main process of {self.layout.service} did not run, as it may be a seed."
        for name in filter(self.edits.__contains__, live):
            rows = f", as its start may delete rows in {named(trial.at_stake)}"
            why = rows if name in self.held(trial) else ""
            yield f"The service {name} was not restarted to load {named(self.edits[name])}{why}."


def _obstacle(layout: Layout, request: GradeRequest) -> str | None:
    spec = layout.members[layout.service].spec
    if "networks" in request.options or not (spec.networks or spec.network_of or layout.shared()):
        return f"the grader is not on the networks of {layout.service}"
    return None
