"""The rule, as the real udev reads it beside its standard ones."""

import subprocess
from contextlib import ExitStack

import pytest

from dsec_layers import debian
from dsec_nodes.host import udev
from dsec_nodes.isolation import disk

pytestmark = pytest.mark.slow

SIMULATE = """
mount -t tmpfs tmpfs /run && mkdir -p /run/udev/rules.d /run/dev
(cd "$1/lib/udev/rules.d" && cp 60-block.rules 60-persistent-storage.rules /run/udev/rules.d)
cp -r "$2"/. /run/udev/rules.d
cp -a /dev/null "/dev/$3" /run/dev && mount --bind /run/dev /dev
"$1/bin/udevadm" test --action=change "/sys/block/$3" 2>&1
"""


def test_udev_does_not_probe_a_nodes_disk(tmp_path, monkeypatch):
    (tmp_path / "apt").mkdir()
    package = debian.unpack_package("udev", debian.host_suite(), tmp_path / "apt")
    package = package if (package / "bin").exists() else package / "usr"
    monkeypatch.setattr(udev, "RULES", tmp_path / "rules.d")
    (node := tmp_path / 'a "nödé" | 100%').mkdir()

    def is_probed(device):
        arguments = [package, udev.RULES, f"loop{device.number}"]
        command = ["unshare", "--mount", "sh", "-ec", SIMULATE, "-", *arguments]
        said = subprocess.check_output(command, text=True, errors="replace")
        return "ID_FS_UUID=" in said

    udev.ignore_devices(node, [node])
    with ExitStack() as stack:
        ours, other = (disk.create(folder, 16, stack).device for folder in (node, tmp_path))
        assert is_probed(other)
        assert not is_probed(ours)
    udev.forget(node)
    assert not [*udev.RULES.iterdir()]
