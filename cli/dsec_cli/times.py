"""An option that takes a moment, as a person types it."""

import time
from datetime import UTC, datetime

from dsec_events.errors import InvalidRequest


def parse(option: str, text: str | None) -> datetime | None:
    from dsec_replay.moments import parse_time

    try:
        return None if text is None else datetime.fromtimestamp(parse_time(text, time.time()), UTC)
    except (InvalidRequest, ValueError, OverflowError) as error:
        raise InvalidRequest(f"{option} takes a time: {error}") from None
