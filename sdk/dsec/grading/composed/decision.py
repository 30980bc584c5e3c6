"""Decides which services a grade restarts, and which its tests find live. No I/O.

A restart from reviewed files undoes tampering and loads an edit, but loses what the service held
in memory. So a service is restarted only for one of those causes, or if it cannot go on beside a
restarted one. If no other service can lack anything in a copy, all are restarted, which leaves the
rollout alone.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from dsec.grading.composed import calls
from dsec.grading.composed.calls import Call
from dsec.grading.composed.observation import Observation
from dsec.grading.composed.rewrites import Change, Rewrite, Rewrites, can_put_back, named
from dsec_events.api.grading_calls import ServiceState
from dsec_events.model.main_process import command_of, only_waits

WITHOUT_MEMORY = "without what it held in memory"
NOT_RELOADED = "was not restarted to load"
ON_STAND_IN = "called a copy of"
ON_LIVE = "ran against the live"
"""`check_task` knows the notes by these words, and adds a remedy."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    """What the start of a whole copy has shown."""

    states: Mapping[str, ServiceState] = field(default_factory=dict)
    rewrites: Rewrites = field(default_factory=dict)
    loaded: Mapping[str, Change] = field(default_factory=dict)
    """The services whose start reads an edit, each with one."""
    at_stake: Sequence[Change] = ()
    """The databases that lost rows, unless the rollout is known not to have written to them."""
    only_read: frozenset[str] = frozenset()
    """The Redis servers that say that no start wrote to them."""
    is_stuck: bool = False
    """The grader's main process still slept where the rollout's had come to its end."""
    agents_own: frozenset[Call] = frozenset()
    """The connections that a start keeps open only with the agent's changes."""


