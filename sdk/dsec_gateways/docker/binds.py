"""Bind mounts of the gateway's host. The sandbox may be on another machine, so they are copies.

A container's copies share one volume. They are brought up to date whenever a client could notice
a difference. A file on this host says what each copy is of, and what the two sides last agreed on.
Only that file, and never the cluster, can make the gateway read or write a path.
"""

import asyncio
import json
import logging
import os
import posixpath
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiohttp import web

import dsec
from dsec_gateways.docker.bind_config import binds_of, real_source
from dsec_gateways.docker.bind_copy import Copy, Place
from dsec_gateways.docker.bind_plan import Stamp
from dsec_gateways.docker.bind_source import Source
from dsec_gateways.docker.container import Container
from dsec_gateways.docker.extensions import Draft, Extension, extension
from dsec_gateways.docker.paths import ROOT
from dsec_gateways.docker.runtime import RUNTIME
from dsec_gateways.docker.state import CLIENT, JOB
from dsec_gateways.docker.volumes import BIND_PREFIX, default_size_mb

log = logging.getLogger(__name__)

ROUND_SECONDS = 1.0
_REST = 10
"""Between requests, copying takes at most this part of the time."""
_ABANDONED_SECONDS = 600.0
_HELPER_MOUNT = "/.dsec-bind"


@dataclass
class Mounted:
    source: str
    target: str
    read_only: bool
    covered: list[str]
    """The paths below it at which the container has other mounts."""
    copy: Copy = field(init=False)

    def __post_init__(self) -> None:
        self.copy = Copy(self.source, self.covered, {}, read_only=self.read_only)


@dataclass
class Copies:
    """One container's."""

    id: str
    image: str
    mounts: list[Mounted]
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def save(self) -> None:
        mounts = [
            [m.source, m.target, m.read_only, m.covered, m.copy.baseline] for m in self.mounts
        ]
        path = _state_file(self.id)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps({"image": self.image, "mounts": mounts}))
        partial.replace(path)
        for mount in self.mounts:
            mount.copy.is_saved = True

    @classmethod
    def load(cls, id: str) -> "Copies":
        saved = json.loads(_state_file(id).read_text())
        copies = cls(id, saved["image"], [Mounted(*each[:-1]) for each in saved["mounts"]])
        for mount, (*_, baseline) in zip(copies.mounts, saved["mounts"], strict=True):
            for path, (ours, theirs) in baseline.items():
                mount.copy.baseline[path] = ours and Stamp(*ours), theirs and Stamp(*theirs)
        return copies

    async def synchronize(
        self, app: web.Application, sandbox: dsec.AsyncSandbox, *, fetch: bool
    ) -> None:
        async def one(index: int, mount: Mounted) -> None:
            own = nullcontext(Place(sandbox, mount.target))
            opened = self.helper(app, index) if mount.read_only else own
            await mount.copy.synchronize(opened, self.save, fetch=fetch)

        async with self.lock:
            work = (one(*each) for each in enumerate(self.mounts))
            results = await asyncio.gather(*work, return_exceptions=True)
            if not all(mount.copy.is_saved for mount in self.mounts):
                await asyncio.to_thread(self.save)
        for error in filter(None, results):
            raise error

    @asynccontextmanager
    async def helper(self, app: web.Application, index: int) -> AsyncIterator[Place]:
        """A sandbox that can write to a copy, which the container itself may only read."""
        async with await app[CLIENT].create(
            self.image,
            job=app[JOB],
            volumes={_HELPER_MOUNT: f"{BIND_PREFIX}{self.id}:nocopy"},
            labels={"dsec.docker.bind_for": self.id},
            cpus=0.5,
            memory_mb=128,
        ) as sandbox:
            yield Place(sandbox, f"{_HELPER_MOUNT}/{index}")


