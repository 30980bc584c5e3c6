"""Savepoints in the log: the record of each on `TRAJECTORIES`, and what the fold keeps of them.

A message of that stream holds either steps or savepoints.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from dsec_events.model.decoding import decode_batch
from dsec_events.model.errors import InvalidRequest, NotFound, Problem
from dsec_events.model.network import Network
from dsec_events.model.spec import Amount, Count, Digest, Time

CHANGES_PER_PART = 1000
NOT_KEPT = "not_kept"
"""The `reason` of the error for a step whose files were not saved."""

VOLUME_CONTENT = b"upper"
"""The folder of a volume's disk that sandboxes see. Its deltas have the whole disk."""

ChangeKind = Literal["added", "modified", "deleted"]
Moment = Literal["start", "end", "stop"]
"""When in its step a savepoint was taken. `stop` is the end of a background process that did not
exit by itself, and that other steps ran beside. That is a server, whose step stands for its start.
"""


class FileChange(Struct, frozen=True, array_like=True, gc=False):
    path: str
    """As `node_calls.escape` writes it."""
    kind: ChangeKind
    size: Count
    service: str | None = None
    volume: str | None = None
    """In a composition, one of these two says whose file it is."""


class SavedFiles(Struct, frozen=True, array_like=True, gc=False):
    """The delta with the state of some files, and the one it follows, as in `Savepoint`."""

    before: Digest | None = None
    delta: Digest | None = None


class SavedMember(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One member's share of a composition's savepoint."""

    sandbox_id: str
    serial: Count
    steps: Count = 0
    """How many it had begun."""
    files: SavedFiles = SavedFiles()
    volumes: dict[str, SavedFiles] = {}
    """The volumes whose deltas are stored with this member's."""
    stored: Count = 0
    """The bytes of all its deltas so far."""
    network: Network | None = None
    completed: bool = False
    """Whether its main process was done for good, so that a copy must not run it again."""
    ports: Count = 0
    """How many its main process listened on, if that has no health check."""
    activity: str | None = None
    """Equal at two savepoints if its main process was idle in between. `None` is unknown."""


class Savepoint(Struct, frozen=True, kw_only=True, tag_field="kind", tag="savepoint"):
    """A sandbox's files after a step. Records may repeat: (`serial`, `number`, `part`) names one.

    A background process has one when it has started, and a second when it has ended.
    A lossless one has only that of its end.
    """

    v: int = 1
    project: str
    sandbox_id: str
    serial: Count
    node: str
    step: Count
    number: Count
    """Counts the sandbox's savepoints in the order of time, which steps that overlap may not be."""
    at: Time
    moment: Moment = "end"
    duration: Amount = 0.0
    """The seconds from the step's reply until the next step could begin."""
    before: Digest | None = None
    delta: Digest | None = None
    """The delta with this state, and `before` the one it follows. `None` is the bare image."""
    size: Count = 0
    """The bytes that it added to the store."""
    network: Network | None = None
    """The sandbox's policy, if a step has replaced it."""
    problem: Problem | None = None
    """Why the files were not kept. The next savepoint that is kept then lists their changes."""
    members: dict[str, SavedMember] = {}
    """In a composition: all of its members at that instant, by service."""
    keys: dict[str, str] = {}
    """With `recover`: the `key_source` of each key from a command's `env`, in the mask's order."""
    changes: tuple[FileChange, ...] = ()
    part: Count = 0
    """A long list of `changes` goes on in further records. Part 0 is logged last."""


class KeptSavepoints(Struct, array_like=True, gc=False):
    """One sandbox's savepoints in the store. Checkpoints store its fields by position."""

    sandbox_id: str
    layers: tuple[str, ...]
    """The image that they lie on."""
    retention: float | None
    """For how long they are kept after `ended_at`."""
    size: int = 0
    """The bytes of the project's quota that they hold."""
    ended_at: float | None = None
    expired_at: float | None = None
    """From then on they hold nothing, and their files only wait to be deleted."""


def no_savepoints(sandbox: str) -> InvalidRequest:
    return InvalidRequest(f"sandbox {sandbox} has no savepoints; create it with `savepoints=True`")


def state_after(sandbox: str, step: int, found: Sequence[Savepoint]) -> Savepoint:
    """Choose among a step's savepoints the one that its number stands for, or raise."""
    if not found:
        raise NotFound(
            f"sandbox {sandbox} has no savepoint of step {step}: there is no such step, or it has "
            "not ended, or the sandbox ended first"
        )
    chosen = next((each for each in found if each.moment == "end"), found[0])
    if (problem := chosen.problem) is not None:
        why = f"the files of sandbox {sandbox} after step {step} were not kept: {problem.message}"
        raise NotFound(why, reason=NOT_KEPT) from problem.exception()
    return chosen


_decoder = msgspec.json.Decoder(Savepoint)


def holds_savepoints(batch: bytes) -> bool:
    return batch.startswith(b'{"kind":"savepoint"')


def decode_savepoints(batch: bytes) -> list[Savepoint]:
    """Decode one message of the stream. Raises `UnreadableLog`."""
    return decode_batch(_decoder, batch, "a savepoint")
