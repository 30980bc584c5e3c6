"""Looks paths up in a stack of layers by the rules of overlayfs, without mounting anything."""

import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property

from dsec_layers import secret_list
from dsec_layers.erofs import Erofs, Inode, Reader
from dsec_layers.integrity import checked_reader, damaged
from dsec_layers.manifest import Manifest, read_manifest
from dsec_layers.store import FolderStore, Store, digest_of

OPAQUE = b"trusted.overlay.opaque"
REDIRECT = b"trusted.overlay.redirect"
ROLLOUT = b"trusted.dsec.rollout"
"""An xattr on a layer's root: a rollout made the layer, not a task's author, so it is untrusted."""
MAX_LINKS = 40
"""How many symlinks one lookup may follow, as in the kernel."""
MAX_REMOTE_CHUNKS = 32
"""After this many chunk reads a remote layer is downloaded whole. Most lookups need fewer."""


class _Layer:
    """One layer of a stack, opened at the first lookup."""

    def __init__(self, store: Store, digest: str, files: ExitStack) -> None:
        self._store, self._digest, self._files = store, digest, files
        self._listings: dict[int, dict[bytes, int]] = {}
        self._chunks: dict[int, bytes] = {}

    @cached_property
    def image(self) -> Erofs:
        return Erofs(self.read, self._digest)

    @property
    def read(self) -> Reader:
        return self._read_whole if isinstance(self._store, FolderStore) else self._read_remote

    @cached_property
    def _read_whole(self) -> Reader:
        file = self._files.enter_context(self._store.path(self._digest).open("rb"))
        return checked_reader(self._store, self._digest, file)

    @cached_property
    def _manifest(self) -> Manifest:
        return read_manifest(self._store, self._digest)

    def _read_remote(self, at: int, size: int) -> bytes:
        if len(self._chunks) >= MAX_REMOTE_CHUNKS:
            return self._read_whole(at, size)
        step, end = self._manifest.chunk_size, min(at + size, self._manifest.size)
        return b"".join(
            self._chunk(start // step)[max(at - start, 0) : end - start]
            for start in range(at - at % step, end, step)
        )

    def _chunk(self, index: int) -> bytes:
        if index not in self._chunks:
            step = self._manifest.chunk_size
            (data,) = self._store.read_chunks(self._digest, range(index, index + 1), step)
            if digest_of(data) != self._manifest.chunks[index]:
                raise damaged(self._digest, "is damaged in the store")
            self._chunks[index] = data
        return self._chunks[index]

    def names(self, folder: Inode) -> dict[bytes, int]:
        if folder.number not in self._listings:
            self._listings[folder.number] = self.image.names(folder.extents)
        return self._listings[folder.number]


_Parts = list[tuple[int, Inode]]
"""A file, or the folders that merge at one path, topmost first, each with its layer's index."""


class Found:
    """The merged file or folder at one path. Looking up a child costs the same at any depth."""

    __slots__ = ("_children", "_layers", "_parts", "image", "inode")

    def __init__(self, layers: list[_Layer], parts: _Parts) -> None:
        self._layers, self._parts = layers, parts
        self._children: dict[bytes, Found | None] = {}
        self.image, self.inode = layers[parts[0][0]].image, parts[0][1]

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.inode.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.inode.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.inode.mode)

    def content(self) -> Iterator[bytes]:
        return self.image.content(self.inode.extents)

    def child(self, name: bytes) -> "Found | None":
        if name not in self._children:
            self._children[name] = self._look_up(name)
        return self._children[name]

    def entries(self) -> dict[bytes, "Found"]:
        """A folder's visible entries. Empty for anything but a folder."""
        return {name: found for name in sorted(self.names()) if (found := self._look_up(name))}

    def names(self) -> set[bytes]:
        """Every name that any layer has in this folder. Some of them may have been deleted."""
        parts = self._parts if self.is_folder else ()
        return {name for index, folder in parts for name in self._layers[index].names(folder)}

    def _look_up(self, name: bytes) -> "Found | None":
        parts: _Parts = []
        for index, folder in self._parts if self.is_folder else ():
            layer = self._layers[index]
            if (number := layer.names(folder).get(name)) is None:
                continue
            inode = layer.image.inode(number)
            if not stat.S_ISDIR(inode.mode):
                parts = parts or ([] if is_whiteout(inode) else [(index, inode)])
                break
            parts.append((index, inode))
            if inode.xattrs.get(OPAQUE) == b"y":
                break
            if (name := inode.xattrs.get(REDIRECT, name)).startswith(b"/"):
                origin = _descend(_root(self._layers, index + 1), name[1:])
                parts += origin._parts if origin and origin.is_folder else ()
                break
        return Found(self._layers, parts) if parts else None


class Stack:
    """The merged view of layers. Paths are relative, and only `resolve` follows symlinks."""

    def __init__(self, top_first: list[_Layer]) -> None:
        self._layers = top_first

    @cached_property
    def root(self) -> Found | None:
        """The root folder, whose path is empty. None if there are no layers."""
        return _root(self._layers, 0)

    def secrets(self) -> secret_list.SecretList:
        """The names and values of the secrets that the layers' files hold."""
        return tuple(each for layer in self._layers[::-1] for each in secret_list.read(layer.read))

    def find(self, path: bytes) -> Found | None:
        return _descend(self.root, path)

    def entries(self, folder: bytes) -> dict[bytes, Found]:
        found = self.find(folder)
        return found.entries() if found else {}

    def resolve(self, path: bytes) -> bytes | None:
        """The real path of `path`, or None if it is missing.

        No link can lead out of the root. Unlike the kernel, this accepts `.` and `..` after a
        file's name.
        """
        resolved: list[tuple[bytes, Found]] = []
        pending, links = path.split(b"/")[::-1], 0
        while pending:
            name = pending.pop()
            if name == b"..":
                del resolved[-1:]
            elif name not in (b"", b"."):
                here = resolved[-1][1] if resolved else self.root
                if (found := here and here.child(name)) is None or links > MAX_LINKS:
                    return None
                if found.is_link:
                    target, links = b"".join(found.content()), links + 1
                    resolved = [] if target.startswith(b"/") else resolved
                    pending += reversed(target.split(b"/"))
                else:
                    resolved.append((name, found))
        return b"/".join(name for name, _ in resolved)


def _root(layers: list[_Layer], first: int) -> Found | None:
    parts = [(index, layers[index].image.root) for index in range(first, len(layers))]
    return Found(layers, parts) if parts else None


def _descend(found: Found | None, path: bytes) -> Found | None:
    for name in path.split(b"/") if path else ():
        found = found and found.child(name)
    return found


def is_whiteout(inode: Inode) -> bool:
    return stat.S_ISCHR(inode.mode) and inode.device == 0


@contextmanager
def open_stack(store: Store, layers: Sequence[str]) -> Iterator[Stack]:
    """Open a stack of `layers`, which come lowest first."""
    with ExitStack() as files:
        yield Stack([_Layer(store, digest, files) for digest in reversed(layers)])
