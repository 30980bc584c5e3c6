"""Whether this host has QEMU, and whether KVM works under it."""

import hashlib
import os
import platform
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

from dsec_layers.checks import how_to_install
from dsec_nodes.machine.console import CONSOLE_LOGGER
from dsec_nodes.machine.vmm import Kernel

PROGRAM = Path("/usr/bin/qemu-system-x86_64")
TRIAL_SECONDS = 6
TRIAL_RESULTS = Path("/run/dsec")


def missing() -> str | None:
    """Why this host cannot run QEMU, if it cannot."""
    if platform.machine() != "x86_64":
        return f"virtual machines need an x86_64 host, and this one is {platform.machine()}"
    if not PROGRAM.exists():
        return f"{PROGRAM} is missing: {how_to_install('qemu-system-x86')}"
    if not os.path.exists("/dev/net/tun"):
        return "/dev/net/tun is missing: modprobe tun"
    if not CONSOLE_LOGGER.exists():
        return f"{CONSOLE_LOGGER} is missing: install gcc and libc6-dev, then dsec again"
    return None


def version() -> str:
    """Identify the QEMU binary by its size and time. Asking it would cost 30 ms."""
    found = PROGRAM.stat()
    return f"{found.st_size}-{int(found.st_mtime)}"


@cache
def tsc_khz() -> int:
    """The rate of the host's time stamp counter, of which BogoMIPS is twice. `cpu MHz` varies."""
    with open("/proc/cpuinfo") as cpus:
        bogomips = next(line for line in cpus if line.startswith("bogomips"))
    return round(float(bogomips.partition(":")[2]) * 500)


def choose_accelerator(kernel: Kernel) -> str:
    """Choose "kvm" or "tcg" by a blocking trial, cached for this host boot, QEMU and kernel."""
    if not os.path.exists("/dev/kvm"):
        return "tcg"
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    key = f"{boot} {version()} {os.path.getsize(kernel.image)}"
    result = TRIAL_RESULTS / f"accelerator-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    with suppress(OSError):
        return os.readlink(result)
    accelerator = "kvm" if boots(kernel, "kvm", TRIAL_SECONDS) else "tcg"
    with suppress(OSError):  # another node was first, or /run is read-only
        TRIAL_RESULTS.mkdir(mode=0o700, exist_ok=True)
        result.symlink_to(accelerator)  # a symlink is atomic
    return accelerator


def boots(kernel: Kernel, accelerator: str, timeout: float) -> bool:
    """Whether the kernel gets as far as looking for a root. Under some nested KVMs it hangs."""
    command = [str(PROGRAM), "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"]
    command += ["-M", "q35", "-accel", accelerator, "-cpu", "max", "-m", "256", "-serial", "stdio"]
    command += ["-kernel", kernel.image, "-append", "console=ttyS0 quiet panic=-1"]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        return False
    return b"Unable to mount root" in done.stdout
