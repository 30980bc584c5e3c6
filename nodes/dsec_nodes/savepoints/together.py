"""Saves the files of several trackers as of one instant. All of them advance, or none does."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

from dsec_events.api.node_calls import escape
from dsec_events.masking.masks import Mask
from dsec_events.model.savepoints import VOLUME_CONTENT, FileChange, SavedFiles
from dsec_layers.savepoints.tree import joined
from dsec_nodes.savepoints.tracker import Taken, Tracker, Work


class Part(NamedTuple):
    """A member's own files or, with a `volume`, those of one that it stores."""

    service: str
    volume: str | None
    tracker: Tracker
    shells: Mapping[str, str]
    mask: Mask | None

    def is_unchanged(self) -> bool:
        return self.tracker.is_unchanged(self.shells, self.mask)


class SavedPart(NamedTuple):
    part: Part
    files: SavedFiles
    taken: Taken

    def changes(self, hide: Callable[[str], str]) -> Iterator[FileChange]:
        volume = self.part.volume
        for path, kind, size in self.taken.changes:
            if volume is None:
                shown, service = path, self.part.service
            else:
                shown, service = path[1:] if path[0] == VOLUME_CONTENT else (), None
            if shown:
                text = escape(hide(os.fsdecode(joined(shown))))
                yield FileChange(text, kind, size, service, volume)


def save_together(
    parts: Sequence[Part], works: Mapping[str, Work], frozen: AbstractContextManager[None]
) -> list[SavedPart]:
    """Read what has changed while all is `frozen`, and store it afterwards. It blocks."""
    with ExitStack() as drafts:
        read = []
        with frozen:
            for part in (each for each in parts if not each.is_unchanged()):
                draft = drafts.enter_context(part.tracker.draft())
                read.append((part, draft, part.tracker.read(draft, part.mask, works[part.service])))
        stored = [
            (part, *part.tracker.store(draft, tree, part.shells, part.mask, works[part.service]))
            for part, draft, tree in read
        ]
    saved = []
    for part, state, taken in stored:
        saved.append(SavedPart(part, SavedFiles(part.tracker.state.delta, state.delta), taken))
        part.tracker.advance(state)
    return saved
