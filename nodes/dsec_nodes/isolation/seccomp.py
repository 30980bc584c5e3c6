"""The seccomp filters: which system calls a container may make.

The kernel compiles a filter each time that one is installed, so there are two. The long allowlist
is installed once, in the launcher, and inherited. It has to allow the calls that set up a
container. A short second filter is installed in each container and takes those away again.

The second filter hands audited calls to the init, which refuses and counts them. The allowlist has
to let those through as well, because its own refusal would take precedence.
"""

import errno
import platform
import socket
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from dsec_nodes.host import linux
from dsec_nodes.isolation import bpf, i386
from dsec_nodes.isolation.plan import Plan, StepResult

_FILES = """
    access cachestat chdir chmod chown chroot close close_range copy_file_range creat dup dup2 dup3
    faccessat faccessat2 fadvise64 fallocate fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl
    fdatasync fgetxattr flistxattr flock fremovexattr fsetxattr fstat fstatfs fsync ftruncate
    futimesat getcwd getdents getdents64 getxattr inotify_add_watch inotify_init inotify_init1
    inotify_rm_watch io_cancel io_destroy io_getevents io_pgetevents io_setup io_submit ioctl lchown
    lgetxattr link linkat listxattr llistxattr lremovexattr lseek lsetxattr lstat memfd_create mkdir
    mkdirat mknod mknodat newfstatat open openat openat2 pipe pipe2 pread64 preadv preadv2 pwrite64
    pwritev pwritev2 read readahead readlink readlinkat readv removexattr rename renameat renameat2
    rmdir sendfile setxattr splice stat statfs statx symlink symlinkat sync sync_file_range syncfs
    tee truncate umask unlink unlinkat utime utimensat utimes vmsplice write writev
"""
_MEMORY = """
    brk get_mempolicy madvise map_shadow_stack membarrier mincore mlock mlock2 mlockall mmap
    mprotect mremap mseal msync munlock munlockall munmap pkey_alloc pkey_free pkey_mprotect
    remap_file_pages
"""
_PROCESSES = """
    arch_prctl capget capset clone clone3 execve execveat exit exit_group fork get_robust_list
    getcpu getegid geteuid getgid getgroups getpgid getpgrp getpid getppid getpriority getrandom
    getresgid getresuid getrlimit getrusage getsid gettid getuid ioprio_get ioprio_set
    landlock_add_rule landlock_create_ruleset landlock_restrict_self pidfd_open prctl prlimit64
    process_vm_readv process_vm_writev ptrace rseq sched_get_priority_max sched_get_priority_min
    sched_getaffinity sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval
    sched_setaffinity sched_setattr sched_setparam sched_setscheduler sched_yield seccomp
    set_robust_list set_tid_address setfsgid setfsuid setgid setgroups setpgid setpriority setregid
    setresgid setresuid setreuid setrlimit setsid setuid sysinfo uname unshare vfork wait4 waitid
"""
_SIGNALS_AND_WAITS = """
    alarm clock_getres clock_gettime clock_nanosleep epoll_create epoll_create1 epoll_ctl
    epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2 futex futex_requeue futex_wait futex_waitv
    futex_wake getitimer gettimeofday kill nanosleep pause pidfd_send_signal poll ppoll pselect6
    restart_syscall rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn
    rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo select setitimer sigaltstack signalfd signalfd4
    tgkill time timer_create timer_delete timer_getoverrun timer_gettime timer_settime
    timerfd_create timerfd_gettime timerfd_settime times tkill
"""
_MESSAGES = """
    accept accept4 bind connect getpeername getsockname getsockopt listen mq_getsetattr mq_notify
    mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv msgsnd recvfrom recvmmsg
    recvmsg semctl semget semop semtimedop sendmmsg sendmsg sendto setsockopt shmat shmctl shmdt
    shmget shutdown
"""
_SETUP = """
    fsconfig fsmount fsopen mount mount_setattr move_mount open_tree pivot_root sethostname setns
    umount2
"""
_AUDITED = "bpf delete_module finit_module init_module kexec_load open_by_handle_at reboot swapon"
# Docker refuses these with EPERM, which is what programs that run under it have learnt to expect.
_FORBIDDEN = """
    acct add_key clock_settime fanotify_init fspick io_uring_enter io_uring_register io_uring_setup
    ioperm iopl kcmp kexec_file_load keyctl lookup_dcookie mbind migrate_pages move_pages
    perf_event_open pidfd_getfd process_madvise quotactl quotactl_fd request_key set_mempolicy
    set_mempolicy_home_node setdomainname settimeofday swapoff sysfs syslog uselib userfaultfd ustat
    vhangup
"""

