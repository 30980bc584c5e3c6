"""The steps that assemble a container's file tree at `root/`, in a private tmpfs: the stage.

The skeleton is a small read-only layer on top of the image's, which holds every mount point. It
covers any file or symlink of the same name below it, so no step here looks up a path that an image
controls.
"""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dsec_events.model.errors import InvalidRequest
from dsec_layers.upper import Ids
from dsec_nodes.backend import StartParams
from dsec_nodes.host import linux
from dsec_nodes.host.linux import AT_FDCWD, MS_NOATIME, MS_NODEV, MS_NOEXEC, MS_NOSUID
from dsec_nodes.host.private_network import RESOLVER
from dsec_nodes.isolation import disk, guarded_paths, hierarchy, loopback, procfs, sysfs
from dsec_nodes.isolation.guarded_paths import GuardedPaths
from dsec_nodes.isolation.lookup import ROOT, Tree, Unreachable
from dsec_nodes.isolation.plan import Plan, StepResult

PROVIDED = (b"/etc", b"/tmp")
"""The skeleton's folders that a workload keeps files in."""
_OWN_FILES = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/etc/mtab", "/.dockerenv")
PRIVATE = ("/dev", "/proc", "/sys", *_OWN_FILES)
"""Paths that belong to each container alone, so that no snapshot holds them."""
MAX_VOLUME_NAMES = 256
"""In all the `VOLUME` paths of an image together."""

_SKELETON = ("", "/dev", "/etc", "/proc", "/sys")
SKELETON_KINDS = {
    **{PurePosixPath(folder or "/"): stat.S_IFDIR for folder in (*_SKELETON, "/tmp")},
    **{PurePosixPath(file): stat.S_IFREG for file in _OWN_FILES},
}
_DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
}
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
# `volatile`: or an unmount waits for the host's dirty pages.
# `redirect_dir`: or renaming one of the image's folders fails with EXDEV.
_OVERLAY = "upperdir=disk/upper,workdir=disk/work,volatile,redirect_dir=on,xino=on"
_OVERLAY += ",index=off,metacopy=off"
_STANDARD_HOSTS = """\
127.0.0.1\tlocalhost
::1\tlocalhost ip6-localhost ip6-loopback
fe00::0\tip6-localnet
ff00::0\tip6-mcastprefix
ff02::1\tip6-allnodes
ff02::2\tip6-allrouters
"""


class KernelProfile(NamedTuple):
    """The settings that depend on whether a container runs on the host's kernel or a guest's."""

    resolver: str
    proc_masks: Sequence[tuple[str, bool]]
    own_network: bool
    """Whether it gets a new network namespace. In a guest, it shares the network card's."""
    is_shared: bool = False
    """Whether the kernel serves more than this sandbox, and so reports too large a machine."""
    cpuset: str | None = None
    """The node's cgroup in v1's cpuset hierarchy."""


@cache
def this_host() -> KernelProfile:
    present = set(os.listdir("/proc")).intersection(procfs.MASKED)
    modes = {name: os.stat(f"/proc/{name}").st_mode for name in present}
    masks, cpuset = procfs.choose_masks(modes), hierarchy.own_cpuset()
    return KernelProfile(RESOLVER, masks, own_network=True, is_shared=True, cpuset=cpuset)


def name_files(
    hostname: str,
    addresses: Sequence[str] = (),
    extra_hosts: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, str]:
    """The files in /etc that hold the host name, for a sandbox with these private addresses."""
    names = [*(extra_hosts or {}).items(), (hostname, addresses[:1] or [loopback.HOST_ADDRESS])]
    hosts = _STANDARD_HOSTS + "".join(f"{each}\t{name}\n" for name, all in names for each in all)
    return {"hosts": hosts, "hostname": f"{hostname}\n"}


def find_guarded_paths(params: StartParams, layers: Iterable[Path]) -> GuardedPaths | None:
    """Resolve `protect`, `hide` and the folders to create. With none, the layers are not read.

    `layers` are folders, lowest first.
    """
    spec = params.spec
    if not (spec.protect or spec.hide or params.folders):
        return None
    image = Tree([*layers][::-1], SKELETON_KINDS)
    guarded = guarded_paths.resolve(spec, image, SKELETON_KINDS, params.content)
    folders = dict.fromkeys(volume_folders(params.folders, image), True)
    return with_missing(guarded, folders, image) if folders else guarded


def volume_folders(folders: Sequence[str], image: Tree) -> Iterator[PurePosixPath]:
    """The `VOLUME` paths that are folders, or can be created as such.

    No link is followed: in a grader, the rollout could choose where it leads.
    """
    if sum(folder.count("/") for folder in folders) > MAX_VOLUME_NAMES:
        raise InvalidRequest(
            f"the image's VOLUME paths have over {MAX_VOLUME_NAMES} names in all; build it with "
            "fewer or shorter ones"
        )
    for folder in map(PurePosixPath, folders):
        with suppress(Unreachable):
            is_direct = image.resolve(str(folder)).end == folder
            is_private = folder == ROOT or any(map(folder.is_relative_to, PRIVATE))
            if is_direct and not is_private and image.kind(folder) in (stat.S_IFDIR, None):
                yield folder


