import itertools
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from dsec_layers.store import FolderStore


@pytest.fixture
def store(tmp_path):
    return FolderStore(tmp_path / "store")


@pytest.fixture
def mount(tmp_path):
    """Mounts a file system in a private namespace, and returns the way into it through /proc."""
    numbers = itertools.count()
    with ExitStack() as holders:

        def mount(*arguments, before=()):
            point = tmp_path / f"mount-{next(numbers)}"
            point.mkdir()
            script = "".join(f"mount {shlex.join(map(str, each))} && " for each in before)
            script += 'mount "$@" && echo mounted && exec cat'
            command = ["unshare", "--mount", "sh", "-c", script, "sh", *arguments, point]
            holder = holders.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            assert holder.stdout.readline() == b"mounted\n"
            return Path(f"/proc/{holder.pid}/root{point}")

        yield mount


@pytest.fixture
def mount_layer(store, mount):
    return lambda digest: mount("-t", "erofs", "-o", "ro", store.path(digest))


@pytest.fixture
def small_store(mount):
    """A store on a disk of 1 MiB."""
    return FolderStore(mount("-t", "tmpfs", "-o", "size=1m", "tmpfs") / "store")
