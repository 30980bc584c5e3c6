"""The plan of a slot: a process that makes one container after another, for one call each.

It keeps the user and network namespaces, in which a call can leave something. So once all of a
call's processes have ended, it checks that both are as they were. If not, it exits, as it does when
any other step fails. docs/functions.md lists what else it keeps, and what it makes anew.
"""

import os
import posixpath
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from dsec_layers.upper import Ids
from dsec_nodes.backend import StartParams
from dsec_nodes.host import linux
from dsec_nodes.isolation import container_plan, id_maps, rootfs, size_files, sysfs
from dsec_nodes.isolation.cgroups import Cgroups
from dsec_nodes.isolation.guarded_paths import GuardedPaths
from dsec_nodes.isolation.plan import Plan, StepResult

_STAGE, _CALL_STAGE = "/stage", "/stage/call"
_NETWORK_STATE = (
    "net/dev",  # any packet, and so any connection, cached route or metric
    "net/snmp",  # also what failed before it became a packet
    "net/snmp6",
    "net/netstat",
    "net/unix",  # sockets in a cycle of messages, with the sockets that they hold
    "net/ip6_flowlabel",  # which linger
    "net/rt6_stats",  # routes that a mere lookup has cached
    "net/fib_triestat",  # where some kernels count lookups
)
"""The files in /proc that show what can outlast a process that lacks CAP_NET_ADMIN."""
_MULTICAST_VERSIONS = {
    "net/ipv4/conf/lo/force_igmp_version": 2,
    "net/ipv6/conf/lo/force_mld_version": 1,
}
"""Later versions go on reporting a group after its last socket has closed, into the next call."""
_DOT_ENTRIES_BYTES = 48


class _Kept(NamedTuple):
    """What the slot's containers are made from."""

    ids: Ids
    users: StepResult
    lower: list[str]
    size_files: dict[str, str]
    ping_mark: StepResult
    """A file that is empty until a call pings. No file of /proc shows the counter of ping ids."""


def slot_plan(
    params: StartParams,
    cgroups: Cgroups,
    layers: Sequence[str],
    ids: Ids,
    guarded: GuardedPaths | None,
) -> Plan:
    """It reports each container once the init runs, and replaces it when it is sent a byte.

    Every init gets the same connection to the node, which comes as the plan's `LISTENER`.
    """
    plan = Plan()
    cgroups.enter(plan, params.name, params.spec, id_maps.init_id(ids))
    kept = _prepare(plan, params, layers, ids, guarded)
    network = [_save(plan, name) for name in _NETWORK_STATE if os.path.exists(f"/proc/{name}")]
    network.append((kept.ping_mark, plan.result("save_text", kept.ping_mark)))
    segments, no_segments = _save(plan, "sysvipc/shm")
    plan.call("close", segments)

    plan.call("repeat")
    for file, text in network:
        plan.call("expect_text", file, text)
    _expect_no_ipc_charges(plan, no_segments)
    plan.call("unshare", linux.CLONE_NEWIPC)
    with plan.in_child(linux.CLONE_NEWPID | linux.CLONE_NEWNS | signal.SIGCHLD) as init:
        _become_init(plan, params, cgroups, kept, guarded)
    plan.call("kill_on_order", init)
    return plan


def _prepare(
    plan: Plan, params: StartParams, layers: Sequence[str], ids: Ids, guarded: GuardedPaths | None
) -> _Kept:
    """Add the steps that run once. They leave the slot in its stage, which is then read-only."""
    plan.call("setsid")
    rootfs.mount_stage(plan, params, _STAGE)
    users = _make_namespaces(plan, ids, params.hostname)
    sizes = size_files.write(plan, params.spec)
    plan.mkdir(_CALL_STAGE)
    _act_as(plan, ids.root)
    lower = rootfs.mount_lower(plan, params, layers, users, ids, guarded, rootfs.this_host())
    _act_as(plan, 0)
    plan.call("mount_setattr", linux.AT_FDCWD, ".", 0, (linux.MOUNT_ATTR_RDONLY, 0, 0, 0), 32)
    sizes = {path: posixpath.join(_STAGE, file) for path, file in sizes.items()}
    ping_mark = plan.result("memfd_create", "pinged", os.MFD_CLOEXEC)
    return _Kept(ids, users, [f"../{folder}" for folder in lower], sizes, ping_mark)


