"""Sandboxes a query process: it can only compute, read one folder and use its open files."""

import ctypes
import errno
import os
import resource
import signal
from pathlib import Path

from dsec_events.model.errors import Unavailable

NOBODY = 65534

_CLONE_THREAD = 0x10000
_CLONE_NEWUSER = 0x10000000
_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_CAPABILITY_VERSION_3 = 0x20080522
_WRITING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC

_ALLOWED = """
    access close faccessat faccessat2 fstat getcwd getdents64 lseek lstat newfstatat pread64 read
    readlink readlinkat stat statx write writev
    brk madvise mmap mprotect mremap munmap
    exit exit_group futex getcpu getpid getrandom gettid rseq sched_getaffinity sched_yield
    set_robust_list sysinfo
    clock_gettime clock_nanosleep gettimeofday nanosleep time
    restart_syscall rt_sigaction rt_sigprocmask rt_sigreturn
"""


def confine(folder: Path, memory_bytes: int) -> None:
    """Confine this process for good, before any thread starts.

    Nothing can be imported afterwards.
    """
    from pyseccomp import ALLOW, ERRNO, MASKED_EQ, Arg, Attr, SyscallFilter

    # ENOSYS makes the C library fall back from `clone3`, whose flags no filter can see, to `clone`.
    rules = SyscallFilter(ERRNO(errno.ENOSYS))
    rules.set_attr(Attr.CTL_TSYNC, 1)
    for name in _ALLOWED.split():
        rules.add_rule(ALLOW, name)
    rules.add_rule(ALLOW, "openat", Arg(2, MASKED_EQ, _WRITING, os.O_RDONLY))
    rules.add_rule(ALLOW, "clone", Arg(0, MASKED_EQ, _CLONE_THREAD, _CLONE_THREAD))

    parent = os.getppid()
    try:
        os.nice(5)
        Path("/proc/self/oom_score_adj").write_text("1000")
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
        _chroot_and_drop_privileges(folder)
        _libc("prctl", _PR_SET_DUMPABLE, 0)  # a limit of 0 would not stop a piped core_pattern
        _libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)  # only now: a change of user clears it
        if os.getppid() != parent:
            raise SystemExit
        rules.load()
    except (OSError, ValueError) as error:
        raise Unavailable(
            f"cannot confine a query process: {error}. Run the projector as root, or as a user "
            "who may make user namespaces."
        ) from None


def _chroot_and_drop_privileges(folder: Path) -> None:
    root = os.geteuid() == 0
    os.chdir(folder)
    if not root:
        _libc("unshare", _CLONE_NEWUSER)  # in which it may chroot
    os.chroot(".")
    if root:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    _libc("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)())


def _libc(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
