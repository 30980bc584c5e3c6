"""Tells udev to leave a node's loop devices alone.

It would otherwise run blkid on each as root, again after each write, and link all the disks at one
name, as they share a UUID. A desktop would offer to mount them.
"""

import hashlib
import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger(__name__)

RULES = Path("/run/udev/rules.d")
_RULE = (
    'SUBSYSTEM=="block", KERNEL=="loop*", ATTR{{loop/backing_file}}=="{files}", '
    'ENV{{UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG}}="1", ENV{{UDISKS_IGNORE}}="1", '
    'OPTIONS:="nowatch"\n'
)


def ignore_devices(node: Path, folders: Iterable[Path]) -> None:
    """Add a rule for devices whose files are in these folders. udev notices it by itself."""
    if not RULES.parent.is_dir():
        return
    paths = (os.fsencode(folder.resolve()) for folder in folders)
    patterns = (re.sub(rb"[^\w/.-]", b"?", path).decode() + "/*" for path in paths)
    try:
        RULES.mkdir(exist_ok=True)
        _file(node).write_text(_RULE.format(files="|".join(patterns)))
    except OSError as error:
        logger.warning("udev will probe every sandbox's disk, as it has no rule: %s", error)


def forget(node: Path) -> None:
    with suppress(OSError):  # there is none
        _file(node).unlink()


def _file(node: Path) -> Path:
    """It comes before the standard rules, which start at 60."""
    return RULES / f"59-dsec-{hashlib.sha256(bytes(node.resolve())).hexdigest()[:16]}.rules"
