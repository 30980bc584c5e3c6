"""Tries what a container needs of the kernel, as a version number does not tell.

Distributions add features to old versions. Each function needs root, blocks, and raises `OSError`.
"""

import os
import stat
from contextlib import ExitStack, closing

from dsec_layers.erofs.nodes import Node
from dsec_layers.erofs.writer import Layout
from dsec_nodes.host import linux
from dsec_nodes.isolation import bpf, container_plan, id_maps, loop, rootfs, seccomp
from dsec_nodes.isolation.launcher import Launcher
from dsec_nodes.isolation.plan import Plan

_STAGE = "/sys"  # any folder that every host has, and that the trial does not need


def overlay_on_idmapped_layer() -> None:
    """Mount an empty layer as a container does."""
    with ExitStack() as stack:
        file = stack.enter_context(open(os.memfd_create("layer"), "rb")).fileno()
        Layout(Node(mode=stat.S_IFDIR | 0o755), lambda: None).write(file)
        device = stack.enter_context(loop.attach(file, loop.READ_ONLY))
        plan = Plan()
        plan.call("mount", 0, "/", 0, linux.MS_REC | linux.MS_PRIVATE, 0)
        plan.call("prctl", linux.PR_SET_SECUREBITS, linux.SECBIT_NO_SETUID_FIXUP)
        plan.mount("tmpfs", _STAGE, 0, "")
        plan.call("chdir", _STAGE)
        for folder in ("proc", "empty", "root"):
            plan.mkdir(folder)
        plan.mount("proc", "proc", 0, "")
        users = container_plan.make_user_namespace(plan, id_maps.GUEST)
        rootfs.mount_layer(plan, device.path, "layer", users)
        plan.mount("overlay", "root", 0, "lowerdir=empty:layer")
        _run(plan)


def seccomp_listener() -> None:
    """Make one. It fails with EBUSY if a process that we descend from has made one."""
    plan = Plan()
    seccomp.install(plan, bpf.assemble(bpf.ALLOW), linux.SECCOMP_FILTER_FLAG_NEW_LISTENER)
    _run(plan)


def _run(plan: Plan) -> None:
    (nothing := Plan()).call("getpid")
    with closing(Launcher(nothing)) as launcher:
        launcher.run(plan, (), lambda: None)
