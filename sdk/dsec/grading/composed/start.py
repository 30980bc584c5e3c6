"""Starts a member's grader: in a whole copy, or as a guest beside the rollout's live services."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from dsec import composition_forks, creation
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.concurrency import gather
from dsec.grading import sandboxes
from dsec.grading.composed import calls, copies, edits, live_runs, redis, rewrites, trials
from dsec.grading.composed.calls import Call
from dsec.grading.composed.decision import Decision
from dsec.grading.composed.observation import Observation
from dsec.grading.composed.rewrites import Nodes, Rewrites
from dsec.grading.graders import CAUSED_BY_FILES, Grader, Graders, NotStarted
from dsec.grading.submission import Files, within_quota
from dsec.members import Members
from dsec.snapshots import describe
from dsec_events.api import node_calls, subjects, wire
from dsec_events.api.compositions import member_id
from dsec_events.model.errors import Error, FileError, InvalidRequest


@asynccontextmanager
async def grader(
    graders: Graders, files: Files, rollout: Observation, id: str
) -> AsyncIterator[Grader]:
    """Each copy is stopped before the next starts, or they could wait for each other's quota."""
    decision = Decision(rollout)
    if trials.is_needed(decision):
        watched = edits.watched(trials.to_watch(decision, deleted=False))
        around = files.around["grade"].watching(watched)
        async with graders.with_changes(files, "grade", id, around) as node:
            copy = await _nodes_around(graders.connection, node)
            if (decision := await trials.with_copy(decision, copy)).is_copy:
                found = decision.trial.rewrites
                kept = await rewrites.originals(found, rollout.nodes, decision.states)
                await rewrites.put_back(kept, copy)
                yield Grader(node, _explained(files, decision, found))
                return
        id += "-live"
    deleted = trials.to_watch(decision, deleted=True)
    if deleted or decision.risks_rows or decision.resets:
        around = files.around["baseline"].watching(edits.watched(deleted))
        async with graders.create(files, "baseline", None, around) as node:
            baseline = await _nodes_around(graders.connection, node)
            decision = await trials.with_baseline(decision, baseline)
    async with _as_guest(graders, files, decision, id) as guest:
        yield guest


@asynccontextmanager
async def _as_guest(
    graders: Graders, files: Files, decision: Decision, id: str
) -> AsyncIterator[Grader]:
    """Start the services that are to be restarted, in the places of the rollout's own."""
    connection, rollout, restarts = graders.connection, decision.rollout, decision.restarts
    layout, around = rollout.layout, files.around["grade"]
    around = around if decision.runs_main else copies.without_main(layout, around)
    around = copies.as_guest(layout, around, restarts, decision.stand_ins, decision.shared_volumes)
    seen = {c: how for c, how in decision.trial.rewrites.items() if c.paths.keys() & restarts}
    kept = await rewrites.originals(seen, rollout.nodes, rollout.states)
    grader_id = member_id(id, layout.service, sorted(around.services).index(layout.service))
    await live_runs.record(rollout.nodes[layout.service], graders.key(files), grader_id)
    async with (
        live_runs.undisturbed(connection, rollout.nodes),
        graders.with_changes(files, "live", id, around) as node,
        _kept_alive(node),
    ):
        guest = await _nodes_around(connection, node)
        if kept or decision.stand_ins:
            await gather(
                trials.wait_for_start(rollout.states[n], guest[n]) for n in decision.starting
            )
        cut = await _end_stand_ins(connection, decision, guest)
        guest = {name: guest[name] for name in restarts}
        await _review_again(decision, id, graders.options.start_timeout)
        again = await rewrites.find(kept, guest)
        await rewrites.put_back({each: kept[each] for each in again}, guest)
        undone = {**again, **{each: how for each, how in seen.items() if not each.file}}
        files = _explained(files, decision, undone)
        if decision.unguarded:
            files = replace(files, doubts_failure=True, doubts_success=True)
        yield Grader(
            node, files, is_live=True, reconsider=partial(_after_cuts, decision, cut, guest)
        )


