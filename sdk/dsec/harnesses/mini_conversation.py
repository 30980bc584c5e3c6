"""Collects the messages of mini-swe-agent's agent.

An agent shows its environment only the commands. But it calls the environment before each of them
and after each turn, so the environment finds it on the call stack.
"""

import inspect
import json
from contextlib import suppress
from typing import Any

import dsec
from dsec.harnesses.messages import BEFORE_STEP_SECONDS, BEFORE_STOP_SECONDS, Messages


class Conversation:
    def __init__(self, sandbox: dsec.Sandbox) -> None:
        self._portal, self._messages = sandbox._portal, Messages(sandbox._inner)
        self._seen: dict[int, object] = {}
        """By identity, as a message has no id. Each is held, so that none takes its identity."""

    def record(self, environment: object, *, after_fault: bool) -> None:
        """Keep the new messages of the agent that is calling `environment`, if any is."""
        new = [each for each in _messages_of_caller(environment) if id(each) not in self._seen]
        for message in new:
            self._seen[id(message)] = message
            plain = json.loads(json.dumps(message, default=repr, skipkeys=True))
            self._messages.add(f"message-{len(self._seen)}", plain)
        if new:
            is_last = new[-1].get("role") == "exit" and not after_fault
            seconds = BEFORE_STOP_SECONDS if is_last else BEFORE_STEP_SECONDS
            with suppress(dsec.Unavailable):  # the client has been closed
                self._portal.wait(self._messages.flush(seconds))


def _messages_of_caller(environment: object) -> list[dict[str, Any]]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            match getattr(frame.f_locals.get("self"), "__dict__", None):
                case {"env": env, "messages": list(messages)} if env is environment:
                    return [each for each in messages if isinstance(each, dict)]
        frame = frame.f_back
    return []
