"""A saved copy of the state, so that a reader need not fold the log from its first event.

It is only a cache. It names its format, rules, log and position, and the hash of the message at
that position; if anything is amiss it is ignored, and the reader folds the log from the start.
"""

import asyncio
import gzip
import hashlib
import logging
import math
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, astuple

from dsec_events.fold import bookkeeping
from dsec_events.log.stream import Record, Stream, StreamInfo
from dsec_events.model.decoding import UnreadableLog
from dsec_events.model.errors import Error
from dsec_events.model.events import RULES
from dsec_events.model.interning import intern
from dsec_events.model.savepoints import KeptSavepoints
from dsec_events.model.spec import Capacity, Image, Quota, Spec
from dsec_events.model.state import (
    Credential,
    Layer,
    Lease,
    Node,
    NodeCredential,
    Project,
    Request,
    Role,
    State,
    Tag,
)
from dsec_events.model.volumes import OwnVolumes, Volume

logger = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT = 1
MIN_INTERVAL_BYTES = 8 << 20
BYTES_PER_SANDBOX = 100
BYTES_PER_REQUEST = 400
"""The next checkpoint is due after this much of the log for each of them that the last one held.

So a restart folds about as long as it loads, and saving takes a few percent of the CPU.
"""
_MESSAGE_BYTES = 500  # fetching a message costs as much as folding this many bytes
_LINE_SANDBOXES = 1000


class _Project(Struct):
    """The fields of a `Project` that are not derived."""

    quota: Quota
    images: dict[str, Tag]
    layers: dict[str, Layer]
    keys: dict[str, str]
    cpu_seconds: float
    memory_mb_seconds: float
    above: tuple[str, ...]
    children: dict[str, str]
    credentials: dict[str, Credential]
    leases: dict[str, Lease]
    removed: bool
    id_hashes: dict[int, dict[int, bytearray]] = {}
    late_rewards: dict[str, tuple[float, float]] = {}
    volumes: dict[str, Volume] = {}
    own_volumes: dict[str, OwnVolumes] = {}
    savepoints: dict[int, KeptSavepoints] = {}


class _Position(Struct):
    """The one field of the header that `sequence_of` needs."""

    sequence: int


class _Header(Struct, kw_only=True):
    """The first line. Each later one is a `_Line`. Totals and indexes are rebuilt on load."""

    format: int
    rules: int
    log: str | None
    sequence: int
    message_sha256: str
    serial: int
    roles: dict[str, Role]
    nodes: dict[str, tuple[Capacity, bool, float, float | None, bool, float | None, bool, bool]]
    node_credentials: dict[str, NodeCredential]
    projects: dict[str, _Project]
    roll: int
    """`State.auth_version`."""
    ended: list[tuple[str, str]]
    restarting: set[str] = set()
    serial_at_loss: int = 0
    volumes_to_delete: dict[str, set[str]] = {}


class _Request(Request):
    """A request that refers to its spec and image by index, as many requests share them."""

    spec: int  # type: ignore[assignment]
    image: int = 0  # type: ignore[assignment]


class _Line(Struct):
    specs: list[Spec]
    images: list[Image | None]
    requests: list[_Request]


class Schedule:
    """Decides when to save a checkpoint, so that restart time does not grow with the log."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.restart()

    @property
    def due(self) -> bool:
        return self._bytes_left <= 0

    def note(self, record: Record) -> None:
        self._bytes_left -= len(record.data) + _MESSAGE_BYTES

    def restart(self) -> None:
        projects = self._state.projects.values()
        held_bytes = sum(
            BYTES_PER_SANDBOX * len(project.sandboxes) + BYTES_PER_REQUEST * len(project.requests)
            for project in projects
        )
        periods = (buckets for project in projects for buckets in project.id_hashes.values())
        hash_bytes = sum(sum(map(len, buckets.values())) for buckets in periods)
        self._bytes_left = max(MIN_INTERVAL_BYTES, held_bytes + hash_bytes)


def save(path: Path, state: State, last: Record) -> bool:
    """Save `state`, the fold of the log up to and including `last`, and say if that worked."""
    header = _Header(
        format=FORMAT,
        rules=state.rules,
        log=state.log,
        sequence=last.sequence,
        message_sha256=hashlib.sha256(last.data).hexdigest(),
        serial=state.serial,
        roles=state.roles,
        nodes={
            name: astuple(node)[:-2]  # the last two are derived
            for name, node in state.nodes.items()
        },
        node_credentials=state.node_credentials,
        projects={
            name: _Project(*(getattr(project, field) for field in _Project.__struct_fields__))
            for name, project in state.projects.items()
        },
        roll=state.auth_version,
        ended=[
            (request.project, request.id)
            for ended in (state.ended, *(each.ended for each in state.projects.values()))
            for request in ended.requests
        ],
        restarting=state.restarting,
        serial_at_loss=state.serial_at_loss,
        volumes_to_delete=state.volumes_to_delete,
    )
    encoder = msgspec.json.Encoder()
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for stale in path.parent.glob(f"{path.name}.*.partial"):  # left by killed writers
            stale.unlink(missing_ok=True)
        with gzip.open(partial, "wb", compresslevel=1) as file:
            file.write(encoder.encode_lines([header]))
            for requests in _in_lines(state):
                file.write(encoder.encode_lines([_pack(requests)]))
        os.replace(partial, path)
    except OSError as error:
        logger.warning("could not save the checkpoint %s: %s", path, error)
        with suppress(OSError):
            partial.unlink()
        return False
    return True


async def resume(path: Path, stream: Stream, up_to: float = math.inf) -> tuple[State, int]:
    """Load the local checkpoint, or the archive's if ours predates what the stream still holds.

    A checkpoint whose sequence is over `up_to` is not used.
    """
    info = await stream.info_with_retry()
    ours = sequence_of(path)
    usable = ours <= up_to
    if usable and ours >= info.first and (loaded := await load(path, stream))[1]:
        return loaded
    if info.first > 1 and await _fetch(path, stream, info, up_to):
        return await load(path, stream)
    return await load(path, stream) if usable and ours < info.first else (State(), 0)


async def _fetch(path: Path, stream: Stream, info: StreamInfo, up_to: float) -> bool:
    """Replace the file with the archive's newest intact checkpoint of this log, if it has one."""
    try:
        folder = stream.folder(info, info.first - 1)
        for saved in await asyncio.to_thread(folder.checkpoints):
            if saved.sequence <= up_to and saved.is_at(await stream.message(saved.sequence)):
                try:
                    data = await asyncio.to_thread(folder.read, saved.name)
                except UnreadableLog as error:
                    logger.warning("ignoring a checkpoint: %s", error)
                    continue
                path.parent.mkdir(parents=True, exist_ok=True)
                await asyncio.to_thread(path.write_bytes, data)
                logger.info("took the store's checkpoint at message %d", saved.sequence)
                return True
    except (Error, OSError) as error:
        logger.warning("cannot take a checkpoint from the store: %s", error)
    return False


