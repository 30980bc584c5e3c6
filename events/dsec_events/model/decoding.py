"""Decodes the log's messages, which have one JSON object a line."""

from collections.abc import Sequence
from typing import Any

import msgspec

from dsec_events.model.errors import Error
from dsec_events.model.events import AnyEvent, Event


class UnreadableLog(Error):
    """The log has data that this release does not know, or was replaced by another log."""

    code = "unreadable_log"


_decoder = msgspec.json.Decoder(AnyEvent)


def decode_events(batch: bytes) -> Sequence[Event]:
    """Decode one message of the log. Raises `UnreadableLog`, as a reader must skip nothing."""
    events, at = decode_batch(_decoder, batch, "an event"), None
    for event in events:  # the state keeps five times for each sandbox, and a burst has few
        if event.at == at:
            event.at = at
        at = event.at
    return events


def decode_batch(decoder: "msgspec.json.Decoder[Any]", batch: bytes, what: str) -> list[Any]:
    """Decode lines of versioned records. `what` names one in an error."""
    advice = "If a newer release of dsec wrote it, upgrade this process."
    try:
        records = decoder.decode_lines(batch)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UnreadableLog(f"{what} in the log cannot be read: {error}. {advice}") from None
    for record in records:
        if record.v != 1:
            kind = f"`{record.kind}`" if isinstance(record, Event) else what
            raise UnreadableLog(f"the log has version {record.v} of {kind}. {advice}")
    return records
