"""Shows a composition's volume to a `Tracker`, as an overlay with no layers."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from dsec_layers.upper import Ids, Overlay
from dsec_nodes.backend import VolumeSource


@dataclass(frozen=True, slots=True)
class VolumeFiles:
    """The volume's whole disk, so that the owner and mode of what sandboxes mount are saved too."""

    volume: VolumeSource
    threads: Callable[[], list[str]]
    """Those of all workloads that could map its files."""

    @contextmanager
    def overlay(self) -> Iterator[Overlay]:
        with self.volume.folder() as content:
            yield Overlay(content.parent, (), Ids())

    @contextmanager
    def root(self) -> Iterator[int]:
        with self.volume.folder() as content:
            root = os.open(content.parent, os.O_PATH | os.O_DIRECTORY)
        try:
            yield root
        finally:
            os.close(root)

    def frozen(self, check: Callable[[], None]) -> AbstractContextManager[None]:
        """Does nothing: its composition freezes the members."""
        return nullcontext()
