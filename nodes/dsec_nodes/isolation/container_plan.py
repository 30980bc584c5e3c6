"""Builds two plans: one prepares the launcher, and one turns its child into a container."""

import math
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, get_args

from dsec_events.model.spec import Spec, Ulimit
from dsec_layers.upper import Ids
from dsec_nodes.backend import StartParams
from dsec_nodes.host import linux
from dsec_nodes.isolation import (
    apparmor,
    core_dumps,
    id_maps,
    loopback,
    name_server,
    procfs,
    rootfs,
    seccomp,
    size_files,
    sysfs,
)
from dsec_nodes.isolation.cgroups import INIT_GROUP, CgroupFds, Cgroups, memory_pool
from dsec_nodes.isolation.guarded_paths import GuardedPaths
from dsec_nodes.isolation.hierarchy import UNIFIED
from dsec_nodes.isolation.launcher import INIT
from dsec_nodes.isolation.loop import LoopDevice
from dsec_nodes.isolation.mount_steps import MountSteps, map_ids
from dsec_nodes.isolation.plan import NEW_USER_NAMESPACE, Argument, PassedFd, Plan, StepResult

# The init's capabilities in the container's user namespace. Commands get a subset.
_CAPABILITIES = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "SETPCAP": 8,
    "NET_BIND_SERVICE": 10,
    "NET_RAW": 13,
    "SYS_CHROOT": 18,
    "SYS_PTRACE": 19,  # only for `copy_up.c`, to read a held call's path
    "SYS_ADMIN": 21,
    "AUDIT_WRITE": 29,
    "SETFCAP": 31,
}
# When the host runs out of memory, the highest is killed first, and all before the node.
_OOM_SCORES = {"best_effort": 1000, "standard": 500, "latency": 250}
_SCAFFOLD = "scaffold"
"""A tmpfs with all that building a container needs, so that one call can detach it all."""
LISTENER = PassedFd(1)
_FIRST_NETWORK_FD = 3
_MAX_INIT_BYTES = 1 << 30


class InitCommand(NamedTuple):
    """The init's program, arguments and descriptors."""

    program: Argument
    argv: list[str]
    fds: list[Argument]


def launcher_plan(root: Path, cgroups: Cgroups, *, ksm: bool) -> Plan:
    """The plan that moves the launcher into a tree of a dozen mounts, at the empty folder `root`.

    Each container copies the launcher's mount tree and then unmounts it. With the host's tree, it
    would pay for every mount that the host has.
    """
    plan = Plan()
    apparmor.leave_host_profiles(plan, root)
    build_scaffold(plan, root, cgroups.folders, INIT, rootfs.this_host(), ksm=ksm)
    core_dumps.confine(plan)
    return plan


def build_scaffold(
    plan: Plan,
    root: Path,
    cgroups: Mapping[str, str],
    init: Path,
    profile: rootfs.KernelProfile,
    *,
    ksm: bool = False,
) -> None:
    """Add the steps that mount the scaffold, pivot into it, and install the seccomp allowlist."""
    plan.call("unshare", linux.CLONE_NEWNS)
    plan.call("mount", 0, "/", 0, linux.MS_REC | linux.MS_PRIVATE, 0)
    plan.call("umask", 0)
    plan.mount("tmpfs", str(root), 0, "mode=755")
    plan.call("chdir", str(root))
    for name in ("cgroup", "cpus", "cpuset", "dev", "init", "masks", "stage", "sys"):
        plan.symlink(name, f"{_SCAFFOLD}/{name}")
    plan.mkdir(_SCAFFOLD)
    plan.mount("tmpfs", _SCAFFOLD, 0, "mode=755,size=0")  # with no size, `df` leaves it out
    plan.call("chdir", _SCAFFOLD)
    for folder in ("cgroup", "dev", "stage"):
        plan.mkdir(folder)
    for key, folder in cgroups.items():
        plan.mkdir(f"cgroup/{key}")
        plan.bind(folder, f"cgroup/{key}")
    plan.bind("/dev", "dev")
    procfs.prepare(plan)
    sysfs.prepare(plan, is_v2=UNIFIED in cgroups, cpuset=profile.cpuset)
    if profile.is_shared:
        size_files.prepare(plan)
    _copy_init(plan, init)
    for mount in (".", ".."):
        plan.call("mount_setattr", linux.AT_FDCWD, mount, 0, (linux.MOUNT_ATTR_RDONLY, 0, 0, 0), 32)
    plan.pivot("..")
    plan.call("setgroups", 0, 0)
    if ksm:
        plan.call("prctl", linux.PR_SET_MEMORY_MERGE, 1, 0, 0, 0)
    # Containers change ids while they are built, and need their capabilities afterwards.
    plan.call("prctl", linux.PR_SET_SECUREBITS, linux.SECBIT_NO_SETUID_FIXUP)
    seccomp.install(plan, seccomp.allowlist())


