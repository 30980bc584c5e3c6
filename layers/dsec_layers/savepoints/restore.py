"""Gives a running sandbox the files of an earlier savepoint, by writing only what differs.

It writes through the sandbox's own overlay, as the host's root, while no process of the workload
lives. Every call names one entry of an open folder, and follows no link.
"""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cached_property, partial

from dsec_layers.erofs.writer import write_all
from dsec_layers.savepoints.compare import Pair, is_same
from dsec_layers.savepoints.saved import Saved
from dsec_layers.savepoints.tree import Names, walk
from dsec_layers.upper.attributes import Ids, is_kept, xattr_on_host
from dsec_layers.upper.files import File

_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
_OLD_FILE = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_SETS_ID = stat.S_ISUID | stat.S_ISGID
_SMALL_BYTES = 64 << 10


def restore(root: int, ids: Ids, roots: Pair, check: Callable[[], None]) -> None:
    """Turn the files below the descriptor `root` from `roots.before` into `roots.after`."""
    with closing(_Folders(root)) as folders:
        restorer = _Restorer(folders, ids, roots, check)
        restorer.clear(roots)  # first, so that the disk never has to hold both
        restorer.fill(roots)


class _Folders:
    """Opens folders when they are needed, and keeps those on the way to the last one open."""

    def __init__(self, root: int) -> None:
        self.root = root
        self._path: Names = ()
        self._descriptors = [root]

    def holding(self, path: Names) -> int:
        """Return the folder that has `path`. It is valid until the next call."""
        folder = path[:-1]
        while self._path != folder[: len(self._path)]:
            self._path = self._path[:-1]
            os.close(self._descriptors.pop())
        for name in folder[len(self._path) :]:
            self._descriptors.append(os.open(name, _FOLDER, dir_fd=self._descriptors[-1]))
            self._path += (name,)
        return self._descriptors[-1]

    def close(self) -> None:
        self.holding(())


