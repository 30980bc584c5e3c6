"""Reads an overlay's folders as the kernel does, and writes how they differ from the image.

The changes are first listed, in memory, and only then is their data copied into the layer.

The overlay notes a renamed folder of the image as a redirect to its old path. Here it is written
out in full, so that a layer means the same on whatever lies below it, and no layer has a redirect.
"""

import errno
import itertools
import os
import stat
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from dsec_events.model.errors import FileError
from dsec_events.model.volumes import Mount, path_parts
from dsec_layers.erofs.format import MAX_NAME_BYTES
from dsec_layers.erofs.nodes import MAX_MTIME, Budget, Node, TooLarge, whiteout
from dsec_layers.erofs.writer import Layout, sorted_names
from dsec_layers.stack import OPAQUE, REDIRECT, ROLLOUT
from dsec_layers.upper.attributes import Ids
from dsec_layers.upper.exclusions import Exclusions, Names, resolve_links
from dsec_layers.upper.files import File
from dsec_layers.upper.limits import require_within, reserve_space
from dsec_layers.upper.mounted import open_tree
from dsec_layers.upper.selection import Choice, CopyResult, Filter, Selection

_KEPT = (stat.S_IFREG, stat.S_IFLNK, stat.S_IFIFO)
_ORIGIN = b"trusted.overlay.origin"
_LEVEL_BYTES, _FILTER_BYTES = 2 << 10, 6 << 10  # of memory, for each folder that a walk is in
_RACE_ERRNOS = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EISDIR, errno.ENXIO, errno.EAGAIN}
"""The errors that mean a file changed while it was being read."""


@dataclass(frozen=True, slots=True)
class Overlay:
    upper: Path | File
    layers: Sequence[Path | File]
    """The image's folders, topmost first. Their ids are the sandbox's own."""
    ids: Ids
    """The id mapping of `upper`."""
    provided: Collection[bytes] = ()
    """Folders in the root that every sandbox has, whether its image does or not."""
    image: Sequence[Path] = ()
    """If given, the changes are relative to these folders instead of `layers`, topmost first.

    A fork of a running machine has its parent's changes in `upper`, and in its image as a layer.
    """
    copy_remaining: Callable[[], None] = lambda: None
    """Called last, for an `upper` whose files defer copying their data to the layer."""


_Stack = list[File]
"""What some layers have at one path: nothing, a file, or folders that merge, topmost first."""


def _look_up(folders: _Stack, name: bytes) -> _Stack:
    found: _Stack = []
    for file in filter(None, (folder.child(name) for folder in folders)):
        if not file.is_folder:
            return found if found or file.is_whiteout else [file]
        found.append(file)
        if file.xattrs().get(OPAQUE) == b"y":
            break
    return found


def _is_kept(file: File) -> bool:
    return stat.S_IFMT(file.mode) in _KEPT


def _folders(stack: _Stack) -> _Stack:
    return [file for file in stack if file.is_folder]


def _link_at(stack: _Stack, names: Names) -> str | None:
    for name in map(os.fsencode, names):
        stack = _look_up(_folders(stack), name) if len(name) <= MAX_NAME_BYTES else []
    is_link = stack and stat.S_ISLNK(stack[0].mode)
    return os.fsdecode(stack[0].target()) if is_link else None


def _lower_at(own: File | None, name: bytes, lower: _Stack, layers: _Stack) -> _Stack:
    """What the layers contribute at `name`, where the upper folder has `own`."""
    if own is None:
        return _look_up(lower, name)
    if not own.is_folder or own.xattrs().get(OPAQUE) == b"y":
        return []
    source = own.xattrs().get(REDIRECT) or name
    found = layers if source.startswith(b"/") else lower
    for part in source.removeprefix(b"/").split(b"/"):
        found = [] if part in (b"", b".", b"..") else _folders(_look_up(found, part))
    return found


