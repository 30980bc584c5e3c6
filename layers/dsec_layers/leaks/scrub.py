"""The layer that leaves repositories only their HEADs' histories.

It replaces their objects and refs, as opaque folders, and deletes their side files. The index,
config, hooks and submodules show through from below, untouched.
"""

import functools
import os
import stat
from collections.abc import Iterable

from dsec_layers.changeset import Changeset
from dsec_layers.erofs.nodes import Node
from dsec_layers.leaks.confined import Git
from dsec_layers.leaks.history import History
from dsec_layers.leaks.repository import Repository

_READ_BYTES = 1 << 20


class Scrubbing(Changeset):
    def rewrite(self, repository: Repository, git: Git, history: History) -> None:
        path = repository.path
        for folder in (b"objects/info", b"objects/pack", b"refs/heads", b"refs/tags"):
            self._make_folder(path(folder))
        for folder in (b"objects", b"refs"):
            self._marks_at(path(folder)).emptied = True
        for side_file in (*repository.side_files(), path(b"shallow")):
            self._marks_at(side_file).deleted = True

        refs = sorted(history.refs.items())
        self._write(path(b"packed-refs"), (b"%b %b\n" % (oid, name) for name, oid in refs))
        if shallow := [oid + b"\n" for oid in repository.shallow if oid in history.objects]:
            self._write(path(b"shallow"), shallow)
        if history.objects:
            with git.pack(history.objects) as made:
                for name, file in made.items():
                    target = path(b"objects/pack/" + name.encode())
                    self._write(target, iter(functools.partial(file.read, _READ_BYTES), b""), 0o444)
            if git.is_partial:  # it tells git that the objects which the pack lacks are no damage
                self._write(os.path.splitext(target)[0] + b".promisor", ())

    def _write(self, path: bytes, content: Iterable[bytes], mode: int = 0o666) -> None:
        node = self._file(content)
        _take_after(self._make_folder(os.path.dirname(path)), self._put(path, node), mode)

    def _implied(self, parent: Node, path: bytes) -> Node:
        return _take_after(parent, Node(mode=stat.S_IFDIR), 0o7777)


def _take_after(folder: Node, node: Node, mode: int) -> Node:
    """What is new belongs to the owner of its folder, and is open to the same users."""
    node.uid, node.gid = folder.uid, folder.gid
    node.mode |= stat.S_IMODE(folder.mode) & mode
    return node