def sequence_of(source: Path | BinaryIO) -> int:
    """The sequence in a checkpoint's header, or 0 if it cannot be read."""
    try:
        with gzip.open(source, "rb") as file:
            return msgspec.json.decode(file.readline(), type=_Position).sequence
    except (OSError, EOFError, ValueError, zlib.error, msgspec.DecodeError):
        return 0


async def load(path: Path, stream: Stream) -> tuple[State, int]:
    """The saved state and its sequence, or an empty state and 0."""
    try:
        header, state = read(path)
    except FileNotFoundError:
        return State(), 0
    except (OSError, EOFError, LookupError, ValueError, zlib.error, msgspec.DecodeError) as error:
        logger.warning("ignoring the checkpoint %s: %s", path, error)
        return State(), 0
    message = await stream.message_with_retry(header.sequence)
    if message is None or hashlib.sha256(message).hexdigest() != header.message_sha256:
        logger.warning("ignoring the checkpoint %s: it is of another log", path)
        return State(), 0
    return state, header.sequence


def read(path: Path) -> tuple[_Header, State]:
    with gzip.open(path, "rb") as file:
        header = msgspec.json.decode(file.readline(), type=_Header)
        if header.format != FORMAT or header.rules > RULES:
            raise ValueError(f"it has format {header.format} and rules {header.rules}")
        state = State(
            log=header.log,
            rules=header.rules,
            serial=header.serial,
            roles=header.roles,
            writers={role.writer: role for role in header.roles.values()},
            nodes={name: Node(*saved) for name, saved in header.nodes.items()},
            projects={name: Project(**asdict(saved)) for name, saved in header.projects.items()},
            auth_version=header.roll,
            node_credentials=header.node_credentials,
            restarting=header.restarting,
            serial_at_loss=header.serial_at_loss,
            volumes_to_delete=header.volumes_to_delete,
        )
        bookkeeping.recompute_storage(state)
        for line in map(msgspec.json.Decoder(_Line).decode, file):
            for request in _unpack(line):
                bookkeeping.insert(state, request)
    for project, id in header.ended:
        bookkeeping.retire(state, state.projects[project].requests[id])
    return header, state


def _in_lines(state: State) -> Iterator[list[Request]]:
    """Split the requests into lists of about `_LINE_SANDBOXES` sandboxes."""
    requests: list[Request] = []
    sandboxes = 0
    for project in state.projects.values():
        for request in project.requests.values():
            requests.append(request)
            sandboxes += len(request.sandboxes)
            if sandboxes >= _LINE_SANDBOXES:
                yield requests
                requests, sandboxes = [], 0
    yield requests


def _pack(requests: list[Request]) -> _Line:
    specs, spec_at = _distinct(each.spec for each in requests)
    images, image_at = _distinct(each.image for each in requests)
    packed = [_Request(*astuple(each)) for each in requests]
    for each in packed:
        each.spec, each.image = spec_at[id(each.spec)], image_at[id(each.image)]
    return _Line(specs, images, packed)


def _distinct(values: Iterable[T]) -> tuple[list[T], dict[int, int]]:
    """The distinct objects, and the index of each by its `id`."""
    by_id = {id(value): value for value in values}
    return list(by_id.values()), {key: index for index, key in enumerate(by_id)}


def _unpack(line: _Line) -> Iterator[Request]:
    """Rebuild a line's requests. Without interning, the state would take 50% more memory."""
    specs = [intern(spec) for spec in line.specs]
    images = [image and intern(image) for image in line.images]
    times: dict[float | None, Any] = {}
    share = times.setdefault
    for packed in line.requests:
        request = Request(*astuple(packed))
        request.requested_at = share(request.requested_at, request.requested_at)
        request.resolved_at = share(request.resolved_at, request.resolved_at)
        request.admitted_at = share(request.admitted_at, request.admitted_at)
        request.spec, request.image = specs[packed.spec], images[packed.image]
        request.project = sys.intern(request.project)
        for sandbox in request.sandboxes:
            sandbox.project, sandbox.request = request.project, request.id
            sandbox.node = sandbox.node and sys.intern(sandbox.node)
            sandbox.placed_at = share(sandbox.placed_at, sandbox.placed_at)
            sandbox.started_at = share(sandbox.started_at, sandbox.started_at)
            if request.count is None:
                sandbox.id = request.id
        yield request
