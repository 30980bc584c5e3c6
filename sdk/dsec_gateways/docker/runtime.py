"""Creates, starts, stops and removes containers, and follows what becomes of each."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from msgspec.structs import replace

import dsec
from dsec.default_limits import default_limits
from dsec.main_process import signal_of
from dsec_gateways.docker import host_config, image_names, translation
from dsec_gateways.docker.config import Config, merged
from dsec_gateways.docker.container import RECORD, Container, Record
from dsec_gateways.docker.containers import CONTAINERS
from dsec_gateways.docker.events import EVENTS
from dsec_gateways.docker.extensions import EXTENSIONS, Draft, Extension
from dsec_gateways.docker.state import CLIENT, JOB
from dsec_gateways.server import Tasks

log = logging.getLogger(__name__)

T = TypeVar("T")

SHORT_ID = 12
STATUS_SECONDS = 10.0
"""How long the cluster's status is reused for the default limits."""
FOREVER_SECONDS = 366 * 24 * 3600
READERS_SECONDS = 0.5
"""How long a removal waits for readers. After that it answers, and the sandbox stays for them."""
_RETRY_SECONDS = 1.0
_GONE = dsec.SandboxEnded, dsec.SandboxLost, dsec.NotFound


class Runtime:
    def __init__(self, app: web.Application) -> None:
        self._app = app
        self._tasks = Tasks()
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._status: tuple[float, dsec.Status] | None = None

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        return self._tasks.start(work)

    async def finish(self, work: Coroutine[Any, Any, T]) -> T:
        """Await work that goes on if its client hangs up."""
        return await self._tasks.finish(work)

    async def close(self) -> None:
        """The containers keep running."""
        await self._tasks.cancel()

    async def status(self) -> dsec.Status:
        if self._status is None or time.monotonic() - self._status[0] > STATUS_SECONDS:
            self._status = time.monotonic(), await self._app[CLIENT].status()
        return self._status[1]

    async def create(self, name: str, given: Config) -> tuple[Container, list[str]]:
        """Return the container, and the warnings for its client."""
        app, id, warnings = self._app, secrets.token_hex(32), host_config.check(given)
        containers = app[CONTAINERS]
        draft = await self._draft(id, name or f"dsec_{id[:SHORT_ID]}", given)
        await containers.load()
        with containers.reserving(draft.name, id):
            try:
                for extension in app[EXTENSIONS]:
                    await extension.prepare(app, draft)
                container = await self._create(draft, is_named=bool(name))
            except Exception:
                await self._tell(lambda each: each.abandon(app, draft))
                raise
            containers.add(container)
        self._followers[id] = self.spawn(self._follow(container))
        container.emit("create")
        try:
            for extension in app[EXTENSIONS]:
                await extension.created(app, container)
        except Exception:
            await self.remove(container, volumes=True)
            raise
        return container, warnings

    async def _draft(self, id: str, name: str, given: Config) -> Draft:
        if not given.image:
            raise dsec.InvalidRequest("config cannot be empty in order to create a container")
        image = await image_names.find_image(self._app[CLIENT], given.image)
        config = replace(merged(given, image), hostname=given.hostname or id[:SHORT_ID])
        if config.stop_signal:
            signal_of(config.stop_signal)
        status = await self.status()
        options = default_limits(status, None) | translation.options(name, given, config)
        if status.nodes:  # the engine accepts a limit that its host can never reach
            most = max(node.capacity.memory_mb for node in status.nodes)
            options["memory_mb"] = min(options["memory_mb"], most)
        record = Record(name=name, image_id=image_names.image_id(image), config=config)
        return Draft(id, record, image, options)

    async def _create(self, draft: Draft, *, is_named: bool) -> Container:
        app, annotations = self._app, {RECORD: msgspec.to_builtins(draft.record)}
        sandbox = await app[CLIENT].create(
            draft.image.name, id=draft.id, job=app[JOB], annotations=annotations, **draft.options
        )
        try:
            if is_named:
                await app[CONTAINERS].check_first(draft.name, draft.id)
            return Container(sandbox, await sandbox.info(), draft.record, app[EVENTS])
        except dsec.Error:
            await sandbox.stop()
            raise

    async def adopt(self, container: Container) -> None:
        if container.info.ended_at is not None:
            container.fault = _fault_of(container.info)
        else:
            if container.state == "running" and container.info.pause_reason:
                with suppress(*_GONE):  # it was paused for idleness while nobody watched it
                    container.info = await container.sandbox.resume()
            await self._tell(lambda each: each.adopted(self._app, container))
            self._followers[container.id] = self.spawn(self._follow(container))
        if container.state in ("exited", "dead"):
            self._auto_remove(container)

    async def start(self, container: Container) -> bool:
        """Return whether it had to be started."""
        async with container.lock:
            if container.state == "paused":
                raise dsec.Conflict("cannot start a paused container, try unpause instead")
            if container.is_running:
                return False
            if container.removing or container.fault:
                why = container.fault or "it is marked for removal"
                raise dsec.Conflict(f"container {container.id} cannot be started: {why}")
            runs = container.runs
            try:
                for extension in self._app[EXTENSIONS]:
                    await extension.starting(self._app, container)
                await container.sandbox.start_main()
            except Exception as error:
                if was_tried := isinstance(error, dsec.Error) and error.reason == "main_process":
                    await container.until(lambda: container.runs > runs)
                await self._tell(lambda each: each.exited(self._app, container))
                self._auto_remove(container)
                if was_tried:
                    kind = dsec.Error if container.lacks_its_user else dsec.InvalidRequest
                    raise kind(container.error) from None
                raise
            await container.until(lambda: container.runs > runs or container.is_running)
            return True

    async def stop(self, container: Container, signal: str | None, timeout: int | None) -> None:
        """A negative timeout is none. With 0, the process is killed at once."""
        config, runs = container.config, container.runs
        number = signal_of(signal or config.stop_signal or "TERM")
        timeout = config.stop_timeout if timeout is None else timeout
        if timeout is not None and not 0 <= timeout <= FOREVER_SECONDS:
            timeout = FOREVER_SECONDS
        container.emit("kill", signal=str(number))
        with suppress(*_GONE):  # its follower will say why
            await container.sandbox.stop_main(signal=number, timeout=timeout)
        container.info = replace(container.info, pause_reason=None)
        await container.until(lambda: not container.is_running or _was_started(container, runs))

    async def restart(self, container: Container, signal: str | None, timeout: int | None) -> None:
        container.is_being_restarted = True
        try:
            if container.is_running:
                await self.stop(container, signal, timeout)
                container.emit("stop")
            await self.start(container)
            container.emit("restart")
        finally:
            container.is_being_restarted = False
            if not container.is_running:
                self._auto_remove(container)

    async def remove(self, container: Container, *, volumes: bool) -> None:
        """Kill it if it runs."""
        async with container.lock:
            if container.removing:
                return
            container.removing = True
            try:
                if container.main.state in ("running", "restarting") and not container.fault:
                    await self.stop(container, "KILL", 0)
                await self._tell(lambda each: each.removing(self._app, container))
                if is_read := await _is_still_read(container):
                    await container.amend(removed=True)
                else:
                    await self._stop_sandbox(container)
            except BaseException:
                container.removing = False
                raise
            if is_read:
                self.spawn(self._stop_after_readers(container, volumes=volumes))
            else:
                await self._tell(lambda each: each.removed(self._app, container, volumes))
            self._forget(container)

    async def _stop_after_readers(self, container: Container, *, volumes: bool) -> None:
        await container.until_read()
        with suppress(dsec.Unavailable):  # the next gateway then stops it
            await self._stop_sandbox(container)
            await self._tell(lambda each: each.removed(self._app, container, volumes))

    async def _stop_sandbox(self, container: Container) -> None:
        with suppress(*_GONE):
            if container.fault:
                await container.sandbox.note({RECORD: {"removed": True}}, secrets={})
            else:
                await container.sandbox.stop()

    def _forget(self, container: Container) -> None:
        follower = self._followers.pop(container.id, None)
        if follower is not None and follower is not asyncio.current_task():
            follower.cancel()
        self._app[CONTAINERS].drop(container)
        container.removed = True
        container.emit("destroy")
        container.notify()

    def _auto_remove(self, container: Container) -> None:
        async def remove() -> None:
            await container.until_read()
            while not container.is_running:
                try:
                    return await self.remove(container, volumes=True)
                except dsec.Error as error:
                    log.warning("could not remove the container %s: %s", container.name, error)
                    await asyncio.sleep(_RETRY_SECONDS)
            return None

        if container.config.host_config.auto_remove and not container.is_being_restarted:
            self.spawn(remove())

    async def _follow(self, container: Container) -> None:
        while True:
            try:
                async for status in container.sandbox.watch_main(container.main):
                    await self._advance(container, status)
            except _GONE as ending:
                return await self._end(container, ending)
            except dsec.Error as error:
                log.warning("lost sight of the container %s: %s", container.name, error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _advance(self, container: Container, status: dsec.MainStatus) -> None:
        """Tell of all that lies between the last status and this one."""
        before, run = container.main, status.run
        is_new = run is not None and run.number > container.runs and run.outcome != "not_started"
        has_ended = status.state != "running" and (is_new or before.state == "running")
        if is_new and before.state == "running":
            _emit_exit(container, status.exit_code)
        if is_new:
            container.info = replace(container.info, pause_reason=None)  # a start wakes it
            container.emit("start")
        is_final = status.state == "exited" and (has_ended or before.state == "restarting")
        if is_final:
            await self._tell(lambda each: each.exited(self._app, container))
        container.main = status
        if has_ended and run is not None:
            if run.outcome == "out_of_memory":
                container.emit("oom")
            _emit_exit(container, container.exit_code)
        if status.health in ("healthy", "unhealthy") and (is_new or status.health != before.health):
            container.emit(f"health_status: {status.health}")
        container.notify()
        if is_final:
            self._auto_remove(container)

    async def _end(self, container: Container, ending: dsec.Error) -> None:
        """Its sandbox has ended. If a client of dsec stopped that, it counts as removed."""
        is_stopped = isinstance(ending, dsec.SandboxEnded) and ending.reason == "stopped"
        if container.removing and is_stopped and not container.is_running:
            return
        if was_running := container.is_running:
            await self._tell(lambda each: each.exited(self._app, container))
        container.fault = str(ending)
        if was_running:
            _emit_exit(container, container.exit_code)
        container.notify()
        if is_stopped and not container.removing:
            container.removing = True
            await self._tell(lambda each: each.removed(self._app, container, False))
            self._forget(container)
        else:
            self._auto_remove(container)

    async def _tell(self, hook: Callable[[Extension], Awaitable[None]]) -> None:
        for extension in self._app[EXTENSIONS]:
            try:
                await hook(extension)
            except Exception as error:
                is_bug = not isinstance(error, dsec.Error)
                log.warning("%s: %s", type(extension).__name__, error, exc_info=is_bug)


RUNTIME = web.AppKey("runtime", Runtime)


async def _is_still_read(container: Container) -> bool:
    """docker-py's `run` opens the logs, removes the container, and only then reads them."""
    if not container.runs or container.fault:
        return False
    with suppress(TimeoutError):
        async with asyncio.timeout(READERS_SECONDS):
            await container.until_read()
    return container.readers > 0


def _was_started(container: Container, runs: int) -> bool:
    """Whether a client, and not the restart policy, has started it since it had so many runs."""
    run = container.main.run
    return run is not None and run.number - run.retries > runs


def _emit_exit(container: Container, code: int | None) -> None:
    container.exits += 1
    container.emit("die", exitCode=str(code))


def _fault_of(info: dsec.SandboxInfo) -> str:
    return info.problem.message if info.problem else f"its sandbox has ended ({info.end_reason})"