def _make_namespaces(plan: Plan, ids: Ids, hostname: str) -> StepResult:
    """Make a user namespace, which we stay outside, and enter new namespaces that it owns."""
    sysctls = plan.open("proc/sys", os.O_PATH)
    # Made while no id is mapped, the files of /proc/net belong to the host's root. If they were the
    # call's, its `chmod` or `chown` would last as long as the network namespace.
    with container_plan.unmapped_user_namespace(plan, ids) as users, _adopting(plan, "net"):
        plan.call("setns", users, linux.CLONE_NEWUSER)
        plan.call("unshare", linux.CLONE_NEWNET)
    with _adopting(plan, "uts", "ipc"):
        container_plan.enter_namespaces(plan, users, ids, sysctls, hostname, own_network=False)
        container_plan.open_loopback(plan, sysctls, (0, id_maps.last_on_host(ids)))
        for name, version in _MULTICAST_VERSIONS.items():
            if os.path.exists(f"/proc/sys/{name}"):
                plan.write(name, version, at=sysctls)
    return users


@contextmanager
def _adopting(plan: Plan, *kinds: str) -> Iterator[None]:
    """Have a child run the block's steps, and then enter its namespaces of these kinds."""
    with plan.in_child(linux.CLONE_FILES | signal.SIGCHLD):
        yield
        made = [plan.open(f"proc/self/ns/{kind}", os.O_RDONLY) for kind in kinds]
    for namespace in made:
        plan.call("setns", namespace, 0)
        plan.call("close", namespace)


def _act_as(plan: Plan, owner: int) -> None:
    plan.call("setfsgid", owner)
    plan.call("setfsuid", owner)


def _save(plan: Plan, name: str) -> tuple[StepResult, StepResult]:
    """Open a file of /proc, and keep its text."""
    file = plan.open(f"proc/{name}", os.O_RDONLY)
    return file, plan.result("save_text", file)


def _expect_no_ipc_charges(plan: Plan, no_segments: StepResult) -> None:
    """Fail if the last call left shared memory, which may be locked, or a message queue.

    Both count against the user namespace until the kernel frees the IPC namespace, which is late.
    """
    segments = plan.open("proc/sysvipc/shm", os.O_RDONLY)
    plan.call("expect_text", segments, no_segments)
    context = plan.result("fsopen", "mqueue", linux.FSOPEN_CLOEXEC)
    plan.call("fsconfig", context, linux.FSCONFIG_CMD_CREATE)
    mount = plan.result("fsmount", context, linux.FSMOUNT_CLOEXEC, 0)
    queues = plan.open(".", os.O_RDONLY, at=mount)
    plan.call("getdents64", queues, bytes(_DOT_ENTRIES_BYTES), _DOT_ENTRIES_BYTES)
    plan.call("getdents64", queues, bytes(1), 1)  # fails if there is a further entry
    for fd in (segments, context, queues, mount):
        plan.call("close", fd)


def _become_init(
    plan: Plan, params: StartParams, cgroups: Cgroups, kept: _Kept, guarded: GuardedPaths | None
) -> None:
    """Add the steps of each call's container. They confine it as `container_plan.confine` does."""
    ids, profile = kept.ids, rootfs.this_host()
    cgroup_fds = cgroups.renew(plan, params.name, params.spec, id_maps.init_id(ids))
    container_plan.start_session(plan, params.spec)
    rootfs.mount_stage(plan, params, _CALL_STAGE, in_memory=True)
    init_files = container_plan.open_init_files(plan, cgroup_fds)
    _act_as(plan, ids.root)
    rootfs.mount_root(plan, kept.lower, None, ids, guarded, profile)
    sysfs.mount(plan, cgroup_fds.shown, has_cpuset=bool(profile.cpuset))
    for path, file in kept.size_files.items():
        plan.bind(file, f"root{path}")
    container_plan.enter_root(plan, "root")
    container_plan.take_init_ids(plan, ids)
    plan.call("setns", kept.users, linux.CLONE_NEWUSER)
    program, argv, fds = container_plan.restrict(
        plan, params.spec, cgroup_fds, init_files, kept.ping_mark
    )
    container_plan.execute(plan, program, [*argv, "--connected"], fds)
