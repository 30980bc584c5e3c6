"""Reads a sandbox's savepoints, while it runs or after its end: for a diff, a fork or a grade."""

import asyncio
from collections.abc import Coroutine, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from dsec._transport import paging
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.arguments import validated
from dsec.concurrency import gather
from dsec.volumes import mounts_of
from dsec_events.api import node_calls, savepoint_diffs, subjects
from dsec_events.api.control_calls import Create, History
from dsec_events.api.node_calls import ResolvedSpec, unescape
from dsec_events.api.savepoint_calls import (
    BuildLayer,
    FileDiff,
    FileDiffs,
    FindHeldSecrets,
    FindSavepoints,
    HeldSecrets,
    ReadDiffs,
    ReadSavepoints,
    SavepointLayer,
    Savepoints,
)
from dsec_events.api.savepoint_diffs import Comparison, Whose
from dsec_events.masking.masks import OF_LAYER, PART
from dsec_events.masking.shared import untagged
from dsec_events.model.errors import InvalidRequest, NotFound, SandboxEnded, SandboxLost
from dsec_events.model.savepoints import (
    SavedFiles,
    SavedMember,
    Savepoint,
    no_savepoints,
    state_after,
)
from dsec_events.model.spec import MAX_LAYERS, Image

READ_SECONDS = 600.0
"""How long the image service may take to make a layer or a page of a diff."""

_MemberLayers = tuple[tuple[str, tuple[str, ...]], ...]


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
    if step is None:
        start = await of_step(connection, node, 0) if found[0].members else None
        comparisons = savepoint_diffs.in_all(found, start)
    else:
        comparisons = savepoint_diffs.of_step(found)
    changes = await read_changes(connection, comparisons)
    return [replace(change, path=unescape(change.path)) for change in changes]


async def read_changes(connection: Connection, comparisons: list[Comparison]) -> list[FileDiff]:
    """The paths are still escaped."""
    return [change for each in comparisons for change in await _read_diffs(connection, *each)]


async def changes_since(
    connection: Connection, before: str | None, savepoint: Savepoint
) -> list[FileDiff]:
    """Return how a sandbox's own files differ from the delta `before`, with escaped paths."""
    id, serial, delta = savepoint.sandbox_id, savepoint.serial, savepoint.delta
    call = ReadDiffs(id=id, serial=serial, before=before, delta=delta)
    return [] if before == delta else await _read_diffs(connection, Whose(), call)


async def _read_diffs(connection: Connection, whose: Whose, call: ReadDiffs) -> list[FileDiff]:
    changes: list[FileDiff] = []
    while True:
        request = replace(call, skip=len(changes))
        page = await connection.call(
            subjects.IMAGE_DIFF, request, FileDiffs, extra_timeout=READ_SECONDS
        )
        changes += (replace(each, **whose._asdict()) for each in page.changes)
        if not page.more:
            return changes


async def latest(connection: Connection, node: NodeClient) -> Savepoint | None:
    return next(iter((await _find(connection, node, None)).savepoints), None)


async def of_step(connection: Connection, node: NodeClient, step: int) -> Savepoint:
    return state_after(node.sandbox, step, (await _find(connection, node, step)).savepoints)


async def build_layer(
    connection: Connection, node: NodeClient, call: BuildLayer, given: Create
) -> SavepointLayer:
    """Have a layer made, with the secrets that the node has or, after the end, those `given`."""

    async def build(call: BuildLayer) -> SavepointLayer:
        return await connection.call(
            subjects.IMAGE_FROM_SAVEPOINT, call, SavepointLayer, extra_timeout=READ_SECONDS
        )

    if not (built := await build(call)).missing:
        return built
    ask = FindHeldSecrets(sandbox=call.id, delta=call.delta, of_volume=call.of_volume)
    try:
        secrets = (await node.call(ask, HeldSecrets))[0].secrets
    except (SandboxEnded, SandboxLost, NotFound):
        secrets = given.env | given.secrets
    built = await build(replace(call, secrets=tuple(secrets.items())))
    if built.missing:
        plain = (untagged(each).removeprefix(OF_LAYER) for each in built.missing)
        names = sorted({each.partition(PART)[0] for each in plain})
        raise InvalidRequest(
            f"sandbox {call.id} has ended, and its savepoints do not keep the values of its "
            f"secrets. To restore its files, give {', '.join(names)} again in `secrets`, unchanged",
            reason=node_calls.NO_SECRETS,
        )
    return built


async def records(connection: Connection, node: NodeClient, step: int) -> list[Savepoint]:
    """Return a step's savepoints, from the sandbox's node or else from the history."""
    try:
        found, _ = await node.call(FindSavepoints(sandbox=node.sandbox, step=step), Savepoints)
    except (SandboxEnded, SandboxLost, NotFound):
        call = ReadSavepoints(id=node.sandbox, step=step)
        found = await connection.call(subjects.SAVEPOINTS, call, Savepoints)
    return found.savepoints


