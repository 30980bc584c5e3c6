"""Saves what a composition holds once it has started, before any agent's changes.

Only by that can a grade tell the agent's files from those that the task's own services wrote.
"""

from contextlib import suppress
from functools import partial

from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.concurrency import gather
from dsec.grading import known_tasks, sandboxes
from dsec.grading.composed import copies
from dsec.grading.composed.review import Rules
from dsec.grading.submission import within_quota
from dsec.members import Members, Saved, digest_of
from dsec.process import find_process
from dsec_events.api import node_calls, subjects, wire
from dsec_events.api.control_calls import Create, ImageRef
from dsec_events.model.errors import NotFound
from dsec_events.model.spec import GRADES
from dsec_events.model.steps import Ending


async def saved(connection: Connection, rules: Rules, options: Create, job: str | None) -> Saved:
    """Start the composition as it was created and save it, unless an earlier grade has."""
    layout, members, patience = rules.layout, rules.layout.members, options.start_timeout
    peeked = await within_quota(partial(_peek, members, wire.new_id()), patience)
    around = copies.as_created(layout, peeked, options.secrets)
    awaited = [  # their work is not done when the composition is ready, but will be
        name
        for name, ending in peeked.items()
        if members.has_completed(name, ending) and not members.baseline(name).completed
    ]
    parts = around, awaited, rules.submissions, layout.reviewed, layout.mounted()
    task, graded = known_tasks.find(connection, *parts), members[layout.service]
    async with task.lock:
        if task.first_start is None or not await _is_stored(connection, task.first_start):
            labels = {GRADES: graded.node.sandbox, sandboxes.PURPOSE_LABEL: "first_start"}
            common = {
                "job": job,
                "labels": options.labels | labels,
                "idle_timeout": sandboxes.IDLE_SECONDS,
            }
            async with sandboxes.temporary(connection, common, around) as node:
                copy = await sandboxes.members_around(connection, node)
                await gather(_wait_for_main(copy[name].node, patience) for name in awaited)
                save = partial(rules.save_first, copy, wire.new_id())
                task.first_start = await within_quota(save, patience)
        return task.first_start


async def _peek(members: Members, id: str) -> dict[str, Ending]:
    """Learn each service's trusted layers and whether it has exited, and store no files."""
    call = node_calls.Snapshot(sandbox="each", include=(), inherited=True, evictable=True)
    return (await members.save(id, call, volumes={})).endings


async def _is_stored(connection: Connection, saved: Saved) -> bool:
    endings = (*saved.endings.values(), *saved.volume_endings.values(), *saved.extra)
    layers = [ImageRef(name=each) for each in set(map(digest_of, endings))]
    try:
        await gather(connection.call(subjects.IMAGE_INSPECT, each, dict) for each in layers)
    except NotFound:  # its space was needed
        return False
    return True


async def _wait_for_main(node: NodeClient, seconds: float) -> None:
    with suppress(TimeoutError):
        await (await find_process(node, "main")).wait(seconds)
