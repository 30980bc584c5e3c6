"""The node's events, kept on disk from when they happen until the log has acknowledged them."""

import asyncio
import logging
import os
import time
from collections import deque
from pathlib import Path
from typing import NoReturn

import msgspec

from dsec_events.bus import Bus
from dsec_events.events import Failed, Lost, NodeJoined, Refused, Started, Stopped
from dsec_events.log import EVENTS, Appender, Writer
from dsec_events.state import node_role

logger = logging.getLogger(__name__)

AnyReport = Started | Refused | Failed | Stopped | Lost


class Entry(msgspec.Struct, frozen=True):
    serial: int
    report: AnyReport


class Outbox:
    """The file is not synced: it has to outlive the agent, and the sandboxes die with the host."""

    def __init__(self, bus: Bus, node: str, path: Path) -> None:
        self.writer = Writer(node_role(node))
        self._node = node
        self._path = path
        self._appender = Appender(bus, EVENTS)
        self._pending: deque[asyncio.Event] = deque()
        self._posted = asyncio.Event()
        self._file = path.open("ab", buffering=0)

    @property
    def empty(self) -> bool:
        return not self._pending

    def left_behind(self) -> list[Entry]:
        """What an earlier agent may not have got into the log. The fold will know the repeats."""
        entries = []
        for line in self._path.read_bytes().splitlines():
            try:
                entries.append(msgspec.json.decode(line, type=Entry))
            except msgspec.DecodeError as error:  # cut short; repeated orders make up for it
                logger.warning("skipping a line of %s: %s", self._path, error)
        return entries

    async def join(self, event: NodeJoined) -> None:
        """Take the node's role, as a new writer."""
        self.writer = Writer(node_role(self._node))
        await self._appender.append(self.writer.stamp(event, time.time())).wait()

    def post(self, entry: Entry) -> None:
        self.writer.stamp(entry.report, time.time())
        try:
            self._file.write(msgspec.json.encode(entry) + b"\n")
        except OSError as error:  # a full disk must not keep the log from hearing of a stop
            logger.warning("could not write to %s: %s", self._path, error)
        self._pending.append(self._appender.append(entry.report))
        self._posted.set()

    async def run(self) -> None:
        with self._file:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._appender.run())
                tasks.create_task(self._trim())

    async def _trim(self) -> NoReturn:
        """Empty the file whenever all of it is acknowledged, which a busy node reaches often."""
        while True:
            await self._posted.wait()
            while self._pending:
                await self._pending[0].wait()
                self._pending.popleft()
            self._posted.clear()
            os.ftruncate(self._file.fileno(), 0)
