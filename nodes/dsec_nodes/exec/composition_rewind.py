"""Puts a whole composition back to one of its savepoints, as a step of one member."""

import asyncio
import os
from collections.abc import Mapping
from functools import partial
from graphlib import TopologicalSorter

from dsec_events.model.errors import Conflict, Error, InvalidRequest, OutcomeUnknown
from dsec_events.model.savepoints import VOLUME_CONTENT, SavedMember, state_after
from dsec_nodes.exec.composition_savepoints import MemberSavepoints, SavedComposition
from dsec_nodes.exec.ending import end_processes, end_steps
from dsec_nodes.exec.execution import Execution

Saved = Mapping[str, SavedMember]


def check(own: MemberSavepoints, step: int) -> Saved:
    """Return the members as they were after a step, or raise if they cannot be so again."""
    context, members = own.context, own.whole.members
    saved = state_after(context.sandbox.id, step, context.journal.savepoints.of_step(step)).members
    if stopped := saved.keys() - members.keys():
        raise _refusal(step, f"the service {min(stopped)} has been stopped")
    for service, member in members.items():
        if (main := member.context.main) is None:
            continue
        if not main.status.ready:
            raise Conflict(f"the service {service} is still starting")
        if saved[service].completed and (main.status.state, main.status.exit_code) != ("exited", 0):
            raise _refusal(step, f"the service {service} had completed, and has been started again")
    return saved


async def rewind(own: MemberSavepoints, execution: Execution, step: int) -> None:
    whole = own.whole
    if execution.resumed:  # the other members may not be back yet
        raise OutcomeUnknown("the node's agent restarted in the rewind; repeat it with a new id")
    if whole.rewinding.locked():
        raise Conflict("another rewind of the composition is under way")
    async with whole.rewinding:
        saved = check(own, step)
        await own.check_whole(partial(_check_volumes, whole, saved, step))
        await _end_all(own, execution)
        await own.restore_whole(saved)
        await _start_again(whole, saved)


def _check_volumes(whole: SavedComposition, saved: Saved, step: int) -> None:
    """Refuse a rewind after which the members would not see a volume as it was. It blocks."""
    mounts = [mount for each in whole.members.values() for mount in each.mounts if mount.subpath]
    for service, volume, tracker, _, mask in whole.parts():
        if volume is None:
            continue
        then = tracker.load(saved[service].volumes[volume].delta, mask)
        for mount in (each for each in mounts if each.name == volume):
            if tracker.would_replace((VOLUME_CONTENT, *map(os.fsencode, mount.subpath)), then):
                raise _refusal(step, f"what is mounted at {mount.target} would be replaced")


async def _end_all(own: MemberSavepoints, execution: Execution) -> None:
    members = [*own.whole.members.values()]
    await own.wait_for_all()  # an earlier step's savepoint must not show the services killed
    await asyncio.gather(*(each.context.main.halt() for each in members if each.context.main))
    for each in members:
        before = execution.step.step if each is own else each.context.journal.count + 1
        await end_steps(each.context, each.init, before=before)
    await own.wait_for_all()
    await asyncio.gather(*(end_processes(each.context, each.init) for each in members))


async def _start_again(whole: SavedComposition, saved: Saved) -> None:
    """Start the main processes in their order. One that fails holds back only its dependants."""
    contexts = {service: each.context for service, each in whole.members.items()}
    needs = {
        name: each.spec.member.depends_on for name, each in contexts.items() if each.spec.member
    }
    failures = []
    for service in TopologicalSorter(needs).static_order():
        if (
            service in contexts
            and (main := contexts[service].main)
            and not saved[service].completed
        ):
            try:
                await main.start_again(saved[service].ports)
            except Error as error:
                failures.append(error)
    if failures:
        raise failures[0]


def _refusal(step: int, why: str) -> InvalidRequest:
    return InvalidRequest(f"the composition cannot be rewound, as {why}. Use `fork(at={step})`")
