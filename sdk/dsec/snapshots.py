"""Saves a sandbox's changes as a layer, and makes snapshots and forks from that layer."""

import hashlib
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, NamedTuple

from msgspec.structs import replace

from dsec import creation, main_process, savepoints, volumes
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient, as_bytes
from dsec.arguments import validated
from dsec.concurrency import gather
from dsec.files import AnyPath, remote
from dsec.images import layers
from dsec_events.api import node_calls
from dsec_events.api.control_calls import Create, GroupInfo, ImageInfo, ImageRef, LayerInfo
from dsec_events.masking.keys import withheld
from dsec_events.model.errors import (
    InvalidRequest,
    NotFound,
    OutcomeUnknown,
    QuotaExceeded,
    Unavailable,
)
from dsec_events.model.spec import (
    FIXED_IN_A_FORK,
    MACHINES,
    MAX_LAYERS,
    SHARED,
    Image,
    Origin,
    settings_of,
)
from dsec_events.model.steps import FORKED_AT_STEP, FORKED_FROM, Ending, SnapshotGroup

logger = logging.getLogger(__name__)

ATTEMPTS = 3
"""A snapshot changes nothing, so it is safe to retry after a fault of the platform."""
_TRANSIENT = (OutcomeUnknown.code, Unavailable.code, QuotaExceeded.code)

Paths = AnyPath | Iterable[AnyPath]
Call = tuple[NodeClient, node_calls.Snapshot]


@dataclass(frozen=True, slots=True)
class Changes:
    """The result of `Sandbox.pack_changes`: a sandbox's changes, saved as `layer`."""

    layer: LayerInfo
    image: Image
    """The sandbox's layers and `layer`, with the sandbox's environment, user and directory."""
    step: int
    spec: dict[str, Any]
    """The arguments that the sandbox was created with."""
    origin: Origin | None = None
    """Where the sandbox's memory is stored, if that was saved too."""
    keys: dict[str, str] = field(default_factory=dict, repr=False)
    """The API keys in the sandbox's `env`, which neither `image` nor `spec` has."""


def listed(paths: Paths) -> tuple[str, ...]:
    """Return one path, or several, as a tuple of strings."""
    if isinstance(paths, Iterable) and not isinstance(paths, str):
        return tuple(map(os.fsdecode, paths))
    return (os.fsdecode(paths),)


async def describe(node: NodeClient) -> node_calls.ResolvedSpec:
    return (await node.call(node_calls.Describe(sandbox=node.sandbox), node_calls.ResolvedSpec))[0]


async def pack_changes(
    node: NodeClient,
    *,
    exclude: Paths = (),
    include: Paths | None = None,
    max_bytes: int | None = None,
    key: str | None = None,
    id: str | None = None,
    memory: bool = False,
    trusted: bool = False,
    inherited: bool = False,
    refuse_secrets: bool = False,
    volume: str | None = None,
) -> Changes:
    """Make a layer of what has changed since the sandbox started.

    An empty layer is left out of the image, unless it has a `key`: whoever finds it by that later
    must arrive at the same image. The same `id` gives the same changes again.
    """
    call = node_calls.Snapshot(
        sandbox=node.sandbox,
        exclude=tuple(map(remote, listed(exclude))),
        include=None if include is None else tuple(map(remote, listed(include))),
        max_bytes=max_bytes,
        key=key,
        memory=memory,
        trusted=trusted,
        inherited=inherited,
        refuse_secrets=refuse_secrets,
        volume=volume,
    )
    resolved = await describe(node)
    step, ending = await take(node, call, id or call.id)
    packed = ending.layer
    assert packed is not None

    spec, image = resolved.spec, resolved.image
    stack = image.layers
    if volume is None:
        stack = stacked(node.sandbox, stack, ending, even_if_empty=key is not None)
    layer = LayerInfo(packed.digest, packed.size)
    return Changes(layer, _image_of(resolved, stack), step, spec, ending.origin, resolved.keys)


def _image_of(sandbox: node_calls.ResolvedSpec, layers: tuple[str, ...]) -> Image:
    """Return these layers, with the sandbox's environment, user and directory."""
    spec, image, keys = sandbox.spec, sandbox.image, withheld(sandbox.spec["env"])
    return replace(
        image,
        layers=layers,
        env=image.env | {name: value for name, value in spec["env"].items() if name not in keys},
        user=spec["user"] or image.user,
        workdir=spec["workdir"] or image.workdir,
    )


