"""The plans that confine QEMU. It sees /usr, a few devices, its own files and no other process."""

import os
import resource
import stat

from dsec_nodes.host import linux
from dsec_nodes.isolation import core_dumps
from dsec_nodes.isolation.plan import PassedFd, Plan
from dsec_nodes.machine import console
from dsec_nodes.machine.qemu.command import DISK, RAM, SCREEN, SOCKETS, Command
from dsec_nodes.machine.qemu.host import PROGRAM
from dsec_nodes.machine.vmm import Hardware, VmResources

MAX_SCREEN_MB = 16
_SYSTEM = ("/usr", "/lib", "/lib64")
_DEVICES = {"null": (1, 3), "urandom": (1, 9), "kvm": (10, 232), "net/tun": (10, 200)}


def launcher_plan(resources: VmResources) -> Plan:
    plan = Plan()
    plan.call("setns", plan.open(str(resources.network_namespace), os.O_RDONLY), linux.CLONE_NEWNET)
    plan.call("unshare", linux.CLONE_NEWIPC)
    plan.call("setgroups", 0, 0)
    core_dumps.forbid(plan)  # one would hold the guest's memory
    plan.call("prctl", linux.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    return plan


def monitor_plan(resources: VmResources, command: Command, hardware: Hardware) -> Plan:
    """The plan that execs QEMU. It is passed the console's pipe, and then each of `SOCKETS`."""
    plan = Plan()
    listeners = [PassedFd(number) for number, _ in enumerate(SOCKETS, 2)]
    for listener in listeners:
        plan.call("listen", listener, 1)  # so that whoever connects learns this process's id
    input_fifo = plan.open(str(console.make_input_fifo(resources.folder)), os.O_RDWR)
    _build_root(plan, resources, command, hardware.memory_mb)
    plan.pivot(".")
    largest = max(hardware.disk_mb, hardware.memory_mb, MAX_SCREEN_MB) << 20
    plan.call("prlimit64", 0, resource.RLIMIT_FSIZE, (largest, largest), 0)

    # QEMU's own errors go to the console too: that log is bounded, and a user can read it.
    plan.set_fds([input_fifo, PassedFd(1), PassedFd(1), *listeners])
    plan.call("setsid")
    plan.call("setresgid", resources.user, resources.user, resources.user)
    plan.call("setresuid", resources.user, resources.user, resources.user)
    plan.call("execve", str(PROGRAM), (*command.argv, 0), (0,))
    return plan


def _build_root(plan: Plan, resources: VmResources, command: Command, memory_mb: int) -> None:
    """Build the jail's root. Only root may add or rename files, so the agent can trust names."""
    root = resources.folder / "jail"
    root.mkdir(exist_ok=True)
    plan.call("mount", 0, "/", 0, linux.MS_REC | linux.MS_PRIVATE, 0)
    plan.call("umask", 0)
    options = f"mode=755,size={memory_mb + MAX_SCREEN_MB + 2}m"
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        options += ",huge=within_size"
    plan.mount("tmpfs", str(root), linux.MS_NOSUID | linux.MS_NOEXEC, options)
    plan.call("chdir", str(root))
    for folder in _SYSTEM:
        if os.path.islink(folder):
            plan.call("symlinkat", os.readlink(folder), linux.AT_FDCWD, f".{folder}")
        elif os.path.isdir(folder):
            plan.mkdir(f".{folder}")
            plan.bind(folder, f".{folder}", read_only=True)
    plan.mkdir("dev")
    plan.mkdir("dev/net")
    for name, numbers in _DEVICES.items():
        mode = stat.S_IFCHR | 0o666
        plan.call("mknodat", linux.AT_FDCWD, f"dev/{name}", mode, os.makedev(*numbers))
    for name in (RAM, SCREEN, DISK, *command.files):
        plan.call("mknodat", linux.AT_FDCWD, name, stat.S_IFREG | 0o600, 0)
        plan.chown(name, resources.user)
    plan.call("truncate", RAM, memory_mb << 20)
    plan.bind(str(resources.disk), DISK)
    for name, path in command.files.items():
        plan.bind(os.path.abspath(path), name, read_only=True)
