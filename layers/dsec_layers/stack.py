"""What a stack of layers shows at a path, by the overlay's rules. Nothing is mounted."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property

from dsec_layers.erofs import Erofs, Extents, Inode, Reader, reader_of
from dsec_layers.manifest import Corrupt, Manifest, read_manifest
from dsec_layers.store import FolderStore, Store, digest_of

OPAQUE = b"trusted.overlay.opaque"
REDIRECT = b"trusted.overlay.redirect"
MAX_LINKS = 40
"""On the way to one entry, as in the kernel."""
MAX_CHUNKS = 32
"""Of a remote layer. Most lookups only pass through a base; one that needs more fetches it all."""


class _Layer:
    """Opened only once a lookup gets as far down as this."""

    def __init__(self, store: Store, digest: str, files: ExitStack) -> None:
        self._store, self._digest, self._files = store, digest, files
        self._listings: dict[Extents, dict[bytes, int]] = {}
        self._chunks: dict[int, bytes] = {}

    @cached_property
    def image(self) -> Erofs:
        is_at_hand = isinstance(self._store, FolderStore)
        return Erofs(self._read_whole if is_at_hand else self._read_remote, self._digest)

    @cached_property
    def _read_whole(self) -> Reader:
        return reader_of(self._files.enter_context(self._store.path(self._digest).open("rb")))

    @cached_property
    def _manifest(self) -> Manifest:
        return read_manifest(self._store, self._digest)

    def _read_remote(self, at: int, size: int) -> bytes:
        if len(self._chunks) >= MAX_CHUNKS:
            return self._read_whole(at, size)
        step, end = self._manifest.chunk_size, min(at + size, self._manifest.size)
        return b"".join(
            self._chunk(start // step)[max(at - start, 0) : end - start]
            for start in range(at - at % step, end, step)
        )

    def _chunk(self, index: int) -> bytes:
        if index not in self._chunks:
            step, size = self._manifest.chunk_size, self._manifest.size
            data = self._store.read_range(
                self._digest, index * step, min(step, size - index * step)
            )
            if digest_of(data) != self._manifest.chunks[index]:
                raise Corrupt(f"layer {self._digest} is damaged in the store; import it again")
            self._chunks[index] = data
        return self._chunks[index]

    def names(self, folder: Inode) -> dict[bytes, int]:
        if folder.extents not in self._listings:
            self._listings[folder.extents] = self.image.names(folder.extents)
        return self._listings[folder.extents]

    def look_up(self, path: list[bytes]) -> tuple[Inode | None, list[bytes] | None]:
        """What this layer has there, and where to look in the next, unless this hides it."""
        onward: list[bytes] = []
        inode, hides = self.image.root, False
        for depth, name in enumerate(path):
            if not stat.S_ISDIR(inode.mode):
                return None, None
            if (number := self.names(inode).get(name)) is None:
                return None, None if hides else [*onward, *path[depth:]]
            inode = self.image.inode(number)
            redirect = inode.xattrs.get(REDIRECT, name)
            if redirect.startswith(b"/"):
                onward, hides = redirect[1:].split(b"/"), False
            else:
                onward.append(redirect)
            hides = hides or inode.xattrs.get(OPAQUE) == b"y"
        if is_whiteout(inode):
            return None, None
        return inode, onward if stat.S_ISDIR(inode.mode) and not hides else None


@dataclass(frozen=True, slots=True)
class Found:
    image: Erofs
    inode: Inode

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


class Stack:
    """Paths are relative to the root, which is the empty one. Only `resolve` follows links."""

    def __init__(self, top_first: list[_Layer]) -> None:
        self._layers = top_first
        self.find = cache(self._find)

    def root_names(self) -> set[bytes]:
        """Every name in any layer's root. Some of them may have been deleted."""
        return {name for layer in self._layers for name in layer.names(layer.image.root)}

    def entries(self, folder: bytes) -> dict[bytes, Found]:
        """What is in a folder. Anything else has no entries."""
        merged: dict[bytes, Found] = {}
        for layer, inode in self._parts(folder):
            if stat.S_ISDIR(inode.mode):
                for name, number in layer.names(inode).items():
                    if name not in merged:
                        merged[name] = Found(layer.image, layer.image.inode(number))
        return {
            name: merged[name] for name in sorted(merged) if not is_whiteout(merged[name].inode)
        }

    def resolve(self, path: bytes) -> bytes | None:
        """Where a path leads, if anywhere. No link can climb out of the root."""
        here, ahead, links = b"", path.split(b"/")[::-1], 0
        while ahead:
            name = ahead.pop()
            if name == b"..":
                here = os.path.dirname(here)
            elif name not in (b"", b"."):
                found = self.find(step := os.path.join(here, name))
                if found is None or links > MAX_LINKS:
                    return None
                if found.is_link:
                    target, links = b"".join(found.content()), links + 1
                    here = b"" if target.startswith(b"/") else here
                    ahead += reversed(target.split(b"/"))
                else:
                    here = step
        return here

    def _find(self, path: bytes) -> Found | None:
        return next((Found(layer.image, inode) for layer, inode in self._parts(path)), None)

    def _parts(self, path: bytes) -> Iterator[tuple[_Layer, Inode]]:
        """Top first. Only a folder has several."""
        names: list[bytes] | None = path.split(b"/") if path else []
        for layer in self._layers:
            if names is None:
                break
            inode, names = layer.look_up(names)
            if inode:
                yield layer, inode


def is_whiteout(inode: Inode) -> bool:
    return stat.S_ISCHR(inode.mode) and inode.device == 0


@contextmanager
def open_stack(store: Store, layers: Sequence[str]) -> Iterator[Stack]:
    """`layers` come lowest first."""
    with ExitStack() as files:
        yield Stack([_Layer(store, digest, files) for digest in reversed(layers)])
