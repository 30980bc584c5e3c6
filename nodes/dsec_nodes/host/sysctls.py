"""Raises host-wide kernel limits that a few sandboxes could otherwise exhaust for all.

Each of these resources is also charged to a sandbox's memory or limited for each sandbox. So with
the host's ceiling out of reach, a sandbox meets only its own limits. The last node on the host to
be purged restores the old values.
"""

import fcntl
import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dsec_layers.scratch import descriptor_of

logger = logging.getLogger(__name__)

CEILINGS = {
    "fs.aio-max-nr": 1 << 40,
    "fs.fanotify.max_user_groups": 1 << 16,
    "fs.file-max": 1 << 40,
    "kernel.pid_max": 1 << 22,
    "kernel.pty.max": 1 << 20,
}
SYSCTLS = Path("/proc/sys")
STATE = Path("/run/dsec/sysctls")
"""Holds a link to each node's folder, and one with the old value of each raised ceiling."""
_NODE = "node-"


def raise_ceilings(node: Path) -> None:
    """Raise them, or log what to set if that fails, as with a read-only /proc/sys."""
    try:
        with _locked():
            _link(node).unlink(missing_ok=True)
            _link(node).symlink_to(node.resolve())
            for name, ceiling in CEILINGS.items():
                if (found := _read(name)) is not None and found < ceiling:
                    if not (STATE / name).is_symlink():
                        (STATE / name).symlink_to(str(found))  # a symlink is atomic
                    _setting(name).write_text(str(ceiling))
    except OSError as error:
        low = {name: high for name, high in CEILINGS.items() if (_read(name) or high) < high}
        for name, ceiling in low.items():
            logger.warning(
                "sandboxes can use up %s for each other, as the node cannot raise it (%s); "
                "run `sysctl %s=%d` on the host",
                *(name, error, name, ceiling),
            )


def restore_ceilings(node: Path) -> None:
    """Restore the old values if this is the last node, except any that were changed since."""
    if not _link(node).is_symlink():
        return
    with _locked():
        _link(node).unlink(missing_ok=True)
        for other in STATE.glob(f"{_NODE}*"):
            if other.exists():
                return
            other.unlink()  # its folder was removed without a purge
        for name, ceiling in CEILINGS.items():
            if (old := STATE / name).is_symlink():
                if _read(name) == ceiling:
                    _setting(name).write_text(str(old.readlink()))
                old.unlink()


@contextmanager
def _locked() -> Iterator[None]:
    for folder in (STATE.parent, STATE):
        folder.mkdir(mode=0o700, exist_ok=True)
    with descriptor_of(STATE) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _link(node: Path) -> Path:
    return STATE / f"{_NODE}{hashlib.sha256(bytes(node.resolve())).hexdigest()[:16]}"


def _setting(name: str) -> Path:
    return SYSCTLS / name.replace(".", "/")


def _read(name: str) -> int | None:
    """Read a sysctl. None if the kernel was built without it."""
    try:
        return int(_setting(name).read_text())
    except FileNotFoundError:
        return None
