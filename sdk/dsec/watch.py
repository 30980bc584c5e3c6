"""Watches a folder in a sandbox."""

from typing import Self

from dsec._transport.node_client import NodeClient
from dsec.blocking import SyncWrapper, blocking
from dsec.files import AnyPath, close_pipe, remote
from dsec_events.api import node_calls, wire
from dsec_events.api.node_calls import FileEvent, FileEvents, unescape


class AsyncWatch:
    """A watch on a folder. It outlives the handle, until it is closed or unread for 10 minutes.

    Any client can go on reading it with `sandbox.get_watch(id)`.
    """

    def __init__(self, node: NodeClient, id: str, offset: int) -> None:
        self.id = id
        self._node = node
        self._offset = offset

    def __repr__(self) -> str:
        return f"<AsyncWatch {self.id} in {self._node.sandbox}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def read(self, *, wait: float = 0) -> list[FileEvent]:
        """Return the next events. If there are none, wait for up to `wait` seconds, 60 at most.

        This does not wake a paused sandbox. If events were lost, it raises `FileError`.
        """
        sandbox = self._node.sandbox
        call = node_calls.ReadWatch(sandbox=sandbox, pipe=self.id, offset=self._offset, wait=wait)
        found, _ = await self._node.call(call, FileEvents)
        self._offset = found.offset
        return [FileEvent(unescape(each.path), each.kind) for each in found.events]

    async def close(self) -> None:
        """End the watch."""
        await close_pipe(self._node, self.id)


async def start(node: NodeClient, path: AnyPath, recursive: bool, user: str | None) -> AsyncWatch:
    call = node_calls.Watch(
        sandbox=node.sandbox, pipe=wire.new_id(), path=remote(path), recursive=recursive, user=user
    )
    while not (offset := (await node.call(call, FileEvents))[0].offset):
        pass  # it is still going through a large tree
    return AsyncWatch(node, call.pipe, offset)


async def find(node: NodeClient, id: str) -> AsyncWatch:
    found, _ = await node.call(node_calls.ReadWatch(sandbox=node.sandbox, pipe=id), FileEvents)
    return AsyncWatch(node, id, found.offset)


class Watch(SyncWrapper[AsyncWatch]):
    """A watch on a folder. It outlives the handle, until it is closed or unread for 10 minutes.

    Any client can go on reading it with `sandbox.get_watch(id)`.
    """

    @property
    def id(self) -> str:
        return self._inner.id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    read = blocking(AsyncWatch.read)
    close = blocking(AsyncWatch.close)
