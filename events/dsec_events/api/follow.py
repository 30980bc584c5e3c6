"""The call that follows one job's events and steps, and the positions that it resumes from."""

import re
from typing import Annotated, NamedTuple, Self

from msgspec import Meta, Struct

from dsec_events.api.control_calls import Call, RecordedEvent
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.spec import Name
from dsec_events.model.steps import Step

MAX_UPDATES = 2000
NOW = "now"
WAIT_SECONDS = 4.0

_POSITION = re.compile(r"{0}\.{0}-{0}\.{0}\.{0}".format("([0-9]{1,16})"))


class Cursor(NamedTuple):
    """How far a follower has read each of the log's two streams."""

    event: tuple[int, int] = (0, 0)
    """A message of `EVENTS`, and an event's index in it."""
    step: tuple[int, int, int] = (0, 0, 0)
    """A message of `TRAJECTORIES`, and the serial and number of a step that ended in it."""

    @classmethod
    def parse(cls, position: str) -> Self:
        if (found := _POSITION.fullmatch(position)) is None:
            raise InvalidRequest(
                f"{position[:100]!r} is no position. Give an update's `position`, or `now`."
            )
        sequence, index, settled, serial, step = map(int, found.groups())
        return cls((sequence, index), (settled, serial, step))

    def __str__(self) -> str:
        return "{}.{}-{}.{}.{}".format(*self.event, *self.step)


class FollowJob(Call, frozen=True, kw_only=True):
    """`dsec.query.follow`: answered with `JobUpdates`, once there are any or `wait` has passed."""

    job: Name
    after: str | None = None
    """A `position`, or `now`. The default is the job's beginning."""
    wait: Annotated[float, Meta(ge=0, le=30)] = WAIT_SECONDS
    limit: Annotated[int, Meta(ge=1, le=MAX_UPDATES)] = 100
    workers: bool = True
    """Whether rollout workers are included. For a job's credential, they never are."""


class JobUpdate(Struct, frozen=True, kw_only=True):
    """One thing that happened in a job: an accepted `event`, or a `step` that has ended."""

    position: str
    """Give it as `after` to continue with the next update."""
    sandbox_id: str
    """For an event about a whole group, the group's id."""
    event: RecordedEvent | None = None
    step: Step | None = None


class JobUpdates(Struct, frozen=True, kw_only=True):
    updates: list[JobUpdate]
    position: str
    """The `after` of the next call."""
    more: bool
    """Whether the log already has further updates."""
