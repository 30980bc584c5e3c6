"""The Debian root file systems that both sides run. Each is made once, and kept in `.tools`."""

import hashlib
import shlex
import subprocess

from dsec_layers.debian import _host_network_settings, _host_sources, host_suite
from tests.parity.sources import KEPT, scratch

PACKAGES = """
    acl attr busybox chromium-headless-shell default-jdk-headless fonts-dejavu-core g++ gdb git
    golang-go iproute2 iputils-ping jtreg7 libcap2-bin libc6-dev locales lsof make netbase
    nginx-light nodejs npm openssh-client openssh-server postgresql procps psmisc python3
    python3-pip python3-psutil python3-venv python3-setuptools python3-wheel redis-server strace
    sudo tmux xz-utils
"""


_NEED_A_NETWORK = """
    add-apt-repository apk apt apt-get cargo conda curl dnf gem git go gradle mvn npm npx pip pip3
    playwright poetry python python3 uv wget yarn yum
"""
_STAND_IN = """#!/bin/sh
echo "$(id) in $PWD: $0 $* with" $(env | grep -v ^HOSTNAME= | sort) >>/var/calls
"""


def full_tar():
    """With real services, tools and test suites. It takes a few minutes to make."""
    python = subprocess.check_output(["py3versions", "--default"], text=True).strip()
    return _bootstrap([*PACKAGES.split(), f"lib{python}-testsuite"])


def services_tar():
    """With Redis, nginx and iperf3, for the benchmark of Compose files."""
    return _bootstrap(["busybox", "iperf3", "nginx-light", "redis-server"])


def languages_tar():
    """With the compilers and interpreters that `/run_code` knows."""
    packages = "default-jdk-headless g++ golang-go lua5.4 nodejs python3-pytest ruby rustc"
    return _bootstrap(packages.split())


def offline_tar():
    """A small Debian whose package managers only record how they were called, in `/var/calls`."""
    hooks = [
        f'printf %s {shlex.quote(_STAND_IN)} >"$1/usr/bin/stand-in"',
        'cd "$1" && chmod 755 usr/bin/stand-in && install -m 666 /dev/null var/calls',
        *(f'ln -s /usr/bin/stand-in "$1/usr/local/bin/{name}"' for name in _NEED_A_NETWORK.split()),
    ]
    packages = ["adduser", "make", "openssl", "sudo", "unzip"]
    return _bootstrap(packages, *(f"--customize-hook={hook}" for hook in hooks))


def _bootstrap(packages, *options):
    suite, packages = host_suite(), ",".join(packages)
    digest = hashlib.sha256(" ".join([suite, packages, *options]).encode()).hexdigest()[:16]
    path = KEPT / f"rootfs-{digest}.tar"
    if not path.exists():
        command = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command += ["mmdebstrap", "--variant=apt", f"--include={packages}", *options]
        command += ["--dpkgopt=force-unsafe-io"]
        command += [f"--dpkgopt=path-exclude=/usr/share/{each}/*" for each in ("doc", "info")]
        command += [f"--aptopt={line}" for line in _host_network_settings().splitlines()]
        with scratch() as folder:
            command += [suite, folder / "rootfs.tar", *_host_sources(suite)]
            subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
            (folder / "rootfs.tar").rename(path)
    return path
