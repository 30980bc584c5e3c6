"""Starts Firecracker through its jailer, and reaches the sockets in its chroot.

The chroot is a small tmpfs in a mount namespace that only this process has, and each file that it
needs is mounted into it. So the files may be on any file system, and nothing is left to unmount.
"""

import asyncio
import errno
import os
import socket
import stat
import struct
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dsec_nodes.host import linux
from dsec_nodes.isolation import core_dumps
from dsec_nodes.isolation.launcher import Launcher
from dsec_nodes.isolation.plan import PassedFd, Plan
from dsec_nodes.machine import console, process
from dsec_nodes.machine.vmm import VmResources

API_SOCKET = "dsec-api"
ROOT_MB = 64
"""The size of the chroot, which must hold the jailer's copy of Firecracker."""
_ID = "dsec"
_RECORD = "firecracker.process"
_CREDENTIALS = struct.Struct("3i")
_START_TIME = 19  # among the fields that follow the name in /proc/PID/stat


@dataclass(frozen=True, slots=True)
class Programs:
    firecracker: Path
    jailer: Path


@dataclass(frozen=True, slots=True)
class JailFiles:
    """The host's files in a chroot, by their names there."""

    shared: Mapping[str, Path]
    """Read-only."""
    own: Mapping[str, Path]
    """Writable, and given to the monitor's user."""
    max_file_mb: int


@dataclass(frozen=True, slots=True)
class Jail:
    """One jailed Firecracker process."""

    pid: int
    start_id: str
    """The host's boot id and the process's start time, to detect a reused pid."""

    @classmethod
    def start(cls, programs: Programs, resources: VmResources, files: JailFiles) -> Self:
        """Start Firecracker with no guest, ready for API requests. Blocks for a moment."""
        with ExitStack() as stack:
            launcher = stack.enter_context(closing(Launcher(_launcher_plan(resources))))
            resources.enter(launcher.pid)
            reader, writer = os.pipe()
            stack.callback(os.close, reader)
            stack.callback(os.close, writer)
            ours, theirs = map(stack.enter_context, socket.socketpair())
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
            launcher.run(console.logger_plan(resources), [reader], lambda: None)
            plan = _jailer_plan(programs, resources, files)
            launcher.run(plan, [writer, theirs.fileno()], lambda: None)
            _, [(_, _, sender)], _, _ = ours.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
        pid, _, _ = _CREDENTIALS.unpack(sender)
        jail = cls(pid, _start_id(pid))
        (resources.folder / _RECORD).unlink(missing_ok=True)
        # A short symlink is atomic and takes no block: a machine must wake on a full disk too.
        (resources.folder / _RECORD).symlink_to(f"{pid} {jail.start_id}")
        return jail

    @classmethod
    def find(cls, resources: VmResources) -> Self | None:
        try:
            pid, start_id = os.readlink(resources.folder / _RECORD).split()
        except FileNotFoundError:  # an agent died before it made one
            return None
        jail = cls(int(pid), start_id)
        return jail if jail.alive else None

    @property
    def alive(self) -> bool:
        try:
            with self._root():
                return True
        except ProcessLookupError:
            return False

    async def dial(self, name: str) -> socket.socket:
        """Connect to a socket in the chroot. A symlink could lead out of it, and is refused."""
        with self._root() as root:
            node = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=root)
        stream = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            stream.connect(f"/proc/self/fd/{node}")  # at once, or not at all
        except BaseException:
            stream.close()
            raise
        finally:
            os.close(node)
        return stream

    async def kill(self) -> None:
        await asyncio.to_thread(
            process.kill, self.pid, lambda: _start_id(self.pid) == self.start_id
        )

    @contextmanager
    def _root(self) -> Iterator[int]:
        try:
            root = os.open(f"/proc/{self.pid}/root", os.O_PATH)
        except FileNotFoundError:
            raise _exited() from None
        try:
            if _start_id(self.pid) != self.start_id:
                raise _exited()
            yield root
        finally:
            os.close(root)


def host_boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _start_id(pid: int) -> str:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        raise _exited() from None
    return f"{host_boot()}+{int(fields[_START_TIME])}"


def _exited() -> ProcessLookupError:
    return ProcessLookupError(errno.ESRCH, "Firecracker has exited")


def _launcher_plan(resources: VmResources) -> Plan:
    plan = Plan()
    plan.call("setns", plan.open(str(resources.network_namespace), os.O_RDONLY), linux.CLONE_NEWNET)
    plan.call("setgroups", 0, 0)
    core_dumps.forbid(plan)  # one would hold the guest's memory
    return plan


def _jailer_plan(programs: Programs, resources: VmResources, files: JailFiles) -> Plan:
    """The plan that execs the jailer. It is passed the console's pipe, and a socket for its pid."""
    base = resources.folder / "jail"
    root = base / programs.firecracker.name / _ID / "root"  # where the jailer will look
    root.mkdir(parents=True, exist_ok=True)

    plan = Plan()
    plan.call("write", PassedFd(2), b"\0", 1)
    plan.call("mount", 0, "/", 0, linux.MS_REC | linux.MS_PRIVATE, 0)
    plan.mount("tmpfs", str(root), linux.MS_NOSUID, f"size={ROOT_MB}m,nr_inodes=256,mode=700")
    for name, file in {**files.shared, **files.own}.items():
        plan.call("mknodat", linux.AT_FDCWD, str(root / name), stat.S_IFREG, 0)
        plan.bind(str(file.absolute()), str(root / name), read_only=name in files.shared)
    for name in files.own:
        plan.chown(str(root / name), resources.user)

    # Firecracker's own errors go to the console too: that log is bounded, and a user can read it.
    input_fifo = plan.open(str(console.make_input_fifo(resources.folder)), os.O_RDWR)
    plan.set_fds([input_fifo, PassedFd(1), PassedFd(1)])
    plan.call("setsid")
    arguments = (
        *(programs.jailer, "--id", _ID, "--exec-file", programs.firecracker),
        *("--uid", resources.user, "--gid", resources.user, "--chroot-base-dir", base),
        *("--resource-limit", f"fsize={files.max_file_mb << 20}"),
        *("--", "--api-sock", f"/{API_SOCKET}", "--level", "Error"),
    )
    plan.call("execve", str(programs.jailer), (*map(str, arguments), 0), (0,))
    return plan
