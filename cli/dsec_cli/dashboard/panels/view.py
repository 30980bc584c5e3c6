"""What a page asks of a panel."""

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from dsec_events.api.control_calls import Offset
from dsec_events.model.errors import InvalidRequest, NotFound
from dsec_events.model.spec import Id, Name

T = TypeVar("T")

Number = Annotated[int, Meta(ge=1, le=1 << 40)]


class View(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The filters of a panel. Each panel uses only some of them."""

    window: Annotated[int, Meta(ge=60, le=31 * 86400)] = 900
    job: Name | None = None
    node: Name | None = None
    state: Literal["live", "waiting", "paused", "ended", "failed", "graders"] | None = None
    label: str | None = None
    """`NAME=VALUE`, or a name alone."""
    reward: str | None = None
    """A number, a comparison such as `<1`, `none` or `fallback`."""
    by: str = "task"
    """The label that groups a job's rewards."""
    sort: Literal["newest", "reward", "seconds", "cpu_seconds", "peak_memory_mb"] = "newest"
    ascending: bool = False
    page: Number = 1
    skip: Offset = 0
    newest: Offset | None = None
    """The highest serial to list, so that new sandboxes do not shift the pages."""
    id: str | None = None
    other: str | None = None
    """The sandbox that `id` is compared with."""
    serial: Offset | None = None
    """With an `id`, which of the sandboxes that have had it: the latest up to this serial."""
    other_serial: Offset | None = None
    step: Number | None = None
    version: str | None = None
    """Any text. A page changes it to have a panel computed anew."""
    name: str | None = None
    """One of a step's contents, such as `stdout`."""


def given(value: T | None, what: str) -> T:
    if value is None:
        raise InvalidRequest(f"this address names no {what}")
    return value


def sandbox_id(text: str | None) -> str:
    try:
        return str(msgspec.convert(given(text, "sandbox"), Id))
    except msgspec.ValidationError:
        raise NotFound(f"no sandbox has had the id {text:.200}") from None
