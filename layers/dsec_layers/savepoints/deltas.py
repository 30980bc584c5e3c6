"""The stored form of savepoints. Each one that changed something is a file, called a *delta*:

    chunks      those that no earlier delta of the sandbox has, each compressed with zlib
    index       an `Index` in MessagePack, compressed with zlib
    trailer     the index's size, the format's version, and MAGIC

A delta is named by its SHA-256. Its patch is against the delta before it, except that every 16th
goes back 16 deltas, every 256th goes back 256, and so on. So any of 4,096 savepoints is at most 45
patches away from the image, and a change is listed about three times.
"""

import hashlib
import os
import struct
import zlib
from collections import ChainMap, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Self

import msgspec
from msgspec import Struct

from dsec_events.masking.keys import placeholder
from dsec_events.masking.masks import MIN_MASKED_BYTES, NO_MASK, Mask
from dsec_events.model.errors import NotFound
from dsec_layers.manifest import Corrupt
from dsec_layers.savepoints.chunks import CHUNK_BYTES
from dsec_layers.savepoints.tree import EMPTY, Entry, joined, map_text, patch_between, patched, walk
from dsec_layers.store import Store

VERSION = 1
MAGIC = b"dsec-savepoint\0\0"
SKIP = 16
MAX_INDEX_BYTES = 256 << 20
MAX_CACHED_STATES = 48
MAX_CACHED_NAMES = 100_000
"""The most `own_names` of the cached states, without the last one and its bases."""

_TRAILER = struct.Struct("<QI16s")
_ITSELF = ""
_SAMPLE_BYTES = 4096


class Location(Struct, frozen=True, array_like=True, gc=False):
    """Where a chunk is stored."""

    delta: str
    """Empty for the delta whose index this is in."""
    offset: int
    size: int


class MaskedSecret(Struct, frozen=True, array_like=True, gc=False):
    """One of a `Mask`'s places, without its value."""

    name: str
    origin: int
    size: int


def secrets_of(mask: Mask | None) -> tuple[MaskedSecret, ...]:
    return tuple(
        MaskedSecret(name, origin, len(value))
        for name, value, origin in (mask.places if mask else ())
        if len(value) >= MIN_MASKED_BYTES
    )


class Index(Struct, frozen=True):
    number: int
    """Counts the sandbox's deltas, from 1."""
    base: str | None
    """The delta that `patch` applies to. `None` is the bare image."""
    patch: Entry
    locations: dict[bytes, Location]
    """Those of all chunks that `patch` names, by digest."""
    shells: dict[str, str]
    is_masked: bool
    """Whether a name, a link or an attribute in `patch` has the placeholder of a secret."""
    secrets: tuple[MaskedSecret, ...] = ()
    """All that was looked for, found or not."""


@dataclass(frozen=True, slots=True)
class State:
    """A sandbox at one savepoint. The defaults are its state at the start."""

    delta: str | None = None
    number: int = 0
    tree: Entry = field(default_factory=lambda: EMPTY)
    shells: Mapping[str, str] = field(default_factory=dict)
    """For each persistent shell, a script that gives a new shell its state."""
    base: "State | None" = None
    is_masked: bool = False
    """Whether the stored tree has the placeholder of a secret outside of files' data."""
    secrets: tuple[MaskedSecret, ...] = ()
    own_names: int = 0
    """The names in the folders that it does not share with `base`: a measure of its memory."""

    def require_secrets(self, mask: Mask | None) -> None:
        """Raise unless `mask` can put back every secret in the files' data and in the shells."""
        mask = mask or NO_MASK
        lacking = [path for path, entry in walk(self.tree) if not mask.can_unmask(entry.masked)]
        places = [repr(mask.text(os.fsdecode(joined(path)))[:300]) for path in lacking[:1]]
        gone = {each.name for each in self.secrets} - {name for name, _, _ in mask.places}
        shells = "\0".join(self.shells.values())
        places += ("a shell" for name in gone if placeholder(name) in shells)
        if places:
            raise NotFound(f"{places[0]} held a key from a command's `env`, whose value is gone")

    def base_of_next(self) -> "State":
        number, distance, state = self.number + 1, 1, self
        while number % (distance * SKIP) == 0:
            distance *= SKIP
        while state.base and state.number > number - distance:
            state = state.base
        return state


