"""Moves a cluster that starts in an ordinary systemd unit into a delegated scope of its own.

On cgroup v2, systemd counts a sandbox's out-of-memory kill against the unit above it, and by
default then stops that unit. A delegated unit goes on, and also has all the controllers.
"""

import hashlib
import os
import subprocess
from contextlib import suppress
from pathlib import Path, PurePosixPath

from dsec_events.model.errors import Unavailable
from dsec_nodes.isolation import hierarchy
from dsec_nodes.isolation.cgroups.v2 import LEAF

_BOOTED = "/run/systemd/system"  # what sd_booted(3) looks for
_SLICE = "system.slice"
_ANSWER_SECONDS = 60


def enter(home: Path) -> None:
    """Move this process into the home's scope, unless it needs none."""
    if not os.path.isdir(_BOOTED) or os.environ.get(hierarchy.PARENT_VARIABLE):
        return
    if (own := hierarchy.own_unified_cgroup()) is None or _is_delegated(PurePosixPath(own)):
        return
    top = hierarchy.own_and_above(hierarchy.UNIFIED)[-1]
    name = f"dsec-{hashlib.sha256(bytes(home.resolve())).hexdigest()[:16]}"
    # The scope of sandboxes that were kept would end with the last of them, unless we join it.
    for scope in (top / _SLICE).glob(f"{name}-*.scope"):
        with suppress(OSError):  # it has just ended
            if hierarchy.counter(f"{scope}/cgroup.events", "populated"):
                _join(scope)
                return
    _start(top / _SLICE / f"{name}-{os.getpid()}.scope")


def _is_delegated(cgroup: PurePosixPath) -> bool:
    units = [part for part in cgroup.parts if part.endswith((".scope", ".service"))]
    if len(units) != 1:  # a second is a user's systemd's, as for a terminal or a pane of tmux
        return False
    query = ["systemctl", "show", "--property=Delegate", "--value", "--", *units]
    return subprocess.run(query, capture_output=True, timeout=_ANSWER_SECONDS).stdout == b"yes\n"


def _start(scope: Path) -> None:
    """Have systemd make the scope for a process that lasts until we have joined it."""
    command = ["systemd-run", "--scope", "--quiet", "--collect", f"--unit={scope.name}"]
    command += [f"--slice={_SLICE}", "--description=dsec"]
    command += ["--property=Delegate=yes", "--property=TasksMax=infinity"]
    command += ["sh", "-c", "echo && exec cat"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as first:
        assert first.stdout
        if not first.stdout.readline():
            raise Unavailable(
                f"systemd-run could not give dsec a cgroup: {first.communicate()[1].strip()}. "
                "Fix that, or start dsec from a unit with Delegate=yes, as `dsec units` writes."
            )
        _join(scope)


def _join(scope: Path) -> None:
    (scope / LEAF).mkdir(exist_ok=True)
    hierarchy.write(f"{scope}/{LEAF}/cgroup.procs", os.getpid())
