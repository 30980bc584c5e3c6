"""Answers `dsec.image.download`: a layer as a tar file, a part at a time.

The tar file is never stored. A download that reads on finds its place kept; any other offset has
the file made again up to there.
"""

import functools
from collections.abc import Iterator

from msgspec import Raw
from msgspec.structs import replace

from dsec_events import wire
from dsec_events.requests import PART_BYTES, Part, ReadLayer
from dsec_layers.store import Store
from dsec_layers.unpack import tar_of_layer
from dsec_services.image.shelf import Shelf
from dsec_services.image.turns import Turns, require_room
from dsec_services.service import Incoming, Outputs, Send, Work, for_caller

MAX_PLACES = 16
KEEP_SECONDS = 60.0
"""How long the place of a download is kept after its last part was asked for."""

_Key = tuple[str, ReadLayer]


class _Tar:
    """Forwards only."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._ahead = bytearray()
        self._offset = 0
        self.asked_at = 0.0

    def part(self, offset: int) -> tuple[bytes, bool]:
        """The part that starts there, and whether another follows."""
        while True:
            passed = min(offset - self._offset, len(self._ahead))
            del self._ahead[:passed]
            self._offset += passed
            if len(self._ahead) > PART_BYTES or (piece := next(self._pieces, None)) is None:
                return bytes(self._ahead[:PART_BYTES]), len(self._ahead) > PART_BYTES
            self._ahead += piece


class Downloads:
    def __init__(self, store: Store, shelf: Shelf) -> None:
        self._store = store
        self._shelf = shelf
        self._turns = Turns()
        self._callers: dict[_Key, set[str]] = {}
        self._places: dict[_Key, _Tar] = {}
        """By the call that would read on, oldest first."""

    def ask(self, call: Incoming, now: float) -> Outputs:
        asked = call.parse(ReadLayer)
        self._shelf.require(call.project, (asked.layer, *asked.below))
        key = (call.project, asked)
        if key in self._callers:  # a copy, sent while the first is being read
            self._callers[key].add(call.reply)
        else:
            require_room(call.project, [project for project, _ in self._callers], "downloads")
            self._callers[key] = {call.reply}
            yield Work(functools.partial(self._read, key, now))

    def tick(self, now: float) -> None:
        self._places = {k: t for k, t in self._places.items() if now - t.asked_at < KEEP_SECONDS}

    async def _read(self, key: _Key, now: float) -> Outputs:
        project, asked = key
        tar = self._places.pop(key, None) or _Tar(
            tar_of_layer(self._store, asked.layer, asked.below)
        )
        tar.asked_at = now
        try:
            data, more = await self._turns.run(project, functools.partial(tar.part, asked.offset))
        except Exception as error:
            reply: object = for_caller(error, f"reading layer {asked.layer}")
        else:
            reply = Raw(wire.encode(Part(more), data))
            if more:
                self._places[project, replace(asked, offset=asked.offset + len(data))] = tar
            if len(self._places) > MAX_PLACES:
                del self._places[next(iter(self._places))]
        return [Send(caller, reply) for caller in self._callers.pop(key)]