class Deltas:
    """Reads the deltas of one sandbox, and remembers where the chunks that they name are.

    It also keeps the states used last. One that is loaded on top of those shares their trees, so
    that a rewind reads and compares only what lies between.
    """

    def __init__(self, store: Store, serial: int) -> None:
        self.store, self.serial = store, serial
        self.locations: dict[bytes, Location] = {}
        self._states: OrderedDict[str | None, State] = OrderedDict()

    def load(self, delta: str | None, mask: Mask | None = None) -> State:
        """Merge the deltas that lead to this one. With `mask`, names get their secrets back."""
        chain: list[tuple[str, Index]] = []
        while delta is not None and delta not in self._states:
            chain.append((delta, index := self._index(delta)))
            delta = index.base
        state = self._states.get(delta) or State()
        for delta, index in reversed(chain):
            self.remember(delta, index.locations)
            tree, patch, is_masked = state.tree, index.patch, state.is_masked or index.is_masked
            if mask and index.is_masked:
                patch = map_text(patch, partial(_as_text, mask.unmask_exact_text))
            elif index.is_masked and not state.is_masked:  # saved before there was a secret
                tree = map_text(tree, partial(_as_text, NO_MASK.exact_text))
            tree = patched(tree, patch)
            own = _own_names(tree, patch)
            state = State(
                delta, index.number, tree, index.shells, state, is_masked, index.secrets, own
            )
            self.cache(state)
        return state

    def cache(self, state: State) -> None:
        """Keep a state whose delta is stored, and keep its bases for longer."""
        if state.delta is None or state.is_masked:  # then its tree depends on who loads it
            return
        self._states[state.delta] = state
        others = len(self._states)
        each: State | None = state
        while each and each.delta in self._states:
            self._states.move_to_end(each.delta)
            each, others = each.base, others - 1
        names = sum(other.own_names for other in islice(self._states.values(), others))
        while len(self._states) > MAX_CACHED_STATES or names > MAX_CACHED_NAMES:
            names -= self._states.popitem(last=False)[1].own_names

    def remember(self, delta: str, locations: Mapping[bytes, Location]) -> None:
        for digest, at in locations.items():
            self.locations[digest] = at if at.delta else Location(delta, at.offset, at.size)

    def keep_only_chunks_of(self, tree: Entry) -> None:
        """Forget all other chunks, to free memory. They are stored again if they come back."""
        self.locations = {digest: self.locations[digest] for digest in _digests_in(tree)}
        self._states.clear()

    def chunk(self, digest: bytes) -> bytes:
        at = self.locations[digest]
        with self._opened(at.delta) as file:
            return _read_chunk(file, at, digest)

    @contextmanager
    def _opened(self, delta: str) -> Iterator[int]:
        file = self.store.open_delta(self.serial, delta)
        try:
            yield file
        finally:
            os.close(file)

    def _index(self, delta: str) -> Index:
        with self._opened(delta) as file:
            end = max(os.fstat(file).st_size - _TRAILER.size, 0)
            trailer = os.pread(file, _TRAILER.size, end).rjust(_TRAILER.size, b"\0")
            size, version, magic = _TRAILER.unpack(trailer)
            if magic != MAGIC or size > end:
                raise _damaged(delta)
            if version != VERSION:
                raise Corrupt(
                    f"the savepoint {delta} has version {version}, and this dsec reads only "
                    f"version {VERSION}; upgrade it"
                )
            data = _inflate(os.pread(file, size, end - size), MAX_INDEX_BYTES, delta)
        try:
            return _decode_index(data)
        except (msgspec.DecodeError, RecursionError):
            raise _damaged(delta) from None


