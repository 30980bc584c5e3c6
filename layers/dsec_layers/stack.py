"""What a stack of layers shows at a path, by the overlay's rules. Nothing is mounted."""

import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property

from dsec_layers.erofs import Erofs, Extents, Inode
from dsec_layers.store import Store

OPAQUE = b"trusted.overlay.opaque"
_REDIRECT = b"trusted.overlay.redirect"


class _Layer:
    """Opened only once a lookup gets as far down as this."""

    def __init__(self, store: Store, digest: str, files: ExitStack) -> None:
        self._store, self._digest, self._files = store, digest, files
        self._listings: dict[Extents, dict[bytes, int]] = {}

    @cached_property
    def image(self) -> Erofs:
        file = self._files.enter_context(self._store.path(self._digest).open("rb"))
        return Erofs(file, self._digest)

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
            redirect = inode.xattrs.get(_REDIRECT, name)
            if redirect.startswith(b"/"):
                onward, hides = redirect[1:].split(b"/"), False
            else:
                onward.append(redirect)
            hides = hides or inode.xattrs.get(OPAQUE) == b"y"
        if stat.S_ISCHR(inode.mode) and inode.device == 0:
            return None, None
        return inode, onward if stat.S_ISDIR(inode.mode) and not hides else None


@dataclass(frozen=True, slots=True)
class Found:
    image: Erofs
    inode: Inode

    def content(self) -> Iterator[bytes]:
        return self.image.content(self.inode.extents)


class Stack:
    """Paths are relative to the root, and no link in them is followed."""

    def __init__(self, top_first: list[_Layer]) -> None:
        self._layers = top_first
        self.find = cache(self._find)

    def root_names(self) -> set[bytes]:
        """Every name in any layer's root. Some of them may have been deleted."""
        return {name for layer in self._layers for name in layer.names(layer.image.root)}

    def _find(self, path: bytes) -> Found | None:
        names: list[bytes] | None = path.split(b"/")
        for layer in self._layers:
            if names is None:
                break
            inode, names = layer.look_up(names)
            if inode:
                return Found(layer.image, inode)
        return None


@contextmanager
def open_stack(store: Store, layers: Sequence[str]) -> Iterator[Stack]:
    """`layers` come lowest first."""
    with ExitStack() as files:
        yield Stack([_Layer(store, digest, files) for digest in reversed(layers)])
