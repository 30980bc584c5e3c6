"""Debian's packages on hosts that are not Debian, each imitated by the traits that matter."""

import platform
import shutil
import subprocess
import tarfile

import pytest

from dsec_layers import checks, debian
from dsec_nodes.machine import kernel

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

SMALL = ("--mode=root", "--variant=extract", "--format=tar", "--include=base-files")


@pytest.fixture
def ubuntu(tmp_path, monkeypatch):
    """As 22.04, it has no source of Debian, and only the keys of Debian 11."""
    old = debian._KEYRING.with_name("debian-archive-bullseye-automatic.gpg")
    monkeypatch.setattr(debian, "_KEYRING", shutil.copy(old, tmp_path / debian._KEYRING.name))
    monkeypatch.setattr(debian, "_host_mirrors", dict)
    release = {"ID": "ubuntu", "VERSION_CODENAME": "jammy"}
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: release)


def bootstrapped(folder):
    debian.write_debian_tar(folder / "root.tar", debian.host_suite(), print, SMALL)
    with tarfile.open(folder / "root.tar") as tar:
        return tar.extractfile("./usr/lib/os-release").read().decode()


def test_ubuntu_bootstraps_debian(ubuntu, tmp_path):
    assert f"VERSION_CODENAME={debian.SUITE}" in bootstrapped(tmp_path)


def test_ubuntu_gets_debians_kernel(ubuntu, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    (tmp_path / "apt.conf").write_text(f'Dir::State::lists "{tmp_path}"; Dir::Cache "{tmp_path}";')
    assert "cloud-amd64" in kernel.provide().image


def test_a_host_without_apt_bootstraps_in_debians_image(tmp_path, monkeypatch):
    base = tmp_path / "base.tar"
    command = ["mmdebstrap", "--quiet", "--variant=apt", f"--aptopt={tmp_path}/apt.conf"]
    (tmp_path / "apt.conf").write_text(debian._host_network_settings())
    subprocess.run([*command, debian.SUITE, base], check=True)
    monkeypatch.setattr(debian, "BASE_IMAGE", f"tarball:{base}")
    monkeypatch.setattr(checks, "_has_manager", lambda name: name == "dnf")
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": "fedora"})
    assert f"VERSION_CODENAME={debian.SUITE}" in bootstrapped(tmp_path)