class Draft:
    """A delta that is being written. Until `store`, it leaves no trace in `deltas`."""

    def __init__(self, deltas: Deltas, path: Path, file: BinaryIO) -> None:
        self._deltas, self._path, self._file = deltas, path, file
        self._own: dict[bytes, Location] = {}
        self._locations = ChainMap(self._own, deltas.locations)
        self._hash = hashlib.sha256()
        self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            self._path.unlink(missing_ok=True)

    @classmethod
    def begin(cls, deltas: Deltas, folder: Path) -> Self:
        path = folder / os.urandom(8).hex()  # an outage of the store may have left an earlier one
        return cls(deltas, path, path.open("x+b"))

    def keep(self, chunk: bytes) -> bytes:
        """Add a chunk, unless it is stored already, and return its digest."""
        if (digest := hashlib.sha256(chunk).digest()) not in self._locations:
            data = _deflate(chunk)
            self._own[digest] = Location(_ITSELF, self.size, len(data))
            self._write(data)
        return digest

    def chunk(self, digest: bytes) -> bytes:
        if digest not in self._own:
            return self._deltas.chunk(digest)
        self._file.flush()
        return _read_chunk(self._file.fileno(), self._own[digest], digest)

    def finish(
        self, previous: State, tree: Entry, shells: Mapping[str, str], mask: Mask | None
    ) -> State:
        """Write the index, and return the state that follows `previous` once this is stored."""
        base, number = previous.base_of_next(), previous.number + 1
        plain = patch_between(base.tree, tree)
        patch = map_text(plain, partial(_as_text, mask.exact_text)) if mask else plain
        locations = {digest: self._locations[digest] for digest in _digests_in(patch)}
        secrets = secrets_of(mask)
        index = Index(number, base.delta, patch, locations, dict(shells), patch != plain, secrets)
        data = zlib.compress(msgspec.msgpack.encode(index), 1)
        self._write(data + _TRAILER.pack(len(data), VERSION, MAGIC))
        self._file.flush()
        is_masked = base.is_masked or index.is_masked
        own = _own_names(tree, plain)
        return State(self._digest(), number, tree, shells, base, is_masked, secrets, own)

    def store(self) -> None:
        self._deltas.store.put_delta(self._deltas.serial, self._digest(), self._path)
        self._deltas.remember(self._digest(), self._own)

    def _digest(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"

    def _write(self, data: bytes) -> None:
        self._hash.update(data)
        self.size += self._file.write(data)


_decode_index = msgspec.msgpack.Decoder(Index).decode


def _digests_in(tree: Entry) -> list[bytes]:
    digests, pending = list[bytes](), [tree]
    while pending:
        entry = pending.pop()
        pending += entry.entries.values()
        if entry.chunks:
            digests += (digest for _, digest in entry.chunks)
    return digests


def _own_names(tree: Entry, patch: Entry) -> int:
    names = len(tree.entries)
    for name, inner in patch.entries.items():
        if inner.entries:
            names += _own_names(tree.entries[name], inner)
    return names


def _as_text(change: Callable[[str], str], data: bytes) -> bytes:
    return change(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _deflate(chunk: bytes) -> bytes:
    """Compress a chunk, unless a sample shows that this would only take time."""
    sample = chunk[:_SAMPLE_BYTES]
    is_dense = len(chunk) > 4 * len(sample) and len(zlib.compress(sample, 1)) > 0.9 * len(sample)
    return zlib.compress(chunk, 0 if is_dense else 1)


def _inflate(data: bytes, limit: int, delta: str) -> bytes:
    stream = zlib.decompressobj()
    try:
        plain = stream.decompress(data, limit + 1)
    except zlib.error:
        raise _damaged(delta) from None
    if not stream.eof:
        raise _damaged(delta)
    return plain


def _read_chunk(file: int, at: Location, digest: bytes) -> bytes:
    chunk = _inflate(os.pread(file, at.size, at.offset), CHUNK_BYTES, at.delta)
    if hashlib.sha256(chunk).digest() != digest:
        raise _damaged(at.delta)
    return chunk


def _damaged(delta: str) -> Corrupt:
    return Corrupt(f"the savepoint {delta} is damaged in the store; restore it from a backup")
