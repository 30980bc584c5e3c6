"""A real systemd, as PID 1 of new namespaces, with a read-only view of the host.

Its cgroup v2 hierarchy has no controllers where the host gives those to v1.
"""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from dsec_nodes.isolation import hierarchy
from tests.cluster import until

_ENTER = 'echo 0 >"$1/cgroup.procs"; exec unshare -pfmnuiC --kill-child sh -ec "$2" - "$3"'
_BOOT = """
mount -t proc -o ro proc /proc
mount -t sysfs -o ro sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tmpfs tmpfs /run
mkdir /run/dev && cp -a /dev/null /dev/urandom /run/dev && touch /run/dev/console
mount --bind /run/dev /dev
mount -o remount,bind,ro /
exec env -i container=tests SYSTEMD_UNIT_PATH="$1:/run/systemd/transient" \
    SYSTEMD_GENERATOR_PATH=/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/none \
    /lib/systemd/systemd --unit=basic.target
"""


class Systemd:
    def __init__(self, pid):
        self._enter = ["nsenter", f"--target={pid}", "--all"]

    def run(self, *command, check=True):
        done = subprocess.run([*self._enter, *command], capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr
        return done

    def show(self, unit, name):
        return self.run("systemctl", "show", "-p", name, "--value", unit).stdout.strip()


@contextmanager
def running_systemd(units):
    """It knows only the units in the folder `units`, and the empty targets that this adds."""
    for target in ("basic", "sysinit", "network-online"):
        (units / f"{target}.target").write_text("[Unit]\nDefaultDependencies=no\n")
    own = hierarchy.locate(*(Path("/proc/self", n).read_text() for n in ("cgroup", "mountinfo")))
    cgroup = tempfile.mkdtemp(prefix="systemd-", dir=own[hierarchy.UNIFIED])
    with subprocess.Popen(["sh", "-ec", _ENTER, "-", cgroup, _BOOT, units]) as parent:
        try:
            children = Path(f"/proc/{parent.pid}/task/{parent.pid}/children")
            (pid,) = until(lambda: children.read_text().split())
            until(Path(f"/proc/{pid}/root/run/systemd/private").exists)
            until(lambda: Path(f"/proc/{pid}/comm").read_text() == "systemd\n")
            systemd = Systemd(pid)
            until(lambda: not systemd.run("systemctl", "show", check=False).returncode)
            yield systemd
        finally:
            parent.kill()
            until(lambda: not hierarchy.counter(f"{cgroup}/cgroup.events", "populated"))
            hierarchy.remove(cgroup)
