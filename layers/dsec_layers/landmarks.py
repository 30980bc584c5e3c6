"""Where in a layer a git repository may lie. Recorded in the store, so a layer is walked once."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from dsec_events.errors import NotFound
from dsec_layers.erofs import Erofs, reader_of
from dsec_layers.stack import REDIRECT
from dsec_layers.store import Store

VERSION = 1
MAX_LANDMARKS = 1000


class Landmarks(msgspec.Struct, frozen=True):
    version: int
    folders: list[bytes]
    """Those that look like a part of a repository. Its other parts may be in other layers."""
    trees: list[bytes]
    """Those to search anew, to any depth: a renamed folder brings lower layers' content along."""


def landmarks_of(store: Store, layer: str) -> Landmarks:
    with suppress(NotFound, msgspec.DecodeError):
        known = msgspec.json.decode(store.landmarks(layer), type=Landmarks)
        if known.version == VERSION:
            return known
    return record_landmarks(store, layer, store.path(layer))


def record_landmarks(store: Store, layer: str, image: Path) -> Landmarks:
    with image.open("rb") as file:
        found = _survey(Erofs(reader_of(file), layer))
    store.put_landmarks(layer, msgspec.json.encode(found))
    return found


def _survey(image: Erofs) -> Landmarks:
    folders, trees = [], []
    ahead = [(b"", image.root)]
    while ahead:
        path, inode = ahead.pop()
        is_landmark = path.endswith(b".git")
        for name, number, is_folder in image.entries(inode.extents):
            is_landmark = is_landmark or name == b"HEAD"
            if is_folder:
                ahead.append((os.path.join(path, name), image.inode(number)))
        if is_landmark:
            folders.append(path)
        if REDIRECT in inode.xattrs:
            trees.append(path)
    if len(folders) + len(trees) > MAX_LANDMARKS:
        return Landmarks(VERSION, folders[:1], [b""])
    return Landmarks(VERSION, folders, trees)