def stacked(
    sandbox: str, layers: tuple[str, ...], ending: Ending, *, even_if_empty: bool = False
) -> tuple[str, ...]:
    """Return the layers that show the files of a sandbox with these `layers`, at a snapshot."""
    packed, stack = ending.layer, layers if ending.base is None else ending.base
    assert packed is not None
    if packed.entries or even_if_empty or not stack:
        stack = (*(layer for layer in stack if layer != packed.digest), packed.digest)
    if len(stack) > MAX_LAYERS:
        raise InvalidRequest(
            f"sandbox {sandbox} already stacks {MAX_LAYERS} layers, which is the limit, so "
            "its changes cannot be one more. Copy them into a sandbox that has fewer."
        )
    return stack


async def take(node: NodeClient, call: node_calls.Snapshot, id: str) -> tuple[int, Ending]:
    """Run one snapshot step, as `take_together` does."""
    return (await take_together([(node, call)], id, in_group=False))[0]


async def take_together(
    calls: Sequence[Call], id: str, *, in_group: bool = True
) -> list[tuple[int, Ending]]:
    """Run snapshot steps at one instant, with retries, and return their numbers and results.

    The same `id` gives the same steps again. An attempt that the platform failed stays failed, so
    a repeat of the call makes a new one.
    """
    name, attempt, failures = hashlib.sha256(as_bytes(id)).hexdigest()[:24], 0, 0
    while True:
        attempt += 1
        step = f"snapshot-{name}-{attempt}"
        group = SnapshotGroup(step, len(calls)) if in_group else None
        ids = [f"{step}-{index}" for index in range(len(calls))] if group else [step]
        attempts = [
            (node, replace(call, sandbox=node.sandbox, id=id, group=group))
            for (node, call), id in zip(calls, ids, strict=True)
        ]
        if attempt > 1 and any(await gather(_has_failed(n, call.id) for n, call in attempts)):
            continue
        states = await gather(starmap(_run, attempts))
        failures += 1
        problems = [state.result.problem for state in states if state.result]
        if (problem := next(filter(None, problems), None)) is None:
            return [(state.step, state.result) for state in states if state.result]
        if failures == ATTEMPTS:
            raise problem.exception()


async def _run(node: NodeClient, call: node_calls.Snapshot) -> node_calls.StepState:
    """Run a step to its end. Raise its problem, unless another attempt may help."""
    state = await node.begin(call)
    while state.result is None:
        state = await node.step_state(call.id, node_calls.WAIT_SECONDS)
    if files := state.result.secret_files:
        logger.warning(
            "dsec stored a secret of sandbox %s in a layer, as it is in %s",
            node.sandbox,
            ", ".join(map(repr, files)),
        )
    if not _is_transient(state.result):
        await node.wait_for_step(state)
    return state


async def _has_failed(node: NodeClient, step: str) -> bool:
    try:
        return _is_transient((await node.step_state(step)).result)
    except NotFound:
        return False


def _is_transient(ending: Ending | None) -> bool:
    return ending is not None and ending.problem is not None and ending.problem.code in _TRANSIENT


async def snapshot(
    connection: Connection,
    node: NodeClient,
    name: str,
    exclude: Paths,
    *,
    scrub: bool,
    trusted: bool,
    allow_secrets: bool,
) -> ImageInfo:
    validated(ImageRef(name=name), ImageRef)  # fail before the work
    changes = await pack_changes(
        node, exclude=exclude, trusted=trusted, inherited=trusted, refuse_secrets=not allow_secrets
    )
    return await layers.tag(connection, name, changes.image, scrub=scrub)


