"""A project's accepted events, republished one by one while someone listens.

The first event of each kind in each short window asks for a reply, which the server bounces if
nobody listens. The window's other events of that kind are then skipped, but only past a number
that a quiet cluster never reaches. So a new listener can miss events only in a burst, and only
for one window.
"""

from dataclasses import dataclass

from dsec_events import subjects
from dsec_events.events import Event
from dsec_services.service import Incoming, Outputs, Send

WINDOW_SECONDS = 0.25
ALWAYS_SENT = 64


@dataclass(slots=True)
class _Window:
    closes_at: float
    sent: int = 1
    unheard: bool = False


class Feed:
    BOUNCES = "bounces.>"

    def __init__(self) -> None:
        self._windows: dict[str, _Window] = {}

    def republish(self, event: Event, now: float) -> Outputs:
        project = getattr(event, "project", None)
        if not project:
            return
        subject = subjects.republished(project, event.kind)
        window = self._windows.get(subject)
        if window is None or now >= window.closes_at:
            self._windows[subject] = _Window(now + WINDOW_SECONDS)
            yield Send(subject, event, reply=f"bounces.{subject}")
        elif not window.unheard or window.sent < ALWAYS_SENT:
            window.sent += 1
            yield Send(subject, event)

    def bounced(self, bounce: Incoming, now: float) -> Outputs:
        if window := self._windows.get(bounce.subject.removeprefix("bounces.")):
            window.unheard = True
        return ()