@dataclass(frozen=True)
class Decision:
    rollout: Observation
    trial: Trial = field(default_factory=Trial)

    # Which services restart

    @cached_property
    def is_copy(self) -> bool:
        """Whether the tests run in a whole copy."""
        rollout = self.rollout
        if rollout.obstacle or rollout.request.live is not None:
            return not rollout.request.live
        overwritten = {name for each in self.trial.rewrites for name in each.paths}
        return self.live.isdisjoint(self.in_memory | overwritten)

    @cached_property
    def restarts(self) -> dict[str, str]:
        """The services that start again from their reviewed files, and why."""
        rollout, members = self.rollout, self.rollout.layout.members
        why = {self._graded: "it is the grader"} | dict(rollout.tampered)
        # One that nothing has reached has nothing to lose.
        unreached = {n: e[0] for n, e in rollout.edits.items() if not rollout.states[n].was_reached}
        for name, change in (unreached | dict(self.trial.loaded)).items():
            why.setdefault(name, f"{str(change)!r} was edited")
        if writers := self._writers(why):  # so that a migration runs, and not in the rollout's
            in_use = {each.server for each in self._sessions if each.client in writers}
            kept = (_users(self.trial.at_stake) - in_use) | self.in_memory
            for name in sorted(_users(self._written_databases) - kept):
                if rollout.states[name].is_serving:
                    why.setdefault(name, f"the start of {min(writers)} may write to it")
        for client, server in sorted(calls.sessions(members, rollout.states)):
            if server in why:
                why.setdefault(client, f"its connection to {server} would have been reset")
        for name in sorted(self._starting(why)):
            state, owner = rollout.states[name], members[name].spec.network_of
            if owner and (state.is_serving or state.is_replaced):  # the original keeps its ports
                for other in (n for n, each in members.items() if each.spec.network_of == owner):
                    why.setdefault(other, f"it shares its localhost with {name}")
        return why

    @property
    def live(self) -> frozenset[str]:
        return self.rollout.active.difference(self.restarts)

    @property
    def starting(self) -> frozenset[str]:
        """The restarted services whose main process runs."""
        return self._starting(self.restarts)

    @cached_property
    def states(self) -> Mapping[str, ServiceState]:
        """The rollout's. No server runs in a savepoint, so there the copy's have to do."""
        is_past = self.rollout.request.at is not None
        return (is_past and self.trial.states) or self.rollout.states

    @cached_property
    def in_memory(self) -> set[str]:
        """The other services that may hold something which their files lack."""
        at = self.rollout.request.at
        logged = _users(c for c in self.rollout.changes if not (c.file or c.is_unlogged))
        return {
            name
            for name in self.rollout.active - {self._graded}
            for state in [self.states[name]]
            if (state.was_reached if at is None else at > 0 and state.has_sockets)
            and not (state.is_postgresql and name in logged)
        }

    @property
    def risks_rows(self) -> bool:
        """Whether a restarted service's start may delete rows that the rollout may have written."""
        return bool(self.trial.at_stake and self._writers(self.restarts))

    @property
    def shared_volumes(self) -> dict[str, tuple[str, ...]]:
        """Those that a live service mounts, each with the tests that the agent added there.

        But no database's files can have a second server.
        """
        rollout, live = self.rollout, self.live
        moved = {
            each.volume
            for each in rollout.changes
            if not each.file and any(self.states[n].is_serving for n in each.paths.keys() - live)
        }
        added = rollout.review.added_tests(rollout.saved)
        return {
            mount.name: tuple(sorted(set().union(*added.get(mount.name, {}).values())))
            for name, mount in rollout.layout.members.mounts()
            if name in live and mount.name not in moved
        }

    # How their starts are kept from the live services

    @cached_property
    def runs_main(self) -> bool:
        """Whether the grader's main process runs beside live services."""
        graded = self.rollout.layout.members[self._graded]
        if self._graded not in self.rollout.active or self._is_seed:
            return False
        return not only_waits(command_of(graded.spec, graded.resolved.image))

    @cached_property
    def seeds(self) -> list[Call]:
        """The calls by which a restarted service's start may overwrite a live one's data."""
        return self._writes_by(self.starting)

    @cached_property
    def stand_ins(self) -> set[str]:
        """The live services that a seed calls, and those that are connected with them.

        Their end resets connections. So such a group has none if a start has a session with it,
        or a connection with which an agent could put any failure in doubt.
        """
        members, movable = self.rollout.layout.members, self.live - self._pinned
        served = (e for e in calls.among(members, self.states) if not self.states[e.client].is_idle)
        links = [*self._calls, *served, *calls.on_localhost(members)]
        lasting = self._sessions | self.trial.agents_own
        seeded = calls.connected({each.server for each in self.seeds}, links, movable)
        in_use = {each.server for each in lasting if each.client in self.starting}
        return seeded - calls.connected(in_use, links, movable)

    @property
    def resets(self) -> set[Call]:
        """The connections that the end of the stand-ins will reset."""
        held = calls.held(self.rollout.layout.members, self.trial.states)
        return {
            each for each in held if each.client in self.starting and each.server in self.stand_ins
        }

    @cached_property
    def unguarded(self) -> list[Call]:
        """The seeds of live services that no copy can stand in for."""
        found = self._writes_by(self.starting | self.stand_ins)
        return [each for each in found if each.server in self._pinned]

    # What the tests then prove

    def doubts_failure(self, undone: Rewrites) -> bool:
        """Whether tests that fail may not have seen the rollout's work."""
        request = self.rollout.request
        if request.at is not None and request.live is None and self.in_memory:
            return True
        if not self.is_copy and self._is_seed and not (self.trial.is_stuck or self._is_idle):
            return True
        lost = (each for each, how in undone.items() if how is Rewrite.UNDONE)
        return any(each.file or each in self.trial.at_stake for each in lost)

    def notes(self) -> Iterator[str]:
        """Say what the tests had."""
        rollout, graded = self.rollout, self.states[self._graded]
        if graded.is_serving or graded.is_replaced:
            yield f"The service {self._graded} was restarted as the grader, {WITHOUT_MEMORY}."
        if not rollout.allows_live:
            if names := ", ".join(sorted(self.in_memory)):
                why = f", as {rollout.obstacle}" if rollout.obstacle else ""
                yield f"The tests had a copy of {names}, {WITHOUT_MEMORY}{why}."
            return
        live = () if self.is_copy else sorted(self.live)
        if live:
            yield f"The tests used the rollout's live services: {', '.join(live)}."
        for name, why in self.restarts.items():
            if name != self._graded and (live or name in self.in_memory):
                lost = f", {WITHOUT_MEMORY}" * (name in self.in_memory)
                yield f"The service {name} was restarted{lost}, as {why}."
        if not live:
            return
        for client, server in self.seeds:
            if server in self.stand_ins:
                yield f"The start of {client} {ON_STAND_IN} {server}, and not the live one."
            elif server not in self._pinned:
                yield f"The start of {client} {ON_LIVE} {server}, as it keeps a connection open."
        for client, server in self.unguarded:
            yield (
                f"The start of {client} may have overwritten the rollout's work in {server}, which "
                "shares a restarted service's localhost. Seed it from a service that completes."
            )
        if self._is_seed:
            yield f"The main process of {self._graded} did not run, as it may be a seed."
        for name in filter(rollout.edits.__contains__, live):
            yield f"The service {name} {NOT_RELOADED} {named(rollout.edits[name])}."

    @property
    def _graded(self) -> str:
        return self.rollout.layout.service

    @property
    def _is_idle(self) -> bool:
        return self.trial.states[self._graded].is_idle

    @cached_property
    def _is_seed(self) -> bool:
        """Whether the grader's main process serves nothing, and does harm that nothing prevents."""
        state = self.trial.states.get(self._graded)
        if state is None or state.has_sockets or self.states[self._graded].has_sockets:
            return False
        shared = [c for c in self.trial.rewrites if self._graded in c.paths and len(c.paths) > 1]
        is_undoable = all(can_put_back(c, self.trial.rewrites[c], self.states) for c in shared)
        shares_localhost = self.rollout.layout.members[self._graded].spec.network_of
        return bool(
            self.trial.is_stuck
            or (shared and (self._is_idle or not is_undoable))
            or (state.was_reached and (self._is_idle or shares_localhost))
        )

    @property
    def _written_databases(self) -> list[Change]:
        return [each for each in self.trial.rewrites if not each.file]

    @cached_property
    def _calls(self) -> list[Call]:
        return calls.of_starts(self.rollout.layout.members, self.trial.states)

    @cached_property
    def _sessions(self) -> set[Call]:
        return calls.sessions(self.rollout.layout.members, self.trial.states)

    @cached_property
    def _pinned(self) -> set[str]:
        """The live services that share a restarted one's localhost."""
        pairs = calls.on_localhost(self.rollout.layout.members)
        return {one for one, other in pairs if one in self.live and other in self.restarts}

    def _starting(self, restarts: Iterable[str]) -> frozenset[str]:
        idle = () if self.runs_main else (self._graded,)
        return self.rollout.active.intersection(restarts).difference(idle)

    def _writers(self, restarts: Iterable[str]) -> frozenset[str]:
        """Those whose start may write to a database, as they have one or exchanged packets."""
        if not (users := _users(self._written_databases)):
            return frozenset()
        reached = {name for name, state in self.trial.states.items() if state.was_reached}
        return self._starting(restarts) & (users | reached)

    def _writes_by(self, clients: Iterable[str]) -> list[Call]:
        """Their starts' calls to live services, except to one that is known to be unchanged."""
        databases = _users(each for each in self.rollout.changes if not each.file)
        unwritten = databases - _users(self._written_databases)
        intact = {name for name in unwritten if self.states[name].is_postgresql}
        servers = self.live - intact - self.trial.only_read
        return [each for each in self._calls if each.client in clients and each.server in servers]


def _users(changes: Iterable[Change]) -> set[str]:
    """The services that see these files."""
    return {name for each in changes for name in each.paths}
