"""Collects a sample's messages from its transcript, whichever solver or agent has them."""

import hashlib
from collections.abc import Sequence

from inspect_ai.event import Event, ModelEvent, SpanBeginEvent
from inspect_ai.log._samples import ActiveSample
from inspect_ai.model import ChatMessage

from dsec.harnesses.messages import Messages


class Conversation:
    """Adds all that the model is sent and answers to `messages`, until the scorers begin."""

    def __init__(self, sample: ActiveSample, messages: Messages) -> None:
        self._sample, self._messages = sample, messages
        self._seen: set[tuple[int, bytes]] = set()
        self._has_ended = False
        sample.transcript._subscribe(self._on_event)  # no public hook comes before the next tool

    def end(self) -> None:
        """Add the messages that no call of the model has had, such as a last tool's result."""
        if not self._has_ended and (state := self._sample.live_state):
            self._add(state.messages)
        self._has_ended = True

    def _on_event(self, event: Event) -> None:
        if isinstance(event, SpanBeginEvent) and event.type == "scorers":
            self.end()
        elif isinstance(event, ModelEvent) and not self._has_ended:
            is_answered = not event.pending and event.output.choices and not event.error
            self._add([*event.input, event.output.message] if is_answered else event.input)

    def _add(self, conversation: Sequence[ChatMessage]) -> None:
        """Inspect makes some messages anew for each call, so those are known by place and text."""
        for place, message in enumerate(conversation):
            if message.id and message.id in self._messages:
                continue
            digest = hashlib.sha256(message.model_dump_json(exclude={"id"}).encode()).digest()
            if (place, digest) not in self._seen:
                self._seen.add((place, digest))
                id = message.id or f"message-{place}-{digest.hex()[:16]}"
                self._messages.add(id, message.model_dump(mode="json", exclude_none=True))
