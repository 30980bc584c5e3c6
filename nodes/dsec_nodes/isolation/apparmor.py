"""Keeps the host's AppArmor profiles from attaching to programs in containers.

A profile attaches by a program's path, in any mount namespace. So the host's for `unix_chkpwd`
would break `sudo` in an image that it was not written for. Only the profiles of a process's own
policy namespace attach, so containers get one that is empty.
"""

import hashlib
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from dsec_nodes.host import linux
from dsec_nodes.isolation.plan import Plan

logger = logging.getLogger(__name__)

LABEL = Path("/proc/thread-self/attr/apparmor/current")


def leave_host_profiles(plan: Plan, launcher: Path) -> None:
    """Add the step that moves the launcher with this folder to its namespace, under AppArmor."""
    if not _is_unconfined():
        return  # there is no AppArmor, or the operator's profile for the node says what attaches
    change = f"changeprofile :{_name(launcher)}:"
    try:
        with suppress(FileExistsError):
            _change_namespaces(os.mkdir, launcher)
        with ThreadPoolExecutor(1) as thread:  # a trial, as a label is a thread's own
            thread.submit(LABEL.write_text, change).result()
    except OSError as error:
        logger.warning("the host's AppArmor profiles will also apply in containers: %s", error)
    else:
        plan.write(str(LABEL), change)


def remove_namespace(launcher: Path) -> None:
    """A container that was still in it would go on under the host's profiles."""
    if _is_unconfined():
        with suppress(OSError):  # it could not be made
            _change_namespaces(os.rmdir, launcher)


def _is_unconfined() -> bool:
    try:
        return LABEL.read_text().strip() == "unconfined"
    except OSError:
        return False


def _name(launcher: Path) -> str:
    return f"dsec-{hashlib.sha256(bytes(launcher)).hexdigest()[:16]}"


def _change_namespaces(change: Callable[..., None], launcher: Path) -> None:
    # A mount of our own, as a privileged container has none.
    securityfs = linux.mount_detached("securityfs", "securityfs", 0, read_only=False)
    try:
        change(f"apparmor/policy/namespaces/{_name(launcher)}", dir_fd=securityfs)
    finally:
        os.close(securityfs)
