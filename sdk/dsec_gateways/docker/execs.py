"""Commands in a running container. Each is one step, whose id is the exec's."""

import asyncio
import logging
import re
import secrets
from collections import defaultdict
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

import dsec
from dsec.api_keys import with_embedded_keys
from dsec_gateways.docker import binds
from dsec_gateways.docker.container import Container
from dsec_gateways.docker.containers import CONTAINERS, find
from dsec_gateways.docker.extensions import Extension, extension
from dsec_gateways.docker.framing import DetachKeys
from dsec_gateways.docker.hijack import Connection, hijacked, is_docker_command, is_typed
from dsec_gateways.docker.parsing import Message, body, integer
from dsec_gateways.docker.runtime import RUNTIME
from dsec_gateways.server import json_response

log = logging.getLogger(__name__)

MAX_KEPT = 2048
"""How many execs of a container stay in memory. Older ones are found by their steps."""
MAX_EVENT_COMMAND = 1024
"""How much of a command its events have. Those stay in memory, and a command may hold a file."""
_PREFIX = 32
"""So many digits of an exec's id are its container's, by which a later gateway finds it."""
_ID = re.compile("[0-9a-f]{64}")
_CANNOT_START, _NOT_FOUND = 126, 127
"""The engine gives the first for a missing program too."""

routes = web.RouteTableDef()


class ExecConfig(Message):
    cmd: list[str] | str = []
    env: list[str] = []
    user: str = ""
    working_dir: str = ""
    tty: bool = False
    attach_stdin: bool = False
    attach_stdout: bool = False
    attach_stderr: bool = False
    privileged: bool = False
    detach_keys: str = ""
    console_size: list[int] = []

    @property
    def argv(self) -> list[str]:
        return [self.cmd] if isinstance(self.cmd, str) else self.cmd


class Start(Message):
    detach: bool = False
    tty: bool = False
    console_size: list[int] = []


@dataclass
class Exec:
    id: str
    container: Container
    config: ExecConfig
    was_started: bool = False
    process: dsec.AsyncProcess | None = None
    pid: int = 0
    exit_code: int | None = None
    fault: str | None = None
    """Why the platform has no exit code for it."""
    misses_errors: bool = False
    """Whether its client may take an error frame for output."""
    starting: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def is_running(self) -> bool:
        return self.was_started and self.exit_code is None and self.fault is None

    def fail(self, error: object) -> None:
        if self.fault is None:
            self.fault = str(error)
            if self.misses_errors:
                self.container.unreported[self.id] = self.fault

    def emit(self, action: str) -> None:
        command = " ".join(self.config.argv)[:MAX_EVENT_COMMAND]
        self.container.emit(f"{action}: {command}", execID=self.id)


class Execs(Extension):
    def __init__(self) -> None:
        self._by_container = defaultdict[str, dict[str, Exec]](dict)

    def add(self, new: Exec) -> None:
        kept = self._by_container[new.id[:_PREFIX]]
        kept[new.id] = new
        if len(kept) > MAX_KEPT:
            del kept[next(id for id, each in kept.items() if not each.is_running)]

    async def find(self, app: web.Application, id: str) -> Exec:
        with suppress(dsec.NotFound, dsec.SandboxEnded):
            if not self._known(id) and _ID.fullmatch(id):
                container = await app[CONTAINERS].find(id[:_PREFIX])
                await self._adopt(app, container, await container.sandbox.process(id))
        if found := self._known(id):
            return found
        raise dsec.NotFound(f"No such exec instance: {id}")

    def _known(self, id: str) -> Exec | None:
        return self._by_container.get(id[:_PREFIX], {}).get(id)

    async def _adopt(
        self, app: web.Application, container: Container, process: dsec.AsyncProcess
    ) -> None:
        has_ended = await process.pid() is None
        if not self._known(process.id):
            self.add(adopted := Exec(process.id, container, ExecConfig(), True, process))
            following = app[RUNTIME].spawn(_follow(app, adopted, None))
            if has_ended:
                await asyncio.shield(following)

    async def adopted(self, app: web.Application, container: Container) -> None:
        """A command whose output nobody reads would stall."""
        if container.state == "running":
            for step in await container.sandbox.steps(running=True):
                if step.id.startswith(container.id[:_PREFIX]):
                    await self._adopt(app, container, await container.sandbox.process(step.id))

    async def removed(self, app: web.Application, container: Container, volumes: bool) -> None:
        self._by_container.pop(container.id[:_PREFIX], None)

    def describe(self, container: Container, document: dict[str, Any]) -> None:
        kept = self._by_container.get(container.id[:_PREFIX], {}).values()
        document["ExecIDs"] = [e.id for e in kept if e.is_running or not e.was_started] or None


@routes.post("/containers/{id}/exec")
async def create(request: web.Request) -> web.Response:
    container, config = await find(request), await body(request, ExecConfig)
    if not config.cmd:
        raise dsec.InvalidRequest("No exec command specified")
    if config.privileged:
        raise dsec.InvalidRequest("dsec cannot honour Privileged: a sandbox gets no privileges")
    DetachKeys(config.detach_keys)
    container.require_running()
    container.report_failed_exec()
    id = container.id[:_PREFIX] + secrets.token_hex(16)
    extension(request.app, Execs).add(new := Exec(id, container, config))
    new.emit("exec_create")
    return json_response({"Id": id}, 201)


