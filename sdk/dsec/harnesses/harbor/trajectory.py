"""Reads an agent's messages from the trajectory files in its log folder, in Harbor's ATIF."""

import asyncio
import hashlib
import logging
from pathlib import Path
from typing import Any

import msgspec

from dsec.harnesses.messages import Messages

MAX_FILE_BYTES = 256 << 20

logger = logging.getLogger(__name__)


class _Document(msgspec.Struct):
    steps: list[dict[str, Any]]


class TrajectoryFiles:
    """Adds each ATIF step to `messages`.

    An agent on the host rewrites its file after each turn. An installed one gets it after its run.
    """

    def __init__(self, folder: Path, messages: Messages) -> None:
        self.messages = messages
        self._folder = folder
        self._reading = asyncio.Lock()
        self._versions: dict[Path, tuple[int, int]] = {}

    async def sync(self) -> None:
        """Read the files that have changed, and send their new messages."""
        async with self._reading:
            for id, step in await asyncio.to_thread(self._read):
                self.messages.add(id, step)
        await self.messages.flush()

    def _read(self) -> list[tuple[str, dict[str, Any]]]:
        steps = []
        continued = sorted(self._folder.glob("trajectory.cont-*.json"), key=_by_number)
        for path in (self._folder / "trajectory.json", *continued):
            try:
                steps += self._read_if_changed(path)
            except FileNotFoundError:
                continue
            except (OSError, ValueError, RecursionError) as error:
                logger.warning(f"The messages of {path} are not in dsec: {error}")
        return [(_id_of(step), step) for step in steps if not step.get("is_copied_context")]

    def _read_if_changed(self, path: Path) -> list[dict[str, Any]]:
        status = path.stat()
        if self._versions.get(path) == (version := (status.st_mtime_ns, status.st_size)):
            return []
        self._versions[path] = version
        if not path.is_file() or status.st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is no file of at most {MAX_FILE_BYTES:,} bytes")
        return msgspec.json.decode(path.read_bytes(), type=_Document).steps


def _by_number(path: Path) -> tuple[int, str]:
    return len(path.name), path.name


def _id_of(step: dict[str, Any]) -> str:
    """Each file, and each step of a task that has several, counts its `step_id` from 1."""
    identity = [step.get(name) for name in ("step_id", "timestamp", "source", "message")]
    return f"message-{hashlib.sha256(msgspec.json.encode(identity)).hexdigest()[:24]}"
