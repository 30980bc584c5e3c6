"""Finds the sandboxes that depend on each other: those of a composition or a private network.

A database gets no calls while its client works. So a sandbox counts as idle only while its peers
are, and a call on one wakes the others.
"""

from collections.abc import Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class PeerIndex(Generic[T]):
    """A node's sandboxes, by what they share."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, str], list[T]] = {}

    def add(self, sandbox: T, project: str, shared: Sequence[str]) -> list[list[T]]:
        """Return the sandbox's groups. Each includes it, and stays up to date."""
        groups = [self._groups.setdefault((project, name), []) for name in shared]
        for group in groups:
            group.append(sandbox)
        return groups

    def remove(self, sandbox: T, project: str, shared: Sequence[str]) -> None:
        for name in shared:
            self._groups[project, name].remove(sandbox)
            if not self._groups[project, name]:
                del self._groups[project, name]
