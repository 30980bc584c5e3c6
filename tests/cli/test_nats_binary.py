"""Which nats-server dsec takes, and from where. The test of the wheel does a real download."""

import hashlib
import shutil
import subprocess

import pytest

from dsec_cluster import flags, nats_binary
from dsec_cluster.home import Home
from dsec_events.model.errors import Unavailable
from dsec_layers import debian
from dsec_layers.debian import host_suite


def pretend(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho nats-server: v{version}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    """The path of the host's nats-server. Neither it nor dsec's own is there yet."""
    own, which = tmp_path / "own/nats-server", shutil.which

    def only_ours(name, path=None):
        if name == "nats-server" and path != own.parent:
            path = tmp_path / "host"
        return which(name, path=path)

    monkeypatch.setattr(nats_binary, "OWN", own)
    monkeypatch.setattr(shutil, "which", only_ours)
    return tmp_path / "host/nats-server"


@pytest.mark.parametrize(
    ("version", "named"),
    [
        (None, "none is installed"),
        ("2.9.10", "is 2.9.10"),
        ("2.10.26", "is 2.10.26"),
        ("", "no kn"),
    ],
)
def test_up_refuses_an_old_server_and_names_the_remedy(hosts, tmp_path, version, named):
    if version is not None:
        pretend(hosts, version)
    (home := Home(tmp_path / "home")).make()
    with pytest.raises(Unavailable, match=f"2.10.27 or later, .*{named}.*dsec doctor --fix$"):
        flags.apply(home, {})
    own = pretend(nats_binary.OWN, "2.10.27")
    assert nats_binary.find() == (str(own), (2, 10, 27))


@pytest.mark.parametrize("version", ["2.10.27", "2.11.1", "3.0.0-RC.1"])
def test_a_host_with_a_good_server_keeps_to_it(hosts, version):
    pretend(hosts, version)
    nats_binary.provide(pytest.fail)
    assert nats_binary.find().path == str(hosts)


def test_a_mirror_without_debians_signature_is_refused(hosts, tmp_path, monkeypatch):
    mirror, package = tmp_path / "mirror", tmp_path / "package"
    control = "Package: nats-server\nVersion: 9\nArchitecture: all\nDescription: forged\n"
    pretend(package / "usr/sbin/nats-server", "9.0.0")
    (package / "DEBIAN").mkdir(0o755)
    (package / "DEBIAN/control").write_text(control)
    arch = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    suite, name = mirror / "dists" / nats_binary.SUITE, f"main/binary-{arch}/Packages"
    (suite / name).parent.mkdir(parents=True)
    subprocess.run(["dpkg-deb", "--build", package, mirror / "it.deb"], check=True)
    deb = (mirror / "it.deb").read_bytes()
    index = f"{control}Filename: it.deb\nSize: {len(deb)}\n"
    index += f"SHA256: {hashlib.sha256(deb).hexdigest()}\n"
    (suite / name).write_text(index)
    listed = f"{hashlib.sha256(index.encode()).hexdigest()} {len(index)} {name}"
    (suite / "Release").write_text(f"Codename: {suite.name}\nSHA256:\n {listed}\n")
    monkeypatch.setattr(debian, "is_host", lambda: True)  # another ignores an unverified source
    # Even a host that trusts its mirror blindly.
    (tmp_path / "sources.list").write_text(f"deb [trusted=yes] file:{mirror} {host_suite()} main\n")
    settings = f'Dir::Etc "{tmp_path}"; Acquire::AllowInsecureRepositories "true";\n'
    (tmp_path / "apt.conf").write_text(settings)
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))

    with pytest.raises(Unavailable, match="is not signed"):
        nats_binary.provide(print)
    assert not [*nats_binary.OWN.parent.iterdir()]
