"""Keeps the node's reports on disk from when they happen until the log has acknowledged them."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

import msgspec

from dsec_events.log.appender import Appender, Writer
from dsec_events.log.stream import EVENTS
from dsec_events.model.events import (
    Event,
    Failed,
    Lost,
    MainChanged,
    MainFailed,
    NetworkJoined,
    NetworkLeft,
    NodeJoined,
    Paused,
    Recovering,
    Refused,
    Resumed,
    Started,
    Stopped,
)
from dsec_events.model.state import node_role
from dsec_events.transport.bus import Bus

logger = logging.getLogger(__name__)

LastReport = Refused | Failed | MainFailed | Stopped | Lost | Recovering
"""What ends an attempt."""
AnyReport = Started | Paused | Resumed | MainChanged | NetworkJoined | NetworkLeft | LastReport

TRIM_LINES = 1000
"""How many acknowledged lines the file may gather while the node is too busy to empty it."""

_encoder = msgspec.json.Encoder()


class Entry(msgspec.Struct, frozen=True):
    serial: int
    report: AnyReport


class Outbox:
    """The file is not synced: it only has to outlive the agent, as sandboxes die with the host."""

    def __init__(self, bus: Bus, node: str, path: Path) -> None:
        self.writer = Writer(node_role(node))
        self.posted = 0
        """How many reports this agent has made."""
        self._node = node
        self._path = path
        self._appender = Appender(bus, EVENTS, node)
        self._pending: deque[tuple[Entry, asyncio.Event]] = deque()
        self._serials: Counter[int] = Counter()
        self._has_pending = asyncio.Event()
        self._file = path.open("ab", buffering=0)

    def __contains__(self, serial: int) -> bool:
        """Whether a report on this sandbox is still on its way."""
        return serial in self._serials

    def read_unsent(self) -> list[Entry]:
        """The reports that an earlier agent may not have logged. The fold ignores duplicates."""
        entries = []
        for line in self._path.read_bytes().splitlines():
            try:
                entries.append(msgspec.json.decode(line, type=Entry))
            except msgspec.DecodeError as error:  # truncated; assignments are repeated
                logger.warning("skipping a line of %s: %s", self._path, error)
        return entries

    async def join(self, event: NodeJoined) -> None:
        """Take the node's role, as a new writer."""
        self.writer = Writer(node_role(self._node))
        await self._appender.append(self.writer.stamp(event, time.time())).wait()

    def post(self, entry: Entry) -> None:
        """Save a report to the file and start appending it to the log."""
        self.writer.stamp(entry.report, time.time())
        self._write([entry])
        self._pending.append((entry, self._appender.append(entry.report)))
        self._serials[entry.serial] += 1
        self.posted += 1
        self._has_pending.set()

    async def append(self, events: Iterable[Event]) -> None:
        """Append events and wait for the log. They skip the file, as no decision needs them."""
        now = time.time()
        for batch in [self._appender.append(self.writer.stamp(event, now)) for event in events]:
            await batch.wait()

    async def run(self) -> None:
        with self._file:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._appender.run())
                tasks.create_task(self._trim())

    async def _trim(self) -> NoReturn:
        """Drop acknowledged lines. Repeated assignments make up for a crash midway."""
        while True:
            await self._has_pending.wait()
            acknowledged = 0
            while self._pending and acknowledged < max(TRIM_LINES, len(self._pending)):
                await self._pending[0][1].wait()
                serial = self._pending.popleft()[0].serial
                self._serials[serial] -= 1
                if not self._serials[serial]:
                    del self._serials[serial]
                acknowledged += 1
            self._file.truncate(0)
            if self._pending:
                self._write([entry for entry, _ in self._pending])
            else:
                self._has_pending.clear()

    def _write(self, entries: list[Entry]) -> None:
        try:
            self._file.write(_encoder.encode_lines(entries))
        except OSError as error:  # a full disk must not keep the log from recording a stop
            logger.warning("could not write to %s: %s", self._path, error)