def _copy_init(plan: Plan, init: Path) -> None:
    """Copy the init as execute-only. A workload can reach it by a shell shim's `/proc/PID/exe`."""
    source = plan.open(str(init), os.O_RDONLY)
    copy = plan.open("init", os.O_WRONLY | os.O_CREAT)
    plan.call("sendfile", copy, source, 0, _MAX_INIT_BYTES)
    plan.call("fchown", copy, 0, INIT_GROUP)
    plan.call("fchmod", copy, 0o751)
    plan.call("close", source)
    plan.call("close", copy)


def container_plan(
    params: StartParams,
    cgroups: Cgroups,
    layers: Sequence[str],
    disk: LoopDevice,
    guarded: GuardedPaths | None,
    mounts: MountSteps | None = None,
) -> Plan:
    """The plan that builds one container and executes its init.

    All mounts are made with the host's privileges, in a mount namespace that the host owns. So root
    in the container cannot undo or add one, whatever capabilities it has.
    """
    ids = id_maps.for_container(disk.number)
    plan = Plan()
    cgroup_fds = cgroups.limit(plan, params.name, params.spec, id_maps.init_id(ids))
    start_session(plan, params.spec)
    rootfs.mount_stage(plan, params)
    if cgroups.is_reused(params.name):
        memory, limit = cgroups.path_of("memory", params.name), params.spec.memory_mb << 20
        cgroup_fds.shown.update(memory_pool.write_masks(plan, memory, limit))
    init_command = confine(
        plan, params, rootfs.this_host(), cgroup_fds, layers, disk.path, ids, guarded, mounts
    )
    numbered: dict[int, Argument] = {}
    if params.networks:
        files = [PassedFd(_FIRST_NETWORK_FD + n) for n in range(2 * len(params.networks))]
        options, numbered = name_server.prepare(plan, files)
        init_command.argv.extend(options)
    plan.await_agent()
    execute(plan, *init_command, numbered)
    return plan


def start_session(plan: Plan, spec: Spec) -> None:
    plan.call("setsid")
    if spec.qos == "latency" and linux.has_core_scheduling():
        plan.call("prctl", linux.PR_SCHED_CORE, linux.PR_SCHED_CORE_CREATE, 0, 0, 0)


def idmap_trial(params: StartParams) -> Plan:
    """The plan that only maps the ids of the detached mount that comes with it."""
    plan = Plan()
    rootfs.mount_stage(plan, params)
    users = make_user_namespace(plan, id_maps.GUEST)
    plan.await_agent()
    map_ids(plan, PassedFd(1), users)
    return plan


