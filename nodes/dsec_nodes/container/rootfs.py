"""The steps that assemble a container's file tree at `root/`, in a tmpfs of its own.

No step looks up a path that an image controls. Every mount point is a folder of the skeleton,
the topmost read-only layer, and so covers any file or symlink of that name below it.
"""

import os
import stat
from collections.abc import Sequence
from functools import cache

from dsec_nodes.backend import Blueprint
from dsec_nodes.container import disk, linux
from dsec_nodes.container.linux import AT_FDCWD, MS_NOATIME, MS_NODEV, MS_NOEXEC, MS_NOSUID
from dsec_nodes.container.plan import Plan, Result

CPU_TOPOLOGY = "/sys/devices/system/cpu"
"""All that a container sees of /sys. Numerical libraries fail without it."""
PROVIDED = (b"/etc", b"/tmp")
"""The skeleton's folders that a workload keeps files in."""
PRIVATE = ("/dev", "/proc", "/sys", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf")
"""What each container has of its own, so that no snapshot holds it."""
RESOLVER = "127.0.0.11"
"""Where a container asks for names. With no network nothing listens, so a look-up fails at once."""

_SKELETON = ("", "/dev", "/etc", "/proc", "/sys", "/sys/devices", "/sys/devices/system")
_DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
}
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_PROC_READ_ONLY = ("bus", "fs", "irq", "sys")
_PROC_MASKED = (
    *("acpi", "asound", "kcore", "key-users", "keys", "latency_stats", "sched_debug", "scsi"),
    *("sysrq-trigger", "timer_list"),
)
# `volatile`: or an unmount waits for the host's dirty pages.
# `redirect_dir`: or renaming one of the image's folders fails with EXDEV.
_OVERLAY = "upperdir=disk/upper,workdir=disk/work,volatile,redirect_dir=on,xino=on"
_OVERLAY += ",index=off,metacopy=off"


def mount_stage(plan: Plan, blueprint: Blueprint) -> None:
    """Enter the tmpfs that also holds /dev and /dev/shm, and mount the new /proc in it."""
    # Half of the memory, so that a full /dev/shm leaves room for the command that empties it.
    size_kb = blueprint.spec.memory_mb * 512
    plan.mount("tmpfs", "/stage", MS_NOSUID, f"size={size_kb}k,nr_inodes={size_kb // 4 + 1024}")
    plan.call("chdir", "/stage")
    plan.mkdir("proc")
    plan.mount("proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, "")


def mount_root(
    plan: Plan, hostname: str, layers: Sequence[str], device: str, users: Result, root_id: int
) -> None:
    """`layers` are block devices, lowest first; `users` is the namespace that they map into."""
    # By their devices' names, which a snapshot reads back from the overlay's options.
    names = [os.path.basename(layer) for layer in layers]
    for layer, name in zip(layers, names, strict=True):
        _mount_layer(plan, layer, name, users)
    plan.mkdir("disk")
    plan.mount("ext4", "disk", MS_NODEV | MS_NOATIME, disk.MOUNT_OPTIONS, device)
    plan.chown("disk/upper", root_id)
    _make_skeleton(plan, hostname)
    lower = ":".join(["skeleton", *reversed(names)])
    plan.mkdir("root")
    plan.mount("overlay", "root", MS_NODEV, f"lowerdir={lower},{_OVERLAY}")
    plan.bind(CPU_TOPOLOGY, f"root{CPU_TOPOLOGY}")
    _mount_dev(plan, root_id)
    _mount_proc(plan)


def _mount_layer(plan: Plan, device: str, target: str, users: Result) -> None:
    context = plan.result("fsopen", "erofs", linux.FSOPEN_CLOEXEC)
    plan.call("fsconfig", context, linux.FSCONFIG_SET_STRING, "source", device)
    plan.call("fsconfig", context, linux.FSCONFIG_SET_FLAG, "ro")
    plan.call("fsconfig", context, linux.FSCONFIG_CMD_CREATE)
    mount = plan.result("fsmount", context, linux.FSMOUNT_CLOEXEC, linux.MOUNT_ATTR_RDONLY)
    idmap = (linux.MOUNT_ATTR_IDMAP, 0, 0, users)
    plan.call("mount_setattr", mount, "", linux.AT_EMPTY_PATH, idmap, 32)
    plan.mkdir(target)
    plan.call("move_mount", mount, "", AT_FDCWD, target, linux.MOVE_MOUNT_F_EMPTY_PATH)
    # Growing the table of descriptors is slow, and it would never shrink.
    plan.call("close", context)
    plan.call("close", mount)


def _make_skeleton(plan: Plan, hostname: str) -> None:
    for folder in (*_SKELETON, CPU_TOPOLOGY):
        plan.mkdir(f"skeleton{folder}")
    plan.mkdir("skeleton/tmp", 0o1777)
    hosts = f"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost\n127.0.1.1\t{hostname}\n"
    plan.write("skeleton/etc/hosts", hosts, os.O_CREAT)
    plan.write("skeleton/etc/hostname", f"{hostname}\n", os.O_CREAT)
    plan.write("skeleton/etc/resolv.conf", f"nameserver {RESOLVER}\n", os.O_CREAT)


def _mount_dev(plan: Plan, root_id: int) -> None:
    plan.mkdir("dev")
    plan.mkdir("dev/pts")
    plan.mkdir("dev/shm", 0o1777)
    for name, numbers in _DEVICES.items():
        plan.call("mknodat", AT_FDCWD, f"dev/{name}", stat.S_IFCHR | 0o666, os.makedev(*numbers))
    for name, target in _DEVICE_LINKS.items():
        plan.call("symlinkat", target, AT_FDCWD, f"dev/{name}")
    plan.bind("dev", "root/dev")
    options = f"ptmxmode=0666,mode=0620,gid={root_id + 5},max=256"  # group 5 is `tty`
    plan.mount("devpts", "root/dev/pts", MS_NOSUID | MS_NOEXEC, options)


def _mount_proc(plan: Plan) -> None:
    plan.bind("proc", "root/proc")
    # Hides the init. `hidepid` would also hide other users' processes from root's `ps`.
    plan.bind("/empty", "root/proc/1")
    for name, is_folder in _in_proc(_PROC_MASKED):
        plan.bind("/empty" if is_folder else "dev/null", f"root/proc/{name}")
    plan.bind("proc", "proc", read_only=True)  # binds from it are read-only too
    for name, _ in _in_proc(_PROC_READ_ONLY):
        plan.bind(f"proc/{name}", f"root/proc/{name}")


@cache
def _in_proc(names: tuple[str, ...]) -> list[tuple[str, bool]]:
    """Those that this kernel has, and whether each is a folder."""
    present = os.listdir("/proc")
    return [(name, os.path.isdir(f"/proc/{name}")) for name in names if name in present]
