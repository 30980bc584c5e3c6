"""Inspects a task's layers for a grade: its hidden tests, workspace, mounts and changes."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from dsec_events.api import control_calls, grading_calls, subjects
from dsec_events.api.assignments import InspectImage
from dsec_events.api.node_calls import MAX_EXCLUDED, escape, unescape
from dsec_events.model.errors import InvalidRequest, NotFound
from dsec_layers import submission
from dsec_layers.stack import open_stack
from dsec_nodes.exec.context import SessionContext

PATIENCE_SECONDS = 4.0
"""How long to wait for the image service. The client retries."""


async def layers_of(context: SessionContext, images: Iterable[str]) -> list[str]:
    """Resolve image names or digests to layers, as the sandbox's project sees them."""
    bus, subject = context.node.bus, subjects.inspect(context.node.name)
    layers: list[str] = []
    for name in images:
        request = InspectImage(context.sandbox.project, name)
        found = await bus.call(subject, request, control_calls.ImageInfo, patience=PATIENCE_SECONDS)
        layers += found.layers
    return layers


async def outline(context: SessionContext, call: grading_calls.Outline) -> grading_calls.Outlined:
    own, store = context.image.layers, context.node.payloads.store
    tests = [layer for layer in await layers_of(context, call.layers) if layer not in own]
    workspace = await _workspace(context, call.workspace) if call.workspace else []
    shared = [os.fsencode(unescape(path)) for path in call.shared]

    def read() -> tuple[list[bytes], list[bytes]]:
        with open_stack(store, tests) as hidden, open_stack(store, workspace) as work:
            tops = submission.top_folders(work)
            return submission.test_folders(hidden, [*shared, *tops]) if shared else [], tops

    sealed, folders = await asyncio.to_thread(read)
    if len(sealed) > MAX_EXCLUDED:
        raise InvalidRequest(
            f"the hidden tests lie in over {MAX_EXCLUDED} folders; name some with `sealed`"
        )
    return grading_calls.Outlined(tuple(tests), _texts(sealed), _texts(folders[:MAX_EXCLUDED]))


async def check_mounts(
    context: SessionContext, call: grading_calls.CheckMounts
) -> grading_calls.CheckedMounts:
    store, paths = context.node.payloads.store, [*map(unescape, call.paths)]
    await layers_of(context, call.tests)  # so that it reads no layer of another project

    def check() -> grading_calls.CheckedMounts:
        with open_stack(store, context.image.layers) as own, open_stack(store, call.tests) as tests:
            points = submission.MountPoints(own, tests)
            return grading_calls.CheckedMounts(
                covering=tuple(filter(points.covers_tests, call.points)),
                overlapping=tuple(each for each in call.points if points.overlaps(each, paths)),
            )

    return await asyncio.to_thread(check)


async def compare_layers(
    context: SessionContext, call: grading_calls.CompareLayers
) -> grading_calls.ComparedLayers:
    store, tops = context.node.payloads.store, (call.before, call.after)
    await layers_of(context, {*call.base, *tops} - {*context.image.layers})  # as above

    def compare() -> grading_calls.ComparedLayers:
        with ExitStack() as opened:
            stacks = [*((*call.base, top) for top in tops), *((top,) for top in tops)]
            before, after, *own = (opened.enter_context(open_stack(store, s)) for s in stacks)
            return submission.compare(before, after, own)

    return await asyncio.to_thread(compare)


async def _workspace(context: SessionContext, names: Iterable[str]) -> list[str]:
    """The layers of these images, or none if one of their names has since been moved or removed."""
    with suppress(NotFound):
        layers = await layers_of(context, names)
        if set(layers) <= set(context.image.layers):
            return layers
    return []


def _texts(paths: list[bytes]) -> tuple[str, ...]:
    return tuple(escape(os.fsdecode(path)) for path in paths)
