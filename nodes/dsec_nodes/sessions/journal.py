"""A sandbox's steps on the node's disk, which is how a step happens at most once.

    FOLDER/<id>.open    a step that may have begun, and whose result the log may not have
    FOLDER/<id>.step    one whose result the log has

A file holds the step as a line of JSON, and later again with its result. The file system is the
index, so a sandbox costs the same memory after any number of steps. Nothing is synced: the journal
has to outlast the agent, but not the kernel, with which the sandbox ends too.
"""

import os
from pathlib import Path

import msgspec

from dsec_events import wire
from dsec_events.errors import Unavailable
from dsec_events.steps import Step

_decode = msgspec.json.Decoder(Step).decode


class Journal:
    __slots__ = ("_folder", "count")

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        self.count = 0

    def recover(self) -> list[Step]:
        """Count the steps that an earlier agent began, and return those that it left open."""
        unsettled = []
        for name in os.listdir(self._folder):
            if name.endswith(".step"):
                self.count += 1
            elif name.endswith(".open") and (step := self._read(name)):
                self.count += 1
                unsettled.append(step)
        return sorted(unsettled, key=lambda step: step.step)

    def find(self, id: str) -> Step | None:
        """The settled step of that id."""
        return self._read(f"{id}.step")

    def write(self, step: Step) -> None:
        """Note a step before it begins, and again once it has a result."""
        path = f"{self._folder}/{step.id}.open"
        try:
            with open(path, "ab", buffering=0) as file:
                line = memoryview(b"\n" + wire.encode(step))  # apart from any torn line before it
                while line:
                    line = line[file.write(line) :]
        except OSError as error:
            raise Unavailable(f"the node cannot note the step in {path}: {error}") from error
        self.count = max(self.count, step.step)

    def settle(self, id: str) -> None:
        os.rename(f"{self._folder}/{id}.open", f"{self._folder}/{id}.step")

    def _read(self, name: str) -> Step | None:
        try:
            with open(f"{self._folder}/{name}", "rb") as file:
                lines = file.read().split(b"\n")
        except FileNotFoundError:
            return None
        for line in reversed(lines):
            try:
                return _decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError):
                continue  # torn by a full disk, so nothing was done on the strength of it
        return None
