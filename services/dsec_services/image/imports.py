"""Imports: an uploaded tar file becomes a layer, while its client asks how far that has come."""

import asyncio
import functools
import time
from dataclasses import dataclass, field

from dsec_events import requests
from dsec_events.errors import Conflict, Error, Unavailable
from dsec_events.events import ImageTagged
from dsec_events.requests import Importing
from dsec_events.spec import Image
from dsec_events.state import State
from dsec_layers.pack import layer_from_tar
from dsec_layers.store import FolderStore
from dsec_layers.uploads import Key, Uploads
from dsec_services.image import names
from dsec_services.service import Incoming, Outputs, Send, Work, for_caller

MAX_PACKING = 2
MAX_IMPORTS = 256
"""How many may be packing, or waiting for their turn."""
REMEMBER_SECONDS = 600.0


@dataclass
class _Import:
    request: requests.Import
    progress: str = "waiting for other imports"
    tagging: ImageTagged | None = None
    outcome: Importing | Error | None = None
    asked_at: float = 0.0
    callers: list[str] = field(default_factory=list)

    def answer(self) -> Outputs:
        callers, self.callers = self.callers, []
        return [Send(reply, self.outcome or Importing(self.progress)) for reply in callers]


class Imports:
    def __init__(self, state: State, store: FolderStore) -> None:
        self._state = state
        self._store = store
        self._uploads = Uploads(store)
        self._imports: dict[Key, _Import] = {}
        self._turn = asyncio.Semaphore(MAX_PACKING)

    def upload(self, call: Incoming, now: float) -> Outputs:
        chunk = call.parse(requests.Chunk)
        size = self._uploads.append((call.project, chunk.upload), chunk.offset, call.body)
        yield call.answer(requests.Received(size))

    def ask(self, call: Incoming, now: float) -> Outputs:
        """Start the import if it is new. The answer comes with its end, or with the next tick."""
        request = call.parse(requests.Import)
        key = (call.project, request.upload)
        job = self._imports.get(key)
        if job is None:
            if sum(each.outcome is None for each in self._imports.values()) >= MAX_IMPORTS:
                raise Unavailable(f"{MAX_IMPORTS} imports are under way. Try again later.")
            job = self._imports[key] = _Import(request)
            yield Work(functools.partial(self._pack, key, job))
        elif job.request != request:
            raise Conflict(f"the upload {request.upload} was imported with other arguments")
        job.asked_at = now
        job.callers.append(call.reply)
        if job.outcome is not None:
            yield from job.answer()

    def tagged(self, event: ImageTagged) -> Outputs:
        for job in self._imports.values():
            if job.tagging == event:
                job.outcome = Importing(
                    "done", names.describe(self._state, event.project, event.name)
                )
                yield from job.answer()

    def tick(self, now: float) -> Outputs:
        self._uploads.expire(time.monotonic())
        for key, job in list(self._imports.items()):
            yield from job.answer()
            if job.outcome is not None and now - job.asked_at > REMEMBER_SECONDS:
                del self._imports[key]

    async def _pack(self, key: Key, job: _Import) -> Outputs:
        def pack() -> ImageTagged:
            progress = functools.partial(setattr, job, "progress")
            with self._uploads.take(key, job.request.size) as tar:
                layer = layer_from_tar(self._store, tar, at=job.request.at, progress=progress)
            name = names.canonical(job.request.name)
            return ImageTagged(key[0], name, Image(layers=(layer,)), self._store.size(layer))

        try:
            async with self._turn:
                job.tagging = await asyncio.to_thread(pack)
        except Exception as error:
            job.outcome = for_caller(error, f"importing {job.request.name}")
            return job.answer()
        return [job.tagging]
