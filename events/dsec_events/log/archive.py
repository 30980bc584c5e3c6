"""A stream's archive in the blob store: its oldest messages, and checkpoints past them.

    <stream>-<log>/<first>-<last>-<hmac>.parquet      the messages from `first` to `last`
    <stream>-<log>/<sequence>-<hash>-<hmac>.gz        a checkpoint, at the message with that hash

Each stream keeps a random key in its settings. `log` and each `hmac` are made with it, so logs can
share a store, damage is found before anything is parsed, and a node, which may write to the store
but cannot see the key, cannot forge a past.

A restore gives the stream one more key, for the messages that it still holds and all later ones.
So what the log went on to archive after the backup is never taken for the restored log's past.
"""

import hashlib
import hmac
import re
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from dsec_events.model.decoding import UnreadableLog
from dsec_events.model.errors import NotFound

_RANGE = re.compile(r"(\d{12,20})-(\d{12,20})-[0-9a-f]{32}\.parquet")
_CHECKPOINT = re.compile(r"(\d{12,20})-([0-9a-f]{16})-[0-9a-f]{32}\.gz")
_RESTORE = "Restore it from a backup of the store."


class Message(Struct, frozen=True, gc=False):
    sequence: int
    subject: str
    microseconds: int
    """Since the Unix epoch, when the server stored it."""
    data: bytes


class Files(Protocol):
    """The archive's part of the blob store. It blocks, and raises `NotFound` or `Unavailable`."""

    @property
    def address(self) -> str: ...

    def list_archived(self, folder: str) -> list[str]: ...

    def read_archived(self, path: str) -> bytes: ...

    def put_archived(self, path: str, data: bytes) -> None: ...

    def remove_archived(self, path: str) -> None: ...


class Archive(NamedTuple):
    files: Files
    decode: Callable[[bytes], Sequence[Message]]
    """Decodes Parquet. It is passed in because few processes need the library for that."""


class KeyEpoch(NamedTuple):
    """The messages from `first` on are archived with this key, until the next epoch begins."""

    first: int
    key: str


def new_key() -> str:
    return secrets.token_hex(16)


def parse_epochs(keys: str) -> list[KeyEpoch]:
    """Parse a stream's keys: the first key, then a space and `FIRST:KEY` for each later epoch."""
    key, *later = keys.split(" ")
    return [
        KeyEpoch(1, key),
        *(KeyEpoch(int(each.split(":")[0]), each.split(":")[1]) for each in later),
    ]


def with_epoch(keys: str, epoch: KeyEpoch) -> str:
    """Add an epoch to `keys`. It replaces those with no purged message, as after most restores."""
    earliest, *later = [*(each for each in parse_epochs(keys) if each.first < epoch.first), epoch]
    return " ".join([earliest.key, *(f"{first}:{key}" for first, key in later)])


class ArchivedRange(NamedTuple):
    """A Parquet file that holds the messages from `first` to `last`."""

    first: int
    last: int
    name: str


class ArchivedCheckpoint(NamedTuple):
    """A checkpoint file, with the sequence and the hash of the last message in it."""

    sequence: int
    hash: str
    name: str

    def is_at(self, message: bytes | None) -> bool:
        return message is not None and _hash(message) == self.hash


class Folder:
    """The archive of one key epoch of a stream. Its methods block."""

    def __init__(self, archive: Archive, stream: str, key: str) -> None:
        self._files, self._decode = archive
        self._stream = stream
        self._key = key.encode()
        self._name = f"{stream.lower()}-{_hash(self._key)}"

    def ranges(self) -> list[ArchivedRange]:
        found = filter(None, map(_RANGE.fullmatch, self._files.list_archived(self._name)))
        return sorted(ArchivedRange(int(each[1]), int(each[2]), each[0]) for each in found)

    def checkpoints(self) -> list[ArchivedCheckpoint]:
        """The checkpoints, newest first."""
        found = filter(None, map(_CHECKPOINT.fullmatch, self._files.list_archived(self._name)))
        return sorted(
            (ArchivedCheckpoint(int(each[1]), each[2], each[0]) for each in found), reverse=True
        )

    def messages_from(self, sequence: int, parts: Sequence[ArchivedRange]) -> Sequence[Message]:
        """The message with this sequence, and the rest of its file."""
        failure = UnreadableLog(
            f"message {sequence:,} of the stream {self._stream} was purged, and the archive "
            f"{self._name} in {self._files.address} has no file with it. {_RESTORE}"
        )
        for part in parts:
            if part.first <= sequence <= part.last:
                try:
                    return self.messages(part)[sequence - part.first :]
                except UnreadableLog as error:
                    failure = error
        raise failure

    def messages(self, part: ArchivedRange) -> Sequence[Message]:
        return self._decode(self.read(part.name))

    def read(self, name: str) -> bytes:
        where = f"the archive's file {self._name}/{name} in {self._files.address}"
        try:
            data = self._files.read_archived(f"{self._name}/{name}")
        except NotFound:
            raise UnreadableLog(f"{where} is missing. {_RESTORE}") from None
        stem, _, rest = name.rpartition("-")
        if not rest.startswith(self._mac(stem, data)):
            raise UnreadableLog(f"{where} is damaged. {_RESTORE}")
        return data

    def put_range(self, first: int, last: int, parquet: bytes) -> ArchivedRange:
        return ArchivedRange(first, last, self._put(f"{first:012}-{last:012}", "parquet", parquet))

    def put_checkpoint(
        self, sequence: int, message: bytes, checkpoint: bytes
    ) -> ArchivedCheckpoint:
        name = self._put(f"{sequence:012}-{_hash(message)}", "gz", checkpoint)
        return ArchivedCheckpoint(sequence, _hash(message), name)

    def remove(self, name: str) -> None:
        self._files.remove_archived(f"{self._name}/{name}")

    def set_aside(self, name: str) -> None:
        """Rename a file so that no reader finds it."""
        path = f"{self._name}/{name}"
        self._files.put_archived(f"{path}.aside", self._files.read_archived(path))
        self.remove(name)

    def _put(self, stem: str, kind: str, data: bytes) -> str:
        name = f"{stem}-{self._mac(stem, data)}.{kind}"
        self._files.put_archived(f"{self._name}/{name}", data)
        return name

    def _mac(self, stem: str, data: bytes) -> str:
        mac = hmac.new(self._key, f"{stem}\n".encode(), "sha256")
        mac.update(data)
        return mac.hexdigest()[:32]


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
