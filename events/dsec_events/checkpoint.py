"""A saved fold, so that a reader need not start from the first event.

It is only a cache. It names its format, rules, log and position, and the hash of the message at
that position; if anything is amiss it is ignored, and the reader folds the log from the start.
"""

import gzip
import hashlib
import itertools
import logging
import os
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, astuple

from dsec_events.events import RULES
from dsec_events.log import Record, Stream
from dsec_events.spec import Capacity, Quota
from dsec_events.state import (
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
    share,
)

logger = logging.getLogger(__name__)

FORMAT = 1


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


class _Header(Struct, kw_only=True):
    """The first line. Each line after it is a request; totals and indexes are derived again."""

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
    ended: list[tuple[str, str]]


def save(path: Path, state: State, last: Record) -> None:
    """Save `state`, which must be the fold of the log up to and including `last`."""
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
        roll=state.roll,
        ended=[(request.project, request.id) for request in state.ended],
    )
    requests = (each for project in state.projects.values() for each in project.requests.values())
    encoder = msgspec.json.Encoder()
    partial = path.with_suffix(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with gzip.open(partial, "wb", compresslevel=1) as file:
            file.write(encoder.encode_lines([header]))
            while some := list(itertools.islice(requests, 1000)):
                file.write(encoder.encode_lines(some))
        os.replace(partial, path)
    except OSError as error:
        logger.warning("could not save the checkpoint %s: %s", path, error)
        with suppress(OSError):
            partial.unlink()


async def load(path: Path, stream: Stream) -> tuple[State, int]:
    """The saved state and its sequence, or an empty state and 0."""
    try:
        header, state = read(path)
    except FileNotFoundError:
        return State(), 0
    except (OSError, EOFError, KeyError, ValueError, zlib.error, msgspec.DecodeError) as error:
        logger.warning("ignoring the checkpoint %s: %s", path, error)
        return State(), 0
    message = await stream.message(header.sequence)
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
            roll=header.roll,
            node_credentials=header.node_credentials,
        )
        state.weigh_layers()
        for request in map(msgspec.json.Decoder(Request).decode, file):
            request.spec = share(request.spec)
            request.image = request.image and share(request.image)
            state.insert(request)
    state.ended.extend(state.projects[project].requests[id] for project, id in header.ended)
    return header, state
