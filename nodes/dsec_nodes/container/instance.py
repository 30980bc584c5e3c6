"""One container, known only by its socket and its cgroup. It holds no descriptor."""

import asyncio
import errno
import os
import select
import signal
import socket
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress

from dsec_events.errors import Unavailable
from dsec_events.spec import Usage
from dsec_nodes.container import hierarchy
from dsec_nodes.container.cgroups import Cgroups

DESTROY_SECONDS = 60


class Container:
    def __init__(self, name: str, folder: str, cgroups: Cgroups, threads: Executor) -> None:
        self._name = name
        self._folder = folder
        self._cgroups = cgroups
        self._threads = threads
        self._usage = Usage()
        self._destroying = asyncio.Lock()

    def listen(self) -> socket.socket:
        """The socket that the init will accept on. Fails if the name is taken."""
        with ExitStack() as on_failure, self._address() as address:
            listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(address)
            listener.listen()
            on_failure.pop_all()
        return listener

    async def connect(self) -> socket.socket:
        with ExitStack() as on_failure, self._address() as address:
            stream = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            stream.setblocking(False)
            stream.connect(address)  # never pending: it succeeds, or fails at once
            on_failure.pop_all()
        return stream

    async def destroy(self) -> Usage:
        async with self._destroying:
            await asyncio.get_running_loop().run_in_executor(self._threads, self.demolish)
        return self._usage

    def demolish(self) -> None:
        """Blocks. The mounts, the disk and the namespaces go with the last process."""
        deadline = time.monotonic() + DESTROY_SECONDS
        while not self._try_to_demolish():
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"sandbox {self._name} still has processes {DESTROY_SECONDS} s after SIGKILL; "
                    "see the kernel's log for a stuck device"
                )
            time.sleep(0.002)
        with suppress(FileNotFoundError):
            os.unlink(f"{self._folder}/{self._name}")

    def _try_to_demolish(self) -> bool:
        for pid in self._residents():
            self._kill(pid)
        with suppress(FileNotFoundError):  # half made, or measured before its cgroups went
            self._usage = self._cgroups.usage(self._name)
        try:
            self._cgroups.remove(self._name)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            return False
        return True

    def _residents(self) -> list[str]:
        """The init, and any child that it has only just forked. Its end is the end of all."""
        try:
            return hierarchy.read(f"{self._cgroups.home(self._name)}/cgroup.procs").split()
        except FileNotFoundError:
            return []

    def _kill(self, pid: str) -> None:
        with suppress(ProcessLookupError), ExitStack() as stack:
            pidfd = os.pidfd_open(int(pid))
            stack.callback(os.close, pidfd)
            # The pid may have been reused before we pinned it. v1 caches its list of members,
            # so ask the process instead.
            with suppress(FileNotFoundError):
                if self._cgroups.holds(self._name, hierarchy.read(f"/proc/{pid}/cgroup")):
                    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
                    exited = select.poll()
                    exited.register(pidfd, select.POLLIN)
                    exited.poll(1000)

    @contextmanager
    def _address(self) -> Iterator[str]:
        """A socket's address has room for 107 bytes, and the folder's path may be longer."""
        folder = os.open(self._folder, os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/{self._name}"
        finally:
            os.close(folder)
