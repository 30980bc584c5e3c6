"""Generates the systemd units, and notifies systemd when the cluster is ready (sd_notify(3))."""

import logging
import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path

from dsec_cluster.supervisor import KEEP_SIGNAL, START_SECONDS
from dsec_events.model.errors import InvalidRequest
from dsec_nodes.isolation.hierarchy import PARENT_VARIABLE

logger = logging.getLogger(__name__)

_CLUSTER_UNIT = """\
[Unit]
Description=dsec
Wants=network-online.target
# apport sets kernel.core_pattern, which a node reads as it starts.
After=network-online.target remote-fs.target apport.service {holder}
Requires={holder}
RequiresMountsFor={mounts}
StartLimitIntervalSec=0

[Service]
Type=notify
Environment={environment}
ExecStart={program} up
TimeoutStartSec={start_seconds:g}
# A stop or a restart keeps the sandboxes. `dsec down` ends them, and is no failure.
KillSignal={keep_signal}
KillMode=process
Restart=on-failure
RestartSec=1
# On cgroup v1, sandboxes are below this unit.
Delegate=yes
OOMPolicy=continue
TasksMax=infinity
LimitNOFILE=1048576

[Install]
WantedBy=multi-user.target
"""

_CGROUP_UNIT = """\
# On cgroup v2, sandboxes are below this unit, and stopping it kills them. It is one of its own
# because systemd cannot start a process in a cgroup that shares out memory to those below it.
[Unit]
Description=The cgroup of dsec's sandboxes
# Or needrestart would restart it after each update of libc.
RefuseManualStop=yes

[Service]
Type=exec
ExecStart=sleep infinity
Slice=system.slice
KillSignal=SIGKILL
SuccessExitStatus=SIGKILL
Delegate=yes
OOMPolicy=continue
TasksMax=infinity
"""


def units(name: str, program: Path, folders: Sequence[Path]) -> dict[str, str]:
    """Return the units by file name. `folders` must be mounted, and the first is the home."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise InvalidRequest("a unit's name is 1 to 64 letters, digits, `_` or `-`")
    for path in (program, *folders):
        if re.search(r"""["'\\$]""", str(path)) or not str(path).isprintable():
            raise InvalidRequest(f"systemd cannot take the path {str(path)!r}. Use a plainer one.")
    holder = f"{name}-sandboxes.service"
    cluster = _CLUSTER_UNIT.format(
        holder=holder,
        mounts=_quoted(*folders),
        environment=_quoted(f"DSEC_HOME={folders[0]}", f"{PARENT_VARIABLE}=/system.slice/{holder}"),
        program=_quoted(program),
        start_seconds=2 * START_SECONDS,
        keep_signal=KEEP_SIGNAL.name,
    )
    return {f"{name}.service": cluster, holder: _CGROUP_UNIT}


def _quoted(*words: object) -> str:
    return " ".join(f'"{word}"' for word in words).replace("%", "%%")


class Notifier:
    """Notifies systemd. It unsets `NOTIFY_SOCKET`, so that no child inherits it."""

    def __init__(self) -> None:
        self._address = re.sub("^@", "\0", os.environ.pop("NOTIFY_SOCKET", ""))

    def ready(self) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
                link.sendto(b"READY=1\n", self._address)
        except OSError as error:
            logger.warning("could not tell systemd that the cluster serves: %s", error)
