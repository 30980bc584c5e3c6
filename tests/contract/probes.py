"""Ways to look at a sandbox and at the cluster from outside."""

import json
from contextlib import suppress
from pathlib import Path

from tests.cluster import until


def sleepers(box):
    """The arguments of the sandbox's live `sleep` processes."""
    lines = (line.split() for line in box.run(["ps", "-o", "args"]).text.splitlines())
    return {words[1] for words in lines if len(words) == 2 and words[0] == "sleep"}


def await_file(box, path):
    until(lambda: box.run(["test", "-e", path]).exit_code == 0)


def when(path):
    """Shell text that waits until the test makes this file."""
    return f"until [ -e {path} ]; do sleep .02; done"


def read_until(stream, wanted):
    seen = b""
    while wanted not in seen:
        seen += next(stream)
    return seen


def peak_mb(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def residents(cluster):
    """The names of the host's processes in the cgroups of the cluster's machines, by pid."""
    cgroups = {
        Path(folder).name
        for record in cluster.home.glob("nodes/*/machines/*/cgroups.json")
        for folder in json.loads(record.read_text())["folders"].values()
    }
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            membership = (process / "cgroup").read_text()
            has_ended = "State:\tZ" in (process / "status").read_text()  # cgroup v2 still lists it
            if not has_ended and any(f"/{name}/" in membership for name in cgroups):
                found[int(process.name)] = (process / "comm").read_text().strip()
    return found


def monitor_of(cluster):
    """The pid of the monitor of the cluster's only machine, if it runs."""
    return next((pid for pid, name in residents(cluster).items() if "qemu" in name), None)
