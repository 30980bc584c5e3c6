"""Temporary folders, each locked by its process and removed after that process has died."""

import fcntl
import hashlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


class Scratch:
    def __init__(self, root: Path) -> None:
        self._root = root
        # On a shared mount a lock may be invisible to other hosts, so each sweeps only its own.
        self._prefix = f"{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}."
        root.mkdir(parents=True, exist_ok=True)
        self._sweep()

    @contextmanager
    def folder(self) -> Iterator[Path]:
        with ExitStack() as stack:
            # The shared lock keeps a sweep away from a folder that is made but not yet locked.
            with _locked(self._root, fcntl.LOCK_SH):
                folder = Path(tempfile.mkdtemp(prefix=self._prefix, dir=self._root))
                stack.enter_context(_locked(folder, fcntl.LOCK_EX))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)  # a sweep gets what is left
            yield folder

    def _sweep(self) -> None:
        """Remove this host's unlocked folders. The kernel drops the locks of dead processes."""
        with _locked(self._root, fcntl.LOCK_EX):
            folders = list(self._root.glob(f"{self._prefix}*"))
        for folder in folders:
            in_use_or_gone = suppress(BlockingIOError, FileNotFoundError)
            with in_use_or_gone, _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(folder)


@contextmanager
def descriptor_of(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    with descriptor_of(folder) as descriptor:
        fcntl.flock(descriptor, operation)
        yield
