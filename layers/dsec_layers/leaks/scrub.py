"""The layer that leaves repositories only their HEADs' histories.

It replaces their objects and refs, as opaque folders, and deletes their side files. The index,
config, hooks and submodules show through from below, untouched.
"""

import functools
import os
import stat
from collections.abc import Iterable

from dsec_layers.changeset import Changeset
from dsec_layers.leaks.confined import Git
from dsec_layers.leaks.history import History
from dsec_layers.leaks.repository import Repository

_READ_BYTES = 1 << 20


class Scrubbing(Changeset):
    def rewrite(self, repository: Repository, git: Git, history: History) -> None:
        path = repository.path
        for folder in (b"objects/info", b"objects/pack", b"refs/heads", b"refs/tags"):
            self._make_folder(path(folder))
        self._emptied |= {path(b"objects"), path(b"refs")}
        self._deleted |= {*repository.side_files(), path(b"shallow")}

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
        with open(self._on_host(path), "xb") as file:
            file.writelines(content)
        self._take_after_folder(path, mode)
        os.utime(self._on_host(path), ns=(0, 0))  # so that the same image gives the same layer

    def _imply(self, folder: bytes) -> None:
        found = self._below.find(folder)
        if folder and not (found and found.is_folder):
            self._take_after_folder(folder, 0o7777)
        else:
            super()._imply(folder)

    def _take_after_folder(self, path: bytes, mode: int) -> None:
        """What is new belongs to the owner of its folder, and is open to the same users."""
        folder = os.stat(self._on_host(os.path.dirname(path)))
        os.chown(self._on_host(path), folder.st_uid, folder.st_gid)
        os.chmod(self._on_host(path), stat.S_IMODE(folder.st_mode) & mode)