# An ioctl's second byte is its type. Terminals, sockets, pidfds, and the init's seccomp listener.
_IOCTL_TYPES = (ord("T"), 0x89, 0xFF, ord("!"))
_HARMLESS_IOCTLS = {
    "FS_IOC_GETFLAGS": 0x80086601,
    "FS_IOC32_GETFLAGS": 0x80046601,
    "FS_IOC_FSGETXATTR": 0x801C581F,
    "FS_IOC_FIEMAP": 0xC020660B,
    "FICLONE": 0x40049409,
    "RNDGETENTCNT": 0x80045200,
}
# Typing into a terminal, in two ways; and line disciplines, which load modules.
_AUDITED_IOCTLS = {"TIOCSTI": 0x5412, "TIOCLINUX": 0x541C, "TIOCSETD": 0x5423}
_FILE_SYSTEM_IOCTL_TYPES = (ord("f"), ord("X"), 0x94)

# Any other family or protocol may load a module, and vsock would reach the hypervisor.
_IP_PROTOCOLS = {
    socket.SOCK_STREAM: (0, socket.IPPROTO_TCP),
    socket.SOCK_DGRAM: (0, socket.IPPROTO_UDP, socket.IPPROTO_ICMP, socket.IPPROTO_ICMPV6),
    socket.SOCK_RAW: (socket.IPPROTO_ICMP, socket.IPPROTO_ICMPV6),  # for ping
}
_SOCKET_TYPE_MASK = 0xF
# What else CAP_NET_RAW allows: to mark packets as the egress proxy does, and to forge headers.
_IPV6_HDRINCL, _IPV6_TRANSPARENT, _SOL_RAW = 36, 75, 255
_RAW_OPTIONS = {
    socket.SOL_SOCKET: (socket.SO_MARK,),
    socket.IPPROTO_IP: (socket.IP_HDRINCL, socket.IP_TRANSPARENT),
    socket.IPPROTO_IPV6: (_IPV6_HDRINCL, _IPV6_TRANSPARENT),
    _SOL_RAW: (_IPV6_HDRINCL,),
}
_NETLINK_PROTOCOLS = {"ROUTE": 0, "AUDIT": 9, "KOBJECT_UEVENT": 15}  # `su` opens the second
# Linux, 32-bit uname, version 2.6 uname, no address randomisation (debuggers), and the query.
_PERSONALITIES = (0, 0x8, 0x20000, 0x20008, 0x40000, 0xFFFFFFFF)
_UNKNOWN_CALL = -1


def _numbers(*groups: str) -> list[int]:
    """libseccomp's numbers for the calls that it knows. Those of other ABIs alone are negative."""
    numbers = (linux.syscall_number(name) for group in groups for name in group.split())
    return [number for number in numbers if number != _UNKNOWN_CALL]


