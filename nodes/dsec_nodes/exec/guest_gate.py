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

    def is_held_by(self, guest: str | None) -> bool:
        return guest is not None and guest == self.guest

    def set_frozen(self, since: float | None) -> None:
        """Note since when its commands are frozen, by the monotonic clock, or that they run."""
        self._frozen_seconds, self._frozen_at = self.frozen_seconds(), since

    def frozen_seconds(self) -> float:
        """How long its commands have been frozen while the init's clock ran on."""
        since = self._frozen_at
        return self._frozen_seconds + (0.0 if since is None else time.monotonic() - since)