@routes.post("/exec/{id}/start")
async def start(request: web.Request) -> web.Response:
    found, given = await _find(request), await body(request, Start)
    found.container.require_running()
    if found.was_started:
        how = "is already running" if found.is_running else "has already run"
        raise dsec.Conflict(f"exec command {found.id} {how}")
    found.was_started = True
    await request.app[RUNTIME].finish(_run(request, found, given))
    return web.Response()


async def _run(request: web.Request, it: Exec, given: Start) -> None:
    """This goes on if the client hangs up, as the command does."""
    app, config = request.app, it.config
    async with it.starting:
        try:
            await binds.send_changes(app, it.container)
            it.process = process = await _launch(it, given)
        except Exception as error:
            it.fail(error)
            raise
    it.emit("exec_start")
    if given.detach:
        app[RUNTIME].spawn(_follow(app, it, None))
        return
    async with AsyncExitStack() as stack:
        try:
            connection = await stack.enter_async_context(hijacked(request, tty=given.tty))
        except ConnectionError:
            connection = None
            if config.attach_stdin and not config.tty:
                app[RUNTIME].spawn(process.close_stdin())
        it.misses_errors = connection is not None and not is_docker_command(request)
        if connection and config.attach_stdin:
            keys, typed = DetachKeys(config.detach_keys), is_typed(request, tty=config.tty)
            feeding = connection.forward_input(
                process, keys, closes=not config.tty, typed=typed, on_error=it.fail
            )
            stack.callback(app[RUNTIME].spawn(feeding).cancel)
        await _follow(app, it, connection)


async def _launch(it: Exec, given: Start) -> dsec.AsyncProcess:
    config = it.config
    rows, columns, *_ = *(given.console_size or config.console_size), 0, 0
    has_input = config.tty or (config.attach_stdin and not given.detach)
    env = dict(each.split("=", 1) for each in config.env if "=" in each)
    return await it.container.sandbox.start(
        config.argv,
        id=it.id,
        env=with_embedded_keys(config.argv, env),
        cwd=config.working_dir or None,
        user=config.user or None,
        stdin=None if has_input else b"",
        tty=config.tty,
        rows=rows or 24,
        columns=columns or 80,
        lossless=not given.detach,
    )


async def _follow(app: web.Application, it: Exec, connection: Connection | None) -> None:
    """Pass on its output, and report its end once the binds have what it wrote."""
    assert it.process is not None
    wanted = {"stdout": it.config.attach_stdout, "stderr": it.config.attach_stderr}
    offsets = dict.fromkeys(wanted, 0)
    try:
        async for source, offset, data, _ in it.process.timed_output():
            if connection and wanted[source]:
                if offset != offsets[source]:
                    it.fail(f"another reader has taken part of the {source}")
                offsets[source] = offset + len(data)
                await connection.send(source, data)
        exit_code = await it.process.exit_code()
        if exit_code == _NOT_FOUND and (await it.process.wait()).not_started:
            exit_code = _CANNOT_START
        await binds.synchronize(app, it.container)
    except Exception as error:
        if not isinstance(error, dsec.Error):
            log.exception("the exec %s failed", it.id)
        it.fail(error)
    else:
        if it.fault is None:
            it.exit_code = exit_code
            it.container.emit("exec_die", execID=it.id, exitCode=str(exit_code))
    if connection and it.fault is not None:
        connection.fail(it.fault)
    it.process = None  # which may hold output


@routes.post("/exec/{id}/resize")
async def resize(request: web.Request) -> web.Response:
    found = await _find(request)
    async with found.starting:
        if found.process is None or not found.is_running:
            raise dsec.Conflict(f"exec {found.id} is not running")
        if found.config.tty or not found.config.cmd:  # an adopted one may have a terminal
            await found.process.resize(integer(request, "h", 0), integer(request, "w", 0))
    return web.Response()


@routes.get("/exec/{id}/json")
async def inspect(request: web.Request) -> web.Response:
    found = await _find(request)
    async with found.starting:
        if found.process and found.is_running and not found.pid:
            found.pid = await found.process.pid() or 0
    if found.fault is not None:
        found.container.unreported.pop(found.id, None)
        raise web.HTTPInternalServerError(text=f"exec {found.id} has no result: {found.fault}")
    config, user = found.config, found.config.user or found.container.config.user
    return json_response(
        {
            "ID": found.id,
            "Running": found.is_running,
            "ExitCode": found.exit_code,
            "ProcessConfig": {
                "tty": config.tty,
                "entrypoint": "".join(config.argv[:1]),
                "arguments": config.argv[1:],
                "privileged": False,
                **({"user": user} if user else {}),
            },
            "OpenStdin": config.attach_stdin,
            "OpenStderr": config.attach_stderr,
            "OpenStdout": config.attach_stdout,
            "CanRemove": False,
            "ContainerID": found.container.id,
            "DetachKeys": "",
            "Pid": found.pid,
        }
    )


async def _find(request: web.Request) -> Exec:
    return await extension(request.app, Execs).find(request.app, request.match_info["id"])
