"""Reads a sandbox's savepoints, while it runs or after its end: for a diff, a fork or a grade."""

import logging
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from dsec._transport import paging
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.arguments import validated
from dsec_events.api import node_calls, subjects
from dsec_events.api.control_calls import History
from dsec_events.api.node_calls import ResolvedSpec, unescape
from dsec_events.api.savepoint_calls import (
    BuildLayer,
    FileDiff,
    FileDiffs,
    FindSavepoints,
    ReadDiffs,
    ReadSavepoints,
    SavepointLayer,
    Savepoints,
)
from dsec_events.model.errors import InvalidRequest, NotFound, SandboxEnded, SandboxLost
from dsec_events.model.savepoints import Savepoint, no_savepoints, state_after
from dsec_events.model.spec import MAX_LAYERS, Image

logger = logging.getLogger(__name__)

READ_SECONDS = 600.0
"""How long the image service may take to make a layer or a page of a diff."""


@dataclass(frozen=True, slots=True)
class _Found:
    sandbox: ResolvedSpec
    serial: int | None
    """It is given once the sandbox has ended."""
    savepoints: list[Savepoint]


@dataclass(frozen=True, slots=True)
class Restored:
    """What it takes to create a sandbox as another one was after a step."""

    sandbox: ResolvedSpec
    """Its `spec` has the network policy and the shells of that time."""
    layers: tuple[str, ...]
    serial: int | None


async def diff(connection: Connection, node: NodeClient, step: int | None) -> list[FileDiff]:
    found = (await _find(connection, node, step)).savepoints
    if step == 0 or (step is None and not found):
        return []
    state_after(node.sandbox, found[0].step if step is None else step, found)
    changes: list[FileDiff] = []
    for each in found:
        changes += await changes_since(connection, None if step is None else each.before, each)
    return [replace(change, path=unescape(change.path)) for change in changes]


async def changes_since(
    connection: Connection, before: str | None, savepoint: Savepoint
) -> list[FileDiff]:
    """Return how a savepoint differs from the delta `before`. The paths are still escaped."""
    id, serial, delta = savepoint.sandbox_id, savepoint.serial, savepoint.delta
    changes: list[FileDiff] = []
    more = before != delta
    while more:
        call = ReadDiffs(id=id, serial=serial, before=before, delta=delta, skip=len(changes))
        page = await connection.call(
            subjects.IMAGE_DIFF, call, FileDiffs, extra_timeout=READ_SECONDS
        )
        changes += page.changes
        more = page.more
    return changes


async def records(connection: Connection, node: NodeClient, step: int) -> list[Savepoint]:
    """Return a step's savepoints, from the sandbox's node or else from the history."""
    try:
        found, _ = await node.call(FindSavepoints(sandbox=node.sandbox, step=step), Savepoints)
    except (SandboxEnded, SandboxLost, NotFound):
        call = ReadSavepoints(id=node.sandbox, step=step)
        found = await connection.call(subjects.SAVEPOINTS, call, Savepoints)
    return found.savepoints


async def restored(
    connection: Connection, node: NodeClient, step: int, *, evictable: bool = False
) -> Restored:
    """Have the layer made that shows the files after `step`. An `evictable` one is for a grade."""
    found = await _find(connection, node, step)
    spec, layers = dict(found.sandbox.spec), found.sandbox.image.layers
    savepoint = state_after(node.sandbox, step, found.savepoints) if step else None
    if savepoint and savepoint.network is not None:
        spec["network"] = savepoint.network
    if savepoint and savepoint.delta:
        call = BuildLayer(
            id=node.sandbox, serial=savepoint.serial, delta=savepoint.delta, evictable=evictable
        )
        built = await connection.call(
            subjects.IMAGE_FROM_SAVEPOINT, call, SavepointLayer, extra_timeout=READ_SECONDS
        )
        if built.is_masked:
            logger.warning(
                "the files of sandbox %s held a secret after step %d, which its savepoint masks",
                node.sandbox,
                step,
            )
        spec["shells"] = built.shells
        if built.layer is not None:
            layers = (*(each for each in layers if each != built.layer), built.layer)
    if len(layers) > MAX_LAYERS:
        raise InvalidRequest(
            f"sandbox {node.sandbox} already stacks {MAX_LAYERS} layers, which is the limit, so "
            "its changes cannot be one more"
        )
    return Restored(replace(found.sandbox, spec=spec), layers, found.serial)


async def _find(connection: Connection, node: NodeClient, step: int | None) -> _Found:
    """Ask the sandbox's node, which has the newest savepoints, or else the history."""
    call = validated({"sandbox": node.sandbox, "step": step}, FindSavepoints)
    try:
        found, _ = await node.call(call, Savepoints)
        sandbox, _ = await node.call(node_calls.Describe(sandbox=node.sandbox), ResolvedSpec)
    except (SandboxEnded, SandboxLost, NotFound):
        return await _find_in_history(connection, node.sandbox, step)
    spec = sandbox.spec | {"network": found.first_network}
    return _Found(replace(sandbox, spec=spec), None, found.savepoints)


async def _find_in_history(connection: Connection, id: str, step: int | None) -> _Found:
    history = await connection.call(subjects.HISTORY, paging.events_only(id), History)
    events: dict[str, Any] = {each.kind: each.data for each in history.events if each.accepted}
    if not (spec := events["requested"]["spec"]).get("savepoints"):
        raise no_savepoints(id)
    if "started" not in events:
        raise NotFound(f"sandbox {id} never started, so it has no savepoints")
    sandbox = ResolvedSpec(spec, msgspec.convert(events["resolved"]["image"], Image))
    found = await connection.call(subjects.SAVEPOINTS, ReadSavepoints(id=id, step=step), Savepoints)
    return _Found(sandbox, history.serial, found.savepoints)
