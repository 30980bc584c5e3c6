"""What the host can see of a cluster."""

from contextlib import suppress
from pathlib import Path


def command_lines():
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            found[int(entry.name)] = (entry / "cmdline").read_bytes().decode(errors="replace")
    return found


def running(text):
    """The pids of the processes whose command line holds the text."""
    return [pid for pid, line in command_lines().items() if str(text) in line]


def assert_nothing_left(cluster):
    assert running(cluster.home) == []
    assert str(cluster.home) not in Path("/proc/self/mountinfo").read_text()
    assert not (cluster.home / "url").exists()
    assert cluster.dsec("status", check=False).returncode == 1
