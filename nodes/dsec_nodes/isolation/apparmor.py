"""Keeps the host's AppArmor profiles from attaching to programs in containers.

A profile attaches by a program's path, in any mount namespace. So the host's for `unix_chkpwd`
would break `sudo` in an image that it was not written for. Only the profiles of a process's own
policy namespace attach, so containers get one that is empty.
"""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from dsec_nodes.host import linux
from dsec_nodes.isolation.plan import Plan

logger = logging.getLogger(__name__)

LABEL = Path("/proc/thread-self/attr/apparmor/current")
_NAMESPACE = "dsec"
_CHANGE = f"changeprofile :{_NAMESPACE}:"


def leave_host_profiles(plan: Plan) -> None:
    """Add the step that moves the launcher to that namespace, if the host has AppArmor."""
    try:
        if LABEL.read_text().strip() != "unconfined":
            return  # the operator's profile for the node says what attaches
    except OSError:
        return
    try:
        _make_namespace()
        with ThreadPoolExecutor(1) as thread:  # a trial, as a label is a thread's own
            thread.submit(LABEL.write_text, _CHANGE).result()
    except OSError as error:
        logger.warning("the host's AppArmor profiles will also apply in containers: %s", error)
    else:
        plan.write(str(LABEL), _CHANGE)


def _make_namespace() -> None:
    # A mount of our own, as a privileged container has none.
    securityfs = linux.mount_detached("securityfs", "securityfs", 0, read_only=False)
    try:
        with suppress(FileExistsError):
            os.mkdir(f"apparmor/policy/namespaces/{_NAMESPACE}", dir_fd=securityfs)
    finally:
        os.close(securityfs)
