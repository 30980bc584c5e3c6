"""The way in: `AsyncClient`, and `Client`, which has the same methods and blocks."""

import asyncio
import builtins
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, TypedDict, TypeVar, Unpack

from msgspec.structs import replace

from dsec import images, layers
from dsec.blocking import Face, Portal, blocking, blocking_as
from dsec.connection import PATIENCE_SECONDS, Connection
from dsec.rows import rows_of
from dsec.sandbox import AsyncSandbox, Sandbox
from dsec_events import requests, subjects, wire
from dsec_events.errors import NotFound, Unavailable
from dsec_events.requests import (
    GroupInfo,
    History,
    ImageInfo,
    LayerInfo,
    Member,
    SandboxInfo,
    Status,
)

T = TypeVar("T")


class Options(TypedDict, total=False):
    """The keyword arguments of `create` and `create_many`. Times are in seconds."""

    backend: str
    layers: Sequence[str]
    cpus: float
    memory_mb: int
    disk_mb: int
    pids: int
    env: Mapping[str, str]
    user: str | None
    workdir: str | None
    job: str | None
    labels: Mapping[str, str]
    idle_timeout: float | None
    lifetime: float | None
    start_timeout: float
    id: str | None


class AsyncClient:
    """A connection to a cluster: the one at `url`, else at `DSEC_URL`, else in `DSEC_HOME`.

    While the bus or a service is away, a call waits for up to `patience` seconds before it raises
    `Unavailable`. Closing the client stops no sandbox.
    """

    def __init__(self, url: str | None = None, *, patience: float = PATIENCE_SECONDS) -> None:
        self._connection = Connection(url, patience)

    def __repr__(self) -> str:
        return "<AsyncClient>"

    async def __aenter__(self) -> Self:
        await self._connection.bus()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._connection.close()

    async def create(self, image: str, **options: Unpack[Options]) -> AsyncSandbox:
        """Make a sandbox, and return once it runs.

        The defaults are 1 CPU, 1,024 MiB of memory, 10 GiB of disk, 1,024 processes, an idle
        timeout of an hour and no lifetime. Given an `id`, calling again returns the same sandbox.
        """
        return self._handle(await self._create({"image": image, **options}, SandboxInfo))

    async def create_many(
        self, count: int, image: str, **options: Unpack[Options]
    ) -> builtins.list[AsyncSandbox]:
        """Make `count` like sandboxes, named `<id>-0` and on: all of them, or none and an error."""
        group = await self._create({"image": image, "count": count, **options}, GroupInfo)
        return [self._handle(member) for member in group.sandboxes]

    async def get(self, id: str) -> AsyncSandbox:
        """A handle on a sandbox that exists, or that ended in the last hour."""
        request = requests.Identify(id=id)
        return self._handle(await self._connection.call(subjects.GET, request, SandboxInfo))

    async def list(
        self,
        *,
        job: str | None = None,
        state: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> builtins.list[AsyncSandbox]:
        """The sandboxes that match, oldest first. Without a `state`, those that have not ended."""
        found = await self.list_info(job=job, state=state, labels=labels)
        return [self._handle(info) for info in found]

    async def list_info(
        self,
        *,
        job: str | None = None,
        state: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> builtins.list[SandboxInfo]:
        """`list`, giving each sandbox's `info()` in place of a handle."""
        found: builtins.list[SandboxInfo] = []
        after: int | None = 0
        while after is not None:
            request = requests.List(job=job, state=state, labels=dict(labels or {}), after=after)
            page = await self._connection.call(subjects.LIST, request, requests.Page)
            found += page.sandboxes
            after = page.after
        return found

    async def status(self) -> Status:
        """The cluster's nodes, and this project's quota and use."""
        return await self._connection.call(subjects.STATUS, requests.Call(), Status)

    async def history(self, id: str) -> History:
        """A sandbox's events and steps, with all that was acknowledged before this call."""
        history = await self._connection.call(subjects.HISTORY, requests.Recall(id=id), History)
        while history.more:
            request = requests.Recall(id=id, after_step=history.steps[-1].step)
            page = await self._connection.call(subjects.HISTORY, request, History)
            history = replace(page, steps=history.steps + page.steps)
        return history

    async def sql(
        self, query: str, parameters: Sequence[str | float | bool | None] = ()
    ) -> builtins.list[dict[str, Any]]:
        """Run one SELECT over the views, with `parameters` in place of its `?` marks."""
        request = requests.Sql(query=query, parameters=[*parameters])
        return rows_of(await self._connection.call(subjects.SQL, request, requests.Table, resend=5))

    async def import_image(
        self,
        source: str | os.PathLike[str],
        name: str,
        *,
        at: str | None = None,
        progress: Callable[[str], None] = lambda _: None,
    ) -> ImageInfo:
        """Make a folder or tar file an image or, placed `at` a path, a layer to stack on one."""
        return await images.import_image(self._connection, source, name, at, progress)

    async def list_images(self) -> builtins.list[ImageInfo]:
        """This project's images, and the built-in ones that have been made."""
        found = await self._connection.call(subjects.IMAGE_LIST, requests.Call(), requests.Images)
        return found.images

    async def inspect_image(self, name: str) -> ImageInfo:
        request = requests.NameImage(name=name)
        return await self._connection.call(subjects.IMAGE_INSPECT, request, ImageInfo)

    async def remove_image(self, name: str) -> ImageInfo:
        """Forget the name. Sandboxes and histories keep their layers."""
        info, request = await self.inspect_image(name), requests.NameImage(name=name)
        with suppress(NotFound):  # the call was sent again, and its first copy did the work
            await self._connection.call(subjects.IMAGE_REMOVE, request, ImageInfo)
        return info

    async def collect_layers(
        self, *, unused_for: float | None = None, dry_run: bool = False
    ) -> builtins.list[LayerInfo]:
        """Delete the layers that no name, sandbox or history needs, and say which they were.

        With `unused_for`, a history protects a layer only for so many seconds after its request.
        """
        return await layers.collect(self._connection, unused_for, dry_run)

    async def _create(self, arguments: dict[str, Any], kind: type[T]) -> T:
        named = arguments.get("id") is not None
        if not named:
            arguments["id"] = wire.new_id()
        arguments = {k: dict(v) if isinstance(v, Mapping) else v for k, v in arguments.items()}
        request = wire.decode_call(wire.encode(arguments), requests.Create)
        try:
            return await self._connection.call(
                subjects.CREATE, request, kind, takes=request.start_timeout
            )
        except asyncio.CancelledError:
            if not named:  # nobody else knows the id, so nobody else could stop it
                subject, stop = subjects.public(subjects.STOP), wire.encode({"id": request.id})
                with suppress(Unavailable):  # then its idle timeout ends it
                    await (await self._connection.bus()).publish(subject, stop)
            raise

    def _handle(self, info: SandboxInfo | Member) -> AsyncSandbox:
        # Until it runs, a sandbox may still move to another node.
        node = info.node if info.state == "running" else None
        return AsyncSandbox(self._connection, info.id, node)


def _sandboxes(portal: Portal, inner: list[AsyncSandbox]) -> list[Sandbox]:
    return [Sandbox(portal, each) for each in inner]


class Client(Face[AsyncClient]):
    """`AsyncClient`, blocking. It connects at once, and threads may share it."""

    def __init__(self, url: str | None = None, *, patience: float = PATIENCE_SECONDS) -> None:
        super().__init__(Portal(), AsyncClient(url, patience=patience))
        try:
            self._portal.wait(self._inner.__aenter__())
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._portal.close(self._inner.close)

    create = blocking_as(Sandbox, AsyncClient.create)
    create_many = blocking_as(_sandboxes, AsyncClient.create_many)
    get = blocking_as(Sandbox, AsyncClient.get)
    list = blocking_as(_sandboxes, AsyncClient.list)
    list_info = blocking(AsyncClient.list_info)
    status = blocking(AsyncClient.status)
    history = blocking(AsyncClient.history)
    sql = blocking(AsyncClient.sql)
    import_image = blocking(AsyncClient.import_image)
    list_images = blocking(AsyncClient.list_images)
    inspect_image = blocking(AsyncClient.inspect_image)
    remove_image = blocking(AsyncClient.remove_image)
    collect_layers = blocking(AsyncClient.collect_layers)
