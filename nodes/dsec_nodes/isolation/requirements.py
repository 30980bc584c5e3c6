"""Checks that the host can run containers, for the backend and for `dsec doctor`."""

import errno
import os
import platform
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dsec_events.model.errors import Unavailable
from dsec_layers.checks import how_to_install
from dsec_layers.programs import output_of
from dsec_nodes.host import linux
from dsec_nodes.isolation import disk, hierarchy, loop, trials
from dsec_nodes.isolation.launcher import BINARIES, INIT, LAUNCHER

_MACHINES = ("x86_64", "aarch64")
_CAP_SYS_ADMIN = 21


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    ok: bool
    detail: str
    """What was found."""
    fix: str
    """How to get it, if it is lacking."""


def checks() -> list[Check]:
    """What this host has and lacks. Nothing is changed, except that modules may be loaded."""
    if sys.platform != "linux":
        return [Check("kernel", False, platform.system(), "run the node on Linux")]
    seccomp = _seccomp()
    found = [
        _architecture(),
        _root(),
        _user_namespaces(),
        seccomp,
        *(_filesystem(name, may_load=seccomp.ok) for name in ("erofs", "overlay", "ext4")),
        _path("loop devices", loop.CONTROL, "modprobe loop"),
        _path("mke2fs", disk.find_mke2fs() or "/usr/sbin/mke2fs", how_to_install("e2fsprogs")),
        _native(),
    ]
    if all(check.ok for check in found):
        found += [_kernel(), _seccomp_listener()]
    return [*found, _cgroups()]


def merges_memory() -> bool:
    """Whether a process can ask for KSM for all that it starts. Before 6.7, exec forgot it."""
    return _kernel_version() >= (6, 7) and os.path.isdir("/sys/kernel/mm/ksm")


def _kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def _architecture() -> Check:
    machine = platform.machine()
    return Check("architecture", machine in _MACHINES, machine, f"use {' or '.join(_MACHINES)}")


def _kernel() -> Check:
    release = platform.release()
    try:
        trials.overlay_on_idmapped_layer()
    except OSError as error:
        detail = f"{release} cannot mount an overlay on an idmapped layer ({error.strerror})"
        return Check("kernel", False, detail, _newer_kernel())
    files = {file.name for each in hierarchy.own_and_above("memory") for file in each.iterdir()}
    if "memory.current" in files and "memory.peak" not in files:  # the first is only on v2
        return Check("kernel", False, f"{release} has no memory.peak in cgroups", _newer_kernel())
    return Check("kernel", True, release, "")


def _newer_kernel() -> str:
    fix = "use Linux 5.19 or later, or 6.4 with pages over 4 KiB"
    if packages := _apt_packages(r"^linux-generic-hwe-[0-9.]+$"):  # Ubuntu's
        fix += f": {how_to_install(packages[-1])}, and reboot"
    return fix


def _seccomp_listener() -> Check:
    try:
        trials.seccomp_listener()
    except OSError as error:
        if error.errno != errno.EBUSY:
            return Check("seccomp listener", False, str(error), "use a kernel with CONFIG_SECCOMP")
        return Check(
            "seccomp listener",
            False,
            "Linux allows one, and what started dsec has taken it",
            "on WSL2, set networkingMode=nat in .wslconfig and run `wsl --shutdown`; "
            "elsewhere, run dsec outside that sandbox",
        )
    return Check("seccomp listener", True, "free", "")


def _root() -> Check:
    status = dict(line.split(":", 1) for line in hierarchy.read("/proc/self/status").splitlines())
    admin = bool(int(status["CapEff"], 16) >> _CAP_SYS_ADMIN & 1)
    on_host = hierarchy.read("/proc/self/uid_map").split() == ["0", "0", "4294967295"]
    detail = f"uid {os.geteuid()}, {'with' if admin else 'without'} CAP_SYS_ADMIN"
    detail += "" if on_host else ", in a user namespace"
    fix = "run the node with sudo, on the host or in a privileged container"
    return Check("root", os.geteuid() == 0 and admin and on_host, detail, fix)


def _user_namespaces() -> Check:
    setting = Path("/proc/sys/user/max_user_namespaces")
    limit = int(setting.read_text()) if setting.exists() else 0
    fix = "sysctl user.max_user_namespaces=65536"
    return Check("user namespaces", limit > 0, f"up to {limit}", fix)


def _cgroups() -> Check:
    try:
        version = "v2" if hierarchy.UNIFIED in hierarchy.own_cgroups() else "v1"
    except Unavailable as error:
        detail, _, fix = str(error).rpartition("; ")
        return Check("cgroups", False, detail, fix)
    return Check("cgroups", True, version, "")


def _seccomp() -> Check:
    fix = how_to_install("libseccomp2")
    try:
        recent = linux.syscall_number("mount_setattr") >= 0
    except (ImportError, OSError, RuntimeError) as error:
        return Check("libseccomp", False, str(error), fix)
    return Check("libseccomp", recent, "found" if recent else "older than 2.5.2", fix)


def _filesystem(name: str, *, may_load: bool) -> Check:
    fix = f"modprobe {name}"
    if name in hierarchy.read("/proc/filesystems").split():
        return Check(name, True, "in the kernel", fix)
    if not may_load:
        return Check(name, False, "not loaded", fix)
    try:
        os.close(linux.syscall("fsopen", name.encode(), linux.FSOPEN_CLOEXEC))
    except OSError as error:
        if error.errno == errno.ENODEV:  # the kernel has run modprobe itself
            fix = _how_to_get_module(name)
        return Check(name, False, f"not loaded ({error.strerror})", fix)
    return Check(name, True, "loaded on demand", fix)


def _how_to_get_module(name: str) -> str:
    if packages := _apt_packages(f"^linux-modules-extra-{platform.release()}$"):  # Ubuntu's
        return how_to_install(*packages)
    return f"install this kernel's extra modules, or use one with CONFIG_{name.upper()}_FS"


def _apt_packages(pattern: str) -> list[str]:
    with suppress(Unavailable):  # the host has no apt
        found = output_of(["apt-cache", "search", "--names-only", pattern], timeout=60)
        return sorted(line.split()[0] for line in found.splitlines())
    return []


def _path(name: str, path: str, fix: str) -> Check:
    found = os.path.exists(path)
    return Check(name, found, path if found else f"{path} is missing", fix)


def _native() -> Check:
    built = all(os.access(binary, os.X_OK) for binary in (LAUNCHER, INIT))
    detail = f"{'in' if built else 'missing from'} {BINARIES}"
    fix = f"{how_to_install('gcc', 'libc6-dev')}; reinstall dsec"
    return Check("launcher and init", built, detail, fix)
