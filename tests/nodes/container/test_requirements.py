"""Each test imitates one trait of a host that we do not have."""

import ctypes
import errno
import os
import platform
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyseccomp import ALLOW, ERRNO, SyscallFilter

from dsec_cli.commands import doctor
from dsec_layers import checks as programs
from dsec_nodes.container import checks
from dsec_nodes.host import linux
from dsec_nodes.isolation import requirements
from dsec_nodes.network.private import connections


def lacking():
    return {check.name: f"{check.detail}: {check.fix}" for check in checks() if not check.ok}


def in_own_thread(prepare):
    """What is lacking after `prepare`, whose filters and namespaces end with its thread."""
    with ThreadPoolExecutor(1, initializer=prepare) as thread:
        return thread.submit(lacking).result()


def refusing(call, error):
    rules = SyscallFilter(ALLOW)
    rules.add_rule(ERRNO(error), call)
    return rules.load


def test_an_old_version_with_the_features_passes(monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "5.14.0-503.el9.x86_64")
    assert lacking() == {}


def test_a_kernel_that_cannot_idmap_a_layer_is_told_of_a_newer_one(monkeypatch):
    monkeypatch.setattr(requirements, "output_of", lambda *_, **__: "linux-generic-hwe-22.04 - L")
    found = in_own_thread(refusing("mount_setattr", errno.EINVAL))
    assert [*found] == ["kernel"]
    assert found["kernel"].endswith("apt install linux-generic-hwe-22.04, and reboot")


@pytest.mark.parametrize(
    ("listed", "fix"),
    [("linux-modules-extra-6 - L", "apt install linux-modules-extra-6"), ("", "CONFIG_NOSUCH_FS")],
)
def test_a_module_that_is_not_installed_is_not_one_to_load(monkeypatch, listed, fix):
    monkeypatch.setattr(requirements, "output_of", lambda *_, **__: listed)
    assert requirements._filesystem("nosuch", may_load=True).fix.endswith(fix)


def test_a_listener_that_is_taken_names_wsl():
    def listen():
        allow = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
        program = struct.pack("HP", 1, ctypes.addressof(allow))
        listeners.append(
            linux.syscall("seccomp", 1, linux.SECCOMP_FILTER_FLAG_NEW_LISTENER, program)
        )

    listeners = []
    found = in_own_thread(listen)
    os.close(*listeners)
    assert [*found] == ["seccomp listener"]
    assert "networkingMode=nat" in found["seccomp listener"]


def test_a_dev_without_loop_devices_will_do():
    def own_dev():
        control = os.stat("/dev/loop-control")
        null = os.stat("/dev/null")
        linux.syscall("unshare", linux.CLONE_NEWNS)
        linux.syscall("mount", 0, b"/", 0, linux.MS_REC | linux.MS_PRIVATE, 0)
        linux.syscall("mount", b"tmpfs", b"/dev", b"tmpfs", 0, 0)
        for path, device in {"/dev/loop-control": control, "/dev/null": null}.items():
            os.mknod(path, device.st_mode, device.st_rdev)

    assert in_own_thread(own_dev) == {}


@pytest.mark.parametrize(
    ("manager", "command"),
    [
        ("apt", "apt install xz-utils mount util-linux"),
        ("dnf", "dnf install xz util-linux"),
        (None, "install xz util-linux"),
    ],
)
def test_advice_is_for_the_hosts_package_manager(monkeypatch, manager, command):
    monkeypatch.setattr(programs, "_has_manager", lambda name: name == manager)
    assert programs.how_to_install("xz-utils", "mount", "util-linux") == command
    assert ("mmdebstrap" in programs.required_programs()) == (manager == "apt")


def test_doctor_warns_of_a_kernel_that_cannot_abort_connections(monkeypatch):
    assert doctor._aborting_connections() == "present"
    monkeypatch.setattr(connections, "_SOCK_DESTROY", 99)  # which this kernel does not know
    assert "CONFIG_INET_DIAG_DESTROY" in doctor._aborting_connections()
