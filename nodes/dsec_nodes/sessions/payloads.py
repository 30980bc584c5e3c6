"""The bytes of steps: inline when they are few, else in the blob store, off the event loop."""

import asyncio
import time
from typing import NoReturn

from dsec_events import calls
from dsec_events.errors import InvalidRequest, NotFound, UploadLost
from dsec_events.steps import Payload
from dsec_layers.store import Store
from dsec_layers.uploads import MAX_UPLOAD_BYTES, Uploads

INLINE_BYTES = 64 << 10
_SWEEP_SECONDS = 60.0


class Payloads:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._uploads = Uploads(store)
        self._in_order = asyncio.Lock()  # chunks must not overtake each other in the threads

    async def sweep(self) -> NoReturn:
        """Drop abandoned uploads, until cancelled."""
        try:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                await asyncio.to_thread(self._uploads.expire, time.monotonic())
        finally:
            self._uploads.close()

    async def put(self, project: str, call: calls.Put, data: memoryview) -> int:
        if call.offset + len(data) > MAX_UPLOAD_BYTES:
            raise InvalidRequest(f"a step takes at most {MAX_UPLOAD_BYTES:,} bytes of input")
        key = (project, call.upload)
        try:
            async with self._in_order:
                return await asyncio.to_thread(self._uploads.append, key, call.offset, data)
        except (NotFound, InvalidRequest) as error:
            raise UploadLost(str(error)) from None

    async def receive(
        self, project: str, call: calls.InputCall, body: memoryview
    ) -> Payload | None:
        """The input of a call, whichever way it came."""
        if (call.input is not None) + (call.upload is not None) + bool(body) > 1:
            raise InvalidRequest("give only one of `input`, `upload` and a body")
        if call.upload is None:
            data = bytes(body) or call.input
            return None if data is None else await self.keep(data)
        key, size = (project, call.upload.id), call.upload.size
        try:
            return Payload(size, blob=await asyncio.to_thread(self._uploads.finish, key, size))
        except (NotFound, InvalidRequest) as error:
            raise UploadLost(str(error)) from None

    async def keep(self, data: bytes) -> Payload:
        if len(data) <= INLINE_BYTES:
            return Payload(len(data), data)
        return Payload(len(data), blob=await asyncio.to_thread(self._store.put, data))

    async def read(self, payload: Payload, offset: int, length: int) -> bytes:
        if payload.blob is None:
            return payload.data[offset : offset + length]
        return await asyncio.to_thread(self._read, payload.blob, offset, length)

    def _read(self, blob: str, offset: int, length: int) -> bytes:
        with self._store.open(blob) as file:
            file.seek(offset)
            return file.read(length)