class Binds(Extension):
    def __init__(self) -> None:
        self._copies: dict[str, Copies] = {}
        self._containers: dict[str, Container] = {}
        """Those that have binds."""
        self._rounds: asyncio.Task[None] | None = None

    async def prepare(self, app: web.Application, draft: Draft) -> None:
        if not (binds := binds_of(draft.config.host_config)):
            return
        volume, volumes = BIND_PREFIX + draft.id, draft.options.setdefault("volumes", {})
        for index, bind in enumerate(binds):
            if bind.target in volumes:
                raise dsec.InvalidRequest(f"Duplicate mount point: {bind.target}")
            volumes[bind.target] = f"{volume}/{index}" + ":ro" * bind.read_only
        targets = [posixpath.normpath(each) for each in (*volumes, *draft.options.get("tmpfs", ()))]
        copies, trees = Copies(draft.id, draft.image.name, []), []
        with _host_errors():
            for bind in binds:
                source, below = await asyncio.to_thread(real_source, bind), f"{bind.target}/"
                covered = [each.removeprefix(below) for each in targets if each.startswith(below)]
                trees.append(await asyncio.to_thread(Source(source, covered).scan))
                copies.mounts.append(Mounted(source, bind.target, bind.read_only, covered))
            self._copies[draft.id] = copies
            await asyncio.to_thread(copies.save)
        await app[CLIENT].create_volume(
            volume, size_mb=default_size_mb(await app[RUNTIME].status())
        )
        files = [index for index, tree in enumerate(trees) if tree[""].kind == "file"]
        if files:  # a missing sub-path would be made as a folder
            async with copies.helper(app, 0) as place:
                for index in files:
                    await place.sandbox.write(f"{_HELPER_MOUNT}/{index}", b"", user=ROOT)

    async def abandon(self, app: web.Application, draft: Draft) -> None:
        if self._copies.pop(draft.id, None):
            await _discard(app, draft.id)

    async def created(self, app: web.Application, container: Container) -> None:
        if container.id in self._copies:
            self._watch(app, container)

    async def adopted(self, app: web.Application, container: Container) -> None:
        if binds_of(container.config.host_config):
            self._watch(app, container)
            with suppress(FileNotFoundError):
                self._copies[container.id] = await asyncio.to_thread(Copies.load, container.id)
            if container.state == "exited":
                await self.exited(app, container)

    async def starting(self, app: web.Application, container: Container) -> None:
        await self.synchronize(app, container, fetch=False)
        container.bind_fault = ""

    async def exited(self, app: web.Application, container: Container) -> None:
        try:
            await self.synchronize(app, container, fetch=True)
        except dsec.Error as error:
            container.bind_fault = f"its binds could not be copied back: {error}"
            raise

    async def removing(self, app: web.Application, container: Container) -> None:
        if container.bind_fault and not container.fault:
            await self.synchronize(app, container, fetch=True)

    async def removed(self, app: web.Application, container: Container, volumes: bool) -> None:
        if self._containers.pop(container.id, None):
            copies = self._copies.pop(container.id, None)
            async with copies.lock if copies else nullcontext():
                await _discard(app, container.id)

    def describe(self, container: Container, document: dict[str, Any]) -> None:
        document["Mounts"] += [
            {
                "Type": "bind",
                "Source": bind.source,
                "Destination": bind.target,
                "Mode": bind.mode,
                "RW": not bind.read_only,
                "Propagation": "rprivate",
            }
            for bind in binds_of(container.config.host_config)
        ]

    async def synchronize(self, app: web.Application, container: Container, *, fetch: bool) -> None:
        if container.id not in self._containers:
            return
        if (copies := self._copies.get(container.id)) is None:
            raise dsec.Conflict(
                f"the binds of container {container.name} are of another host or user, or "
                f"{_state_file(container.id)} has been removed"
            )
        with _host_errors():
            await app[RUNTIME].finish(copies.synchronize(app, container.sandbox, fetch=fetch))

    def _watch(self, app: web.Application, container: Container) -> None:
        self._containers[container.id] = container
        self._rounds = self._rounds or app[RUNTIME].spawn(self._keep_in_step(app))

    async def _keep_in_step(self, app: web.Application) -> None:
        """For clients that only watch the folder, and containers that share one."""
        with suppress(dsec.Error, OSError):
            await _discard_abandoned(app)
        while True:
            await asyncio.sleep(ROUND_SECONDS)
            for container in list(self._containers.values()):
                if container.state == "running" and not container.removing:
                    began = time.monotonic()
                    with suppress(dsec.Error):  # the next request meets it again, and reports it
                        await self.synchronize(app, container, fetch=True)
                    await asyncio.sleep(min(_REST * (time.monotonic() - began), _REST))


async def send_changes(app: web.Application, container: Container) -> None:
    """Give the container what has changed on the host."""
    await extension(app, Binds).synchronize(app, container, fetch=False)


async def synchronize(app: web.Application, container: Container) -> None:
    """Give each side what has changed on the other."""
    await extension(app, Binds).synchronize(app, container, fetch=True)


async def _discard(app: web.Application, id: str) -> None:
    with suppress(dsec.NotFound):
        await app[CLIENT].remove_volume(BIND_PREFIX + id)
    _state_file(id).unlink(missing_ok=True)


async def _discard_abandoned(app: web.Application) -> None:
    """Remove the copies of containers that ended while no gateway ran."""
    for volume in await app[CLIENT].list_volumes():
        is_old = time.time() - (volume.created_at or 0) > _ABANDONED_SECONDS
        if volume.name.startswith(BIND_PREFIX) and is_old and not volume.sandboxes:
            await _discard(app, volume.name.removeprefix(BIND_PREFIX))


def _state_file(id: str) -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "dsec/binds", id)


@contextmanager
def _host_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = error.filename or "the host"
        raise dsec.InvalidRequest(f"cannot copy a bind: {where}: {error.strerror}") from None
