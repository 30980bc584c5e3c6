"""Boot the lab, run pytest in it, and bring back what it wrote."""

import shlex
import shutil
import sys
from contextlib import contextmanager
from xml.etree import ElementTree

from dsec_layers.programs import running
from tests.lab import downloads
from tests.lab.downloads import CHECKOUT, output
from tests.lab.root import PATH, lay_out

# Python is some 18 times slower there, so pytest loads only what it is told to.
PYTEST = (sys.executable, "-m", "pytest", "-p", "pytest_asyncio.plugin", "-p", "pytest_timeout")
ENVIRONMENT = {"PATH": PATH, "HOME": "/root", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
# The disk is NVMe with ext4, which the kernel has built in, so there is no initramfs.
KERNEL_ARGUMENTS = (
    "root=/dev/nvme0n1 rw init=/init console=ttyS0 quiet panic=-1 "
    "mitigations=off nokaslr cryptomgr.notests init_on_alloc=0 tsc=reliable"
)
INIT = """#!/bin/sh
export {environment}
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t cgroup2 -o nsdelegate cgroup2 /sys/fs/cgroup
mkdir /dev/shm /dev/pts
mount -t devpts devpts /dev/pts
mount --bind /tmp /tmp
mount -o remount,bind,nodev,nosuid /tmp
mount --make-rshared /
modprobe -a kvm_amd loop erofs overlay tun fuse
ip link set lo up

# As systemd would for a service with Delegate=yes.
echo +cpu +memory +pids >/sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/tests
echo $$ >/sys/fs/cgroup/tests/cgroup.procs

cd {checkout}
{pytest} </dev/null
dmesg >/results/kernel.log
sync
fsfreeze --freeze /  # which empties a journal, so that debugfs sees all
reboot -nf
"""


def run_in_lab(folder, *arguments, seconds):
    """Fail unless every test passes, and return their names. Logs are left in `folder`."""
    with disk_for(folder, arguments, seconds=seconds) as disk:
        return run_tests(disk, seconds=seconds)


@contextmanager
def disk_for(folder, arguments, *, seconds, journal=False):
    """A disk that runs pytest with these arguments at each boot."""
    root, disk = folder / "root", folder / "disk"
    pytest = (*PYTEST, "-v", "--color=no", f"--timeout={seconds}", *arguments)
    try:
        _prepare(root, (*pytest, "--durations=10", "--junit-xml=/results/junit.xml"))
        feature = "has_journal" if journal else "^has_journal"
        output("mke2fs", "-q", "-t", "ext4", "-O", feature, "-d", root, disk, "8G")
        shutil.rmtree(root)
        yield disk
    finally:
        shutil.rmtree(root, ignore_errors=True)
        disk.unlink(missing_ok=True)


@contextmanager
def booted(disk, kernel_arguments="", *, seconds):
    """QEMU's process. An argument `name=value` that the kernel does not know is a variable."""
    console, command = disk.with_name("console.log"), _qemu(disk, kernel_arguments)
    try:
        with console.open("wb") as log, running(command, timeout=seconds, stdout=log) as qemu:
            yield qemu
    finally:
        print(console.read_text(errors="replace"))


def run_tests(disk, kernel_arguments="", *, seconds):
    folder = disk.parent
    with booted(disk, kernel_arguments, seconds=seconds) as qemu:
        qemu.wait()
    output("debugfs", "-R", "rdump /results .", disk, cwd=folder)
    cases = list(ElementTree.parse(folder / "results/junit.xml").iter("testcase"))
    outcomes = ("failure", "error", "skipped")
    failed = [case.get("name") for case in cases if any(part.tag in outcomes for part in case)]
    assert not failed, f"failed in the lab, whose logs are in {folder}: {failed}"
    return [case.get("name") for case in cases]


def _prepare(root, pytest):
    lay_out(root)
    environment = shlex.join(f"{name}={value}" for name, value in ENVIRONMENT.items())
    checkout = shlex.quote(str(CHECKOUT))
    script = INIT.format(environment=environment, checkout=checkout, pytest=shlex.join(pytest))
    (root / "init").write_text(script)
    (root / "init").chmod(0o755)
    # Compile here, at full speed. pytest keeps bytecode of its own for the tests that it collects.
    warm = f"python -m compileall -q */dsec*/ && {shlex.join(pytest)} --collect-only"
    chroot = (shutil.which("chroot"), root, "sh", "-c", f"cd {checkout} && {warm}")
    output(*chroot, env=ENVIRONMENT)
    (root / "results/junit.xml").unlink()


def _qemu(disk, kernel_arguments):
    arguments = f"{KERNEL_ARGUMENTS} {kernel_arguments}"
    return [
        *("qemu-system-x86_64", "-M", "q35", "-accel", "tcg", "-cpu", "max"),
        *("-smp", "2", "-m", "3072", "-nodefaults", "-no-reboot", "-display", "none"),
        *("-kernel", str(downloads.kernel() / "vmlinuz"), "-append", arguments),
        *("-drive", f"file={disk},if=none,id=root,format=raw,cache=unsafe"),
        *("-device", "nvme,drive=root,serial=root", "-serial", "stdio"),
    ]