def with_missing(
    guarded: GuardedPaths, ends: dict[PurePosixPath, bool], image: Tree
) -> GuardedPaths:
    """Have the skeleton provide those of `ends` that are missing. Each is a folder or not."""
    missing = {path: is_folder for path, is_folder in ends.items() if image.kind(path) is None}
    parents = {parent for path in missing for parent in path.parents}
    needed = parents.union(missing, guarded.added).difference(SKELETON_KINDS)
    folders = parents.union(guarded.folders, missing)
    folders -= {path for path, is_folder in missing.items() if not is_folder}
    added = {path: image.status(path) for path in sorted(needed)}
    return replace(guarded, folders=folders, added=added)


def mount_stage(
    plan: Plan, params: StartParams, at: str = "/stage", *, in_memory: bool = False
) -> None:
    """Enter the tmpfs that also holds /dev and /dev/shm, and mount the new /proc in it."""
    # Half of the memory, so that a full /dev/shm leaves room for the command that empties it.
    size_kb = params.spec.memory_mb * 512
    if in_memory:  # it is the disk too
        size_kb = min(size_kb, params.spec.disk_mb * 1024)
    plan.mount("tmpfs", at, MS_NOSUID, f"size={size_kb}k,nr_inodes={size_kb // 4 + 1024}")
    plan.call("chdir", at)
    plan.mkdir("proc")
    plan.mount("proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, "")


def mount_lower(
    plan: Plan,
    params: StartParams,
    layers: Sequence[str],
    users: StepResult,
    ids: Ids,
    guarded: GuardedPaths | None,
    profile: KernelProfile,
) -> list[str]:
    """Add the steps that mount the layers and make the skeleton. Returns them, highest first.

    `layers` are block devices, lowest first. `users` is the user namespace that they map into.
    """
    # Each is mounted at its device's name, which a snapshot reads back from the overlay's options.
    names = [os.path.basename(layer) for layer in layers]
    for layer, name in zip(layers, names, strict=True):
        mount_layer(plan, layer, name, users)
    _make_skeleton(plan, params, profile)
    if guarded:
        guarded_paths.add_missing(plan, guarded, ids)
    return ["skeleton", *reversed(names)]


def mount_root(
    plan: Plan,
    lower: Sequence[str],
    device: str | None,
    ids: Ids,
    guarded: GuardedPaths | None,
    profile: KernelProfile,
) -> None:
    """Add the steps that mount the disk, the overlay on the `lower` folders, /dev and /proc."""
    plan.mkdir("disk")
    if device is None:
        plan.mkdir("disk/upper")
        plan.mkdir("disk/work")
    else:
        plan.mount("ext4", "disk", MS_NODEV | MS_NOATIME, disk.MOUNT_OPTIONS, device)
    plan.chown("disk/upper", ids.root)
    plan.mkdir("root")
    plan.mount("overlay", "root", MS_NODEV, f"lowerdir={':'.join(lower)},{_OVERLAY}")
    if guarded:
        guarded_paths.mount(plan, guarded)
    _mount_dev(plan, ids.root)
    procfs.mount(plan, profile.proc_masks)


def mount_layer(plan: Plan, device: str, target: str, users: StepResult) -> None:
    context = plan.result("fsopen", "erofs", linux.FSOPEN_CLOEXEC)
    plan.call("fsconfig", context, linux.FSCONFIG_SET_STRING, "source", device)
    plan.call("fsconfig", context, linux.FSCONFIG_SET_FLAG, "ro")
    plan.call("fsconfig", context, linux.FSCONFIG_CMD_CREATE)
    mount = plan.result("fsmount", context, linux.FSMOUNT_CLOEXEC, linux.MOUNT_ATTR_RDONLY)
    idmap = (linux.MOUNT_ATTR_IDMAP, 0, 0, users)
    plan.call("mount_setattr", mount, "", linux.AT_EMPTY_PATH, idmap, 32)
    plan.mkdir(target)
    plan.call("move_mount", mount, "", AT_FDCWD, target, linux.MOVE_MOUNT_F_EMPTY_PATH)
    # Growing the table of descriptors is slow, and it would never shrink.
    plan.call("close", context)
    plan.call("close", mount)


def _make_skeleton(plan: Plan, params: StartParams, profile: KernelProfile) -> None:
    for folder in (*_SKELETON, *sysfs.mount_points(has_cpuset=bool(profile.cpuset))):
        plan.mkdir(f"skeleton{folder}")
    plan.mkdir("skeleton/tmp", 0o1777)
    files = name_files(params.hostname, params.addresses, params.spec.extra_hosts or None)
    for name, text in files.items():
        plan.create(f"skeleton/etc/{name}", text)
    plan.create("skeleton/etc/resolv.conf", f"nameserver {profile.resolver}\n")
    plan.symlink("skeleton/etc/mtab", "/proc/mounts")
    # Programs look for it to learn that they are in a container.
    plan.call("mknodat", AT_FDCWD, "skeleton/.dockerenv", stat.S_IFREG | 0o755)


def _mount_dev(plan: Plan, root_id: int) -> None:
    plan.mkdir("dev")
    plan.mkdir("dev/pts")
    plan.mkdir("dev/shm", 0o1777)
    for name, numbers in _DEVICES.items():
        plan.call("mknodat", AT_FDCWD, f"dev/{name}", stat.S_IFCHR | 0o666, os.makedev(*numbers))
    for name, target in _DEVICE_LINKS.items():
        plan.symlink(f"dev/{name}", target)
    plan.bind("dev", "root/dev")
    plan.bind("dev/shm", "root/dev/shm")  # some programs look for it in the mount table
    options = f"ptmxmode=0666,mode=0620,gid={root_id + 5},max=256"  # group 5 is `tty`
    plan.mount("devpts", "root/dev/pts", MS_NOSUID | MS_NOEXEC, options)
