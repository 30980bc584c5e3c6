"""An uploaded tar file becomes a layer, while its client asks how far that has come."""

import functools
import re
import time
from dataclasses import dataclass, field

from dsec_events import requests
from dsec_events.errors import Conflict, Error
from dsec_events.requests import LayerInfo, Packing
from dsec_layers.pack import layer_from_tar
from dsec_layers.store import Store
from dsec_layers.uploads import Key, Uploads
from dsec_services.image.shelf import Shelf
from dsec_services.image.turns import Turns, require_room
from dsec_services.service import Incoming, Outputs, Send, Work, for_caller

REMEMBER_SECONDS = 600.0

# Such a key names its tar file's digest. We check that, or one image could plant a layer that
# every later import would take for part of another.
_OCI_KEY = re.compile(r"oci/(sha256:[0-9a-f]{64})/")


@dataclass
class _Job:
    request: requests.Pack
    progress: str = "waiting for other imports"
    outcome: Packing | Error | None = None
    asked_at: float = 0.0
    callers: list[str] = field(default_factory=list)

    def answer(self) -> Outputs:
        callers, self.callers = self.callers, []
        return [Send(reply, self.outcome or Packing(self.progress)) for reply in callers]

    def conclude(self, outcome: LayerInfo | Error) -> Outputs:
        self.outcome = outcome if isinstance(outcome, Error) else Packing("done", outcome)
        return self.answer()


class Packer:
    def __init__(self, store: Store, shelf: Shelf) -> None:
        self._store = store
        self._shelf = shelf
        self._uploads = Uploads(store)
        self._jobs: dict[Key, _Job] = {}
        self._turns = Turns()

    def upload(self, call: Incoming, now: float) -> Outputs:
        chunk = call.parse(requests.Chunk)
        call.refuse_without_room()
        size = self._uploads.append((call.project, chunk.upload), chunk.offset, call.body)
        yield call.answer(requests.Received(size))

    def ask(self, call: Incoming, now: float) -> Outputs:
        """Start packing if it is new. The answer comes with its end, or with the next tick."""
        request = call.parse(requests.Pack)
        key = (call.project, request.upload)
        job = self._jobs.get(key)
        if job is None:
            call.refuse_without_room()
            busy = [project for (project, _), each in self._jobs.items() if each.outcome is None]
            require_room(call.project, busy, "imports")
            self._shelf.require(call.project, request.below or ())
            job = self._jobs[key] = _Job(request)
            yield Work(functools.partial(self._pack, key, job))
        elif job.request != request:
            raise Conflict(f"the upload {request.upload} was packed with other arguments")
        job.asked_at = now
        job.callers.append(call.reply)
        if job.outcome is not None:
            yield from job.answer()

    def tick(self, now: float) -> Outputs:
        self._uploads.expire(time.monotonic())
        for key, job in list(self._jobs.items()):
            yield from job.answer()
            if job.outcome is not None and now - job.asked_at > REMEMBER_SECONDS:
                del self._jobs[key]

    async def _pack(self, key: Key, job: _Job) -> Outputs:
        def pack() -> str:
            progress = functools.partial(setattr, job, "progress")
            at, below = job.request.at, job.request.below
            diff_id = claim[1] if (claim := _OCI_KEY.match(job.request.key or "")) else None
            with self._uploads.take(key, job.request.size) as tar:
                return layer_from_tar(
                    self._store, tar, at=at, below=below, diff_id=diff_id, progress=progress
                )

        try:
            layer = await self._turns.run(key[0], pack)
        except Exception as error:
            return job.conclude(for_caller(error, "packing a layer"))
        return await self._shelf.add(key[0], layer, job.request.key, job.conclude)
