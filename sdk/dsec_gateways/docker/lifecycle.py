"""The routes that change a container, and the one that waits for a change."""

import asyncio
from contextlib import suppress

import msgspec
from aiohttp import web

import dsec
from dsec.main_process import signal_of
from dsec_gateways.docker.config import Config
from dsec_gateways.docker.container import NO_EXIT_CODE, Container
from dsec_gateways.docker.containers import CONTAINERS, find
from dsec_gateways.docker.parsing import Filters, body, flag, integer
from dsec_gateways.docker.runtime import RUNTIME
from dsec_gateways.server import json_response

_SIGKILL = 9

routes = web.RouteTableDef()


@routes.post("/containers/create")
async def create(request: web.Request) -> web.Response:
    runtime, name = request.app[RUNTIME], request.query.get("name", "").removeprefix("/")
    creating = runtime.spawn(runtime.create(name, await body(request, Config)))

    async def undo() -> None:
        with suppress(dsec.Error):
            container, _ = await creating
            await runtime.remove(container, volumes=True)

    try:
        container, warnings = await asyncio.shield(creating)
    except asyncio.CancelledError:  # no client has its id, so it would hold its quota for ever
        runtime.spawn(undo())
        raise
    return json_response({"Id": container.id, "Warnings": warnings}, 201)


@routes.post("/containers/{id}/start")
async def start(request: web.Request) -> web.Response:
    runtime = request.app[RUNTIME]
    was_started = await runtime.finish(runtime.start(await find(request)))
    return web.Response(status=204 if was_started else 304)


@routes.post("/containers/{id}/stop")
async def stop(request: web.Request) -> web.Response:
    runtime, container = request.app[RUNTIME], await find(request)
    if not container.is_running:
        return web.Response(status=304)
    await runtime.finish(runtime.stop(container, *_signal_and_timeout(request)))
    container.emit("stop")
    return web.Response(status=204)


@routes.post("/containers/{id}/restart")
async def restart(request: web.Request) -> web.Response:
    runtime, container = request.app[RUNTIME], await find(request)
    await runtime.finish(runtime.restart(container, *_signal_and_timeout(request)))
    return web.Response(status=204)


def _signal_and_timeout(request: web.Request) -> tuple[str | None, int | None]:
    return request.query.get("signal"), integer(request, "t", 0) if request.query.get("t") else None


@routes.post("/containers/{id}/kill")
async def kill(request: web.Request) -> web.Response:
    runtime, container = request.app[RUNTIME], await find(request)
    number = signal_of(request.query.get("signal") or "KILL")
    if not container.is_running:
        raise dsec.Conflict(
            f"cannot kill container: {request.match_info['id']}: container {container.id} is not "
            "running"
        )
    if number == _SIGKILL:
        await runtime.finish(runtime.stop(container, "KILL", 0))
    else:
        container.emit("kill", signal=str(number))
        await (await container.sandbox.process("main")).signal(number)
    return web.Response(status=204)


@routes.post("/containers/{id}/pause")
async def pause(request: web.Request) -> web.Response:
    container = await find(request)
    await container.refresh()
    if container.state == "paused":
        raise dsec.Conflict(f"Container {container.id} is already paused")
    container.require_running()
    container.info = await container.sandbox.pause()
    container.emit("pause")
    container.notify()
    return web.Response(status=204)


@routes.post("/containers/{id}/unpause")
async def unpause(request: web.Request) -> web.Response:
    container = await find(request)
    await container.refresh()
    if container.state != "paused":
        raise web.HTTPInternalServerError(text=f"Container {container.id} is not paused")
    container.info = await container.sandbox.resume()
    container.emit("unpause")
    container.notify()
    return web.Response(status=204)


@routes.post("/containers/{id}/rename")
async def rename(request: web.Request) -> web.Response:
    containers, container = request.app[CONTAINERS], await find(request)
    name = request.query.get("name", "").removeprefix("/")

    async def change() -> None:
        async with container.lock:
            if (old := container.name) == name:
                raise dsec.InvalidRequest(
                    "Renaming a container with the same name as its current name"
                )
            with containers.reserving(name, container.id):
                await containers.check_first(name, container.id)
                await container.amend(name=name)
            containers.release(old, container.id)
            container.emit("rename", oldName=f"/{old}")

    await request.app[RUNTIME].finish(change())
    return web.Response(status=204)


@routes.post("/containers/{id}/update")
async def update(request: web.Request) -> web.Response:
    await find(request)
    raise dsec.InvalidRequest("dsec cannot update a container: its settings are fixed")


@routes.post("/containers/{id}/wait")
async def wait(request: web.Request) -> web.StreamResponse:
    """The headers go out at once: the `docker` command starts the container when it has them."""
    container, condition = await find(request), request.query.get("condition") or "not-running"
    if condition not in ("not-running", "next-exit", "removed"):
        raise dsec.InvalidRequest(f'invalid condition: "{condition}"')
    exits, waits = container.exits, container.is_running or condition == "next-exit"
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(request)
    if condition == "removed":
        await container.until_removed()
    elif waits:
        await container.until(lambda: container.exits > exits or _was_stopped(container, condition))
    await response.write_eof(msgspec.json.encode(_ending(container)) + b"\n")
    return response


def _was_stopped(container: Container, condition: str) -> bool:
    """A stop between two restarts ends no run."""
    return condition == "not-running" and not container.is_running


def _ending(container: Container) -> dict[str, object]:
    code = container.exit_code
    if code == NO_EXIT_CODE or (container.fault and not container.runs):
        return {"StatusCode": NO_EXIT_CODE, "Error": {"Message": container.error}}
    return {"StatusCode": code}


@routes.delete("/containers/{id}")
async def remove(request: web.Request) -> web.Response:
    runtime, container = request.app[RUNTIME], await find(request)
    if flag(request, "link"):
        raise dsec.InvalidRequest("dsec cannot remove a link")
    if container.is_running and not flag(request, "force"):
        why = f"{container.state}: stop the container before removing or force remove"
        if container.state == "paused":
            why = "paused and must be unpaused first"
        raise dsec.Conflict(f'cannot remove container "/{container.name}": container is {why}')
    await runtime.finish(runtime.remove(container, volumes=flag(request, "v")))
    return web.Response(status=204)


@routes.post("/containers/prune")
async def prune(request: web.Request) -> web.Response:
    runtime, filters = request.app[RUNTIME], Filters.of(request, ("label", "label!", "until"))
    stopped = [
        each
        for each in await request.app[CONTAINERS].all()
        if not each.is_running and filters.is_older(each.info.requested_at)
        if filters.matches_labels(each.config.labels)
    ]
    await asyncio.gather(*(runtime.finish(runtime.remove(each, volumes=False)) for each in stopped))
    deleted = [each.id for each in stopped]
    return json_response({"ContainersDeleted": deleted or None, "SpaceReclaimed": 0})
