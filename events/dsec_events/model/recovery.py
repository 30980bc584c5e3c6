"""Recovery: a sandbox with `recover` goes on from its last savepoint after its node is lost.

1. `Recovering` sends the sandbox back to placement, with its quota, its id and its serial.
2. Its new node appends a `Takeover` to `TRAJECTORIES`. No later record of another node counts.
3. That node reads the sandbox's steps and savepoints, so it knows every id that has been used.
4. It restores the last savepoint, in a `Recover` step, and only then serves the sandbox.

This is safe because a node logs each step before it runs it, and each savepoint before it gives the
result. After either, it asks placement whether it still holds the sandbox. Placement answers only
once it has read all that the log had by then. So a yes proves that the record came before any
takeover, which follows an event that would have made it a no.
"""

import msgspec
from msgspec import Struct

from dsec_events.model.decoding import decode_batch
from dsec_events.model.spec import Count, Usage

MAX_RECOVERIES = 3
"""A sandbox that loses one more node is lost, as it may be what brings them down."""


class Recovery(Struct, array_like=True, gc=False):
    """What the fold keeps of a sandbox's recoveries. Checkpoints store its fields by position."""

    nodes: tuple[str | None, ...]
    """The node of each attempt. It is `None` for those before the first that started."""
    count: int = 0
    deadline: float | None = None
    """While it is being recovered: when it must run again by."""
    used: Usage = Usage()
    """What it used on the nodes that it lost. Each node counts from zero."""


class Takeover(Struct, frozen=True, kw_only=True, tag_field="kind", tag="takeover"):
    """From here on in the stream, only this node's records of the sandbox count."""

    v: int = 1
    project: str
    sandbox_id: str
    serial: Count
    node: str
    attempt: Count


_decoder = msgspec.json.Decoder(Takeover)


def holds_takeovers(batch: bytes) -> bool:
    return batch.startswith(b'{"kind":"takeover"')


def decode_takeovers(batch: bytes) -> list[Takeover]:
    """Decode one message of the stream. Raises `UnreadableLog`."""
    return decode_batch(_decoder, batch, "a takeover")
