"""The parts of the kernel's interface that Python's `os` lacks, under the kernel's names."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

AT_FDCWD = -100
AT_EMPTY_PATH = 0x1000
AT_RECURSIVE = 0x8000

CLONE_FILES = 0x400
CLONE_NEWNS = 0x20000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000
WALL = 0x40000000
CLOSE_RANGE_CLOEXEC = 4

MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_NOSYMFOLLOW = 0x100
MS_NOATIME = 0x400
MS_BIND = 0x1000
MS_MOVE = 0x2000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MNT_DETACH = 2
MOUNT_ATTR_RDONLY = 1
MOUNT_ATTR_NOSUID = 2
MOUNT_ATTR_NODEV = 4
MOUNT_ATTR_NOEXEC = 8
MOUNT_ATTR_IDMAP = 0x100000
MOUNT_ATTR_NOSYMFOLLOW = 0x200000
MOVE_MOUNT_F_EMPTY_PATH = 4
MOVE_MOUNT_T_EMPTY_PATH = 0x40
OPEN_TREE_CLONE = 1
RESOLVE_NO_SYMLINKS = 4
RESOLVE_IN_ROOT = 0x10
FSOPEN_CLOEXEC = FSMOUNT_CLOEXEC = FSPICK_CLOEXEC = 1
FSPICK_EMPTY_PATH = 8
FSCONFIG_SET_FLAG = 0
FSCONFIG_SET_STRING = 1
FSCONFIG_CMD_CREATE = 6
FSCONFIG_CMD_RECONFIGURE = 7

PR_SET_SECUREBITS = 28
SECBIT_NO_SETUID_FIXUP = 4
PR_SET_NO_NEW_PRIVS = 38
PR_SCHED_CORE = 62
PR_SCHED_CORE_GET = 0
PR_SCHED_CORE_CREATE = 1
PR_SET_MEMORY_MERGE = 67
PR_CAP_AMBIENT = 47
PR_CAP_AMBIENT_RAISE = 2
LINUX_CAPABILITY_VERSION_3 = 0x20080522
SECCOMP_SET_MODE_FILTER = 1
SECCOMP_FILTER_FLAG_NEW_LISTENER = 8

SIOCSIFFLAGS = 0x8914
IFF_UP = 1


@cache
def syscall_number(name: str) -> int:
    """Look up a system call. Negative if this architecture or libseccomp lacks it."""
    import pyseccomp  # fails without libseccomp, which `checks` must be able to report

    return int(pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def syscall(name: str, *arguments: int | bytes) -> int:
    words = [ctypes.c_long(a) if isinstance(a, int) else a for a in arguments]
    result: int = _libc().syscall(ctypes.c_long(syscall_number(name)), *words)
    if result == -1:
        error = ctypes.get_errno()
        raise OSError(error, f"{name}: {os.strerror(error)}")
    return result


def mount_detached(kind: str, device: str, attributes: int, *options: str, read_only: bool) -> int:
    """Create a mount that is attached nowhere and lasts as long as the returned descriptor.

    `read_only` applies to the superblock, and must agree with the device's other mounts.
    """
    context = syscall("fsopen", kind.encode(), FSOPEN_CLOEXEC)
    try:
        syscall("fsconfig", context, FSCONFIG_SET_STRING, b"source", device.encode(), 0)
        for option in options:
            key, _, value = option.encode().partition(b"=")
            how = FSCONFIG_SET_STRING if value else FSCONFIG_SET_FLAG
            syscall("fsconfig", context, how, key, value or 0, 0)
        if read_only:
            syscall("fsconfig", context, FSCONFIG_SET_FLAG, b"ro", 0, 0)
        syscall("fsconfig", context, FSCONFIG_CMD_CREATE, 0, 0, 0)
        return syscall("fsmount", context, FSMOUNT_CLOEXEC, attributes)
    finally:
        os.close(context)


def remount(mount: int, flag: str) -> None:
    """Set one option on a mount's superblock, and so on all of its mounts."""
    context = syscall("fspick", mount, b"", FSPICK_CLOEXEC | FSPICK_EMPTY_PATH)
    try:
        syscall("fsconfig", context, FSCONFIG_SET_FLAG, flag.encode(), 0, 0)
        syscall("fsconfig", context, FSCONFIG_CMD_RECONFIGURE, 0, 0, 0)
    finally:
        os.close(context)


@contextmanager
def socket_address(folder: str | Path, name: str) -> Iterator[str]:
    """A path to `folder/name` that fits the 107 bytes of a Unix socket's address."""
    fd = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/{name}"
    finally:
        os.close(fd)


@cache
def has_core_scheduling() -> bool:
    """Whether core scheduling works: it needs sibling threads, and a kernel that supports it."""
    cookie = ctypes.c_uint64()
    query = (PR_SCHED_CORE, PR_SCHED_CORE_GET, 0, 0, ctypes.addressof(cookie))
    try:
        syscall("prctl", *query)
    except OSError:
        return False
    return True
