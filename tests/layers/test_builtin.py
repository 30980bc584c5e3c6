import subprocess

import pytest

from dsec_events.model.errors import NotFound
from dsec_layers.builtin import build_builtin


def build(store, name):
    return build_builtin(store, name, lambda line: None)


def shell(root, image, script):
    command = ["/usr/sbin/chroot", root, "/bin/sh", "-ec", script]
    return subprocess.check_output(command, env=image.env, text=True)


def test_busybox(store, mount_layer):
    image = build(store, "busybox")
    root = mount_layer(*image.layers)
    assert shell(root, image, "whoami; /usr/bin/env stat -c %a /tmp /root") == "root\n1777\n700\n"
    assert build(store, "busybox") == image


@pytest.mark.timeout(900)  # the first run on a host fills the cache
def test_python(store, mount_layer):
    image = build(store, "python")
    root = mount_layer(*image.layers)
    programs = ["python", "python3", "pytest", "bash", "git", "adduser", "ps"]
    found = shell(root, image, f"for p in {' '.join(programs)}; do command -v $p; done")
    assert [path.rpartition("/")[2] for path in found.split()] == programs

    imports = shell(root, image, "python -v -c 'import json, pytest' 2>&1")
    assert "json/__pycache__/__init__" in imports
    assert "bytecode is stale" not in imports

    unwanted = ["etc/hostname", "etc/resolv.conf", "etc/apt/apt.conf.d/99mmdebstrap"]
    unwanted += ["usr/share/man/*/*", "usr/share/doc/*/*.gz", "var/lib/apt/lists/*Packages*"]
    assert [path for pattern in unwanted for path in root.glob(pattern)] == []


def test_an_unknown_name(store):
    with pytest.raises(NotFound, match="busybox, python"):
        build(store, "ruby")
