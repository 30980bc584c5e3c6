"""The state of a sandbox, a node or the cluster, at any past moment."""

import math
import time
from datetime import datetime, timedelta

from dsec import AsyncClient
from dsec_events import subjects
from dsec_events.errors import InvalidRequest
from dsec_events.past import PastState, ReadState
from dsec_replay.clients import connection_of, either
from dsec_replay.moments import parse_position, parse_time

When = str | datetime | timedelta | float | tuple[int, int]
"""Text as `dsec state --at` takes it, a time (local, if it has no zone), so long ago, seconds
since the Unix epoch, or a position: (sequence, index)."""


@either
async def state(
    client: AsyncClient,
    id: str | None = None,
    *,
    node: str | None = None,
    at: When | None = None,
    limit: int = 100,
) -> PastState:
    """How the sandbox `id`, the `node` or, with neither, the cluster stood `at` that moment.

    It lists `limit` sandboxes at most, and counts them all.
    """
    position = parse_position(at) if isinstance(at, str) else at
    try:
        if isinstance(position, tuple):
            sequence, index = position
            call = ReadState(id=id, node=node, sequence=sequence, index=index, limit=limit)
        else:
            call = ReadState(id=id, node=node, at=_seconds(at), limit=limit)
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
    return await connection_of(client).call(subjects.STATE, call, PastState, resend=5)


def _seconds(at: When | None) -> float | None:
    match at:
        case None:
            return None
        case str():
            return parse_time(at, time.time())
        case datetime():
            return at.timestamp()
        case timedelta():
            return time.time() - at.total_seconds()
        case int() | float() if math.isfinite(at):
            return at
    raise InvalidRequest(f"`at` takes a time or a position, and got {at!r:.100}")
