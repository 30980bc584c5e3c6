"""The host's real pattern is never changed: the node reads a copy of its settings."""

import resource
from contextlib import closing
from types import SimpleNamespace

import pytest

from dsec_nodes.isolation import core_dumps
from dsec_nodes.isolation.launcher import Launcher
from dsec_nodes.machine.firecracker import jail as firecracker_jail
from dsec_nodes.machine.qemu import jail as qemu_jail
from tests.nodes.container.shell import output

pytestmark = pytest.mark.skipif(
    resource.getrlimit(resource.RLIMIT_CORE)[1] != resource.RLIM_INFINITY,
    reason="the tests' own hard limit forbids core dumps",
)


@pytest.fixture
def host(pattern, suid_dumpable, tmp_path, monkeypatch):
    for name, value in {"kernel/core_pattern": pattern, "fs/suid_dumpable": suid_dumpable}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(core_dumps, "SYSCTLS", tmp_path)


@pytest.mark.parametrize(
    ("pattern", "suid_dumpable", "limits"),
    [
        ("core", 2, "0 unlimited 0"),
        ("/var/crash/%p", 0, "0 unlimited 0"),
        ("/var/crash/%p", 2, "1 1 1"),
        ("|/usr/lib/systemd/systemd-coredump %P", 0, "1 1 1"),
    ],
)
async def test_the_limit_changes_only_where_dumps_stay_inside(host, backend, start_params, limits):
    show = "awk '/core/ {print $5}' /proc/self/limits"
    script = f"set -e; {show}; ulimit -c unlimited; {show}; ulimit -c 0; {show}"
    shown = await output(await backend.start(start_params()), script)
    assert shown.split() == limits.split()


def test_a_monitors_limit_is_the_one_that_stops_a_program():
    resources = SimpleNamespace(network_namespace="/proc/self/ns/net")
    for plan in (qemu_jail.launcher_plan(resources), firecracker_jail._launcher_plan(resources)):
        with closing(Launcher(plan)) as launcher:
            assert resource.prlimit(launcher.pid, resource.RLIMIT_CORE) == (1, 1)
