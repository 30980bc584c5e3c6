"""Finds the host's cgroup hierarchies, and reads and writes the kernel's files in them."""

import errno
import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from dsec_events.model.errors import Unavailable

V1_CONTROLLERS = ("pids", "memory", "cpu", "cpuacct", "freezer")
V2_CONTROLLERS = ("pids", "memory", "cpu")
UNIFIED = "unified"
PARENT_VARIABLE = "DSEC_CGROUP"
"""On v2, a cgroup to use in place of this process's own, as /proc/PID/cgroup would name it."""
DELEGATE = "run dsec under `systemd-run --scope -p Delegate=yes`"


def read(path: str) -> str:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 1 << 16).decode()
    finally:
        os.close(fd)


def write(path: str, value: object) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)


def counters(path: str) -> dict[str, str]:
    """The values in a file of `name value` lines."""
    return dict(line.split() for line in read(path).splitlines())


def counter(path: str, name: str) -> int:
    return int(counters(path)[name])


def remove(path: str) -> None:
    """Remove a cgroup with those below it, if it exists."""
    with suppress(FileNotFoundError):
        try:
            os.rmdir(path)  # most have none below them
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            for child in [entry.path for entry in os.scandir(path) if entry.is_dir()]:
                remove(child)
            os.rmdir(path)


def locate(membership: str, mountinfo: str) -> dict[str, str]:
    """A process's cgroup folder for each v1 controller, and its v2 one under `UNIFIED`."""
    member_of: dict[str, PurePosixPath] = {}
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        member_of |= dict.fromkeys((controllers or UNIFIED).split(","), PurePosixPath(path))
    folders: dict[str, str] = {}
    for line in mountinfo.split("\n")[:-1]:
        mount, _, filesystem = line.partition(" - ")
        kind, _, options = filesystem.split(" ")
        root, target = map(_unescape, mount.split(" ")[3:5])
        for name in {"cgroup": options.split(","), "cgroup2": [UNIFIED]}.get(kind, []):
            if name in member_of and member_of[name].is_relative_to(root):
                folders.setdefault(name, str(target / member_of[name].relative_to(root)))
    return folders


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)


def _own_folders() -> dict[str, str]:
    with open("/proc/self/mountinfo", errors="surrogateescape") as mountinfo:
        membership = read("/proc/self/cgroup")
        if parent := os.environ.get(PARENT_VARIABLE):
            membership += f"0::{parent}\n"
        return locate(membership, mountinfo.read())


def own_pressure_cgroup() -> str | None:
    """This process's v2 cgroup, if one below it would report how long it waits for a CPU."""
    folder = _own_folders().get(UNIFIED)
    with suppress(OSError):  # the kernel has no PSI, or has it turned off
        if folder and read(f"{folder}/cpu.pressure"):
            return folder
    return None


def own_cpuset() -> str | None:
    """This process's cgroup in v1's cpuset hierarchy, if that is mounted."""
    return _own_folders().get("cpuset")


def own_and_above(controller: str) -> list[Path]:
    """This process's cgroup for a controller, and each one above it that is mounted."""
    folders = _own_folders()
    if (own := folders.get(controller) or folders.get(UNIFIED)) is None:
        return []
    return [each for each in (Path(own), *Path(own).parents) if (each / "cgroup.procs").exists()]


def own_unified_cgroup() -> str | None:
    """This process's v2 cgroup, unless the host limits memory with v1."""
    folders = _own_folders()
    return None if "memory" in folders else folders.get(UNIFIED)


def own_cgroups() -> dict[str, str]:
    """This process's folders in the one cgroup version that has every controller we need."""
    folders = _own_folders()
    if "memory" in folders or UNIFIED not in folders:
        if missing := [name for name in V1_CONTROLLERS if name not in folders]:
            raise Unavailable(
                f"no cgroup v1 hierarchy is mounted for {', '.join(missing)}; "
                "boot with systemd.unified_cgroup_hierarchy=1"
            )
        folders = {name: folders[name] for name in V1_CONTROLLERS}
    else:
        folders = {UNIFIED: folders[UNIFIED]}
        if not os.path.isdir(folders[UNIFIED]):
            raise Unavailable(f"there is no cgroup {folders[UNIFIED]}; see {PARENT_VARIABLE}")
        offered = read(f"{folders[UNIFIED]}/cgroup.controllers").split()
        if missing := [name for name in V2_CONTROLLERS if name not in offered]:
            raise Unavailable(f"cgroup {folders[UNIFIED]} lacks {', '.join(missing)}; {DELEGATE}")
    for folder in folders.values():
        if not os.access(folder, os.W_OK):
            raise Unavailable(f"cgroup {folder} is not writable; run as root, with it read-write")
    return folders
