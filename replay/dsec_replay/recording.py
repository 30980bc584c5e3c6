"""Loads what a replay needs, from a cluster or from an export file."""

import asyncio
import hashlib
import os
import re
from collections.abc import AsyncIterator, Callable
from functools import cached_property
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from dsec import AsyncClient
from dsec_events.api import control_calls, subjects, wire
from dsec_events.api.control_calls import History
from dsec_events.model.errors import InvalidRequest, NotFound, Unavailable
from dsec_events.model.spec import Image, Spec
from dsec_events.model.steps import Payload, Step, blobs_of
from dsec_replay.clients import connection_of, either
from dsec_replay.exportfile import ExportFile, Results

T = TypeVar("T")
Progress = Callable[[str], None]
Source = str | os.PathLike[str]

_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Recording:
    """One sandbox's history, with access to the input and output of its steps.

    Get one from `load` or `Recording.from_file`.
    """

    def __init__(self, history: History, source: AsyncClient | ExportFile) -> None:
        self.history = history
        self.id, self.events, self.steps = history.id, history.events, history.steps
        self._source = source

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Recording":
        """Open a file that `export` wrote. This needs no cluster."""
        file = ExportFile(path)
        return cls(file.history, file)

    @cached_property
    def spec(self) -> Spec:
        """The arguments that the sandbox was created with."""
        return self._event_field("requested", "spec", Spec)

    @cached_property
    def image(self) -> Image:
        """The layers and settings that the sandbox's image names resolved to at its creation."""
        return self._event_field("resolved", "image", Image)

    @cached_property
    def parts(self) -> tuple[Image, ...]:
        """What each name resolved to then: first that of `image`, then each of `layers`."""
        return (
            self._event_field("resolved", "parts", tuple[Image, ...])
            if self.spec.layers
            else (self.image,)
        )

    @property
    def lineage(self) -> list[dict[str, Any]] | None:
        """Its ancestors, as in a job's export. Only a file of version 2 or later has them."""
        return self._results.lineage if self._results else None

    @property
    def rewards(self) -> list[dict[str, Any]] | None:
        """Its rewards with their graders' output, as in a job's export. `None` as for `lineage`."""
        return self._results.rewards if self._results else None

    @property
    def step_rewards(self) -> list[dict[str, Any]] | None:
        """The same for its steps, each with its `step`."""
        return self._results.step_rewards if self._results else None

    @property
    def changes(self) -> list[dict[str, Any]] | None:
        """Each `step` with a `path` that it changed, its `kind` and `size`. `None` as above."""
        return [dict(each) for each in self._results.changes] if self._results else None

    @cached_property
    def _results(self) -> Results | None:
        return self._source.results() if isinstance(self._source, ExportFile) else None

    async def read(self, payload: Payload) -> bytes:
        """Return the whole content of a step's payload, with its secrets masked.

        This works for a recording that came from a file or from an `AsyncClient`.
        """
        return b"".join([chunk async for chunk in self.chunks(payload)])

    async def chunks(self, payload: Payload) -> AsyncIterator[bytes]:
        """Like `read`, but yield a few MiB at a time. Corruption is raised by the end."""
        if (blob := payload.blob) is None:
            if payload.data:
                yield payload.data
        elif isinstance(self._source, ExportFile):
            chunks = self._source.blob(blob, payload.size)
            while chunk := await asyncio.to_thread(next, chunks, b""):
                yield chunk
        else:
            async for chunk in fetch_blob(self._source, self._step_of_blob[blob], blob):
                yield chunk

    @cached_property
    def _step_of_blob(self) -> dict[str, Step]:
        return {blob: step for step in self.steps for blob, _ in blobs_of(step)}

    def _event_field(self, kind: str, name: str, field_type: type[T]) -> T:
        found: list[Any] = [e.data.get(name) for e in self.events if e.accepted and e.kind == kind]
        if not found:
            raise NotFound(f"sandbox {self.id} has no {name}: it was never {kind}")
        try:
            return msgspec.convert(found[0], field_type)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"the {name} of {self.id} cannot be read: {error}") from None


def file_of(recording: Recording) -> ExportFile | None:
    return recording._source if isinstance(recording._source, ExportFile) else None


def is_file(source: Source) -> bool:
    """Whether `source` names a file.

    Text that could be an id is one, so write `./name` for a file.
    """
    return not isinstance(source, str) or not _ID.fullmatch(source)


@either
async def load(client: AsyncClient, source: Source) -> Recording:
    """Load a recording. `source` is a sandbox's id, or the path of an export file."""
    if is_file(source):
        return await asyncio.to_thread(Recording.from_file, source)
    return Recording(await client.history(str(source)), client)


async def fetch_blob(client: AsyncClient, step: Step, blob: str) -> AsyncIterator[bytes]:
    """Yield the bytes of one of a step's large payloads, and verify their digest."""
    call = control_calls.ReadPayload(
        id=step.sandbox_id, serial=step.serial, step=step.step, blob=blob
    )
    hashed = hashlib.sha256()
    async for chunk in download(client, subjects.PAYLOAD, call):
        hashed.update(chunk)
        yield chunk
    if f"sha256:{hashed.hexdigest()}" != blob:
        raise Unavailable(f"the payload {blob} of step {step.step} is damaged in the store")


async def download(
    client: AsyncClient, name: str, call: control_calls.ReadPayload | control_calls.ReadLayer
) -> AsyncIterator[bytes]:
    connection = connection_of(client)
    while True:
        bus = await connection.bus()
        reply = await bus.exchange(
            subjects.public(name), wire.encode(call), patience=connection.patience, resend=10
        )
        head, body = wire.split(reply)
        more = wire.decode_reply(head, control_calls.DownloadChunk).more
        yield bytes(body)
        if not more:
            return
        call = replace(call, offset=call.offset + len(body))
