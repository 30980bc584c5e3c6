"""Remembers the keys that a handle's commands had in their `env`, for a recovered sandbox.

Only the lost node had them besides, and the next one needs them to mask and to restore.
"""

from dsec_events.api import node_calls
from dsec_events.masking.keys import is_key

MAX_SOURCES = 1024


class SentKeys:
    def __init__(self) -> None:
        self.by_source: dict[str, str] = {}
        self._by_step: dict[str, set[str]] = {}
        self._saved: set[str] = set()

    def add(self, call: node_calls.Run) -> None:
        """Any command may be the one that a node first has a key from, until one has succeeded."""
        for name, value in call.env.items():
            is_new = value not in self._saved and len(self.by_source) < MAX_SOURCES
            if is_new and is_key(name, value):
                self.by_source[node_calls.key_source(call.id, name)] = value
                self._by_step.setdefault(call.id, set()).add(value)

    def confirm(self, step_id: str) -> None:
        """The command has a result, so a savepoint has the sources of its keys."""
        self._saved.update(self._by_step.pop(step_id, ()))