class Merged(NamedTuple):
    """The merged view at one path: the upper folder's file `own`, if any, over `lower`."""

    own: File | None
    lower: _Stack
    layers: _Stack
    """The roots that redirects start from."""

    @property
    def file(self) -> File:
        return self.own or self.lower[0]

    @property
    def kind(self) -> int:
        return stat.S_IFMT(self.file.mode)

    @property
    def mtime_ns(self) -> int:
        return self.file.mtime_ns

    def child(self, name: bytes) -> "Merged | None":
        if self.kind != stat.S_IFDIR or len(name) > MAX_NAME_BYTES:
            return None
        own = self.own.child(name) if self.own else None
        lower = _lower_at(own, name, self.lower, self.layers)
        return Merged(own, lower, self.layers) if lower or (own and not own.is_whiteout) else None

    def names(self) -> set[bytes]:
        folders = _folders([self.own, *self.lower] if self.own else self.lower)
        return {name for folder in folders for name in folder.names()}

    def read(self, limit: int) -> bytes:
        return self.file.target() if self.kind == stat.S_IFLNK else self.file.head(limit)


def copy_changes(
    overlay: Overlay,
    target: Path,
    selection: Selection,
    check: Callable[[], None],
    budget: Budget | None = None,
) -> CopyResult:
    """Write the layer `target`, which on top of the image shows the same files as the overlay.

    A problem with the tree raises `FileError`. `check` is called often, and may raise to cancel.
    """
    budget = budget or Budget()
    with target.open("xb") as file, ExitStack() as trees:

        @cache
        def open_root(path: Path, ids: Ids) -> File:
            is_layer = path is not overlay.upper
            return trees.enter_context(open_tree(path, ids, budget, check, is_layer=is_layer))

        def root_of(tree: Path | File, ids: Ids) -> File:
            return open_root(tree, ids) if isinstance(tree, Path) else tree

        upper = root_of(overlay.upper, overlay.ids)
        lower = [root_of(each, Ids()) for each in overlay.layers]
        image = [root_of(each, Ids()) for each in overlay.image] or lower
        trusted = [ROLLOUT not in layer.xattrs() for layer in image]
        if selection.inherited:
            image = list(itertools.compress(image, trusted))
        with _as_file_errors():
            is_fork = image != lower
            changes = _ChangeCollector(lower, overlay.provided, budget, check, is_fork=is_fork)
            root = changes.collect(upper, image, selection)
            if not selection.trusted:
                root.set_xattr(ROLLOUT, b"y")
            layout = Layout(root, check)
            (tally := selection.tally).add(layout, selection.free_bytes)
            require_within(layout, tally, selection.max_bytes)
            reserve_space(
                layout, tally, file.fileno(), selection.destination, selection.log_reserve
            )
            layout.write(file.fileno())
        overlay.copy_remaining()
    return CopyResult(layout.entries, trusted[::-1])


@contextmanager
def _as_file_errors() -> Iterator[None]:
    try:
        yield
    except TooLarge as error:
        raise FileError(
            f"a snapshot cannot hold this sandbox, which {error}; exclude or remove some files",
            reason=error.reason,
        ) from None
    except OSError as error:
        if error.errno not in _RACE_ERRNOS:
            raise
        raise FileError(
            "a system call of the sandbox that would not end has changed a file while the snapshot "
            f"read it ({error.strerror}); end its process, and try again",
            reason="EBUSY",
        ) from error


_Walk = Iterator["_Walk"]
"""A generator that lists one folder. It yields a walk for each subfolder, to be finished first."""


class _PathState(NamedTuple):
    """One path. The sandbox has `upper`, if anything, on `lower`; and the image has `image`.

    The last two differ in and below a folder that was renamed or made anew, and wherever the
    parent of a fork had changed something.
    """

    upper: File | None
    lower: _Stack
    image: _Stack
    exclusions: Exclusions
    path_filter: Filter | None