class _Restorer:
    def __init__(self, folders: _Folders, ids: Ids, roots: Pair, check: Callable[[], None]) -> None:
        self._folders, self._ids, self._roots, self._check = folders, ids, roots, check
        self._to_fill: dict[Names, list[Pair]] = {}
        """For each folder that `clear` has been in, what is left to do there."""
        self._missing: set[Names] = set()
        self._touched: set[Names] = set()
        """The folders that have gained or lost a name, and so have a new mtime."""

    def clear(self, pair: Pair) -> None:
        """Remove all that the savepoint lacks, or has in another form."""
        self._to_fill[pair.path] = to_fill = []
        for child in pair.children():
            self._check()
            path, old, new = child.path, child.old, child.new
            if old and old.is_folder:
                self.clear(child)
                if not (new and new.is_folder):
                    _remove_folder(self._touch_parent(path), path[-1])
            elif old and new and _can_stay(old, new):
                continue
            elif old and new and _can_overwrite(old, new):
                if new.size <= old.size:
                    self._overwrite(path, old, new)
                    continue
            elif old:
                os.unlink(path[-1], dir_fd=self._touch_parent(path))
            if new:
                to_fill.append(child)
            if isinstance(new, Saved) and not (old and old.is_folder and new.is_folder):
                self._missing.update(each for each, _ in walk(new.entry, path))

    def fill(self, pair: Pair) -> None:
        for child in (
            self._to_fill.pop(pair.path) if pair.path in self._to_fill else pair.children()
        ):
            self._check()
            path, old, new = child.path, child.old, child.new
            if new is None or stat.S_ISSOCK(new.mode):
                continue
            if old and _can_overwrite(old, new):
                self._overwrite(path, old, new)
            elif new.is_folder:
                self._fill_folder(child, new)
            else:
                self._add(path, new)
            self._missing.discard(path)

    def _fill_folder(self, pair: Pair, new: File) -> None:
        path, old = pair.path, pair.old
        if not (old and old.is_folder):
            with suppress(FileExistsError):
                os.mkdir(path[-1], dir_fd=self._touch_parent(path))
        self.fill(pair)
        if not (old and is_same(old, new)):
            self._set_attributes(path, new)
        elif old.mtime_ns != new.mtime_ns or path in self._touched:
            self._set_time(path, new)

    def _add(self, path: Names, file: File) -> None:
        folder, name = self._touch_parent(path), path[-1]
        if other := self._other_name(file):
            with closing(_Folders(self._folders.root)) as others:
                at = others.holding(other)
                os.link(other[-1], name, src_dir_fd=at, dst_dir_fd=folder, follow_symlinks=False)
        else:
            _create(folder, name, file)
        self._set_attributes(path, file)

    def _overwrite(self, path: Names, old: File, new: File) -> None:
        descriptor = os.open(path[-1], _OLD_FILE, dir_fd=self._folders.holding(path))
        try:
            write_all(descriptor, 0, new.head(_SMALL_BYTES))
            if new.size < old.size:
                os.ftruncate(descriptor, new.size)
        finally:
            os.close(descriptor)
        # A write may drop a capability, which is an xattr, and the bits that set an id.
        if new.xattrs() or new.mode & _SETS_ID or old.attributes() != new.attributes():
            self._set_attributes(path, new)
        else:
            self._set_time(path, new)

    def _touch_parent(self, path: Names) -> int:
        self._touched.add(path[:-1])
        return self._folders.holding(path)

    def _other_name(self, file: File) -> Names | None:
        """A hard link to the file that is in place already, if there is one."""
        if file.links == 1 or not isinstance(file, Saved):
            return None
        names = self._hard_links[file.entry.inode]
        return next((each for each in names if each not in self._missing), None)

    @cached_property
    def _hard_links(self) -> dict[int, list[Names]]:
        names: dict[int, list[Names]] = {}
        target = self._roots.new
        assert isinstance(target, Saved)
        for path, entry in walk(target.entry):
            if entry.links > 1:
                names.setdefault(entry.inode, []).append(path)
        return names

    def _set_attributes(self, names: Names, file: File) -> None:
        path = b"/proc/self/fd/%d/%b" % (self._folders.holding(names), names[-1])
        uid, gid, mode, xattrs = file.attributes()
        os.chown(path, self._ids.on_host(uid), self._ids.on_host(gid), follow_symlinks=False)
        if not stat.S_ISLNK(mode):
            for name in map(os.fsencode, os.listxattr(path)):  # such as an inherited ACL
                if name not in xattrs and is_kept(name, os.getxattr(path, name)):
                    os.removexattr(path, name)
            for name, value in xattrs.items():
                os.setxattr(path, name, xattr_on_host(name, value, self._ids))
            os.chmod(path, stat.S_IMODE(mode))
        self._set_time(names, file)

    def _set_time(self, path: Names, file: File) -> None:
        times = file.mtime_ns, file.mtime_ns
        os.utime(path[-1], ns=times, dir_fd=self._folders.holding(path), follow_symlinks=False)


def _can_stay(old: File, new: File) -> bool:
    if old.mtime_ns != new.mtime_ns:
        return False
    is_linked = any(isinstance(each, Saved) and each.links > 1 for each in (old, new))
    return (not is_linked or (old == new and old.links == new.links)) and is_same(old, new)


def _can_overwrite(old: File, new: File) -> bool:
    """Whether a small file of the upper folder can keep its inode, which costs the overlay less."""
    return isinstance(old, Saved) and _is_small(old) and _is_small(new)


def _is_small(file: File) -> bool:
    return stat.S_ISREG(file.mode) and file.links == 1 and file.size <= _SMALL_BYTES


def _create(folder: int, name: bytes, file: File) -> None:
    if stat.S_ISLNK(file.mode):
        os.symlink(file.target(), name, dir_fd=folder)
    elif stat.S_ISFIFO(file.mode):
        os.mkfifo(name, dir_fd=folder)
    else:
        descriptor = os.open(name, _NEW_FILE, 0o600, dir_fd=folder)
        try:
            file.content().copy_to(partial(write_all, descriptor), file.ranges())
            os.ftruncate(descriptor, file.size)
        finally:
            os.close(descriptor)


def _remove_folder(folder: int, name: bytes) -> None:
    try:
        os.rmdir(name, dir_fd=folder)
    except OSError as error:
        if error.errno != errno.EBUSY:  # else the node made it, on the way to a mount point
            raise
