"""The handle on a composition: several sandboxes that start, pause and stop as one."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self, Unpack

from dsec import composition_forks, creation, savepoints
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.blocking import Portal, SyncWrapper, blocking, blocking_as
from dsec.composition_forks import ForkOptions
from dsec.concurrency import gather
from dsec.creation import Settings
from dsec.forward import AsyncForward
from dsec.grading import Grade, GradeOptions
from dsec.process import Command
from dsec.sandbox import AsyncSandbox, Sandbox, handle_on
from dsec.snapshots import Paths
from dsec_events.api import subjects, wire
from dsec_events.api.compositions import (
    ChangeComposition,
    CompositionInfo,
)
from dsec_events.api.control_calls import SandboxInfo
from dsec_events.api.savepoint_calls import FileDiff
from dsec_events.model.errors import InvalidRequest, NotFound, Unavailable

PAST_MEMBERS = """
    select service, arg_max(id, serial) as id from sandboxes where composition = ?
    group by service order by service
"""


class AsyncComposition:
    """A handle on a composition. `app["db"]` is the sandbox of the service `db`.

    Leaving `async with` stops the composition. Dropping the handle does not.
    """

    def __init__(self, connection: Connection, id: str, members: dict[str, AsyncSandbox]) -> None:
        self.id = id
        self._connection = connection
        self._members = members
        self._forwards: dict[tuple[str, int], AsyncForward] = {}
        self._opening = asyncio.Lock()

    def __repr__(self) -> str:
        return f"<AsyncComposition {self.id}: {', '.join(self)}>"

    def __getitem__(self, service: str) -> AsyncSandbox:
        if service not in self._members:
            raise KeyError(f"there is no service {service!r}; there are: {', '.join(self)}")
        return self._members[service]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with suppress(NotFound):  # it ended so long ago that it has been forgotten
            await self.stop()

    async def info(self) -> CompositionInfo:
        """Return the current state of each service's sandbox."""
        return await creation.get_composition(self._connection, self.id)

    async def address(self, service: str, port: int) -> str:
        """Return a local `HOST:PORT` that leads to a service's TCP `port`, until `stop`.

        The local port is a free one, so any number of copies can publish the same port.
        """
        async with self._opening:
            if (service, port) not in self._forwards:
                self._forwards[service, port] = await self[service].forward(port)
            forward = self._forwards[service, port]
        return f"{forward.host}:{forward.port}"

    async def pause(self) -> CompositionInfo:
        """Freeze every member and free its memory. A call on any member wakes them all."""
        return await self._change(subjects.COMPOSITION_PAUSE)

    async def resume(self) -> CompositionInfo:
        """Resume every member."""
        return await self._change(subjects.COMPOSITION_RESUME)

    async def stop(self) -> CompositionInfo:
        """Stop every member, and return once all have ended. Its networks and volumes go too."""
        while self._forwards:
            await self._forwards.popitem()[1].close()
        return await self._change(subjects.COMPOSITION_STOP)

    async def fork(
        self,
        count: int,
        *,
        at: int | None = None,
        service: str | None = None,
        exclude: Paths = (),
        trusted: bool = False,
        **overrides: Unpack[ForkOptions],
    ) -> list["AsyncComposition"]:
        """Create `count` copies, each with its own networks and volumes. All start, or none stays.

        A copy has the files and volumes of one instant. Its main processes start again, except
        those that had completed. The arguments are those of `Sandbox.fork`, for every member.
        With `savepoints`, that instant can be `at` a step of a `service`, even after the end.
        """
        if at is None and service is not None:
            raise InvalidRequest("a fork has all services. `service` says whose step `at` is")
        step = None if at is None else (self._node(self._named(service, "whose step it is")), at)
        forks = await composition_forks.fork(
            self._connection, self.id, count, exclude, overrides, trusted=trusted, at=step
        )
        return [handle(self._connection, each) for each in forks]

    async def diff(self, step: int | None = None, *, service: str | None = None) -> list[FileDiff]:
        """Return what a step of a `service` changed in all services and volumes, or what all did.

        The composition needs `savepoints`, and may have ended.
        """
        if step is None:
            asked = (savepoints.latest(self._connection, self._node(each)) for each in self)
            found = dict(zip(self, await gather(asked), strict=True))
            times = {name: each.at if each else 0.0 for name, each in found.items()}
            service = max(times, key=times.__getitem__)
        return await self[self._named(service, "whose step it is")].diff(step)

    async def rewind(self, step: int, *, service: str | None = None, id: str | None = None) -> None:
        """Put all services and volumes back as they were after a step of a `service`.

        This is `app[service].rewind`. It ends all processes, and returns once the main processes
        are ready again. The composition needs `savepoints`.
        """
        await self[self._named(service, "whose step it is")].rewind(step, id=id)

    async def grade(
        self, command: Command, *, service: str | None = None, **arguments: Unpack[GradeOptions]
    ) -> Grade:
        """Grade a `service` in a fresh copy of the composition, and record its reward.

        This is `app[service].grade`. Every service's changes are reviewed, and the volumes are
        copied. One service alone need not be named. `at` is a step of that service.
        """
        return await self[self._named(service, "to grade")].grade(command, **arguments)

    def _named(self, service: str | None, role: str) -> str:
        if service is None and len(self._members) == 1:
            (service,) = self
        if service is None or service not in self._members:
            raise InvalidRequest(f"name the `service` {role}, one of: {', '.join(self)}")
        return service

    def _node(self, service: str) -> NodeClient:
        return NodeClient(self._connection, self[service].id, None)

    async def _change(self, verb: str) -> CompositionInfo:
        request = ChangeComposition(id=self.id, call=wire.new_id())
        return await self._connection.call(verb, request, CompositionInfo)


