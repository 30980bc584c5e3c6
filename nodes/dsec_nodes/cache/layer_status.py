"""The status file, by which the cache tells the agent where layers are and which ones failed.

The cache replaces the file whole, and keeps it locked. While the agent's open copy is still locked,
the cache is alive and nothing has changed, so one system call tells both. It is a POSIX lock, which
a dying process loses before the kernel can fail its readers.
"""

import os
import time
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from dsec_events.model.errors import Error

MAX_FAULTS = 4096
"""How many layers' last faults are remembered."""


class Fault(msgspec.Struct, frozen=True):
    at: float
    cause: str
    reason: str | None = None


class LayerStatus(msgspec.Struct, kw_only=True):
    """The content of `bulletin.json`."""

    version: Literal[1] = 1
    mount: str
    """The mount point, unique to a FUSE connection, which may outlive many cache processes."""
    faults: dict[str, Fault] = {}
    stalls: dict[str, str] = {}
    """The layers whose readers are waiting for a failing store, each with the error."""


def read_last(path: Path) -> LayerStatus | None:
    """Read the status, whether or not its writer is alive.

    The writer must not call this while it holds the lock, because any close would drop that.
    """
    try:
        return msgspec.json.decode(path.read_bytes(), type=LayerStatus)
    except (FileNotFoundError, msgspec.DecodeError):  # a power cut may leave it empty
        return None


class StatusNotWritten(Exception):
    """Ends the cache, as it is not an `OSError`. An unreported fault would be worse."""


class StatusWriter:
    """The cache's side, which rewrites the file at each change."""

    def __init__(self, path: Path, mount: Path) -> None:
        self._path = path
        earlier = read_last(path)  # whose faults the agent may not have seen yet
        self._status = LayerStatus(mount=str(mount), faults=earlier.faults if earlier else {})
        self._file = self._publish()

    def stalled(self, layer: str, cause: str | None) -> None:
        if cause is None:
            del self._status.stalls[layer]
        elif layer in self._status.stalls:
            return
        else:
            self._status.stalls[layer] = cause
        self._republish()

    def failed(self, layer: str, error: Error) -> None:
        faults = self._status.faults
        faults.pop(layer, None)
        faults[layer] = Fault(time.time(), str(error), error.reason)
        if len(faults) > MAX_FAULTS:
            del faults[next(iter(faults))]
        self._republish()

    def close(self) -> None:
        self._file.close()

    def _republish(self) -> None:
        if not self._file.closed:  # after `close`, the cache must stay reported as gone
            with self._file:
                self._file = self._publish()

    def _publish(self) -> BinaryIO:
        draft = self._path.with_suffix(".draft")
        try:
            file = draft.open("wb")
            os.lockf(file.fileno(), os.F_LOCK, 0)
            file.write(msgspec.json.encode(self._status))
            file.flush()
            draft.replace(self._path)
        except OSError as error:
            raise StatusNotWritten(f"cannot write {self._path}: {error}") from error
        return file


class StatusReader:
    """The agent's side. It must not be in the writer's process."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._latest: tuple[BinaryIO, LayerStatus] | None = None

    def current(self) -> LayerStatus | None:
        """Return the latest status, or None if no cache is running."""
        while not (self._latest and _is_locked(self._latest[0])):
            self.close()
            try:
                file = self._path.open("rb", buffering=0)
            except FileNotFoundError:
                return None
            if _is_locked(file):
                self._latest = file, msgspec.json.decode(file.readall(), type=LayerStatus)
                continue
            with file:
                if os.fstat(file.fileno()).st_nlink:  # else it was replaced this instant
                    return None
        return self._latest[1]

    def close(self) -> None:
        if self._latest:
            self._latest[0].close()
            self._latest = None


def _is_locked(file: BinaryIO) -> bool:
    try:
        os.lockf(file.fileno(), os.F_TEST, 0)
    except (PermissionError, BlockingIOError):
        return True
    return False
