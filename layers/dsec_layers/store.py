"""Immutable blobs in a folder, named by their digests.

    ROOT/v1/blobs/<hex>        the bytes whose SHA-256 is <hex>
    ROOT/v1/manifests/<hex>    the manifest of that blob, if it is a layer
    ROOT/v1/scratch/<host>.*/  work in progress, locked by the process that does it

A file gets its name by one rename, once it is whole and on the disk.
"""

import errno
import fcntl
import hashlib
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dsec_events.errors import InvalidRequest, NotFound, Unavailable

LAYOUT = "v1"

_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


class FolderStore:
    """Any number of threads and processes may share one."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self._blobs = self.root / LAYOUT / "blobs"
        self._manifests = self.root / LAYOUT / "manifests"
        self._scratch = self.root / LAYOUT / "scratch"
        # On a shared mount a lock may be invisible to other hosts, so each sweeps only its own.
        self._scratch_prefix = f"{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}."
        with self.writing():
            for folder in (self._blobs, self._manifests, self._scratch):
                folder.mkdir(parents=True, exist_ok=True)
            self._sweep()

    def put(self, data: bytes) -> str:
        digest = digest_of(data)
        self._publish_bytes(data, self._blobs / _hex(digest))
        return digest

    def put_file(self, path: Path, *, digest: str | None = None) -> str:
        """Move a file into the store. A caller that has just hashed it can pass its `digest`."""
        with self.writing():
            digest = digest or digest_of_file(path)
            target = self._blobs / _hex(digest)
            if not target.exists():  # keep the inode, whose cached pages running sandboxes share
                try:
                    _publish(path, target)
                except OSError as error:
                    if error.errno != errno.EXDEV:
                        raise
                    with self.scratch() as folder:
                        _publish(shutil.copyfile(path, folder / "blob"), target)
            path.unlink(missing_ok=True)
        return digest

    def has(self, digest: str) -> bool:
        return (self._blobs / _hex(digest)).exists()

    def path(self, digest: str) -> Path:
        if not self.has(digest):
            raise NotFound(f"the store in {self.root} has no blob {digest}; import it again")
        return self._blobs / _hex(digest)

    def open(self, digest: str) -> BinaryIO:
        return self.path(digest).open("rb")

    def size(self, digest: str) -> int:
        return self.path(digest).stat().st_size

    def put_manifest(self, layer: str, data: bytes) -> None:
        self._publish_bytes(data, self._manifests / _hex(layer))

    def manifest(self, layer: str) -> bytes:
        try:
            return (self._manifests / _hex(layer)).read_bytes()
        except FileNotFoundError:
            raise NotFound(
                f"the store in {self.root} has no layer {layer}; import it again"
            ) from None

    def remove_layer(self, layer: str) -> None:
        with self.writing():
            for folder in (self._blobs, self._manifests):
                (folder / _hex(layer)).unlink(missing_ok=True)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A private folder on the store's file system, removed afterwards."""
        with ExitStack() as stack:
            # The shared lock keeps a sweep away from a folder that is made but not yet locked.
            with self.writing(), _locked(self._scratch, fcntl.LOCK_SH):
                folder = Path(tempfile.mkdtemp(prefix=self._scratch_prefix, dir=self._scratch))
                stack.enter_context(_locked(folder, fcntl.LOCK_EX))
            stack.callback(shutil.rmtree, folder)
            yield folder

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Report the disk's refusals as the platform's fault."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise Unavailable(
                    f"the disk that holds {self.root} is full; free some space and try again"
                ) from error
            raise Unavailable(f"cannot write to the store in {self.root}: {error}") from error

    def _publish_bytes(self, data: bytes, target: Path) -> None:
        with self.writing(), self.scratch() as folder:
            (folder / "blob").write_bytes(data)
            _publish(folder / "blob", target)

    def _sweep(self) -> None:
        """Remove the scratch folders of dead processes: the kernel has dropped their locks."""
        with _locked(self._scratch, fcntl.LOCK_EX):
            folders = list(self._scratch.glob(f"{self._scratch_prefix}*"))
        for folder in folders:
            in_use_or_gone = suppress(BlockingIOError, FileNotFoundError)
            with in_use_or_gone, _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(folder)


def _hex(digest: str) -> str:
    if match := _DIGEST.fullmatch(digest):
        return match[1]
    raise InvalidRequest(f"{digest[:100]!r} is not a digest: expected sha256: and 64 hex digits")


def _publish(source: Path, target: Path) -> None:
    source.chmod(0o444)
    _sync(source)
    source.rename(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    with _descriptor(path) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    with _descriptor(folder) as descriptor:
        fcntl.flock(descriptor, operation)
        yield


@contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
