"""Runs in a sandbox: makes random changes below /w for a seed, and prints what /w then holds."""

import hashlib
import json
import mmap
import os
import random
import shutil
import stat
import sys
from contextlib import suppress

ROOT = "/w"
NAMES = ["a", "b", "c", "d d", "e\n", "f\udcff"]


def paths():
    for folder, folders, files in os.walk(ROOT):
        folders.sort()
        yield from (f"{folder}/{name}" for name in sorted(folders + files))


def change(rng):
    every = [*paths()]
    real = [path for path in every if not os.path.islink(path)]
    folders = [ROOT, *filter(os.path.isdir, real)]
    old, new = rng.choice(every or [ROOT + "/a"]), f"{rng.choice(folders)}/{rng.choice(NAMES)}"
    file = rng.choice([*filter(os.path.isfile, real)] or [ROOT + "/a"])
    either = rng.choice([file, rng.choice(folders)])

    def write(path, flags, offset=0):
        fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags)
        try:
            os.pwrite(fd, rng.randbytes(rng.choice([1, 5, 5000, 300_000])), offset)
        finally:
            os.close(fd)

    def write_through_mapping():
        with open(file, "r+b") as opened, mmap.mmap(opened.fileno(), 0) as mapped:
            mapped[0] ^= 1

    def write_and_keep_the_time():
        before = os.stat(file)
        with open(file, "r+b") as opened:
            opened.write(rng.randbytes(min(before.st_size, 1)))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    def write_through_passing_link():
        os.link(file, new)
        write(new, 0)
        os.unlink(new)

    def make_anew():
        shutil.rmtree(f"{old}/")
        os.mkdir(old)

    def create():
        if not os.path.lexists(new):
            write(new, os.O_CREAT)

    rng.choice(
        [
            *[create] * 4,
            *[lambda: os.mkdir(new)] * 3,
            *[lambda: os.rename(old, new)] * 3,
            lambda: write(file, 0),
            lambda: write(file, os.O_APPEND),
            lambda: write(file, 0, 3 << 20),
            lambda: os.truncate(file, rng.choice([0, 3, 1 << 20])),
            lambda: os.unlink(old),
            lambda: shutil.rmtree(f"{old}/"),
            lambda: os.link(file, new),
            lambda: os.symlink(rng.choice(["nowhere", "/etc/passwd"]), new),
            lambda: os.mkfifo(new),
            lambda: os.chmod(either, rng.choice([0o700, 0o4755, 0o644])),
            lambda: os.lchown(old, rng.choice([0, 7, 1000]), rng.choice([0, 8])),
            lambda: os.setxattr(either, "user.note", rng.randbytes(3)),
            lambda: os.removexattr(either, "user.note"),
            lambda: os.utime(either, ns=(0, rng.randrange(10**18))),
            write_through_mapping,
            write_and_keep_the_time,
            write_through_passing_link,
            make_anew,
        ]
    )()


def listing():
    """For each path: what a diff reports on, and a file's time and number of hard links."""
    found = {}
    for path in (ROOT, *paths()):
        status, content = os.lstat(path), None
        if stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        elif stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        xattrs = {
            name: os.getxattr(path, name).hex()
            for name in os.listxattr(path, follow_symlinks=False)
        }
        is_folder = stat.S_ISDIR(status.st_mode)
        found[path] = {
            "state": [status.st_mode, status.st_uid, status.st_gid, content, xattrs],
            "mtime": None if is_folder else status.st_mtime_ns,
            "links": None if is_folder else status.st_nlink,  # an overlay's st_ino may vary
        }
    return found


if __name__ == "__main__":
    seed, count = map(int, sys.argv[1:])
    generator = random.Random(seed)
    os.makedirs(ROOT, exist_ok=True)
    for _ in range(count):
        with suppress(OSError, ValueError):
            change(generator)
    print(json.dumps(listing()))