async def _end_stand_ins(
    connection: Connection, decision: Decision, guest: Nodes
) -> dict[Call, int]:
    """Return the connections that this cuts, each with the restarts of its client so far."""
    members, stand_ins = decision.rollout.layout.members, sorted(decision.stand_ins)
    clients = {name: guest[name] for name in sorted(decision.starting) if stand_ins}
    states = await edits.states_of(clients, {})
    held = (each for each in calls.held(members, states) if each.server in stand_ins)
    cut = {each: states[each.client].restarts for each in sorted(held)}
    await gather(connection.call(subjects.STOP, {"id": guest[n].sandbox}, dict) for n in stand_ins)
    return cut


async def _after_cuts(
    decision: Decision, cut: dict[Call, int], guest: Nodes, files: Files
) -> Files:
    """A client may have failed on its old connection, or have started again and seeded."""
    states = await edits.states_of({client: guest[client] for client, _ in cut}, {})
    reconnected = calls.held(decision.rollout.layout.members, states)
    for (client, server), restarts in cut.items():
        has_restarted = states[client].restarts > restarts
        if redis.PORT in reconnected.get(Call(client, server), ()) and not has_restarted:
            continue  # its usual clients reconnect before they send
        note = (
            f"The connection of {client} to that copy of {server} was then reset. If it does not "
            "survive that, make it reconnect, or give `live=False`."
        )
        files = replace(
            files,
            notes=(*files.notes, note),
            doubts_failure=True,
            doubts_success=files.doubts_success or has_restarted,
        )
    return files


async def _review_again(decision: Decision, guest: str, patience: float) -> None:
    """Review the live services again, now that the guest has frozen the agent's processes."""
    if not any(each.has_commands for each in decision.rollout.states.values()):
        return
    review = decision.rollout.review
    try:
        saved = await within_quota(partial(review.save, guest, guest), patience)
    except FileError as refusal:
        raise NotStarted(refusal) from None
    for name, path in review.tampering(saved, spares_tests=False):
        if name in decision.live:
            raise NotStarted(f"a process that the agent left changed {path!r} after the review")


@asynccontextmanager
async def _kept_alive(node: NodeClient) -> AsyncIterator[None]:
    """Call a guest now and then. It ends soon without calls, as its host waits meanwhile."""

    async def call() -> None:
        while True:
            await asyncio.sleep(sandboxes.GUEST_IDLE_SECONDS / 4)
            with suppress(Error):  # the grade's own calls meet that too
                await describe(node)

    calling = asyncio.create_task(call())
    try:
        yield
    finally:
        calling.cancel()


async def check_starts_unchanged(graders: Graders, files: Files) -> None:
    """Raise if the baseline does not start, or not again on the files of its own first start."""
    connection, (id, again) = graders.connection, (f"grade-{wire.new_id()}" for _ in range(2))
    async with graders.create(files, "baseline", id):
        call = node_calls.Snapshot(sandbox="each", evictable=True)
        members = await Members.describe(connection, id)
        save = partial(composition_forks.save, members, again, call, {})
        copy = await within_quota(save, graders.options.start_timeout)
    try:
        await creation.send_composition(connection, copy)
    except InvalidRequest as error:
        if error.reason not in CAUSED_BY_FILES:
            raise
        raise InvalidRequest(
            "a grade starts every service again, and without any agent's changes this "
            "composition fails on the files of its own first start. Make its commands safe to "
            f"repeat, and keep pid and lock files in a tmpfs. {error}",
            reason=error.reason,
        ) from None
    finally:
        await sandboxes.stop(connection, subjects.COMPOSITION_STOP, again)


def _explained(files: Files, decision: Decision, undone: Rewrites) -> Files:
    """Add what the tests have, and what the start of their services has overwritten."""
    notes = (*files.notes, *decision.notes(), *rewrites.notes(undone))
    return replace(files, notes=notes, doubts_failure=decision.doubts_failure(undone))


async def _nodes_around(connection: Connection, node: NodeClient) -> Nodes:
    return (await sandboxes.members_around(connection, node)).nodes()
