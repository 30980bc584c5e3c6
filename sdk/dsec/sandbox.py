"""One sandbox, as its user holds it."""

from typing import Self

from dsec.blocking import Face, blocking
from dsec.connection import Connection
from dsec_events import subjects
from dsec_events.requests import Identify, Renew, SandboxInfo


class AsyncSandbox:
    """A handle on a sandbox. Leaving `async with` stops it; dropping the handle does not."""

    def __init__(self, connection: Connection, id: str, node: str | None) -> None:
        self.id = id
        self._connection = connection
        self._node = node  # None if it had not started when this handle was made

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def info(self) -> SandboxInfo:
        """What is known of the sandbox now. This does not count as activity."""
        return await self._connection.call(subjects.GET, Identify(id=self.id), SandboxInfo)

    async def renew(self, lifetime: float) -> SandboxInfo:
        """Let it live for `lifetime` seconds from now, whatever its lifetime was."""
        request = Renew(id=self.id, lifetime=lifetime)
        return await self._connection.call(subjects.RENEW, request, SandboxInfo)

    async def stop(self) -> SandboxInfo:
        """End it, and return once it has ended. Stopping it again does no harm."""
        return await self._connection.call(subjects.STOP, Identify(id=self.id), SandboxInfo)


class Sandbox(Face[AsyncSandbox]):
    """A handle on a sandbox. Leaving `with` stops it; dropping the handle does not."""

    @property
    def id(self) -> str:
        return self._inner.id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    info = blocking(AsyncSandbox.info)
    renew = blocking(AsyncSandbox.renew)
    stop = blocking(AsyncSandbox.stop)
