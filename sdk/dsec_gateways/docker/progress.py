"""The stream of JSON lines that answers a pull, a load or a build."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web

import dsec

MAX_UNSENT = 10_000
"""Work does not wait for a slow reader, who then misses the oldest messages."""

Send = Callable[[dict[str, object]], None]


async def streamed(
    request: web.Request, work: Callable[[Send], Awaitable[None]]
) -> web.StreamResponse:
    """Answer with what `work` sends. A failure after its first message is the last message."""
    unsent: deque[dict[str, object]] = deque(maxlen=MAX_UNSENT)
    changed = asyncio.Event()

    def send(message: dict[str, object]) -> None:
        unsent.append(message)
        changed.set()

    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    task = asyncio.ensure_future(work(send))
    task.add_done_callback(lambda _: changed.set())
    try:
        await changed.wait()
        if not unsent:
            task.result()  # it has ended, and its failure can still be the status
        await response.prepare(request)
        while unsent or not task.done():
            await changed.wait()
            changed.clear()
            while unsent:
                await response.write(_line(unsent.popleft()))
        if error := task.exception():
            await response.write(_line(_failure(error)))
        await response.write_eof()
        return response
    finally:
        task.cancel()
        await asyncio.wait([task])


def _line(message: dict[str, object]) -> bytes:
    return msgspec.json.encode(message) + b"\r\n"


def _failure(error: BaseException) -> dict[str, object]:
    text = str(error) if isinstance(error, dsec.Error) else repr(error)
    code = {"code": error.exit_code} if isinstance(error, dsec.BuildFailed) else {}
    return {"errorDetail": {**code, "message": text}, "error": text}
