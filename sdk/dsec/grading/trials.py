"""Learns from copies of a composition what a restart of its services would load and overwrite."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import permutations

from dsec._transport.retry import NOT_LISTENING, Retries
from dsec.concurrency import gather
from dsec.grading import edits, redis, rewrites
from dsec.grading.edits import Edits
from dsec.grading.live import Call, LiveServices, Trial
from dsec.grading.postgresql import progress
from dsec.grading.rewrites import Change, Nodes, Rewrite
from dsec.members import Members
from dsec_events.api.grading_calls import ServiceState


def edited(live: LiveServices) -> Edits:
    """The files to watch in a copy with the agent's changes."""
    return edits.only(live.unsettled(Trial()), deleted=False)


async def of_copy(live: LiveServices, copy: Nodes) -> Trial:
    loaded = await edits.loaded(edited(live), copy)  # first, as `find` reads files too
    service = live.layout.service
    is_stuck = live.may_be_seed and not await _has_started(live, copy)
    found = await rewrites.find(live.changes, live.layout.members.nodes(), copy)
    databases = [each for each in found if not each.file]
    states = await edits.states_of(copy if databases or live.may_be_used else {}, {})
    callers = {name for name, state in states.items() if state.was_reached and databases}
    overwrites = any(service in each.paths and len(each.paths) > 1 for each in found)
    trial = Trial(
        rewrites=found,
        loaded=loaded,
        callers=frozenset(callers.union(*(each.paths for each in databases))),
        at_stake=[each for each in databases if found[each] is Rewrite.UNDONE],
        is_seed=live.may_be_seed
        and not states[service].has_sockets
        and (states[service].was_reached or overwrites or is_stuck),
    )
    if live.is_copy(trial):
        return trial
    calls = live.seeds(replace(trial, calls=[*_calls(live.layout.members, states)]))
    intact = {name for name in {c.server for c in calls} if await redis.was_only_read(copy[name])}
    return replace(trial, calls=[each for each in calls if each.server not in intact])


async def _has_started(live: LiveServices, copy: Nodes) -> bool:
    """Wait until the grader is quiet, and past any `sleep` that the rollout has left behind."""
    name, retries = live.layout.service, Retries(NOT_LISTENING, edits.LOAD_SECONDS)
    while True:
        await edits.reads_of_start(copy[name])
        state = (await edits.states_of({name: copy[name]}, {}))[name]
        is_delayed = not {*state.sleeps} <= {*live.states[name].sleeps}
        if state.is_idle or state.has_sockets or not is_delayed:
            return True
        if not await retries.wait():  # or the rollout's is a loop, seen between two of its sleeps
            return not live.states[name].is_idle


def _calls(members: Members, states: Mapping[str, ServiceState]) -> Iterator[Call]:
    """Yield the TCP connections between services. Only the end that closed one remembers it."""
    addresses = {
        name: {each.address for each in (member.spec.networks or {}).values()}
        for name, member in members.items()
    }
    for client, server in permutations(states, 2):
        if states[server].is_serving and (
            addresses[server].intersection(states[client].called)
            or addresses[client].intersection(states[server].called_by)
        ):
            yield Call(client, server)


def deleted(live: LiveServices, trial: Trial) -> Edits:
    """The files to watch in a baseline, as only that has them."""
    return edits.only(live.unsettled(trial), deleted=True)


async def with_baseline(live: LiveServices, trial: Trial, baseline: Nodes) -> Trial:
    """Add whether a start reads the deleted files, and whether the rollout wrote any rows."""

    async def was_written(database: Change) -> bool:
        copies = (baseline, live.layout.members.nodes())
        old, new = await gather(progress(*database.place(each)) for each in copies)
        return not (old and new) or new.last_transaction > old.last_transaction

    loaded = await edits.loaded(deleted(live, trial), baseline)
    at_stake = [each for each in trial.at_stake if await was_written(each)]
    return replace(trial, loaded=loaded | dict(trial.loaded), at_stake=at_stake)
