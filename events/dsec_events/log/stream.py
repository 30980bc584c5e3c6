"""The two JetStream streams: creating them, following them, and purging what is archived."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AbstractContextManager, aclosing
from datetime import datetime
from typing import Any

import msgspec
from nats.aio.msg import Msg
from tenacity import AsyncRetrying, before_sleep_log, retry_if_exception_type, wait_exponential

from dsec_events.api import subjects, wire
from dsec_events.log import jetstream
from dsec_events.log.archive import Archive, ArchivedRange, Folder, Message, new_key, parse_epochs
from dsec_events.model.decoding import UnreadableLog
from dsec_events.model.errors import Unavailable
from dsec_events.telemetry import metrics
from dsec_events.telemetry.instruments import Readings
from dsec_events.transport.bus import Bus, status_of

logger = logging.getLogger(__name__)

EVENTS = "EVENTS"
TRAJECTORIES = "TRAJECTORIES"
LOSS_NOTICE = "tail-lost.txt"
"""The file in which a reader describes the loss of a stream's end, until `dsec up` has shown it."""

REPLICAS = 3
"""How many copies each stream has, if there are several servers."""
PATIENCE_SECONDS = 5.0

_RESEND_SECONDS = 1.0  # a consumer may be placed on a server that is dead, and then none answers
_NEW_LEADER_SECONDS = 15.0
"""How long a leader may lack a message that has been read, before it counts as lost."""
_PULL_MESSAGES = 500
_PULL = wire.encode(
    {
        "batch": _PULL_MESSAGES,
        "max_bytes": 2 * wire.MAX_MESSAGE_BYTES,
        "expires": 30 * 10**9,
        "idle_heartbeat": 10**9,
    }
)
_TIMEOUT_SECONDS = 3.0  # three missed heartbeats: the consumer or its server is gone
_CAUGHT_UP_MESSAGES = 100


class Record(msgspec.Struct, frozen=True, gc=False):
    """One message of a stream: a batch of lines."""

    sequence: int
    data: bytes
    behind: int
    """How many messages the stream held after this one when it was sent."""
    node: str | None = None
    """The node that appended it, as the server authenticated it. `None` is the control plane."""
    microseconds: int = 0
    """Since the Unix epoch, when the server stored it."""


class StreamInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What a stream holds. The messages before `first` are in the archive."""

    first: int
    last: int
    size: int
    first_at: float
    last_at: float
    keys: str
    """The keys of its archive, in the format of `parse_epochs`."""


def retry_forever() -> AsyncRetrying:
    """A retry policy that repeats a call, with backoff, for as long as it raises `Unavailable`."""
    return AsyncRetrying(
        retry=retry_if_exception_type(Unavailable),
        wait=wait_exponential(multiplier=0.05, max=2),
        before_sleep=before_sleep_log(logger, logging.WARNING),
    )


class Stream:
    """A reader's view of one stream. With an `archive`, it includes the purged messages."""

    def __init__(self, bus: Bus, name: str, archive: Archive | None = None) -> None:
        self.name = name
        self.archive = archive
        self._bus = bus
        self._contact_at = float("-inf")
        self._behind = 0

    @property
    def connected(self) -> bool:
        """Whether `follow` has lately had contact with a server that is in the majority."""
        return self._bus.connected and time.monotonic() - self._contact_at < _TIMEOUT_SECONDS

    @property
    def caught_up(self) -> bool:
        """Whether `follow` is connected, and at or near the stream's end."""
        return self.connected and self._behind < _CAUGHT_UP_MESSAGES

    async def ensure(self) -> None:
        """Make the stream, unless it exists. Waits for the server for as long as it takes."""
        await retry_forever()(self._ensure)

    async def _ensure(self) -> None:
        if await self._api(f"STREAM.INFO.{self.name}", {}) is None:
            config = {
                "name": self.name,
                "subjects": [subjects.stream(self.name), subjects.stream(self.name, "*")],
                "description": new_key(),
                "storage": "file",
                "discard": "new",
                "deny_delete": True,
                "num_replicas": REPLICAS if self._bus.clustered else 1,
            }
            try:
                await self._api(f"STREAM.CREATE.{self.name}", config)
            except Unavailable:  # unless another process has just made it, with a key of its own
                if await self._api(f"STREAM.INFO.{self.name}", {}) is None:
                    raise

    async def end(self) -> int:
        """The sequence of the last message that the stream has acknowledged."""
        return (await self.info()).last

    async def info(self, patience: float = PATIENCE_SECONDS) -> StreamInfo:
        info = await self._api(f"STREAM.INFO.{self.name}", {}, patience)
        # A server that is starting may deny the stream.
        if self._bus.clustered and not (info and _has_leader(info.get("cluster", {}))):
            raise Unavailable(f"the servers have no leader for the stream {self.name} yet")
        if info is None:
            raise UnreadableLog(f"the stream {self.name} is gone from {self._bus.address}")
        state = info["state"]
        return StreamInfo(
            first=state["first_seq"],
            last=state["last_seq"],
            size=state["bytes"],
            first_at=msgspec.convert(state["first_ts"], datetime).timestamp(),
            last_at=msgspec.convert(state["last_ts"], datetime).timestamp(),
            keys=info["config"].get("description", ""),
        )

    async def _info_including(self, sequence: int) -> StreamInfo:
        """Wait for the info to include `sequence`: a new leader answers before it has caught up."""
        give_up = time.monotonic() + (_NEW_LEADER_SECONDS if self._bus.clustered else 0)
        while True:
            info = await self.info()
            if info.last >= sequence or time.monotonic() >= give_up:
                return info
            await asyncio.sleep(0.2)

    async def _takes_appends(self) -> bool:
        """Whether the stream has a leader. A server that is cut off still serves consumers."""
        try:
            await self.info(_TIMEOUT_SECONDS / 3)
        except Unavailable:
            return False
        return True

    def folder(self, info: StreamInfo, sequence: int) -> Folder:
        """The archive folder in which that message is, or will be."""
        if self.archive is None:
            raise UnreadableLog(
                f"messages before {info.first:,} of the stream {self.name} are in the archive, "
                "and this process was given no store to read it from."
            )
        begun = [epoch for epoch in parse_epochs(info.keys) if epoch.first <= sequence]
        return Folder(self.archive, self.name, begun[-1].key)

    async def purge(self, last: int, of: StreamInfo) -> None:
        """Drop the messages up to `last`, unless the stream is no longer the one that had them."""
        assert 0 < last < of.last  # the server takes a sequence of 0 or 1 to mean all
        info = await self.info()
        if info.keys == of.keys and info.first <= last < info.last:
            await self._api(f"STREAM.PURGE.{self.name}", {"seq": last + 1})

    async def end_with_retry(self) -> int:
        return (await self.info_with_retry()).last

    async def info_with_retry(self) -> StreamInfo:
        """`info`, waiting for the server for as long as it takes."""
        info: StreamInfo = await retry_forever()(self.info)
        return info

    def reporting_lag(self, position: Callable[[], int]) -> AbstractContextManager[None]:
        """Report lag as a metric. Each scrape asks for the end, which a stuck reader lacks."""

        async def lag() -> Readings:
            return {(self.name,): max(await self.end() - position(), 0)}

        return metrics.LOG_LAG.reading(lag)

    async def message(self, sequence: int) -> bytes | None:
        """The data of one message, from the stream or its archive. `None` if there is none."""
        found = await self._api(f"STREAM.MSG.GET.{self.name}", {"seq": sequence})
        if found is not None:
            return msgspec.convert(found["message"].get("data", ""), bytes)
        info = await self._info_including(sequence)
        if self._bus.clustered and 0 < info.first <= sequence <= info.last:
            raise Unavailable(f"the new leader of {self.name} did not have message {sequence} yet")
        if not 0 < sequence < info.first:
            return None
        async with aclosing(self._archived(sequence - 1, info)) as records:
            return (await anext(records)).data

    async def message_with_retry(self, sequence: int) -> bytes | None:
        """`message`, waiting for the server for as long as it takes."""
        message: bytes | None = await retry_forever()(self.message, sequence)
        return message

    async def follow(self, after: int) -> AsyncGenerator[Record, None]:
        """Yield every message past `after`, once and in order, through any outage."""
        last: bytes | None = None
        while True:
            source: AsyncGenerator[Record, None] = await retry_forever()(self._open, after, last)
            async with aclosing(source) as records:
                async for record in records:
                    if record.sequence != after + 1:
                        if (await self.info_with_retry()).first > after + 1:  # purged meanwhile
                            break
                        raise UnreadableLog(
                            f"messages {after + 1} to {record.sequence - 1} of the stream "
                            f"{self.name} are missing. Restore the server's store from a backup."
                        )
                    after, last = record.sequence, record.data
                    yield record

    async def _open(self, after: int, last: bytes | None) -> AsyncGenerator[Record, None]:
        """Check that the log still has `last`, and read on from the archive or a new consumer."""
        info = await self._info_including(after)
        if info.last < after or (last is not None and await self.message(after) != last):
            raise UnreadableLog(
                f"the stream {self.name} no longer has message {after} as this process read it: "
                "the server lost data, or it holds another log."
            )
        if info.first > after + 1:
            return self._archived(after, info)
        config = {
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": after + 1,
            "ack_policy": "none",
            "inactive_threshold": 60 * 10**9,
            "mem_storage": True,
            "num_replicas": 1,
        }
        consumer = await self._api(
            f"CONSUMER.CREATE.{self.name}", {"stream_name": self.name, "config": config}
        )
        if consumer is None:
            raise Unavailable(f"the stream {self.name} is not there to be read")
        return self._pull(consumer["name"])

    async def _archived(self, after: int, info: StreamInfo) -> AsyncGenerator[Record, None]:
        """Yield the purged messages past `after` that are in one key epoch. Waits for the store."""
        folder = self.folder(info, after + 1)
        later = (epoch.first for epoch in parse_epochs(info.keys) if epoch.first > after + 1)
        end = next(later, info.first)
        parts: list[ArchivedRange] = await retry_forever()(asyncio.to_thread, folder.ranges)
        while (wanted := end - after - 1) > 0:
            messages: Sequence[Message] = await retry_forever()(
                asyncio.to_thread, folder.messages_from, after + 1, parts
            )
            for message in messages[:wanted]:
                after, node = message.sequence, subjects.author_of(message.subject)
                self._behind = info.last - after
                yield Record(after, message.data, self._behind, node, message.microseconds)
                await asyncio.sleep(0)  # nothing else here lets the process's other tasks run

    async def _pull(self, consumer: str) -> AsyncGenerator[Record, None]:
        """Yield a consumer's messages until one goes missing, or the consumer does."""
        arrived: asyncio.Queue[Msg] = asyncio.Queue()  # holds one pull at most
        inbox = self._bus.nats.new_inbox()
        subscription = await self._bus.subscribe(inbox, arrived.put)
        next_batch = f"CONSUMER.MSG.NEXT.{self.name}.{consumer}"
        delivered = awaited = 0
        try:
            while True:
                if awaited == 0:
                    awaited = _PULL_MESSAGES
                    await jetstream.send(self._bus, next_batch, _PULL, inbox)
                try:
                    message = await _next(arrived)
                except TimeoutError:
                    return
                status = status_of(message)
                if status == "409" and "Batch Completed" in str(message.headers):
                    continue  # of a pull whose messages we have counted; the next is under way
                if status not in (None, "100", "408") and "MaxBytes" not in str(message.headers):
                    return
                if status is None or not self._bus.clustered or await self._takes_appends():
                    self._contact_at = time.monotonic()
                if status is None:
                    sequence, delivery, nanoseconds, self._behind = _position(message)
                    delivered, awaited = delivered + 1, awaited - 1
                    if delivery != delivered:
                        return
                    node = subjects.author_of(message.subject)
                    yield Record(sequence, message.data, self._behind, node, nanoseconds // 1000)
                elif status != "100":  # not a heartbeat: this pull has run out of time or bytes
                    awaited = 0
                elif int((message.headers or {}).get("Nats-Last-Consumer", 0)) > delivered:
                    return
        finally:
            if not self._bus.nats.is_closed:
                await subscription.unsubscribe()
                await jetstream.send(self._bus, f"CONSUMER.DELETE.{self.name}.{consumer}")

    async def _api(
        self, subject: str, request: object, patience: float = PATIENCE_SECONDS
    ) -> dict[str, Any] | None:
        """Call the JetStream API. `None` stands for its 404."""
        try:
            return await jetstream.request(
                self._bus, subject, request, patience=patience, resend=_RESEND_SECONDS
            )
        except jetstream.Missing:
            return None


def _has_leader(group: dict[str, Any]) -> bool:
    """Whether a leader has contact with a replica. One that is cut off claims to lead for 10 s."""
    return bool(group.get("leader")) and any(
        replica["active"] < _TIMEOUT_SECONDS * 10**9 and (replica["active"] or replica["current"])
        for replica in group.get("replicas", ())
    )


async def _next(arrived: asyncio.Queue[Msg]) -> Msg:
    if not arrived.empty():  # a timer costs more than the rest of a message's handling
        return arrived.get_nowait()
    async with asyncio.timeout(_TIMEOUT_SECONDS):
        return await arrived.get()


def _position(message: Msg) -> tuple[int, int, int, int]:
    """The stream sequence, delivery count, time and backlog, from `$JS.ACK.….<s>.<d>.<time>.<b>`.

    The long form of that subject has a domain and an account in front, and may end in a token.
    """
    tokens = message.reply.split(".")
    sequence, delivery, at, behind = tokens[5:9] if len(tokens) == 9 else tokens[7:11]
    return int(sequence), int(delivery), int(at), int(behind)