def confine(
    plan: Plan,
    params: StartParams,
    profile: rootfs.KernelProfile,
    cgroup_fds: CgroupFds,
    layers: Sequence[str],
    device: str | None,
    ids: Ids,
    guarded: GuardedPaths | None,
    mounts: MountSteps | None = None,
) -> InitCommand:
    """Add the steps from a mounted stage up to the init's exec, for a container or a guest."""
    users = make_user_namespace(plan, ids)
    sysctls = plan.open("proc/sys", os.O_PATH)
    init_files = open_init_files(plan, cgroup_fds)
    # Written as the host's root, so that the sandbox's cannot change them.
    sizes = size_files.write(plan, params.spec) if profile.is_shared else {}

    plan.call("setfsgid", ids.root)
    plan.call("setfsuid", ids.root)
    lower = rootfs.mount_lower(plan, params, layers, users, ids, guarded, profile)
    rootfs.mount_root(plan, lower, device, ids, guarded, profile)
    if has_main := bool(params.spec.command or params.spec.entrypoint):
        procfs.link_main_output(plan)
    sysfs.mount(plan, cgroup_fds.shown, has_cpuset=bool(profile.cpuset))
    for path, file in sizes.items():
        plan.bind(file, f"root{path}")
    if mounts:
        mounts.add_to(plan, params.spec, users, ids)
    enter_root(plan, "root")

    if joins_network := params.network_namespace is not None:
        _join_network(plan, sysctls)
    take_init_ids(plan, ids)
    own_network = profile.own_network and not joins_network
    enter_namespaces(plan, users, ids, sysctls, params.hostname, own_network=own_network)
    command = restrict(plan, params.spec, cgroup_fds, init_files)
    command.argv.extend(["--main-output"] * has_main)
    return command


def open_init_files(plan: Plan, cgroup_fds: CgroupFds) -> list[StepResult]:
    """Open the init's program and its cgroups, which are out of reach after `enter_root`."""
    init = plan.open("/init", os.O_PATH)
    commands = _open_cgroup(plan, cgroup_fds.commands, "commands")
    cpuacct = [_open_cgroup(plan, cgroup_fds.cpuacct, "cpuacct")] if cgroup_fds.cpuacct else []
    return [init, commands, *cpuacct]


def take_init_ids(plan: Plan, ids: Ids) -> None:
    init_id = id_maps.init_id(ids)
    plan.call("setresgid", INIT_GROUP, INIT_GROUP, INIT_GROUP)
    plan.call("setresuid", init_id, init_id, init_id)


def restrict(
    plan: Plan,
    spec: Spec,
    cgroup_fds: CgroupFds,
    init_files: Sequence[StepResult],
    ping_mark: StepResult | None = None,
) -> InitCommand:
    """Add the last steps before the init's exec: its seccomp filter and its capabilities.

    `ping_mark` is a file that the init writes to if the workload makes an ICMP socket.
    """
    init, commands, *cpuacct = init_files
    null = plan.open("/dev/null", os.O_RDWR)
    rules = seccomp.container_filter(holds_pings=ping_mark is not None)
    refusals = seccomp.install(plan, rules, linux.SECCOMP_FILTER_FLAG_NEW_LISTENER)
    _keep_capabilities(plan)

    fds: list[Argument] = [null, null, null, LISTENER, commands, cgroup_fds.oom_counter, refusals]
    fds += [cgroup_fds.freezer, *cgroup_fds.joins, *cpuacct]
    argv = init_arguments(spec, len(cgroup_fds.joins))
    argv += ["--cpuacct"] if cpuacct else []
    if ping_mark is not None:
        argv += ["--mark-sockets", str(len(fds))]
        fds.append(ping_mark)
    return InitCommand(init, argv, fds)


def _open_cgroup(plan: Plan, cgroup: str, mount: str) -> StepResult:
    """Open a cgroup through its own mount. Once the scaffold is detached, `..` leads nowhere."""
    plan.mkdir(mount)
    plan.bind(cgroup, mount)
    return plan.open(mount, os.O_RDONLY | os.O_DIRECTORY)


def init_arguments(spec: Spec, joins: int) -> list[str]:
    argv = ["dsec-init", "--cpus", str(math.ceil(spec.cpus)), "--join", str(joins)]
    argv += ["--oom-score", str(_OOM_SCORES[spec.qos])]
    for name, (soft, hard) in (spec.ulimits or {}).items():
        argv += ["--ulimit", f"{get_args(Ulimit).index(name)}:{soft}:{hard}"]
    return argv


def enter_root(plan: Plan, root: str) -> None:
    """Change the root as `pivot_root` does, but without visiting every thread on the host.

    `..` leads nowhere from a mount that covers the namespace's root, even for a process that has
    left the chroot. By then, the covered folder is read-only and holds only dangling links.
    """
    plan.call("chdir", root)
    plan.call("mount", ".", "/", 0, linux.MS_MOVE, 0)
    plan.call("umount2", f"/{_SCAFFOLD}", linux.MNT_DETACH)
    plan.call("chroot", ".")