def install(plan: Plan, program: bytes, flags: int = 0) -> StepResult:
    """Add the step that installs a filter."""
    return plan.result(
        "seccomp", linux.SECCOMP_SET_MODE_FILTER, flags, (len(program) // 8, program)
    )


def new_rules(default: int) -> Any:
    """An empty libseccomp filter. A call of an ABI that it does not cover kills the caller."""
    from pyseccomp import Arch, SyscallFilter

    rules = SyscallFilter(default)
    if platform.machine() == "x86_64":
        rules.add_arch(Arch.X86)
    return rules


def export(rules: Any) -> bytes:
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()


@cache
def allowlist() -> bytes:
    """The launcher's filter. Unlisted calls get ENOSYS, so programs fall back to older ones."""
    from pyseccomp import ALLOW, EQ, ERRNO, MASKED_EQ, Arg

    rules = new_rules(ERRNO(errno.ENOSYS))
    ordinary = (_FILES, _MEMORY, _PROCESSES, _SIGNALS_AND_WAITS, _MESSAGES, i386.ALIASES)
    for number in _numbers(*ordinary, _SETUP, _AUDITED):
        rules.add_rule(ALLOW, number)
    for number in _numbers(_FORBIDDEN):
        rules.add_rule(ERRNO(errno.EPERM), number)
    for name in ("socket", "socketpair"):
        rules.add_rule(ALLOW, name, Arg(0, EQ, socket.AF_UNIX))
    for family in (socket.AF_INET, socket.AF_INET6):
        for kind, protocols in _IP_PROTOCOLS.items():
            of_kind = Arg(1, MASKED_EQ, _SOCKET_TYPE_MASK, kind)
            for protocol in protocols:
                rules.add_rule(ALLOW, "socket", Arg(0, EQ, family), of_kind, Arg(2, EQ, protocol))
    for protocol in _NETLINK_PROTOCOLS.values():
        rules.add_rule(ALLOW, "socket", Arg(0, EQ, socket.AF_NETLINK), Arg(2, EQ, protocol))
    for personality in _PERSONALITIES:
        rules.add_rule(ALLOW, "personality", Arg(0, EQ, personality))
    return export(rules)


@cache
def container_filter(*, holds_pings: bool = False) -> bytes:
    """Each container's filter. It is hand-written, as libseccomp cannot say "every other ioctl".

    The allowlist deals with ABIs other than the host's and i386. A filter cannot see `clone3`'s
    flags; `user.max_user_namespaces` covers that case. With `holds_pings`, the init learns of each
    ICMP socket before it is made.
    """
    held_protocols = (socket.IPPROTO_ICMP, socket.IPPROTO_ICMPV6) if holds_pings else ()
    return bpf.assemble(
        bpf.load_architecture(),
        *bpf.if_in([i386.AUDIT_ARCH], "i386"),
        *_jump_by_call(linux.syscall_number),
        bpf.ALLOW,
        "i386",
        *_jump_by_call(i386.syscall_number),
        *bpf.if_in([i386.syscall_number("socketcall")], "socketcall"),
        bpf.ALLOW,
        "socketcall",
        bpf.load_argument(0),
        *bpf.if_in(i386.UNCHECKED_SOCKETCALLS.values(), "missing"),
        bpf.ALLOW,
        "missing",
        bpf.fail(errno.ENOSYS),
        # The allowlist refuses vsock too, but cannot give it Docker's errno on i386.
        "socket",
        bpf.load_argument(0),
        *bpf.if_in([socket.AF_VSOCK], "refuse"),
        bpf.load_argument(2),
        *bpf.if_in(held_protocols, "report"),
        bpf.ALLOW,
        "namespaces",
        bpf.load_argument(0),
        bpf.if_any_bit(linux.CLONE_NEWUSER, "report"),
        bpf.ALLOW,
        # While the init is dying, a listener of the workload's could let reported calls through.
        "seccomp",
        bpf.load_argument(1),
        bpf.if_any_bit(linux.SECCOMP_FILTER_FLAG_NEW_LISTENER, "busy"),
        bpf.ALLOW,
        "busy",
        bpf.fail(errno.EBUSY),
        "setsockopt",
        *_refuse_raw_options(),
        "setxattr",
        *_hold_acls(),
        "ioctl",
        bpf.load_argument(1),
        *bpf.if_in(_HARMLESS_IOCTLS.values(), "allow"),
        *bpf.if_in(_AUDITED_IOCTLS.values(), "report"),
        bpf.keep_bits(0xFF00),
        *bpf.if_in((kind << 8 for kind in _IOCTL_TYPES), "allow"),
        *bpf.if_in((kind << 8 for kind in _FILE_SYSTEM_IOCTL_TYPES), "report"),
        bpf.fail(errno.ENOTTY),
        "allow",
        bpf.ALLOW,
        "report",
        bpf.NOTIFY,
        "refuse",
        bpf.fail(errno.EPERM),
    )


def _jump_by_call(number_of: Callable[[str], int]) -> Iterator[bpf.Instruction]:
    """Jump to the part of the container's filter that judges the call, in one ABI's numbers."""
    calls = {name: name for name in ("ioctl", "seccomp", "socket", "setsockopt", "setxattr")}
    calls |= {"namespaces": "clone unshare", "report": f"{_SETUP} {_AUDITED}"}
    yield bpf.load_call()
    for label, names in calls.items():
        yield from bpf.if_in((n for n in map(number_of, names.split()) if n >= 0), label)


def _hold_acls() -> Iterator[bpf.Instruction]:
    """Hand what may be an ACL to the init, which copies the file up and lets the call go on.

    A filter sees only the value's size: 4 bytes, and 8 for each entry. Three entries are a plain
    mode, which `cp -a` sets on every folder.
    """
    yield bpf.load_argument(3)
    yield from bpf.if_in((4 + 8 * entries for entries in range(4)), "allow")
    yield bpf.keep_bits(7)
    yield from bpf.if_in([4], "report")
    yield bpf.ALLOW


def _refuse_raw_options() -> Iterator[bpf.Instruction | str]:
    yield bpf.load_argument(1)
    for level in _RAW_OPTIONS:
        yield from bpf.if_in([level], f"level {level}")
    yield bpf.ALLOW
    for level, options in _RAW_OPTIONS.items():
        yield f"level {level}"
        yield bpf.load_argument(2)
        yield from bpf.if_in(options, "refuse")
        yield bpf.ALLOW
