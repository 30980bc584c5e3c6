"""Reads an export file, which is untrusted. It is a zip file with these members:

    manifest.json       the format's name and version, and each layer's digest with its tar's
    history.json        the sandbox's events and steps
    results.json        since version 2: its lineage, its rewards and its steps' changes
    files.json          with savepoints: the diffs that a replay compares, by step
    blobs/<hex>         a payload whose SHA-256 is <hex>
    layers/<hex>.tar    that layer as an OCI changeset, never as bytes that a kernel would mount

Nothing is extracted, so no name in it ever becomes a path.
"""

import hashlib
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypedDict, get_args

import msgspec
from msgspec.structs import replace

from dsec_events.api.control_calls import History, RecordedEvent
from dsec_events.api.node_calls import CHUNK_BYTES
from dsec_events.api.savepoint_calls import FileDiff
from dsec_events.model.errors import InvalidRequest, NotFound
from dsec_events.model.events import AnyEvent
from dsec_events.model.spec import Digest

FORMAT = "dsec-export"
VERSION = 2
MANIFEST, HISTORY, RESULTS = "manifest.json", "history.json", "results.json"
FILES = "files.json"
MAX_MANIFEST_BYTES = 1 << 20
MAX_HISTORY_BYTES = 1 << 30

_LAST_TIME = 1 << 35
_KINDS = {kind.__struct_config__.tag: kind for kind in get_args(AnyEvent)}

# What zipfile and msgspec raise for bytes that make no sense.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    msgspec.DecodeError,
    ValueError,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
)


class _Versioned(msgspec.Struct):
    format: str
    version: int


class Manifest(_Versioned):
    layers: dict[Digest, Digest]


class Change(TypedDict):
    step: int
    path: str
    kind: str
    size: int


class Results(msgspec.Struct):
    """The lists are as in a job's export, but each change and step's reward has its `step`."""

    lineage: list[dict[str, Any]]
    rewards: list[dict[str, Any]]
    changes: list[Change] = []
    step_rewards: list[dict[str, Any]] = []


def blob_member(blob: str) -> str:
    return f"blobs/{blob.removeprefix('sha256:')}"


def layer_member(layer: str) -> str:
    return f"layers/{layer.removeprefix('sha256:')}.tar"


def _checked(history: History) -> History:
    """Validate a history, and give each event all its fields, so that readers can rely on them."""
    times = [each.at for each in history.events] + [each.started_at for each in history.steps]
    times += [each.result.duration for each in history.steps if each.result]
    if not all(abs(each) <= _LAST_TIME for each in times):
        raise ValueError("it has a time that no calendar has")
    if unknown := {each.v for each in history.steps} - {1}:
        raise ValueError(f"it has version {min(unknown)} of a step, which takes a newer dsec")
    return replace(history, events=[_complete(each) for each in history.events])


def _complete(event: RecordedEvent) -> RecordedEvent:
    if (kind := _KINDS.get(event.kind)) is None:  # a newer release's: shown, and not interpreted
        return event
    whole = msgspec.json.encode(msgspec.convert(event.data, kind))
    return replace(event, data=event.data | msgspec.json.decode(whole))


class ExportFile:
    """An open export file. Its manifest and its history are validated at once."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name = os.fsdecode(path)
        if not os.path.isfile(path):
            raise NotFound(f"there is no file {self._name}")
        if not os.access(path, os.R_OK):
            raise InvalidRequest(f"cannot read {self._name}: permission denied")
        with self._reading():
            self._zip = zipfile.ZipFile(path)
            manifest = b"".join(self._member(MANIFEST, MAX_MANIFEST_BYTES))
            found = msgspec.json.decode(manifest, type=_Versioned)
            if found.format != FORMAT:
                raise ValueError("its manifest is another program's")
            if not 1 <= found.version <= VERSION:
                raise InvalidRequest(
                    f"{self._name} is an export of version {found.version}, and this dsec reads "
                    f"only versions 1 to {VERSION}. Upgrade it."
                )
            self._version = found.version
            self.layers = msgspec.json.decode(manifest, type=Manifest).layers
            """The layers that it carries, each with the digest of its tar."""
            history = b"".join(self._member(HISTORY, MAX_HISTORY_BYTES))
            self.history = _checked(msgspec.json.decode(history, type=History))

    def results(self) -> Results | None:
        """Read the lineage, the rewards and the changes. A file of version 1 lacks them."""
        if self._version == 1:
            return None
        with self._reading():
            encoded = b"".join(self._member(RESULTS, MAX_HISTORY_BYTES))
            return msgspec.json.decode(encoded, type=Results)

    @cached_property
    def files(self) -> dict[int, list[FileDiff]]:
        """What `saved_files.for_export` gave, if the sandbox had savepoints."""
        if FILES not in self._zip.namelist():
            return {}
        with self._reading():
            encoded = b"".join(self._member(FILES, MAX_HISTORY_BYTES))
            return msgspec.json.decode(encoded, type=dict[int, list[FileDiff]])

    def blob(self, blob: str, size: int) -> Iterator[bytes]:
        return self._member(blob_member(blob), size, blob)

    def layer(self, layer: str) -> Iterator[bytes]:
        """Yield a layer's tar file. It has no size limit here, as the cluster applies its own."""
        return self._member(layer_member(layer), None, self.layers[layer])

    def _member(self, name: str, limit: int | None, digest: str | None = None) -> Iterator[bytes]:
        with self._reading():
            try:
                member = self._zip.getinfo(name)
            except KeyError:
                raise ValueError(f"it lacks {name!r}") from None
            if limit is not None and member.file_size > limit:
                raise ValueError(f"{name!r} has over {limit:,} bytes")
            # zipfile bounds what one read unpacks for these two methods alone.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{name!r} is compressed in an unknown way")
            hashed = hashlib.sha256()
            with self._zip.open(member) as file:
                while chunk := file.read(CHUNK_BYTES):
                    hashed.update(chunk)
                    yield chunk
            if digest not in (None, f"sha256:{hashed.hexdigest()}"):
                raise ValueError(f"{name!r} does not have its digest")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _CORRUPTION_ERRORS as error:
            raise InvalidRequest(
                f"{self._name} is cut off, damaged or no export of dsec "
                f"({str(error)[:200] or 'it ends early'}). Copy or export it again."
            ) from None