def make_user_namespace(plan: Plan, ids: Ids) -> StepResult:
    with unmapped_user_namespace(plan, ids) as users:
        return users


@contextmanager
def unmapped_user_namespace(plan: Plan, ids: Ids) -> Iterator[StepResult]:
    """Create the user namespace, and map its ids after the block's steps.

    Its owner is a host id that no other container has had lately.
    The kernel counts message queues, inotify's instances and watches, pending signals, locked
    memory and namespaces against that owner too, and frees some only after a container's end.
    """
    plan.call_per_run("setresuid", lambda: (-1, id_maps.new_owner(), -1))
    zombie = plan.result(NEW_USER_NAMESPACE)  # PID 2, as the first child in a new namespace
    plan.call("setresuid", -1, 0, -1)
    yield plan.open("proc/2/ns/user", os.O_RDONLY)
    plan.write("proc/2/uid_map", ids.uid_map())
    plan.write("proc/2/gid_map", ids.uid_map())
    plan.call("wait4", zombie, 0, linux.WALL, 0)


def _join_network(plan: Plan, sysctls: StepResult) -> None:
    """Enter another container's network namespace, and let the users of both ping.

    That one's user namespace owns it, so this container has no capability in it.
    """
    plan.call("setns", PassedFd(_FIRST_NETWORK_FD), linux.CLONE_NEWNET)
    groups = id_maps.ALL_PRIVATE
    plan.write("net/ipv4/ping_group_range", f"{groups[0]} {groups[-1]}", at=sysctls)


def enter_namespaces(
    plan: Plan,
    users: StepResult,
    ids: Ids,
    sysctls: StepResult,
    hostname: str,
    *,
    own_network: bool,
) -> None:
    """Enter the user, network, IPC and UTS namespaces.

    Each command creates its own cgroup namespace later, once it is in its cgroup.
    """
    plan.call("setns", users, linux.CLONE_NEWUSER)
    network = linux.CLONE_NEWNET if own_network else 0
    plan.call("unshare", network | linux.CLONE_NEWIPC | linux.CLONE_NEWUTS)
    plan.call("sethostname", hostname, len(hostname.encode()))
    plan.write("user/max_user_namespaces", 0, at=sysctls)
    if own_network:
        open_loopback(plan, sysctls, (0, id_maps.last_on_host(ids)))


def open_loopback(plan: Plan, sysctls: StepResult, ping_groups: tuple[int, int]) -> None:
    """Bring up loopback, and let a sandbox's users ping and take low ports.

    `ping_groups` are the first and the last in the order of host ids, as the caller sees them.
    """
    plan.write("net/ipv4/ip_unprivileged_port_start", 0, at=sysctls)
    plan.write("net/ipv4/ping_group_range", "{} {}".format(*ping_groups), at=sysctls)
    loopback.bring_up(plan)


def _keep_capabilities(plan: Plan) -> None:
    """Make the init's capabilities ambient. It is not root, so no others survive its exec."""
    mask = sum(1 << bit for bit in _CAPABILITIES.values())
    header = struct.pack("Ii", linux.LINUX_CAPABILITY_VERSION_3, 0)
    plan.call("capset", header, struct.pack("III12x", mask, mask, mask))
    for bit in _CAPABILITIES.values():
        plan.call("prctl", linux.PR_CAP_AMBIENT, linux.PR_CAP_AMBIENT_RAISE, bit)


def execute(
    plan: Plan,
    program: Argument,
    argv: Sequence[str],
    fds: Sequence[Argument],
    numbered: Mapping[int, Argument] | None = None,
) -> None:
    """Add the final steps, which exec `program` with just `fds`, from 0, and those `numbered`."""
    plan.set_fds(fds)
    for number, fd in (numbered or {}).items():
        plan.call("dup3", fd, number, 0)
    plan.call("umask", 0o022)
    plan.call("execveat", program, "", (*argv, 0), (0,), linux.AT_EMPTY_PATH)
