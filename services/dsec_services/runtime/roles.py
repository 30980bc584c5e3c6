"""Routes events and calls to the services that hold their roles. No I/O."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import get_args

from dsec_events.fold.apply import fold
from dsec_events.fold.verdicts import SetAside, Verdict
from dsec_events.log.appender import Writer
from dsec_events.model.errors import Error
from dsec_events.model.events import RULES, AnyEvent, Event, RoleClaimed, RulesAnnounced, TailLost
from dsec_events.model.state import State
from dsec_events.transport.unanswered import log_refusal
from dsec_services.runtime.service import (
    AppendThen,
    Effect,
    Handler,
    Incoming,
    Outputs,
    Send,
    Service,
    as_reply_error,
)

logger = logging.getLogger(__name__)

_REPEAT = SetAside.REPEAT  # a member is slow to look up in its enum


@dataclass(eq=False)
class RoleSlot:
    """A service, and its claim on its role."""

    service: Service
    writer: Writer
    holds_role: bool = False
    claiming: bool = False
    callbacks: dict[int, AppendThen] = field(default_factory=dict)
    """The `AppendThen` outputs that await a verdict, by their events' counters."""


class Roles:
    """Folds the log, calls the services' hooks, and passes their outputs to `emit`."""

    def __init__(
        self,
        state: State,
        services: Iterable[Service],
        emit: Callable[[RoleSlot, Effect], None],
        observe: Callable[[Verdict], None] = lambda _: None,
        remake: Callable[[str], Service] | None = None,
        tail_loss: Callable[[], TailLost | None] = lambda: None,
    ) -> None:
        """With `remake`, a slot that loses its role stands by with a new service.

        `observe` sees every verdict. If `tail_loss` returns an event, that is appended before any
        claim.
        """
        self.slots = [RoleSlot(service, Writer(service.role)) for service in services]
        self._state = state
        self._emit = emit
        self._observe = observe
        self._remake = remake
        self._tail_loss = tail_loss
        self._index_holders()

    def claim(self, log_name: str, now: float, slots: Sequence[RoleSlot] = ()) -> None:
        """Claim these slots' roles, or all. `log_name` is used only if the log is new."""
        slots = slots or self.slots
        if self._state.rules < RULES:
            self.execute(slots[0], [RulesAnnounced(RULES, log_name)], now)
        if tail_loss := self._tail_loss():
            self.execute(slots[0], [tail_loss], now)
        for slot in slots:
            self._claim(slot, now)

    def read(self, batch: Sequence[Event], now: float) -> None:
        """Fold one message of the log. Call `end_batch` once there is none left to read."""
        for event in batch:
            verdict = fold(self._state, event)
            self._observe(verdict)
            if verdict.set_aside is _REPEAT:
                continue
            if type(event) is RoleClaimed:
                self._on_claim(event, verdict, now)
                self._index_holders()
                continue
            if slot := self._holders.get(event.writer):
                pending = slot.callbacks.pop(event.n, None)
                callback = pending.then if pending else slot.service.on_own_verdict
                if outputs := callback(verdict):
                    self.execute(slot, outputs, now)
            for slot in self._listeners[type(event)]:
                if outputs := slot.service.on_event(verdict, now):  # most have no output
                    self.execute(slot, outputs, now)

    def end_batch(self, now: float) -> None:
        for slot in self._holders.values():
            self.execute(slot, slot.service.on_batch_end(now), now)

    def tick(self, now: float) -> None:
        for slot in self._holders.values():
            self.execute(slot, slot.service.tick(now), now)

    def deliver(self, slot: RoleSlot, handler: Handler, incoming: Incoming, now: float) -> None:
        if slot.holds_role:
            try:
                self.execute(slot, handler(incoming, now), now)
            except Exception as error:
                self.refuse(slot, incoming, as_reply_error(error, incoming.subject))

    def refuse(self, slot: RoleSlot, incoming: Incoming, error: Error) -> None:
        if incoming.reply:
            self._emit(slot, incoming.answer(error))
        else:
            log_refusal(incoming.subject, incoming.head, error)

    def execute(self, slot: RoleSlot, outputs: Outputs, now: float) -> None:
        """Stamp the events among `outputs`, and emit all of them."""
        for output in outputs:
            if isinstance(output, Event):
                slot.writer.stamp(output, now)
            elif isinstance(output, AppendThen):
                slot.callbacks[slot.writer.stamp(output.event, now).n] = output
                output = output.event
            elif isinstance(output, Send) and not output.subject:
                _log_if_error(output.message)
            self._emit(slot, output)

    def _index_holders(self) -> None:
        """Find the slots that hold their roles: by writer, and by the events that they want."""
        holders = [slot for slot in self.slots if slot.holds_role]
        self._holders = {slot.writer.name: slot for slot in holders}
        self._listeners = {
            kind: [slot for slot in holders if not issubclass(kind, slot.service.ignores)]
            for kind in get_args(AnyEvent)
        }

    def _claim(self, slot: RoleSlot, now: float) -> None:
        role, slot.claiming = slot.service.role, True
        self.execute(slot, [RoleClaimed(role, replaces=self._state.epoch(role))], now)

    def _on_claim(self, claim: RoleClaimed, verdict: Verdict, now: float) -> None:
        slot = next((each for each in self.slots if each.service.role == claim.role), None)
        if slot is None:
            return
        ours = claim.writer == slot.writer.name
        if ours and slot.holds_role:  # a resent batch made us claim twice
            return
        slot.claiming &= not ours
        if ours and verdict.accepted:
            logger.info("this process holds the role of %s, as %s", claim.role, claim.writer)
            slot.holds_role = True
            self.execute(slot, slot.service.recover(now), now)
        elif ours and not self._remake:  # another claim came between our reading and our writing
            self._claim(slot, now)
        elif verdict.accepted and slot.holds_role:
            logger.warning("%s has taken over the role of %s", claim.writer, claim.role)
            slot.holds_role = False
            self.slots.remove(slot)
            if self._remake:
                self.slots.append(RoleSlot(self._remake(claim.role), Writer(claim.role)))


def _log_if_error(answer: object) -> None:
    if isinstance(answer, Error):
        logger.warning("a call that has no reply subject failed: %s", answer)
