"""One TCP connection to a port in a sandbox, which needs no network for it."""

from typing import Self

from dsec._transport.node_client import NodeClient, as_bytes
from dsec.blocking import SyncWrapper, blocking
from dsec.files import close_pipe
from dsec_events.api import node_calls, wire
from dsec_events.api.node_calls import PipeChunk
from dsec_events.model.errors import InvalidRequest

WRITE_BYTES = 256 << 10


class AsyncPortConnection:
    """A connection to a port on a sandbox's loopback. One task may read while another writes."""

    def __init__(self, node: NodeClient, pipe: str, first: bytes, has_ended: bool) -> None:
        self._node = node
        self._pipe = pipe
        self._unread, self._has_ended = first, has_ended
        self._received, self._sent = len(first), 0

    def __repr__(self) -> str:
        return f"<AsyncPortConnection to {self._node.sandbox}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def read(self) -> bytes:
        """Wait for the server's next bytes, or return `b""` once it sends no more.

        If nothing listens on the port, this raises `NotFound`.
        """
        data, self._unread = self._unread, b""
        while not (data or self._has_ended):
            pull = node_calls.Pull(
                sandbox=self._node.sandbox, pipe=self._pipe, offset=self._received, duplex=True
            )
            header, body = await self._node.call(pull, PipeChunk)
            data, self._has_ended = bytes(body), header.last
            self._received += len(data)
        return data

    async def write(self, data: bytes | str = b"", *, close: bool = False) -> bool:
        """Send bytes and, with `close`, end this direction. Return whether the server takes more.

        This waits while the server does not read.
        """
        rest = memoryview(as_bytes(data))
        while rest:
            ack = await self._push(rest[:WRITE_BYTES], close=False)
            if ack.closed:
                return False
            taken = min(max(ack.size - self._sent, 0), len(rest))
            rest, self._sent = rest[taken:], self._sent + taken
        if close:
            await self._push(rest, close=True)
        return not close

    async def close(self) -> None:
        """End both directions."""
        await close_pipe(self._node, self._pipe)

    async def _push(self, data: memoryview, close: bool) -> node_calls.ChunkAck:
        push = node_calls.Push(
            sandbox=self._node.sandbox, pipe=self._pipe, offset=self._sent, close=close
        )
        return (await self._node.call(push, node_calls.ChunkAck, data))[0]


async def connect(node: NodeClient, port: int) -> AsyncPortConnection:
    if not 0 < port <= 0xFFFF:
        raise InvalidRequest("a port is a number from 1 to 65535")
    wire.keep_chunks_in_the_heap()
    call = node_calls.Connect(sandbox=node.sandbox, pipe=wire.new_id(), port=port)
    try:
        header, data = await node.call(call, PipeChunk)
    except BaseException:
        await close_pipe(node, call.pipe)
        raise
    return AsyncPortConnection(node, call.pipe, bytes(data), header.last)


class PortConnection(SyncWrapper[AsyncPortConnection]):
    """A connection to a port on a sandbox's loopback. One thread may read while another writes."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    read = blocking(AsyncPortConnection.read)
    write = blocking(AsyncPortConnection.write)
    close = blocking(AsyncPortConnection.close)
