"""Keeps a harness's messages as notes of the agent's sandbox. A failure costs a run only those."""

import asyncio
import logging
import os
from collections import deque
from functools import partial

import msgspec

import dsec
from dsec_events.api.notes import MAX_NOTE_BYTES
from dsec_events.masking.keys import keys_of
from dsec_events.masking.masks import Mask
from dsec_events.masking.notes import map_strings, mask_note

BEFORE_STEP_SECONDS = 2.0
"""How long a step waits for the notes before it. If the node is away, the step has to find that."""
BEFORE_STOP_SECONDS = 60.0

_SHORTEST_CUT = 1024

logger = logging.getLogger(__name__)


class Messages:
    """Sends each message once, in the order in which they were added."""

    def __init__(self, sandbox: dsec.AsyncSandbox) -> None:
        self._sandbox = sandbox
        self._added: set[str] = set()
        self._unsent = deque[tuple[str, object]]()
        self._sending: asyncio.Task[None] | None = None
        self._mask = Mask(keys_of(os.environ))  # such as the model's key, which no sandbox has

    def __contains__(self, id: str) -> bool:
        return id in self._added

    def add(self, id: str, message: object) -> None:
        if id not in self._added:
            self._added.add(id)
            self._unsent.append((id, message))

    async def flush(self, seconds: float = BEFORE_STEP_SECONDS) -> None:
        """Send what has been added, and wait for that for up to `seconds`."""
        if self._unsent and (self._sending is None or self._sending.done()):
            self._sending = asyncio.create_task(self._send())
        if self._sending is not None and not self._sending.done():
            await asyncio.wait([self._sending], timeout=seconds)

    async def close(self, *, after_fault: bool) -> None:
        try:
            await self.flush(BEFORE_STEP_SECONDS if after_fault else BEFORE_STOP_SECONDS)
        finally:
            if self._sending is not None and self._sending.cancel():
                logger.warning(f"The last messages of {self._sandbox.id} are not in dsec")

    async def _send(self) -> None:
        while self._unsent:
            id, message = self._unsent.popleft()
            try:
                await self._sandbox.note(fit(mask_note(self._mask, message)), id=id)
            except (dsec.Error, UnicodeError, RecursionError) as error:
                logger.warning(f"The message {id} of {self._sandbox.id} is not in dsec: {error}")


def fit(message: object) -> object:
    """Cut the longest strings of a message, such as images, until it fits in a note."""
    longest, fitted = MAX_NOTE_BYTES, message
    while len(msgspec.json.encode(fitted)) > MAX_NOTE_BYTES and longest > _SHORTEST_CUT:
        longest //= 2
        fitted = map_strings(message, partial(_cut, longest))
    return fitted


def _cut(longest: int, text: str) -> str:
    if len(text) <= longest:
        return text
    return f"{text[:longest]}[dsec cut {len(text) - longest} characters]"
