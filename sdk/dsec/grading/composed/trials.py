"""Learns from copies of a composition what a restart of its services would load and overwrite."""

from dataclasses import replace

from dsec._transport.node_client import NodeClient
from dsec._transport.retry import NOT_LISTENING, Retries
from dsec.concurrency import gather
from dsec.grading.composed import calls, edits, redis, rewrites
from dsec.grading.composed.decision import Decision, Trial
from dsec.grading.composed.edits import Edits
from dsec.grading.composed.postgresql import progress
from dsec.grading.composed.rewrites import Change, Nodes, Rewrite
from dsec_events.api.grading_calls import ServiceState


def is_needed(so_far: Decision) -> bool:
    rollout = so_far.rollout
    return bool(so_far.runs_main or rollout.tampered or rollout.edits or so_far.is_copy)


def to_watch(so_far: Decision, *, deleted: bool) -> Edits:
    """The edits that call for a restart if a start reads them. Only a baseline has the deleted."""
    unsettled = {n: each for n, each in so_far.rollout.edits.items() if n not in so_far.restarts}
    return edits.only(unsettled, deleted=deleted)


async def with_copy(so_far: Decision, copy: Nodes) -> Decision:
    """Decide again, once a copy with the agent's changes has started."""
    rollout = so_far.rollout
    loaded = await edits.loaded(to_watch(so_far, deleted=False), copy)  # before `find` reads them
    may_seed = sorted(so_far.starting) if rollout.allows_live and so_far.live else []
    started = await gather(wait_for_start(rollout.states[name], copy[name]) for name in may_seed)
    found = await rewrites.find(rollout.changes, copy)
    trial = Trial(
        states=await edits.states_of(copy, {}),
        rewrites=found,
        loaded=loaded,
        at_stake=[each for each, how in found.items() if how is Rewrite.UNDONE and not each.file],
        is_stuck=(rollout.layout.service, False) in zip(may_seed, started, strict=True),
    )
    if (decision := Decision(rollout, trial)).is_copy:
        return decision
    called = {each.server for each in (*decision.seeds, *decision.unguarded)}
    only_read = [name for name in called if await redis.was_only_read(copy[name])]
    return Decision(rollout, replace(trial, only_read=frozenset(only_read)))


async def with_baseline(so_far: Decision, baseline: Nodes) -> Decision:
    """Decide again, knowing who wrote any rows, and what the task's own start reads and calls."""
    rollout, trial = so_far.rollout, so_far.trial

    async def was_written(database: Change) -> bool:
        old, new = await progress(*database.place(baseline)), database.reached
        return not (old and new) or new.last_transaction > old.last_transaction

    loaded = await edits.loaded(to_watch(so_far, deleted=True), baseline)
    at_stake = [each for each in trial.at_stake if await was_written(each)]
    clients = {each.client: baseline[each.client] for each in so_far.resets}
    await gather(wait_for_start(rollout.states[name], node) for name, node in clients.items())
    held = calls.held(rollout.layout.members, await edits.states_of(clients, {}))
    trial = replace(
        trial,
        loaded=loaded | dict(trial.loaded),
        at_stake=at_stake,
        agents_own=frozenset(so_far.resets.difference(held)),
    )
    return Decision(rollout, trial)


async def wait_for_start(original: ServiceState, copy: NodeClient) -> bool:
    """Wait until a service is quiet, and past any `sleep` that its original has left behind.

    Return whether it got as far.
    """
    retries = Retries(NOT_LISTENING, edits.LOAD_SECONDS)
    while True:
        await edits.reads_of_start(copy)
        state = await edits.state_of(copy)
        delays = {*state.sleeps} - {*original.sleeps}
        if state.has_sockets:  # a server's short sleeps are those of a loop
            delays = {each for each in delays if not each.startswith("0")}
        if state.is_idle or not delays:
            return True
        if not await retries.wait():  # or the original is in a loop, seen between two sleeps
            return not original.is_idle