async def fork(
    connection: Connection,
    node: NodeClient,
    count: int,
    exclude: Paths,
    overrides: creation.Options,
    *,
    memory: bool | None,
    trusted: bool,
    at: int | None = None,
) -> GroupInfo:
    if "image" in overrides:
        raise InvalidRequest("a fork's image is its parent's; `layers` adds to it")
    if not isinstance(memory, bool | None):
        raise InvalidRequest("`memory` says whether forks keep it; their size is `memory_mb`")
    if count is None:
        raise InvalidRequest("`fork` takes the number of sandboxes to make")
    request = creation.parse(
        {"image": "parent", "count": count, **overrides}
    )  # fail before the work
    exclude = listed(exclude)
    if at is not None:
        for name, given in ("exclude", exclude), ("memory", memory), ("trusted", trusted):
            if given:
                raise InvalidRequest(f"a fork `at` a step takes no `{name}`")
        past = await savepoints.restored(connection, node, at, request)
        await _check_independent(connection, node.sandbox, past.sandbox.spec, overrides)
        image, spec, keys = (
            _image_of(past.sandbox, past.layers),
            past.sandbox.spec,
            past.sandbox.keys,
        )
        parent = _Parent(node.sandbox, at, image, spec, keys)
        return await _create_forks(connection, parent, request, overrides)
    spec = (await describe(node)).spec
    await _check_independent(connection, node.sandbox, spec, overrides)
    if memory is not False:
        reason = _why_not_memory(spec, exclude, overrides, request)
        if memory and reason:
            raise InvalidRequest(f"forks of {node.sandbox} cannot keep its memory: {reason}")
        memory = reason is None
    changes = await pack_changes(
        node,
        exclude=exclude,
        id=request.id,
        memory=memory,
        trusted=trusted,
        inherited=trusted and not memory,
    )
    spec = {name: value for name, value in changes.spec.items() if name != "shells"}
    parent = _Parent(node.sandbox, changes.step, changes.image, spec, changes.keys, changes.origin)
    return await _create_forks(connection, parent, request, overrides)


class _Parent(NamedTuple):
    """A sandbox as it was at the step that its forks start from."""

    id: str
    step: int
    image: Image
    spec: dict[str, Any]
    keys: dict[str, str]
    origin: Origin | None = None


async def _create_forks(
    connection: Connection, parent: _Parent, request: Create, overrides: creation.Options
) -> GroupInfo:
    image = parent.image
    ancestry = {FORKED_FROM: parent.id, FORKED_AT_STEP: str(parent.step)}
    arguments = {
        **{name: value for name, value in parent.spec.items() if name not in SHARED},
        "user": image.user,
        "workdir": image.workdir,
        "secret_names": (),  # a node gives back only the keys of `env`
        **overrides,
        "count": request.count,
        "image": image.layers[0],
        "layers": image.layers[1:] + request.layers,
        **creation.inheriting(image.env | parent.spec["env"], parent.keys, request),
        "labels": parent.spec["labels"] | request.labels | ancestry,
        "origin": parent.origin,
        "image_settings": settings_of(image),
    }
    if "command" in overrides or "entrypoint" in overrides:
        arguments = main_process.without_orphaned_settings(arguments, overrides)
    return await creation.create(connection, arguments, GroupInfo)


async def _check_independent(
    connection: Connection, sandbox: str, spec: dict[str, Any], overrides: creation.Options
) -> None:
    """Refuse forks that would write to their parent's volumes, or lack its peers, unasked."""
    shares_network = "network_of" in spec and spec["network_of"] != spec["member"]["service"]
    if shares_network and not overrides.keys() >= {"network", "networks"}:
        raise InvalidRequest(
            f"forks of {sandbox} alone cannot share the network of {spec['network_of']}. Fork the "
            f"composition, {spec['member']['composition']}, or give `fork` its own `network` and "
            "`networks`"
        )
    needed = [name for name in ("volumes", "networks") if spec.get(name) and name not in overrides]
    if needed and "member" in spec:
        raise InvalidRequest(
            f"forks of {sandbox} alone cannot have its composition's {needed[0]}. Fork the "
            f"composition, {spec['member']['composition']}, or give `fork` its own `{needed[0]}`"
        )
    if "networks" in needed:
        raise InvalidRequest(
            f"sandbox {sandbox} is on a private network, which its forks cannot have copies of. "
            "Use a composition, or give `fork` the `networks` to join, if any"
        )
    if needed and (shared := await volumes.writable(connection, volumes.mounts_of(spec))):
        raise InvalidRequest(
            f"sandbox {sandbox} can write to the volume {min(shared)}, which its forks cannot "
            "have copies of. Use a composition, or give `fork` the `volumes` to share, if any"
        )


def _why_not_memory(
    spec: dict[str, Any], exclude: Paths, overrides: creation.Options, request: Create
) -> str | None:
    """Return why these forks cannot keep their parent's memory, or `None` if they can."""
    if spec["backend"] not in MACHINES:
        return f"it is a {spec['backend']}, and only a microvm or a vm can be copied as it runs"
    parent = creation.parse(spec)
    changed = [
        name
        for name in (*FIXED_IN_A_FORK, "command", "entrypoint", "tty", "stdin_open")
        if name in overrides and getattr(request, name) != getattr(parent, name)
    ]
    changed += ["exclude"] * bool(exclude) + ["layers"] * bool(request.layers)
    return f"`{changed[0]}` cannot apply to a running copy" if changed else None
