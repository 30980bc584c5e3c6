"""Reads stored savepoints, with no sandbox: as a layer for a fork, or as the text of a diff."""

import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import msgspec

from dsec_events.api.node_calls import escape
from dsec_events.api.savepoint_calls import (
    BuildLayer,
    DeltaCall,
    FileDiff,
    FileDiffs,
    ReadDiffs,
    SavepointLayer,
)
from dsec_events.masking.masks import NO_MASK, OF_LAYER, Mask, shared_name
from dsec_events.masking.shared import Place, without_names
from dsec_events.model.savepoints import VOLUME_CONTENT
from dsec_events.model.shell_states import packed
from dsec_layers import secret_list
from dsec_layers.fair_executor import Yielding
from dsec_layers.manifest import describe, publish_layer
from dsec_layers.savepoints import secrets
from dsec_layers.savepoints.compare import PROVIDED, Change, Pair, changes
from dsec_layers.savepoints.deltas import Deltas
from dsec_layers.savepoints.saved import Saved
from dsec_layers.savepoints.tree import EMPTY, Entry, joined
from dsec_layers.savepoints.unified import unified_diff
from dsec_layers.stack import open_stack
from dsec_layers.store import FolderStore, Store
from dsec_layers.upper import Ids, Overlay, Selection, Stored, copy_changes
from dsec_layers.upper.files import File

MAX_TEXT_BYTES = 512 << 10
"""A larger file gets no unified diff."""
PAGE_BYTES = 1 << 20


def build_layer(store: Store, call: BuildLayer, image: Sequence[str]) -> SavepointLayer:
    """Store the layer that, on top of `image`, shows the files of a savepoint.

    That of a volume has all of its files, and is made even if there are none. As a snapshot's
    does, the layer holds the secrets that the files held, and lists them.
    """
    deltas, check = Deltas(store, call.serial), Yielding()
    state = deltas.load(call.delta)
    held = secrets.held(state, with_shells=not call.evictable)
    selection = Selection(
        destination=store.root if isinstance(store, FolderStore) else None,
        log_reserve=store.limits.log_reserve,
        tree=Path() if call.of_volume else None,  # so that its root keeps its owner and mode
    )
    image = () if call.of_volume else image
    with store.writing(), store.scratch() as scratch, open_stack(store, image) as stack:
        below = stack.secrets() if state.secrets else ()
        places = Mask(dict(call.secrets), of_layers=below).places
        if any(each.name.startswith(OF_LAYER) for each in state.secrets):
            places = [*places, *_of_members_layers(store, call)]
        values = secrets.values_for(state.secrets, Mask.of_places(places), call.service)
        needed = state.secrets if call.needs_all_secrets else held
        if missing := {each.name for each in needed if each not in values}:
            return SavepointLayer(None, {}, tuple(sorted(missing)))
        mask = secrets.mask_of({each: values[each] for each in held})
        tree = deltas.load(call.delta, mask).tree if state.is_masked else state.tree
        lower = [Stored(stack.root)] if stack.root else []
        provided = [] if call.of_volume else [joined((name,)) for name in PROVIDED]
        overlay = Overlay(_shown(call, tree, deltas, mask), lower, Ids(), provided)
        entries = copy_changes(overlay, scratch / "layer", selection, check).entries
        listed = [(mask.name_of(value), value.decode()) for value in mask.values]
        secret_list.append(scratch / "layer", listed)
        is_needed = entries or listed or call.of_volume
        layer = _published(store, scratch / "layer") if is_needed else None
    of_fork = Mask({}, of_layers=[*below, *listed])  # its node knows the values by these names
    shells = {
        name: packed(of_fork.exact_text(mask.unmask_exact_text(each)))
        for name, each in state.shells.items()
    }
    return SavepointLayer(layer, {} if call.evictable else shells)


def _of_members_layers(store: Store, call: BuildLayer) -> Iterator[Place]:
    """Yield the secrets in a composition's layers, by the names that its node gave them."""
    for service, layers in call.member_layers:
        with open_stack(store, layers) as stack:
            places = Mask({}, of_layers=stack.secrets()).places
        yield from ((shared_name(service, name), value, origin) for name, value, origin in places)
        if service == call.service:
            yield from places


def read_diffs(store: Store, call: ReadDiffs, image: Sequence[str]) -> FileDiffs:
    """Return one page of the changes between two savepoints."""
    deltas, page, size = Deltas(store, call.serial), list[FileDiff](), 0
    ends = call.before, call.delta
    before, after = (_shown(call, deltas.load(delta, NO_MASK).tree, deltas) for delta in ends)
    with open_stack(store, image) as stack:
        mask = Mask({}, of_layers=stack.secrets())  # the old side of a diff would show them
        layers = [Stored(stack.root)] if stack.root else []
        roots = Pair.of_roots(before, after, None if call.of_volume else layers)
        for change in islice(changes(roots, Yielding()), call.skip, None):
            if size > PAGE_BYTES:
                return FileDiffs(page, more=True)
            page.append(diff := _diff_of(change, mask))
            size += 64 + len(diff.path) + len(diff.diff or "")
    return FileDiffs(page, more=False)


def _published(store: Store, image: Path) -> str:
    """It gets no git index yet: only a tag needs that, and few such layers are ever tagged."""
    return publish_layer(store, image, describe(image))


def _shown(call: DeltaCall, tree: Entry, deltas: Deltas, mask: Mask | None = None) -> Saved:
    root = tree.entries.get(VOLUME_CONTENT, EMPTY) if call.of_volume else tree
    return Saved(root, deltas.chunk, mask)


def _diff_of(change: Change, mask: Mask) -> FileDiff:
    path = mask.text(os.fsdecode(joined(change.path)))
    old, new = (_content(each, mask) for each in (change.old, change.new))
    is_small = all(map(_is_small, filter(None, (change.old, change.new))))
    text = unified_diff(path, old, new) if is_small else None
    mode = change.new.mode if change.new else 0
    return FileDiff(escape(path), change.kind, change.size, text, mode, _digest(change.new))


def _digest(file: File | None) -> str | None:
    """A hash of the chunks' hashes, so no data is read. Those are of the masked data."""
    if not isinstance(file, Saved) or file.is_folder or (chunks := file.entry.chunks) is None:
        return None
    target = os.fsencode(without_names(os.fsdecode(file.target())))
    return hashlib.sha256(msgspec.msgpack.encode([file.size, chunks, target])).hexdigest()


def _is_small(file: File) -> bool:
    return stat.S_ISREG(file.mode) and file.size <= MAX_TEXT_BYTES


def _content(file: File | None, mask: Mask) -> bytes | None:
    if file is None or not _is_small(file):
        return None
    return b"".join(part for part, _ in mask.mask_chunks([file.head(MAX_TEXT_BYTES)]))
