"""Port forwarding from this machine into a sandbox, which needs no network for it."""

import asyncio
import logging
from collections.abc import Generator
from contextlib import suppress
from typing import Any, Self

from dsec._transport.node_client import NodeClient
from dsec.blocking import SyncWrapper, blocking
from dsec.port_connection import WRITE_BYTES, AsyncPortConnection, connect
from dsec_events.model.errors import Error, InvalidRequest

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 256


class AsyncForward:
    """A local port that is forwarded to `remote_port` in a sandbox.

    It listens on `host` and `port` once it is awaited, or entered with `async with`.
    """

    def __init__(self, node: NodeClient, remote_port: int, host: str, port: int) -> None:
        self.host = host
        self.port = port
        self.remote_port = remote_port
        self._node = node
        self._server: asyncio.Server | None = None
        self._relays: set[asyncio.Task[None]] = set()

    def __repr__(self) -> str:
        target = f"{self._node.sandbox}:{self.remote_port}"
        return f"<AsyncForward {self.host}:{self.port} to {target}>"

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._server is None:
            if not (0 < self.remote_port <= 0xFFFF and 0 <= self.port <= 0xFFFF):
                raise InvalidRequest("a port is a number from 1 to 65535")
            try:
                self._server = await asyncio.start_server(self._accept, self.host, self.port)
            except OSError as error:
                raise InvalidRequest(f"cannot listen on {self.host}:{self.port}: {error}") from None
            self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self, timeout: float = 0) -> None:
        """Stop listening, and close the connections that have not ended after `timeout` seconds."""
        if self._server is not None:
            self._server.close()
        if timeout and self._relays:
            await asyncio.wait(self._relays, timeout=timeout)
        for relay in self._relays:
            relay.cancel()
        if self._relays:
            await asyncio.wait(self._relays)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._relays) >= MAX_CONNECTIONS:
            logger.warning("%r refused a connection: it has %d", self, MAX_CONNECTIONS)
            writer.close()
            return
        relay = asyncio.create_task(self._relay(reader, writer))
        self._relays.add(relay)
        relay.add_done_callback(self._relays.discard)

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with (
                await connect(self._node, self.remote_port) as connection,
                asyncio.TaskGroup() as group,
            ):
                group.create_task(_send(reader, connection))
                while data := await connection.read():
                    writer.write(data)
                    await writer.drain()
                with suppress(RuntimeError):  # how uvloop reports a peer that has gone
                    writer.write_eof()
        except* (OSError, RuntimeError) as errors:
            logger.debug("%r: a local peer hung up: %r", self, errors.exceptions[0])
        except* Error as errors:
            logger.warning("%r dropped a connection: %s", self, errors.exceptions[0])
        finally:
            writer.close()


async def _send(reader: asyncio.StreamReader, connection: AsyncPortConnection) -> None:
    while await connection.write(data := await reader.read(WRITE_BYTES), close=not data):
        pass


class Forward(SyncWrapper[AsyncForward]):
    """A local port that is forwarded to `remote_port` in a sandbox.

    It listens on `host` and `port` until it is closed, or its `with` block ends.
    """

    @property
    def host(self) -> str:
        return self._inner.host

    @property
    def port(self) -> int:
        return self._inner.port

    @property
    def remote_port(self) -> int:
        return self._inner.remote_port

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = blocking(AsyncForward.close)