async def restored(
    connection: Connection, node: NodeClient, step: int, given: Create, *, evictable: bool = False
) -> Restored:
    """Have the layer made that shows the files after `step`. An `evictable` one is for a grade."""
    found = await _find(connection, node, step)
    if not step and "member" not in found.sandbox.spec:
        return Restored(found.sandbox, found.sandbox.image.layers, found.serial)
    then = state_after(node.sandbox, step, found.savepoints)
    files = SavedFiles(then.before, then.delta)
    own = SavedMember(
        sandbox_id=node.sandbox, serial=then.serial, files=files, network=then.network
    )
    nodes = (NodeClient(connection, each.sandbox_id, None) for each in then.members.values())
    members = await gather(_find(connection, each, 0) for each in nodes)
    layers = member_layers(each.sandbox for each in members)
    return await _restore(connection, node, found, own, given, evictable, layers)


async def restored_members(
    connection: Connection,
    nodes: Mapping[str, NodeClient],
    saved: Mapping[str, SavedMember],
    given: Create,
    *,
    evictable: bool,
) -> dict[str, Restored]:
    """As `restored`, for all members at a step of any service of their composition."""
    found = await gather(_find(connection, node, 0) for node in nodes.values())
    layers = member_layers(each.sandbox for each in found)
    members = await gather(
        _restore(connection, node, each, saved[name], given, evictable, layers)
        for (name, node), each in zip(nodes.items(), found, strict=True)
    )
    return dict(zip(nodes, members, strict=True))


def member_layers(members: Iterable[ResolvedSpec]) -> _MemberLayers:
    """See `BuildLayer.member_layers`."""

    def of(sandbox: ResolvedSpec) -> tuple[str, tuple[str, ...]]:
        member = sandbox.spec["member"]
        names = dict.fromkeys(mount.name for mount in mounts_of(sandbox.spec))
        seeds = (member.get("volumes", {}).get(name, {}).get("layer") for name in names)
        return member["service"], (*sandbox.image.layers, *filter(None, seeds))

    return tuple(map(of, members))


async def _restore(
    connection: Connection,
    node: NodeClient,
    found: _Found,
    saved: SavedMember,
    given: Create,
    evictable: bool,
    of_members: _MemberLayers,
) -> Restored:
    spec, layers = dict(found.sandbox.spec), found.sandbox.image.layers
    if saved.network is not None:
        spec["network"] = saved.network
    if delta := saved.files.delta:
        call = BuildLayer(
            id=saved.sandbox_id,
            serial=saved.serial,
            delta=delta,
            evictable=evictable,
            service=spec["member"]["service"] if "member" in spec else None,
            member_layers=of_members,
            # Or an agent could turn a bad reward into an error, by writing a secret to a file.
            needs_all_secrets=evictable and found.serial is not None,
        )
        built = await build_layer(connection, node, call, given)
        spec["shells"] = built.shells
        if built.layer is not None:
            layers = (*(each for each in layers if each != built.layer), built.layer)
    if len(layers) > MAX_LAYERS:
        raise InvalidRequest(
            f"sandbox {saved.sandbox_id} already stacks {MAX_LAYERS} layers, which is the limit, "
            "so its changes cannot be one more"
        )
    return Restored(replace(found.sandbox, spec=spec), layers, found.serial)


async def _find(connection: Connection, node: NodeClient, step: int | None) -> _Found:
    """Ask the sandbox's node, which has the newest savepoints, or else the history."""
    call = validated({"sandbox": node.sandbox, "step": step}, FindSavepoints)
    if node.ended is None:
        with suppress(SandboxEnded, SandboxLost, NotFound):
            return await _find_on_node(node, call)
    return await _find_in_history(connection, node, step)


async def _find_on_node(node: NodeClient, call: FindSavepoints) -> _Found:
    describe = node_calls.Describe(sandbox=node.sandbox)
    calls: list[Coroutine[Any, Any, Any]] = [
        node.call(call, Savepoints),
        node.call(describe, ResolvedSpec),
    ]
    (found, _), (sandbox, _) = await gather(calls)
    spec = sandbox.spec | {"network": found.first_network}
    return _Found(replace(sandbox, spec=spec), None, found.savepoints)


async def _find_in_history(connection: Connection, node: NodeClient, step: int | None) -> _Found:
    id = node.sandbox
    if node.ended is not None:  # with its serial, the projector need not catch up with the log
        sandbox, serial = node.ended
        call = ReadSavepoints(id=id, step=step, max_serial=serial)
        found = await connection.call(subjects.SAVEPOINTS, call, Savepoints)
        return _Found(sandbox, serial, found.savepoints)
    history, found = await asyncio.gather(
        connection.call(subjects.HISTORY, paging.events_only(id), History),
        connection.call(subjects.SAVEPOINTS, ReadSavepoints(id=id, step=step), Savepoints),
    )
    events: dict[str, Any] = {each.kind: each.data for each in history.events if each.accepted}
    if not (spec := events["requested"]["spec"]).get("savepoints"):
        raise no_savepoints(id)
    if "started" not in events:
        raise NotFound(f"sandbox {id} never started, so it has no savepoints")
    sandbox = ResolvedSpec(spec, msgspec.convert(events["resolved"]["image"], Image))
    if history.serial is not None:
        node.ended = sandbox, history.serial
    return _Found(sandbox, history.serial, found.savepoints)
