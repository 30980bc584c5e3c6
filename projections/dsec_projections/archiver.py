"""Moves each stream's oldest messages to the archive, a file at a time: write, verify, purge.

It keeps no state and takes no lock. Where a file ends depends on the messages alone, so a second
archiver, or this one after a crash, produces the same file. A file is cut only once a message
follows it, so a stream always keeps its last one, the position of readers that are caught up.
"""

import asyncio
import io
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import NoReturn

import duckdb

from dsec_events.api import subjects
from dsec_events.log.archive import ArchivedRange, Folder, Message
from dsec_events.log.checkpoint import sequence_of
from dsec_events.log.stream import EVENTS, Stream, StreamInfo
from dsec_events.model.decoding import UnreadableLog
from dsec_events.model.errors import Error, NotFound, Unavailable
from dsec_events.transport.backpressure import Backpressure
from dsec_events.transport.bus import Bus
from dsec_projections import archivefile

logger = logging.getLogger(__name__)

FILE_BYTES = 16 << 20
FILE_SECONDS = 24 * 3600
"""A file ends when it reaches `FILE_BYTES`, or at the end of a period of this length."""
ROUND_SECONDS = 5.0
RETRY_SECONDS = 30.0
KEPT_CHECKPOINTS = 2
_OVERHEAD_BYTES = 30  # of a message, as the server counts

Checkpoint = Callable[[], Awaitable[bytes]]
"""Gives a checkpoint of the log as it is now."""


@dataclass(frozen=True)
class Retention:
    """How much of a stream is kept on the bus before it is archived."""

    keep_seconds: float
    keep_bytes: int

    @property
    def file_bytes(self) -> int:
        return min(FILE_BYTES, self.keep_bytes // 4)

    def period(self, seconds: float) -> int:
        return int(seconds // min(FILE_SECONDS, self.keep_seconds / 4))

    def is_due(self, info: StreamInfo, now: float, *, under_pressure: bool) -> bool:
        """Whether the stream's oldest file is complete and should be archived now."""
        period = self.period(info.first_at)
        complete = info.size > self.file_bytes or period < self.period(info.last_at)
        old = period < self.period(now - self.keep_seconds)
        wanted = old or under_pressure or info.size > self.keep_bytes
        return info.first < info.last and complete and wanted


class Archiver:
    def __init__(self, stream: Stream, retention: Retention, checkpoint: Checkpoint) -> None:
        self._stream = stream
        self._retention = retention
        self._checkpoint = checkpoint

    async def run(self, bus: Bus) -> NoReturn:
        """Archive periodically. Under backpressure, every complete file is due."""
        backpressure = Backpressure()
        await bus.subscribe(subjects.BACKPRESSURE, backpressure.receive)
        while True:
            await asyncio.sleep(min(ROUND_SECONDS, self._retention.keep_seconds / 2))
            try:
                await self.archive(under_pressure=backpressure.shortage is not None)
            except (Error, OSError, duckdb.Error) as error:
                logger.warning("could not archive %s: %s", self._stream.name, error)
                await asyncio.sleep(min(RETRY_SECONDS, self._retention.keep_seconds))

    async def archive(self, *, under_pressure: bool = False) -> None:
        """Archive and purge what is due."""
        parts: list[ArchivedRange] | None = None
        checkpointed = 0
        while self._retention.is_due(
            info := await self._stream.info(), time.time(), under_pressure=under_pressure
        ):
            if not (messages := await self._next_file(info)):
                return
            folder, last = self._stream.folder(info, info.first), messages[-1].sequence
            if parts is None:
                parts = await asyncio.to_thread(folder.ranges)
            await asyncio.to_thread(_store_file, folder, parts, messages)
            if self._stream.name == EVENTS and checkpointed <= last:
                checkpointed = await self._ensure_checkpoint(folder, last)
            await self._stream.purge(last, info)
            logger.info("archived %s from message %d to %d", self._stream.name, info.first, last)

    async def _next_file(self, info: StreamInfo) -> list[Message]:
        """The messages of the stream's oldest file, or none if that is not complete yet."""
        messages: list[Message] = []
        size = 0
        async with aclosing(self._stream.follow(info.first - 1)) as records:
            async for record in records:
                period = self._retention.period(record.microseconds / 1e6)
                if not messages:
                    first_period = period
                elif size >= self._retention.file_bytes or period > first_period:
                    return messages
                if record.sequence >= info.last:
                    break
                subject = subjects.stream(self._stream.name, record.node)
                messages.append(Message(record.sequence, subject, record.microseconds, record.data))
                size += len(record.data) + len(subject) + _OVERHEAD_BYTES
        return []

    async def _ensure_checkpoint(self, folder: Folder, last: int) -> int:
        """Make sure the store has an intact checkpoint past message `last`.

        Returns its sequence.
        """
        for saved in await asyncio.to_thread(folder.checkpoints):
            if saved.sequence > last and saved.is_at(await self._stream.message(saved.sequence)):
                with suppress(UnreadableLog):
                    await asyncio.to_thread(folder.read, saved.name)
                    return saved.sequence
        checkpoint = await self._checkpoint()
        sequence = sequence_of(io.BytesIO(checkpoint))
        if sequence <= last or (message := await self._stream.message(sequence)) is None:
            raise Unavailable(f"the projector could not save a checkpoint past message {last:,}")
        await asyncio.to_thread(_store_checkpoint, folder, sequence, message, checkpoint)
        return sequence


def _store_file(folder: Folder, parts: Sequence[ArchivedRange], messages: list[Message]) -> None:
    """Make sure that an archive file has exactly these messages, by reading it back."""
    first, last = messages[0].sequence, messages[-1].sequence
    is_stored = False
    for part in parts:
        if part.first <= last and part.last >= first:
            if _matches(folder, part, messages):
                # A longer file does not count: its other messages may get it set aside later.
                is_stored |= (part.first, part.last) == (first, last)
                continue
            logger.warning(
                "setting %s aside in the archive: it is damaged, or of messages that the log has "
                "lost since",
                part.name,
            )
            with suppress(NotFound):  # another archiver has done it
                folder.set_aside(part.name)
    if not is_stored:
        part = folder.put_range(first, last, archivefile.encode(messages))
        if folder.messages(part) != messages:
            folder.remove(part.name)
            raise Unavailable(f"{part.name} did not read back as the messages that went into it")


def _matches(folder: Folder, part: ArchivedRange, messages: list[Message]) -> bool:
    ours = {each.sequence: each for each in messages}
    try:
        data = folder.read(part.name)
    except UnreadableLog:
        return False
    return all(ours.get(each.sequence, each) == each for each in archivefile.decode(data))


def _store_checkpoint(folder: Folder, sequence: int, message: bytes, checkpoint: bytes) -> None:
    folder.read(folder.put_checkpoint(sequence, message, checkpoint).name)
    earlier = [each for each in folder.checkpoints() if each.sequence < sequence]
    for saved in earlier[KEPT_CHECKPOINTS - 1 :]:
        folder.remove(saved.name)