class _ChangeCollector:
    """Builds a layer's tree. It neither recurses nor builds paths, so any depth works."""

    def __init__(
        self,
        layers: _Stack,
        provided: Collection[bytes],
        budget: Budget,
        check: Callable[[], None],
        *,
        is_fork: bool,
    ) -> None:
        self._root = Node(mode=stat.S_IFDIR | 0o755)
        self._layers = layers
        self._is_fork = is_fork
        self._provided = provided
        self._budget = budget
        self._check = check
        self._linked: dict[Hashable, Node] = {}

    def collect(self, upper: File, image: _Stack, selection: Selection) -> Node:
        lower = self._layers
        if selection.tree is not None and selection.mount is None:
            self._root = self._node(upper)
        # Only the image's links: with its own, a workload could choose what is left out.
        exclusions = selection.exclusions.with_resolved_links(partial(_link_at, image))
        first = [selection.before] if selection.before else image
        before = Merged(None, first, first) if first else None
        path_filter = selection.filter and selection.filter(Merged(upper, lower, lower), before)
        root = _PathState(upper, lower, image, exclusions, path_filter)
        if selection.mount:
            walks = [self._add_mount(selection.mount, upper, image)]
        elif selection.before:
            walks = [self._fill_whole(self._root, upper, selection.before, path_filter)]
        else:
            walks = [self._fill(self._root, root)]
        deepest = 0
        while walks:
            if (inner := next(walks[-1], None)) is None:
                walks.pop()
                continue
            walks.append(inner)
            if len(walks) > deepest:
                deepest += 1
                self._budget.add_bytes(_LEVEL_BYTES + _FILTER_BYTES * bool(path_filter))
        return self._root

    def _fill(self, folder: Node, state: _PathState) -> _Walk:
        upper, lower, image, exclusions, path_filter = state
        may_differ = ([upper] if upper else []) + ([] if lower == image else lower + image)
        names = {name for each in may_differ for name in each.names()}
        for name in sorted_names([*names], self._check):
            self._check()
            if (excluded := exclusions.enter(name)).match:
                continue
            own = upper.child(name) if upper else None
            if own and not (self._is_fork or path_filter or excluded):
                if _is_kept(own):
                    self._put(folder, name, self._file(own))  # whatever the image has there
                    continue
                if own.has_only_files() and lower == image:  # likewise
                    self._put(folder, name, node := self._node(own))
                    yield self._fill(node, _PathState(own, [], [], excluded, None))
                    continue
            before = _look_up(image, name)
            below = _lower_at(own, name, lower, self._layers)
            visible = own or next(iter(below), None)
            if visible is not None and not (visible.is_folder or _is_kept(visible)):
                visible = None  # it was deleted, or a socket has taken its place
            is_inherited = self._is_fork and own is None and below == before
            if is_inherited or (visible is None and not before):
                continue
            if visible and before and not visible.is_folder and (self._is_fork or path_filter):  # noqa: SIM102
                if _is_unchanged(visible, before[0]):
                    continue
            inner = path_filter and path_filter.enter(name)
            choice = inner.choose() if inner else Choice.TAKE
            if choice is Choice.SKIP:
                continue
            if excluded.only_descendants or choice is Choice.DESCEND:
                child = _PathState(own, below, before, excluded, inner)
                yield self._add_parent_only(folder, name, visible, child)
            elif visible is None:
                self._put(folder, name, whiteout())
                # Where no layer below has this folder, only this makes the overlay leave its
                # whiteouts out of a listing.
                folder.set_xattr(_ORIGIN, b"")
            elif visible.is_folder:
                child = _PathState(own, below, before, excluded, inner)
                yield self._add_folder(folder, name, visible, child)
            else:
                self._put(folder, name, self._file(visible))

    def _fill_whole(
        self, folder: Node, now: File | None, before: File | None, path_filter: Filter | None
    ) -> _Walk:
        """Add all that a volume's folder has `now` or, where the filter says so, had `before`."""
        folders = [each if each and each.is_folder else None for each in (now, before)]
        names = {name for each in folders if each for name in each.names()}
        for name in sorted_names([*names], self._check):
            self._check()
            own, old = (each and each.child(name) for each in folders)
            inner = path_filter and path_filter.enter(name)
            choice = inner.choose() if inner else Choice.TAKE
            if choice is Choice.SKIP:
                own, old, inner = old, None, None
            shown = (old or own) if choice is Choice.DESCEND else own
            if shown and shown.is_folder:
                self._put(folder, name, node := self._node(shown))
                yield self._fill_whole(node, own, old, inner)
            elif shown and _is_kept(shown):
                self._put(folder, name, self._file(shown))

    def _add_mount(self, mount: Mount, volume: File, image: _Stack) -> _Walk:
        """Add what a mount shows of a volume, below parents that keep the image's attributes."""
        shown = [volume]
        for name in mount.subpath:
            shown = _look_up(_folders(shown), os.fsencode(name))
        if not shown or not (shown[0].is_folder or stat.S_ISREG(shown[0].mode)):
            raise FileError(
                f"the volume has lost what is mounted at {mount.target}", reason="ENOENT"
            )
        target = resolve_links(path_parts(mount.target), partial(_link_at, image))
        *parents, last = map(os.fsencode, target)
        folder = self._root
        for step in parents:
            image = _folders(_look_up(image, step))
            inner = self._node(image[0]) if image else Node(mode=stat.S_IFDIR | 0o755)
            self._put(folder, step, inner)
            folder = inner
        node = self._node(shown[0]) if shown[0].is_folder else self._file(shown[0])
        self._put(folder, last, node)
        if shown[0].is_folder:
            node.set_xattr(OPAQUE, b"y")
            yield self._fill(node, _PathState(shown[0], [], [], Exclusions(()), None))

    def _add_parent_only(
        self, parent: Node, name: bytes, visible: File | None, state: _PathState
    ) -> _Walk:
        """Add a folder only as the parent of included paths. It keeps the image's attributes."""
        template = state.image[0] if state.image else visible
        if template is None or not template.is_folder:
            return
        if visible is None or not visible.is_folder:  # it is gone, and with it all that was in it
            state = state._replace(upper=None, lower=[])
        folder = self._node(template)
        yield from self._fill(folder, state)
        if folder.entries:
            self._put(parent, name, folder)

    def _add_folder(self, parent: Node, name: bytes, visible: File, state: _PathState) -> _Walk:
        folder, image = self._node(visible), _folders(state.image)
        same = bool(image) and visible.attributes() == image[0].attributes()
        # An opaque folder would hide what is excluded too. Then each name gets a whiteout instead.
        is_partial = state.exclusions or state.path_filter or self._is_fork
        if image and state.lower != image and not is_partial:
            folder.set_xattr(OPAQUE, b"y")
            image, same = [], False
        elif parent is self._root and b"/" + name in self._provided:
            same = True
        yield from self._fill(folder, state._replace(image=image))
        if folder.entries or not same:  # else it only led to what is excluded, or has been undone
            self._put(parent, name, folder)

    def _file(self, file: File) -> Node:
        if file.links > 1 and file.identity in self._linked:
            return self._linked[file.identity]
        node = self._node(file)
        if stat.S_ISREG(file.mode):
            node.size, node.ranges, node.content = file.size, file.ranges(), file.content()
        if file.links > 1:
            self._linked[file.identity] = node
        return node

    def _node(self, file: File) -> Node:
        uid, gid, mode, xattrs = file.attributes()
        mtime_ns = min(max(file.mtime_ns, 0), MAX_MTIME * 10**9)
        target = file.target() if stat.S_ISLNK(mode) else b""
        node = Node(mode=mode, uid=uid, gid=gid, mtime_ns=mtime_ns, xattrs=xattrs, target=target)
        self._budget.add_details(node)
        return node

    def _put(self, folder: Node, name: bytes, node: Node) -> None:
        self._budget.add_entry(name)
        folder.entries[name] = node


def _is_unchanged(file: File, other: File) -> bool:
    """Whether two files are equal. Hard-linked files never are, as all names must share a layer."""
    one, two = ((each.links, each.size, each.mtime_ns) for each in (file, other))
    if one != two or file.links > 1 or file.attributes() != other.attributes():
        return False
    if stat.S_ISLNK(file.mode):
        return file.target() == other.target()
    return not stat.S_ISREG(file.mode) or file.fingerprint() == other.fingerprint()
