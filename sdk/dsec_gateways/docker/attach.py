"""Attaches a client to a container's main process, and resizes its terminal."""

from contextlib import suppress

from aiohttp import web

import dsec
from dsec_gateways.docker import logs
from dsec_gateways.docker.container import Container
from dsec_gateways.docker.containers import find
from dsec_gateways.docker.framing import DetachKeys
from dsec_gateways.docker.hijack import Connection, hijacked, is_typed
from dsec_gateways.docker.parsing import flag, integer
from dsec_gateways.docker.runtime import RUNTIME

routes = web.RouteTableDef()


@routes.post("/containers/{id}/attach")
async def attach(request: web.Request) -> web.Response:
    """A container that is not running is followed from its next start, as `docker run` needs."""
    container, keys = await find(request), DetachKeys(request.query.get("detachKeys", ""))
    if container.state in ("paused", "restarting", "dead"):
        raise dsec.Conflict(f"container {container.id} is {container.state}, so it has no streams")
    streams, replays = flag(request, "stream"), flag(request, "logs")
    run, offsets = container.runs - (container.is_running and streams), (0, 0)
    if run < container.runs and not replays:
        offsets = await (await container.process(run)).output_sizes()
    with suppress(ConnectionError):
        async with hijacked(request, tty=container.config.tty) as connection:
            if replays:
                with container.reading():
                    async for source, _, lines in logs.read(container, run, follow=False):
                        if flag(request, source):
                            await connection.send(source, b"".join(lines))
            if streams:
                await container.until(lambda: container.runs > run)
                with container.reading():
                    await _follow(request, container, connection, keys, run, offsets)
    return web.Response()


async def _follow(
    request: web.Request,
    container: Container,
    connection: Connection,
    keys: DetachKeys,
    run: int,
    start: tuple[int, int],
) -> None:
    config = container.config
    if container.fault:
        raise dsec.Conflict(container.fault)
    if container.runs <= run or logs.has_failed_to_start(container, run):
        return
    process, offsets = await container.process(run), {"stdout": start[0], "stderr": start[1]}
    if config.open_stdin and flag(request, "stdin"):  # it ends with the connection
        closes, typed = config.stdin_once and not config.tty, is_typed(request, tty=config.tty)
        feeding = connection.forward_input(process, keys, closes=closes, typed=typed)
        request.app[RUNTIME].spawn(feeding)
    async for source, offset, data, _ in process.timed_output(*start, hold=True):
        if flag(request, source):
            if offset != offsets[source]:
                raise dsec.OutputDropped(logs.dropped(source, offset - offsets[source]))
            offsets[source] = offset + len(data)
            await connection.send(source, data)
    await container.until_ended(run)


@routes.post("/containers/{id}/resize")
async def resize(request: web.Request) -> web.Response:
    container = await find(request)
    container.require_running()
    if container.config.tty:
        process = await container.process(container.runs - 1)
        await process.resize(integer(request, "h", 0), integer(request, "w", 0))
    return web.Response()
