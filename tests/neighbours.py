"""Takes the CPU away from a node's sandboxes, as busy neighbours do."""

import os
from contextlib import contextmanager

CORES = sorted(os.sched_getaffinity(0))
SPIN = "while :; do :; done"


def compute(seconds):
    """Shell text that uses this much CPU time in the shell itself, on a machine of any speed."""
    used = "read -r ns _ </proc/$$/schedstat"
    return f"until {used}; [ $ns -gt {seconds * 1e9:.0f} ]; do :; done"


@contextmanager
def busy_neighbour(client, backend="container"):
    """A sandbox that spins on every core, and leaves a standard one a 17th of a core.

    It competes only with sandboxes of the same backend's cgroup, and cells are containers.
    """
    with client.create("busybox", cpus=len(CORES), qos="latency", backend=backend) as neighbour:
        for core in CORES:
            spinner = neighbour.start(["taskset", f"{1 << core:x}", "sh", "-c", f"echo; {SPIN}"])
            next(spinner.stream())
        yield neighbour
