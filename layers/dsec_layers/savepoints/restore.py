"""Gives a running sandbox the files of an earlier savepoint, by writing only what differs.

It writes through the sandbox's own overlay, as the host's root, while no process of the workload
lives. Every call names one entry of an open folder, and follows no link.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property

from dsec_layers.savepoints.compare import Pair, is_same
from dsec_layers.savepoints.saved import Saved
from dsec_layers.savepoints.tree import Names, walk
from dsec_layers.upper.attributes import Ids, is_kept, xattr_on_host
from dsec_layers.upper.files import File

_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
_OLD_FILE = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_SMALL_BYTES = 64 << 10


def restore(root: int, ids: Ids, roots: Pair, check: Callable[[], None]) -> None:
    """Turn the files below the descriptor `root` from `roots.before` into `roots.after`."""
    restorer = _Restorer(root, ids, roots, check)
    restorer.clear(root, roots)  # first, so that the disk never has to hold both
    restorer.fill(root, roots)


class _Restorer:
    def __init__(self, root: int, ids: Ids, roots: Pair, check: Callable[[], None]) -> None:
        self._root, self._ids, self._roots, self._check = root, ids, roots, check
        self._to_fill: dict[Names, list[Pair]] = {}
        """For each folder that `clear` has been in, what is left to do there."""
        self._missing: set[Names] = set()

    def clear(self, folder: int, pair: Pair) -> None:
        """Remove all that the savepoint lacks, or has in another form."""
        self._to_fill[pair.path] = to_fill = []
        for child in pair.children():
            self._check()
            name, old, new = child.path[-1], child.old, child.new
            if old and new and not old.is_folder and _can_stay(old, new):
                continue
            if new:
                to_fill.append(child)
            self._note_missing(child, below=not (old and old.is_folder))
            if old and old.is_folder:
                with _opened(folder, name) as inner:
                    self.clear(inner, child)
                if not (new and new.is_folder):
                    _remove_folder(folder, name)
            elif old and new and _can_overwrite(child):
                if new.size < old.size:
                    _overwrite(folder, name, new)
            elif old:
                os.unlink(name, dir_fd=folder)

    def _note_missing(self, pair: Pair, *, below: bool) -> None:
        if isinstance(new := pair.new, Saved):
            paths = (path for path, _ in walk(new.entry, pair.path)) if below else [pair.path]
            self._missing.update(paths)

    def fill(self, folder: int, pair: Pair) -> None:
        for child in (
            self._to_fill.pop(pair.path) if pair.path in self._to_fill else pair.children()
        ):
            self._check()
            name, old, new = child.path[-1], child.old, child.new
            if new is None or stat.S_ISSOCK(new.mode):
                continue
            if new.is_folder:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
                with _opened(folder, name) as inner:
                    self.fill(inner, child)
            elif old and _can_overwrite(child):
                if new.size >= old.size:  # else `clear` has, as that frees space
                    _overwrite(folder, name, new)
            elif other := self._other_name(new):
                with _opened(self._root, *other[:-1]) as at:
                    os.link(
                        other[-1], name, src_dir_fd=at, dst_dir_fd=folder, follow_symlinks=False
                    )
            else:
                _create(folder, name, new)
            self._missing.discard(child.path)
            if not (new.is_folder and old and is_same(old, new)):
                self._set_attributes(b"/proc/self/fd/%d/%b" % (folder, name), new)
            os.utime(name, ns=(new.mtime_ns, new.mtime_ns), dir_fd=folder, follow_symlinks=False)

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

    def _set_attributes(self, path: bytes, file: File) -> None:
        uid, gid, mode, xattrs = file.attributes()
        os.chown(path, self._ids.on_host(uid), self._ids.on_host(gid), follow_symlinks=False)
        if not stat.S_ISLNK(mode):
            for name in map(os.fsencode, os.listxattr(path)):  # such as an inherited ACL
                if name not in xattrs and is_kept(name, os.getxattr(path, name)):
                    os.removexattr(path, name)
            for name, value in xattrs.items():
                os.setxattr(path, name, xattr_on_host(name, value, self._ids))
            os.chmod(path, stat.S_IMODE(mode))


def _can_stay(old: File, new: File) -> bool:
    is_linked = any(isinstance(each, Saved) and each.links > 1 for each in (old, new))
    if is_linked and (old != new or old.links != new.links):
        return False
    return old.mtime_ns == new.mtime_ns and is_same(old, new)


def _can_overwrite(pair: Pair) -> bool:
    """Whether a small file of the upper folder can keep its inode, which costs the overlay less."""
    old, new = pair.old, pair.new
    return isinstance(old, Saved) and all(
        each and stat.S_ISREG(each.mode) and each.links == 1 and each.size <= _SMALL_BYTES
        for each in (old, new)
    )


def _overwrite(folder: int, name: bytes, file: File) -> None:
    with open(os.open(name, _OLD_FILE, dir_fd=folder), "wb") as copy:
        copy.write(file.head(_SMALL_BYTES))
        copy.truncate()


def _create(folder: int, name: bytes, file: File) -> None:
    if stat.S_ISLNK(file.mode):
        os.symlink(file.target(), name, dir_fd=folder)
    elif stat.S_ISFIFO(file.mode):
        os.mkfifo(name, dir_fd=folder)
    else:
        with open(os.open(name, _NEW_FILE, 0o600, dir_fd=folder), "wb") as copy:

            def write(offset: int, data: bytes) -> None:
                copy.seek(offset)
                copy.write(data)

            file.content().copy_to(write, file.ranges())
            copy.truncate(file.size)


def _remove_folder(folder: int, name: bytes) -> None:
    try:
        os.rmdir(name, dir_fd=folder)
    except OSError as error:
        if error.errno != errno.EBUSY:  # else the node made it, on the way to a mount point
            raise


@contextmanager
def _opened(folder: int, *names: bytes) -> Iterator[int]:
    with ExitStack() as stack:
        for name in names:
            stack.callback(os.close, folder := os.open(name, _FOLDER, dir_fd=folder))
        yield folder
