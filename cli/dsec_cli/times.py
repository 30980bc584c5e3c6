"""A moment, as a person types it."""

import re
from datetime import UTC, datetime, timedelta

from dsec_events.errors import InvalidRequest

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_AGO = re.compile(r"([0-9]+(?:\.[0-9]+)?)([smhdw])")


def parse(option: str, text: str | None) -> datetime | None:
    """So long ago, or a time in ISO 8601, which is local unless it names a zone."""
    if text is None:
        return None
    try:
        if ago := _AGO.fullmatch(text.strip()):
            return datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: float(ago[1])})
        return datetime.fromisoformat(text.strip()).astimezone(UTC)
    except (ValueError, OverflowError, OSError):
        raise InvalidRequest(
            f"{option} takes so long ago (90s, 30m, 2h, 7d, 1w), a local time (2026-03-01T09:00) "
            f"or one with a zone (2026-03-01T09:00Z), and got `{text:.100}`"
        ) from None