def handle(connection: Connection, info: CompositionInfo) -> AsyncComposition:
    members = {name: handle_on(connection, each) for name, each in info.services.items()}
    return AsyncComposition(connection, info.id, members)


def from_history(connection: Connection, id: str, rows: list[dict[str, Any]]) -> AsyncComposition:
    """Return a handle on the composition for which `PAST_MEMBERS` gave these rows."""
    if not rows:
        raise NotFound(f"there is no composition {id}")
    members = {row["service"]: AsyncSandbox(connection, row["id"], None) for row in rows}
    return AsyncComposition(connection, id, members)


async def create(
    connection: Connection, services: Settings, volumes: Settings, id: str | None
) -> AsyncComposition:
    """Send the request. If it is cancelled and the caller gave no `id`, stop the composition."""
    request = creation.parse_composition(services, volumes, id or wire.new_id())
    try:
        info = await creation.send_composition(connection, request)
    except asyncio.CancelledError:
        if id is None:  # nobody else knows the id, so nobody else could stop it
            subject = connection.subject(subjects.COMPOSITION_STOP)
            with suppress(Unavailable):  # then its idle timeout ends it
                await (await connection.bus()).publish(subject, wire.encode({"id": request.id}))
        raise
    return handle(connection, info)


def group(sandboxes: list[SandboxInfo]) -> list[CompositionInfo]:
    """The compositions that these sandboxes are members of."""
    found: dict[str, dict[str, SandboxInfo]] = {}
    for each in sandboxes:
        if each.composition is not None and each.service is not None:
            found.setdefault(each.composition, {})[each.service] = each
    return [CompositionInfo(id, services) for id, services in found.items()]


def compositions(portal: Portal, inner: list[AsyncComposition]) -> list["Composition"]:
    return [Composition(portal, each) for each in inner]


class Composition(SyncWrapper[AsyncComposition]):
    """A handle on a composition. `app["db"]` is the sandbox of the service `db`.

    Leaving `with` stops the composition. Dropping the handle does not.
    """

    @property
    def id(self) -> str:
        return self._inner.id

    def __getitem__(self, service: str) -> Sandbox:
        return Sandbox(self._portal, self._inner[service])

    def __iter__(self) -> Iterator[str]:
        return iter(self._inner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._portal.wait(self._inner.__aexit__())

    info = blocking(AsyncComposition.info)
    address = blocking(AsyncComposition.address)
    fork = blocking_as(compositions, AsyncComposition.fork)
    diff = blocking(AsyncComposition.diff)
    rewind = blocking(AsyncComposition.rewind)
    grade = blocking(AsyncComposition.grade)
    pause = blocking(AsyncComposition.pause)
    resume = blocking(AsyncComposition.resume)
    stop = blocking(AsyncComposition.stop)
