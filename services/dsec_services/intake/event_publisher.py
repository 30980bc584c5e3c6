"""Republishes a project's accepted events, one by one, while it has a subscriber.

The first event of each kind in each short window asks for a reply, which the server bounces if
nobody listens. The window's other events of that kind are then skipped, but only past a number
that a quiet cluster never reaches. A bounce comes too late for the rest of its event's batch, so
while a burst lasts it counts for the next window too. So a new listener can miss events only in a
burst, and only for two windows.
"""

from dataclasses import dataclass

from dsec_events.api import subjects
from dsec_events.model.events import Event
from dsec_services.runtime.service import Incoming, Outputs, Send

WINDOW_SECONDS = 0.25
ALWAYS_SENT = 64
LULL_SECONDS = 0.5
"""A gap this long between windows ends a burst."""


@dataclass(slots=True)
class _Window:
    subject: str
    closes_at: float
    skipping: bool
    sent: int = 1
    bounced: bool = False

    def was_bounced_burst(self, now: float) -> bool:
        return self.bounced and self.sent >= ALWAYS_SENT and now < self.closes_at + LULL_SECONDS


class EventPublisher:
    BOUNCES = "bounces.>"

    def __init__(self) -> None:
        self._windows: dict[tuple[str, type[Event]], _Window] = {}
        self._by_subject: dict[str, _Window] = {}

    def republish(self, event: Event, now: float) -> Outputs:
        project = getattr(event, "project", None)
        if not project:
            return ()
        window = self._windows.get((project, type(event)))
        if window is None or now >= window.closes_at:
            subject = subjects.republished(project, event.kind)
            skipping = window is not None and window.was_bounced_burst(now)
            window = _Window(subject, now + WINDOW_SECONDS, skipping)
            self._windows[project, type(event)] = self._by_subject[subject] = window
            return [Send(subject, event, reply=f"bounces.{subject}")]
        if window.skipping and window.sent >= ALWAYS_SENT:
            return ()
        window.sent += 1
        return [Send(window.subject, event)]

    def bounced(self, bounce: Incoming, now: float) -> Outputs:
        if window := self._by_subject.get(bounce.subject.removeprefix("bounces.")):
            window.bounced = window.skipping = True
        return ()
