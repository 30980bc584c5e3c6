"""Keeps calls out of a composition's member while that composition has a guest."""

import time
from dataclasses import dataclass

from dsec_events.api.compositions import has_guest


@dataclass(slots=True, eq=False)
class GuestGate:
    guest: str | None = None
    _frozen_at: float | None = None
    _frozen_seconds: float = 0.0

    def check(self, sandbox: str) -> None:
        if self.guest is not None:
            raise has_guest(f"sandbox {sandbox}", self.guest)

    def set_commands_frozen(self, are_frozen: bool) -> None:
        self._frozen_seconds = self.frozen_seconds()
        self._frozen_at = time.monotonic() if are_frozen else None

    def frozen_seconds(self) -> float:
        """How long its commands have been frozen while the init's clock ran on."""
        since = self._frozen_at
        return self._frozen_seconds + (0.0 if since is None else time.monotonic() - since)
