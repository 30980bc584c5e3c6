"""One running Firecracker."""

import asyncio
import errno
import os
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path

from dsec_events.errors import InvalidRequest
from dsec_layers.programs import output_of
from dsec_nodes.machine import console
from dsec_nodes.machine.firecracker import api
from dsec_nodes.machine.firecracker.jail import API_SOCKET, Jail
from dsec_nodes.machine.firecracker.parts import VSOCK
from dsec_nodes.machine.vmm import Port

SNAPSHOT = ("state", "memory")
"""The files of a snapshot, in its folder and in a chroot."""
DRAFTS = ("state.draft", "memory.draft")
"""What Firecracker writes, in its housing's folder and in its chroot."""
ANSWER_SECONDS = 60
_UNUSED_PORT = 1023
_MAX_GREETING_BYTES = len(b"OK 4294967295\n")


class FirecrackerMonitor:
    def __init__(self, jail: Jail, folder: Path) -> None:
        self._jail = jail
        self._folder = folder
        self.api = api.Api(partial(jail.dial, API_SOCKET))

    async def await_api(self) -> str:
        """Returns Firecracker's version, once the jailer has handed over to it."""
        async with asyncio.timeout(api.TIMEOUT_SECONDS):
            while True:
                with suppress(FileNotFoundError, ConnectionRefusedError):
                    return await self.api.version()
                await asyncio.sleep(0.005)

    async def connect(self, port: Port) -> socket.socket:
        async with asyncio.timeout(ANSWER_SECONDS):
            return await self._connect(port)

    async def knock(self) -> None:
        """Return once the guest's vsock driver has turned a connection away."""
        with suppress(ConnectionRefusedError):
            (await self._connect(_UNUSED_PORT)).close()

    async def save(self, snapshot: Path) -> None:
        await self.api.set_state("Paused")
        try:
            await self.api.create_snapshot(*DRAFTS)
            await asyncio.to_thread(self._publish, snapshot)
        finally:
            for draft in DRAFTS:
                os.truncate(self._folder / draft, 0)

    async def proceed(self) -> None:
        if await self.api.state() == "Running":
            return
        await self.api.set_state("Resumed")
        # A snapshot leaves word for the guest to drop its streams. It would also drop, in silence,
        # one that came at the same moment. It has read that word by the time of a second answer.
        async with asyncio.timeout(ANSWER_SECONDS):
            await self.knock()
            await self.knock()

    async def squeeze(self, balloon_mb: int) -> None:
        await self.api.set_balloon(balloon_mb)

    async def read_console(self, offset: int) -> tuple[int, bytes]:
        return console.read_log(self._folder, offset)

    async def write_console(self, data: bytes) -> None:
        await console.type_in(self._folder, data)

    async def screenshot(self) -> bytes:
        raise InvalidRequest('a microvm has no screen; use the backend "vm"')

    async def kill(self) -> None:
        await self._jail.kill()

    async def _connect(self, port: int) -> socket.socket:
        """Firecracker says nothing until the guest has loaded its driver."""
        loop, stream = asyncio.get_running_loop(), await self._jail.dial(VSOCK)
        try:
            await loop.sock_sendall(stream, b"CONNECT %d\n" % port)
            greeting = b""
            # A byte at a time, because what follows is the guest's.
            while len(greeting) < _MAX_GREETING_BYTES and (byte := await loop.sock_recv(stream, 1)):
                greeting += byte
                if greeting.startswith(b"OK ") and byte == b"\n":
                    return stream
            raise ConnectionRefusedError(errno.ECONNREFUSED, f"the guest has no port {port:d}")
        except BaseException:
            stream.close()
            raise

    def _publish(self, snapshot: Path) -> None:
        """A copy, which no monitor can write to, and in which unused memory takes no room."""
        snapshot.mkdir(exist_ok=True)
        for draft, name in zip(DRAFTS, SNAPSHOT, strict=True):
            files = str(self._folder / draft), str(snapshot / name)
            output_of(["cp", "--sparse=always", "--", *files], timeout=api.SNAPSHOT_SECONDS)
            (snapshot / name).chmod(0o444)
