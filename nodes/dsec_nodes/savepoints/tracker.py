"""Follows the files of one container, or of one volume, from savepoint to savepoint."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dsec_events.masking.masks import Mask
from dsec_events.model.errors import FileError, SandboxEnded
from dsec_events.model.savepoints import ChangeKind
from dsec_layers.erofs.nodes import Budget
from dsec_layers.savepoints.chunks import read_chunks
from dsec_layers.savepoints.compare import Pair, changes
from dsec_layers.savepoints.deltas import Deltas, Draft, State, secrets_of
from dsec_layers.savepoints.restore import restore
from dsec_layers.savepoints.saved import Saved
from dsec_layers.savepoints.scan import Inodes, Scan
from dsec_layers.savepoints.tree import EMPTY, Entry, Names, joined, patch_between, patched, walk
from dsec_layers.upper import Ids
from dsec_layers.upper.files import File
from dsec_layers.upper.mounted import open_tree
from dsec_nodes.backend import Layered
from dsec_nodes.isolation import rootfs
from dsec_nodes.savepoints.fanotify import Reported, Watch
from dsec_nodes.savepoints.mappings import Mapped, mapped_files
from dsec_nodes.savepoints.volumes import VolumeFiles

MAX_STEP_BYTES = 512 << 20
"""The most data in the files that changed since the last savepoint that was kept."""
MAX_KNOWN_CHUNKS = 500_000

_PRIVATE = frozenset(tuple(path.encode().split(b"/")[1:]) for path in rootfs.PRIVATE)


@dataclass(frozen=True, slots=True)
class Work:
    """What one attempt at a savepoint may do. Each of these may raise, which ends the attempt."""

    check: Callable[[], None]
    """Called often."""
    will_read: Callable[[int], None]
    """Called with the size of the changed files, before any is read."""
    will_store: Callable[[int], None]
    """Called with the size of the delta, before it is stored."""


Listed = tuple[Names, ChangeKind, int]
"""A path that changed, and its size afterwards."""


class Taken(NamedTuple):
    size: int = 0
    changes: tuple[Listed, ...] = ()


class Tracker:
    """Its methods block, and must not overlap. One that raises leaves `state` as it was."""

    def __init__(self, instance: Layered | VolumeFiles, deltas: Deltas, state: State) -> None:
        self.state = state
        self._instance, self._deltas = instance, deltas
        self._reported = Reported(anything=True)
        self._scratch: Path | None = None
        self._is_closed = False
        self._last_restored = EMPTY
        """What `restore` may have written since the last savepoint. It is no step's change."""
        with ExitStack() as stack:
            self._overlay = stack.enter_context(instance.overlay())
            upper = self._overlay.upper
            assert isinstance(upper, Path)
            self._upper, self._watch = upper, Watch.open(upper)
            if self._watch is not None:
                stack.callback(self._watch.close)
            self._device = os.stat(upper).st_dev if isinstance(instance, VolumeFiles) else None
            self._known = Inodes(os.stat(upper).st_ino)
            self._known.advance(state.tree)
            self._resources = stack.pop_all()

    def close(self) -> None:
        """Let go of the container's disk, which is freed only afterwards.

        A method that waits for the store may still be under way. It raises when it goes on.
        """
        self._is_closed = True
        self._resources.close()

    def save(self, shells: Mapping[str, str], mask: Mask | None, work: Work) -> Taken:
        """Store a delta if the files, shells or secrets differ from `state`, and advance to it."""
        has_same_files = self._has_same_files()
        if has_same_files and self._has_same(shells, mask):
            return Taken()
        with self.draft() as draft:
            tree = self.state.tree if has_same_files else self._read_frozen(draft, mask, work)
            state, taken = self.store(draft, tree, shells, mask, work)
        self.advance(state)
        return taken

    def _read_frozen(self, draft: Draft, mask: Mask | None, work: Work) -> Entry:
        with self._instance.frozen(work.check) if self._instance.threads() else nullcontext():
            return self.read(draft, mask, work)

    def draft(self) -> Draft:
        if self._scratch is None:  # it is kept, as making it takes longer than a small delta
            self._scratch = self._resources.enter_context(self._deltas.store.scratch())
        return Draft.begin(self._deltas, self._scratch)

    def store(
        self, draft: Draft, tree: Entry, shells: Mapping[str, str], mask: Mask | None, work: Work
    ) -> tuple[State, Taken]:
        """Store the delta for a tree that was just `read`, and return the state to `advance` to."""
        old = self.state
        if tree.entries == old.tree.entries and self._has_same(shells, mask):
            return old, Taken()
        new = draft.finish(old, tree, shells, mask)
        listed = () if tree is old.tree else tuple(self._changes(tree, draft, work.check))
        work.will_store(draft.size)
        draft.store()
        return new, Taken(draft.size, listed)

    def _changes(self, tree: Entry, draft: Draft, check: Callable[[], None]) -> Iterator[Listed]:
        with self._image(check) as image:
            old, new = Saved(self.state.tree, draft.chunk), Saved(tree, draft.chunk)
            for change in changes(Pair.of_roots(old, new, image), check):
                yield change.path, change.kind, change.size

    def advance(self, state: State) -> None:
        if state is not self.state:
            self._deltas.cache(state)
        self.state, self._reported, self._last_restored = state, Reported(), EMPTY
        self._known.advance(state.tree)
        if len(self._deltas.locations) > MAX_KNOWN_CHUNKS:
            self._deltas.keep_only_chunks_of(state.tree)

    def restore(
        self, delta: str | None, mask: Mask | None, check: Callable[[], None]
    ) -> Mapping[str, str] | None:
        """Put a savepoint's files back, and return its shells. No process may live."""
        target = self.load(delta, mask)
        self._last_restored = target.tree
        with (
            self._instance.frozen(check),
            self._scanning(check) as scan,
            self._image(check) as image,
            self._instance.root() as root,
        ):
            now, then = (Saved(tree, self._deltas.chunk, mask) for tree in (scan.tree, target.tree))
            restore(root, self._overlay.ids, Pair.of_roots(now, then, image), check)
            self._collect_reports()
            if not self._reported.anything:
                self._reported.restored = target.tree
        return target.shells if delta else None

    def load(self, delta: str | None, mask: Mask | None) -> State:
        return self._deltas.load(delta, mask)

    def would_replace(self, path: Names, target: State) -> bool:
        """Whether `restore` would make what is at this path anew, and not keep its inode."""
        then = target.tree.find(path)
        with self._scanning(lambda: None) as scan:
            now = scan.tree.find(path)
        if now is None or then is None or now.inode != then.inode:
            return True
        same = (now.mtime_ns, now.size, now.mode) == (then.mtime_ns, then.size, then.mode)
        return not (now.is_folder or (same and now.chunks == then.chunks))

    def is_idle(self, shells: Mapping[str, str], mask: Mask | None) -> bool:
        """Like `is_unchanged`, for a sandbox with no process. It never blocks."""
        if self._watch is None or self._reported or not self._has_same(shells, mask):
            return False
        return not (self._instance.threads() or self._watch.has_reports())

    def is_unchanged(self, shells: Mapping[str, str], mask: Mask | None) -> bool:
        return self._has_same(shells, mask) and self._has_same_files()

    def _has_same(self, shells: Mapping[str, str], mask: Mask | None) -> bool:
        """A new secret needs a delta too, as a grade asks for those that its delta lists."""
        return shells == self.state.shells and secrets_of(mask) == self.state.secrets

    def _has_same_files(self) -> bool:
        # The mappings first: one that ends meanwhile is then reported, as its file is closed.
        mapped = mapped_files(self._instance.threads(), self._device)
        self._collect_reports()
        is_mapped = mapped.unnamed_sizes or any(map(self.state.tree.find, mapped.paths))
        return not (self._reported or is_mapped or mapped.inodes)

    def _collect_reports(self) -> None:
        self._require_open()
        if self._watch is None:
            self._reported.anything = True
        else:
            self._watch.drain(self._reported)

    def read(self, draft: Draft, mask: Mask | None, work: Work) -> Entry:
        """Return the upper folder as a tree, with its new chunks in `draft`."""

        def keep(chunk: bytes) -> bytes:
            work.check()
            return draft.keep(chunk)

        if mask:  # the files that a rewind put back may hold a secret that came after them
            self._reported.restored = EMPTY
        with self._scanning(work.check) as scan:
            self._known.require_room_for(scan.tree, scan.seen)
            sizes = {path: sum(b - a for a, b in ranges) for path, _, ranges, _ in scan.unread}
            excess = (total := sum(sizes.values())) - MAX_STEP_BYTES
            if excess > 0 and excess > _data_bytes(self._last_restored):
                largest = os.fsdecode(joined(max(sizes, key=sizes.__getitem__)))
                raise FileError(
                    f"the changed files have {total >> 20:,} MiB, and a savepoint takes at most "
                    f"{MAX_STEP_BYTES >> 20} MiB; the largest is {largest[:300]!r}",
                    reason="EFBIG",
                )
            work.will_read(total)
            for _, file, ranges, entry in scan.unread:
                read_chunks(file, ranges, entry, mask, keep)
        old = self.state.tree
        return patched(old, patch_between(old, scan.tree))  # so that it shares all that is equal

    @contextmanager
    def _scanning(self, check: Callable[[], None]) -> Iterator[Scan]:
        mapped = mapped_files(self._instance.threads(), self._device)
        self._collect_reports()
        with open_tree(self._upper, self._overlay.ids, Budget(), check, is_layer=False) as upper:
            inodes = {file.inode for path in mapped.writable if (file := _find(upper, path))}
            inodes |= mapped.writable_inodes
            yield Scan(
                upper,
                self._known,
                self._changed_paths(mapped, inodes),
                is_mapped=lambda file: file.inode in inodes or file.size in mapped.unnamed_sizes,
                excluded=_PRIVATE,
                check=check,
                restored=self._reported.restored,
            )

    def _changed_paths(self, mapped: Mapped, mapped_inodes: set[int]) -> list[Names] | None:
        reported, paths_of = self._reported, self._known.paths_of
        if reported.anything or mapped.unnamed_sizes:
            return None
        inodes = reported.inodes | mapped_inodes | mapped.inodes
        inodes |= {entry.inode for entry in map(self.state.tree.find, mapped.paths) if entry}
        # A folder that is not known yet is new, so its own name is among these.
        paths = [(*folder, name) for inode, name in reported.names for folder in paths_of(inode)]
        return paths + [path for inode in inodes for path in paths_of(inode)]

    @contextmanager
    def _image(self, check: Callable[[], None]) -> Iterator[list[File]]:
        self._require_open()
        with ExitStack() as stack:
            yield [
                stack.enter_context(open_tree(layer, Ids(), Budget(), check, is_layer=True))
                for layer in self._overlay.layers
                if isinstance(layer, Path)
            ]

    def _require_open(self) -> None:
        """Its descriptors' numbers may be another sandbox's by now."""
        if self._is_closed:
            raise SandboxEnded("the sandbox ended first")


def _data_bytes(tree: Entry) -> int:
    return sum(entry.size for _, entry in walk(tree) if entry.chunks)


def _find(root: File, path: Names) -> File | None:
    file: File | None = root
    for name in path:
        is_name = 0 < len(name) <= 255 and name != b".."
        file = file.child(name) if file and file.is_folder and is_name else None
    return file
