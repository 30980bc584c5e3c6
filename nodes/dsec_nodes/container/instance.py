"""One running container."""

import asyncio
import errno
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from dsec_events.model.errors import SandboxEnded, Unavailable
from dsec_events.model.spec import Spec, Usage
from dsec_layers import upper
from dsec_nodes.backend import Footprint, NetworkFiles, PageOutResult
from dsec_nodes.container import changes, paging
from dsec_nodes.container.sandbox_disk import ContainerDisk
from dsec_nodes.host.contention import CpuTimes
from dsec_nodes.host.linux import socket_address
from dsec_nodes.isolation import disk, hierarchy, name_server
from dsec_nodes.isolation.cgroups import Cgroups
from dsec_nodes.isolation.snapshot import EXCLUDED, abort_check

DESTROY_SECONDS = 60
FREEZE_SECONDS = 30


class Container:
    """A container, identified only by its socket and its cgroups. It holds no descriptor."""

    def __init__(self, name: str, folder: str, cgroups: Cgroups, threads: Executor) -> None:
        self.disk: ContainerDisk | None = None
        self._name = name
        self._folder = folder
        self._cgroups = cgroups
        self._threads = threads
        self._usage = Usage()
        self._swap_in = paging.SwapIn(cgroups, name)
        self._destroying = asyncio.Lock()
        self._ending = False
        # A pause, a snapshot and a `hold` share the freezer, and the last to finish thaws it.
        self._freezer = threading.Lock()
        self._paused, self._copying, self._held = False, 0, False

    def listen(self) -> socket.socket:
        """Bind the socket that the init will accept on. Fails if the name is taken."""
        with ExitStack() as on_failure, socket_address(self._folder, self._name) as address:
            listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(address)
            listener.listen()
            on_failure.pop_all()
        return listener

    async def connect(self) -> socket.socket:
        with ExitStack() as on_failure, socket_address(self._folder, self._name) as address:
            stream = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            stream.setblocking(False)
            stream.connect(address)  # never pending: it succeeds, or fails at once
            on_failure.pop_all()
        return stream

    def network_namespace(self) -> AbstractContextManager[int]:
        return self._file_of_init("ns/net")

    def tcp_accepts(self) -> int:
        with self._file_of_init("net/snmp") as fd, open(fd, closefd=False) as file:
            counts = dict(zip(*(row.split() for row in file if row[:4] == "Tcp:"), strict=True))
        return int(counts["PassiveOpens"])

    @contextmanager
    def network_files(self, held: int | NetworkFiles) -> Iterator[NetworkFiles]:
        if isinstance(held, int):
            held = NetworkFiles(fd := name_server.table_fd(held), fd + 1)
        with (
            self._file_of_init(f"fd/{held.names}", os.O_RDWR) as names,
            self._file_of_init(f"fd/{held.namespace}") as namespace,
        ):
            yield NetworkFiles(names, namespace)

    @contextmanager
    def _file_of_init(self, path: str, flags: int = os.O_RDONLY) -> Iterator[int]:
        """Open a file in the init's folder of /proc."""
        with ExitStack() as stack:
            for pid in self._init_pids():
                with suppress(ProcessLookupError, FileNotFoundError), self._pidfd_of(pid) as pidfd:
                    if pidfd is not None:
                        stack.callback(os.close, fd := os.open(f"/proc/{pid}/{path}", flags))
                        signal.pidfd_send_signal(pidfd, 0)  # it lives, so the pid was still its own
                        break
            else:
                raise ProcessLookupError("the sandbox's init has died")
            yield fd

    def copy_changes(
        self, target: Path, selection: upper.Selection, check: Callable[[], None]
    ) -> upper.CopyResult:
        check = abort_check(check, lambda: self._ending)
        with self.frozen(check), ExitStack() as stack:
            if selection.tree is not None and selection.mount is None:
                whole = upper.Overlay(selection.tree, (), upper.Ids())
                return upper.copy_changes(whole, target, selection, check)
            overlay = stack.enter_context(self.overlay())
            if selection.tree is not None:
                overlay = replace(overlay, upper=selection.tree, ids=upper.Ids())
            return upper.copy_changes(overlay, target, selection.without(EXCLUDED), check)

    @contextmanager
    def overlay(self) -> Iterator[upper.Overlay]:
        with ExitStack() as stack:
            for pid in self._init_pids():  # any living one has the overlay mounted
                with suppress(ProcessLookupError, FileNotFoundError, SandboxEnded):
                    if (pidfd := stack.enter_context(self._pidfd_of(pid))) is not None:
                        overlay = stack.enter_context(changes.overlay_of(pid, pidfd))
                        break
            else:
                raise SandboxEnded("the sandbox's init has died")
            yield overlay

    def root(self) -> AbstractContextManager[int]:
        return self._file_of_init("root", os.O_PATH | os.O_DIRECTORY)

    async def freeze(self) -> None:
        with self._freezer:
            self._paused = True
        try:
            with self._unless_ended():
                for seconds in self._freezing():
                    await asyncio.sleep(seconds)
        except BaseException:
            await self.thaw()
            raise

    async def page_out(self) -> PageOutResult:
        with self._unless_ended():
            return await paging.page_out(self._cgroups, self._name)

    async def thaw(self) -> None:
        with suppress(SandboxEnded), self._unless_ended():
            self._swap_in.begin()
        with self._freezer:
            self._paused = False
            self._thaw_unless_held()

    async def hold(self) -> None:
        with self._freezer:
            self._held = True
        with self._unless_ended():
            for seconds in self._freezing(strict=False):
                await asyncio.sleep(seconds)

    async def release(self) -> None:
        with self._freezer:
            self._held = False
            self._thaw_unless_held()

    async def freeze_commands(self, spared: Callable[[], Awaitable[set[str]]]) -> None:
        try:
            await self.hold()  # so that no process forks, and no cgroup empties and is reused
            with self._unless_ended():
                groups = await asyncio.to_thread(self._cgroups.command_groups, self._name)
                groups -= await spared()
                await asyncio.to_thread(self._cgroups.freeze_commands, self._name, groups)
        finally:
            await self.release()

    def thaw_commands(self) -> None:
        with suppress(SandboxEnded), self._unless_ended():
            self._cgroups.thaw_commands(self._name)

    def memory_mb(self) -> float:
        with suppress(SandboxEnded), self._unless_ended():
            return self._cgroups.memory_mb(self._name)
        return 0.0

    async def footprint(self) -> Footprint:
        return Footprint(self.disk.used_bytes() if self.disk else 0, len(self.threads()))

    def usage(self) -> Usage:
        with self._unless_ended():
            return self._cgroups.usage(self._name)

    def cpu_times(self) -> CpuTimes:
        with self._unless_ended():
            times, swapping_in = self._cgroups.cpu_times(self._name), self._swap_in.seconds()
        return replace(times, swapping_in=swapping_in) if swapping_in else times

    def threads(self) -> list[str]:
        with self._unless_ended():
            return self._cgroups.threads(self._name)

    def set_cpu_weight(self, spec: Spec, sandboxes: float) -> None:
        with self._unless_ended():
            self._cgroups.set_cpu_weight(self._name, spec, sandboxes)

    @contextmanager
    def frozen(self, check: Callable[[], None]) -> Iterator[None]:
        """Keep the workload frozen for a snapshot. It stays frozen afterwards if it is paused."""
        check()
        with self._freezer, self._unless_ended():
            if not (self._copying or self._held):
                self._paused |= self._cgroups.is_frozen(self._name)  # by an earlier agent
            self._copying += 1
        try:
            with self._unless_ended():
                for seconds in self._freezing(strict=False):
                    time.sleep(seconds)
                    check()
            yield
        finally:
            with self._freezer:
                self._copying -= 1
                self._thaw_unless_held()

    def _freezing(self, *, strict: bool = True) -> Iterator[float]:
        """Freeze the workload, yielding how long to sleep until every process has stopped.

        A process in a system call stops only when the call returns. Without `strict`, the wait for
        it times out with no error, or a workload could fail its snapshots at will.
        """
        began = time.monotonic()
        frozen = self._cgroups.freeze(self._name)
        self._signal_init()
        while not frozen:
            if (waited := time.monotonic() - began) > FREEZE_SECONDS:
                if not strict:
                    return
                raise Unavailable(
                    f"a process of the sandbox did not freeze in {FREEZE_SECONDS} s; "
                    "it may be waiting for a disk or the blob store"
                )
            yield max(waited / 10, 0.001)
            if not (self._paused or self._copying or self._held):  # a thaw has overtaken us
                return
            frozen = self._cgroups.freeze(self._name)

    def _thaw_unless_held(self) -> None:
        if not (self._paused or self._copying or self._held):
            with suppress(SandboxEnded), self._unless_ended():
                self._cgroups.thaw(self._name)
                self._signal_init()

    def _signal_init(self) -> None:
        """Tell the init to read the freezer's state, and to stop or start its commands' clock."""
        for pid in self._init_pids():
            with suppress(ProcessLookupError, FileNotFoundError), self._pidfd_of(pid) as pidfd:
                if pidfd is not None:
                    signal.pidfd_send_signal(pidfd, signal.SIGURG)  # its children ignore this one

    @contextmanager
    def _unless_ended(self) -> Iterator[None]:
        """Turn the errors of a removed cgroup, even while its file is open, into `SandboxEnded`."""
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENODEV):
                raise
            raise SandboxEnded(f"sandbox {self._name} has ended") from error

    async def destroy(self) -> Usage:
        self._ending = True
        async with self._destroying:
            await asyncio.get_running_loop().run_in_executor(self._threads, self.destroy_sync)
        return self._usage

    def destroy_sync(self) -> None:
        """Destroy it, blocking. Its mounts, disk and namespaces go with its last process."""
        if self.disk is not None:  # first, so that the kernel frees its blocks and not this thread
            disk.remove_file(self.disk.file)
        deadline = time.monotonic() + DESTROY_SECONDS
        while not self._try_to_destroy():
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"sandbox {self._name} still has processes {DESTROY_SECONDS} s after SIGKILL; "
                    "see the kernel's log for a stuck device"
                )
            time.sleep(0.002)
        with suppress(FileNotFoundError):
            os.unlink(f"{self._folder}/{self._name}")

    def _try_to_destroy(self) -> bool:
        with suppress(FileNotFoundError):  # half made, or half destroyed
            self._cgroups.thaw_for_kill(self._name)
        for pid in self._init_pids():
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

    def _init_pids(self) -> list[str]:
        """The init, and any child that it has only just forked. Killing it kills all others."""
        try:
            return hierarchy.read(f"{self._cgroups.init_cgroup(self._name)}/cgroup.procs").split()
        except FileNotFoundError:
            return []

    def _kill(self, pid: str) -> None:
        with suppress(ProcessLookupError, FileNotFoundError), self._pidfd_of(pid) as pidfd:
            if pidfd is not None:
                signal.pidfd_send_signal(pidfd, signal.SIGKILL)
                exited = select.poll()
                exited.register(pidfd, select.POLLIN)
                exited.poll(1000)

    @contextmanager
    def _pidfd_of(self, pid: str) -> Iterator[int | None]:
        """Open a pidfd for one of `_init_pids`. Yields None if the pid has been reused."""
        pidfd = os.pidfd_open(int(pid))
        try:
            # v1 caches its list of members, so ask the process instead.
            ours = self._cgroups.is_init_cgroup(self._name, hierarchy.read(f"/proc/{pid}/cgroup"))
            yield pidfd if ours else None
        finally:
            os.close(pidfd)
