"""Faults of a node's disk, of the store's layers and of the layer cache, for any test to inject."""

import itertools
import os
import random
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.cluster import Cluster

MIB = 1 << 20
DAMAGES = ("truncated", "overwritten", "overwritten, with its old times")
_seeds = itertools.count()
_SMALL_DISK = """
    cd "$1" && mkdir disk && mount -t tmpfs -o "size=$2m" disk disk && shift 2
    for folder; do mkdir -m 700 $folder disk/$folder && mount --bind disk/$folder $folder; done
"""


@contextmanager
def small_node_disk(*flags, size_mb=500, folders=("nodes",)):
    """A cluster with these folders of its home on one tmpfs, in a mount namespace of its own.

    `cluster.nodes` leads to `nodes/` from outside.
    """
    hold = ["unshare", "--mount", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        enter = ["nsenter", "--target", str(holder.pid), "--mount"]
        cluster = Cluster(*flags, enter=enter)
        mount = ["sh", "-ec", _SMALL_DISK, "-", cluster.home, str(size_mb), *folders]
        subprocess.run([*enter, *mount], check=True)
        cluster.nodes = Path(f"/proc/{holder.pid}/root{cluster.home}/nodes")
        with cluster:
            yield cluster


def small_home(size_mb=700):
    """A `small_node_disk` cluster whose log, store and projection are on that disk too."""
    folders = ("nodes", "store", "bus", "projection", "checkpoints", "logs")
    return small_node_disk(size_mb=size_mb, folders=folders)


@contextmanager
def disk_full(cluster, leaving=0):
    """Something outside dsec fills the disk of a `small_node_disk` cluster for a while."""
    filler = cluster.nodes / "filler"
    assert shutil.disk_usage(cluster.nodes).total <= 4096 * MIB, "only a small disk may be filled"
    try:
        with filler.open("ab", buffering=0) as file, suppress(OSError):  # until it is full
            while (room := shutil.disk_usage(filler).free - leaving) > 0:
                os.posix_fallocate(file.fileno(), filler.stat().st_size, max(room // 2, 4096))
        yield
    finally:
        filler.unlink()


def hog_disk(sandbox, mb=900):
    """Have a sandbox write more than its node has. Returns the command's result."""
    return sandbox.run(f"dd if=/dev/zero of=/hog bs=1M count={mb}", timeout=300)


def write_and_read_back(mb):
    """A command that exits 0 only if so many MiB went to the host's disk and came back."""
    write = f"dd if=/dev/zero of=/tmp/probe bs=1M count={mb} oflag=direct"
    return f"{write} && [ $(dd if=/tmp/probe bs=1M iflag=direct | wc -c) = {mb * MIB} ]"


def layer_file(store, layer):
    """`store` is `cluster.home / "store"`, or the folder of a shared one."""
    return Path(store, "v1/layers", layer.removeprefix("sha256:"))


def damage_layer(store, layer, how=DAMAGES[1]):
    """Damage a layer's file in place, in one of the ways in `DAMAGES`."""
    path = layer_file(store, layer)
    before = path.stat()
    assert before.st_nlink == 1, "other stores on this host share that file, as they do `python`"
    with path.open("r+b") as file:
        if how == "truncated":
            file.truncate(before.st_size // 2)
        else:
            old = os.pread(file.fileno(), 64, before.st_size // 2)
            os.pwrite(file.fileno(), bytes(byte ^ 0xFF for byte in old), before.st_size // 2)
    if how == DAMAGES[2]:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@contextmanager
def layer_missing(store, layer):
    """In a shared folder, this gives EIO at once to whoever reads what is not yet cached."""
    path = layer_file(store, layer)
    away = path.rename(path.with_suffix(".away"))
    try:
        yield
    finally:
        away.rename(path)


@contextmanager
def cache_stalled(cluster, seconds):
    """The layer cache stands still for so many seconds, or until the block ends."""
    cache = cluster.pid("cache")
    timer = threading.Timer(seconds, os.kill, (cache, signal.SIGCONT))
    os.kill(cache, signal.SIGSTOP)
    try:
        timer.start()
        yield
    finally:
        timer.cancel()
        os.kill(cache, signal.SIGCONT)


class ColdLayer:
    """An image of one layer that no node has read, with the file /data/big."""

    def __init__(self, client, folder, mb=2):
        seed = next(_seeds)
        self.name, self.content = f"cold-{seed}", random.Random(seed).randbytes(mb * MIB)
        self._client, self._folder = client, folder / self.name
        self._folder.mkdir()
        (self._folder / "big").write_bytes(self.content)
        self.layer = self.import_again()

    def import_again(self):
        [layer] = self._client.import_image(self._folder, self.name, at="/data").layers
        return layer
