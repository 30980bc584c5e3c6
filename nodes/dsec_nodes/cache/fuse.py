"""A FUSE file system of one folder with read-only files, served from the event loop.

It speaks the kernel's protocol (fuse(4), <linux/fuse.h>) itself, as it needs only six requests.
libfuse's bindings would hold a thread for each read that waits for the store.
"""

import asyncio
import errno
import itertools
import os
import stat
import struct
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from dsec_nodes.container import linux

DEVICE = "/dev/fuse"
MAX_READS = 256
"""At once. The kernel makes further readers wait."""

_VERSION = 7, 31
_ROOT = 1
_LOOKUP, _FORGET, _GETATTR, _OPEN, _READ, _RELEASE, _INIT, _BATCH_FORGET = (
    1, 2, 3, 14, 15, 18, 26, 42,
)  # fmt: skip
_ASYNC_DIO, _PARALLEL_DIROPS, _MAX_PAGES = 1 << 15, 1 << 18, 1 << 22
_FOPEN_DIRECT_IO = 1  # the file system that is mounted from the file has the only cached copy
_PAGES_A_READ = 256
_VALID_SECONDS = 3600
_UMOUNT_NOFOLLOW = 8
_MS_RDONLY = 1

_REQUEST = struct.Struct("=IIQQ16x")  # length, opcode, unique, node
_REPLY = struct.Struct("=IiQ")  # length, error, unique
_INIT_OUT = struct.Struct("=IIIIHHIIH34x")
_ATTRIBUTES = struct.Struct("=QQQ36xII20x")  # inode, size, blocks, mode, links
_ENTRY_OUT = struct.Struct("=Q8xQQ8x")  # node, and how long its name and attributes hold
_ATTR_OUT = struct.Struct("=Q8x")
_OPEN_OUT = struct.Struct("=8xI4x")
_READ_IN = struct.Struct("=8xQI")  # offset, size
_FORGET_ONE = struct.Struct("=QQ")  # node, lookups


class Files(Protocol):
    """An `OSError`'s errno goes to the reader."""

    async def size(self, name: str) -> int: ...

    async def read(self, name: str, offset: int, length: int) -> bytes: ...


@contextmanager
def mounted(point: Path) -> Iterator[int]:
    """Gives the device. Once that is closed, however it happens, every read fails."""
    device = os.open(DEVICE, os.O_RDWR | os.O_NONBLOCK)
    try:
        # A monitor opens layers under its own uid. The folder above `point` keeps others out.
        options = f"fd={device},rootmode={stat.S_IFDIR:o},user_id=0,group_id=0,allow_other".encode()
        flags = _MS_RDONLY | linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC
        linux.syscall("mount", b"dsec", bytes(point), b"fuse.dsec", flags, options)
        yield device
    finally:
        os.close(device)
        unmount(point)


def unmount(point: Path) -> None:
    try:
        linux.syscall("umount2", bytes(point), linux.MNT_DETACH | _UMOUNT_NOFOLLOW)
    except OSError as error:
        if error.errno != errno.EINVAL:  # nothing is mounted there
            raise


class Server:
    def __init__(
        self, device: int, files: Files, spawn: Callable[[Coroutine[Any, Any, None]], object]
    ) -> None:
        self._device = device
        self._files = files
        self._spawn = spawn
        self._numbers = itertools.count(_ROOT + 1)
        self._nodes: dict[str, int] = {}
        self._known: dict[int, tuple[str, int]] = {}  # a node's name and size
        self._lookups: Counter[int] = Counter()

    async def run(self) -> None:
        """Serve until cancelled. Raises `OSError` if someone aborts the connection."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._device, readable.set)
        try:
            while True:
                try:
                    self._dispatch(os.read(self._device, 1 << 14))
                except BlockingIOError:
                    readable.clear()
                    await readable.wait()
        finally:
            loop.remove_reader(self._device)

    def _dispatch(self, request: bytes) -> None:
        _, opcode, unique, node = _REQUEST.unpack_from(request)
        body = request[_REQUEST.size :]
        if opcode == _READ:
            read = self._files.read(self._known[node][0], *_READ_IN.unpack_from(body))
            self._spawn(self._reply_when_done(unique, read))
        elif opcode == _LOOKUP:
            self._spawn(self._reply_when_done(unique, self._look_up(os.fsdecode(body[:-1]))))
        elif opcode == _GETATTR:
            self._reply(unique, _ATTR_OUT.pack(_VALID_SECONDS) + self._attributes(node))
        elif opcode == _OPEN:
            self._reply(unique, _OPEN_OUT.pack(_FOPEN_DIRECT_IO))
        elif opcode == _RELEASE:
            self._reply(unique)
        elif opcode == _FORGET:
            self._forget(node, *struct.unpack("=Q", body))
        elif opcode == _BATCH_FORGET:
            for forgotten in _FORGET_ONE.iter_unpack(body[8:]):
                self._forget(*forgotten)
        elif opcode == _INIT:
            flags = _ASYNC_DIO | _PARALLEL_DIROPS | _MAX_PAGES
            limits = MAX_READS, MAX_READS, 4096, 1, _PAGES_A_READ
            self._reply(unique, _INIT_OUT.pack(*_VERSION, 0, flags, *limits))
        else:
            self._reply(unique, error=errno.ENOSYS)

    async def _look_up(self, name: str) -> bytes:
        size = await self._files.size(name)
        node = self._nodes.setdefault(name, next(self._numbers))
        self._known[node] = name, size
        self._lookups[node] += 1
        return _ENTRY_OUT.pack(node, _VALID_SECONDS, _VALID_SECONDS) + self._attributes(node)

    def _forget(self, node: int, lookups: int) -> None:
        self._lookups[node] -= lookups
        if self._lookups[node] <= 0:
            del self._lookups[node]
            if known := self._known.pop(node, None):
                del self._nodes[known[0]]

    def _attributes(self, node: int) -> bytes:
        if node == _ROOT:
            return _ATTRIBUTES.pack(node, 0, 0, stat.S_IFDIR | 0o500, 2)
        return _ATTRIBUTES.pack(node, self._known[node][1], 0, stat.S_IFREG | 0o444, 1)

    async def _reply_when_done(self, unique: int, work: Coroutine[Any, Any, bytes]) -> None:
        try:
            data = await work
        except OSError as error:
            self._reply(unique, error=error.errno or errno.EIO)
        else:
            self._reply(unique, data)

    def _reply(self, unique: int, data: bytes = b"", error: int = 0) -> None:
        with suppress(FileNotFoundError):  # the reader was killed, and its request withdrawn
            os.writev(self._device, [_REPLY.pack(_REPLY.size + len(data), -error, unique), data])
