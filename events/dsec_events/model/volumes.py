"""What a sandbox mounts over its image: volumes, published directories and tmpfs.

A spec's `volumes` map each mount point to `NAME[/SUBPATH][:ro][:nocopy]`. The name means the
composition's own volume, else the project's, else a directory that an operator has published.
"""

import re
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

MAX_MOUNTS = 64
MAX_VOLUMES = 10_000
"""How many volumes a project may have, besides its compositions' own."""
MAX_DIRECTORIES = 256
DEFAULT_SIZE_MB = 10 * 1024
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}"
_SOURCE = re.compile(rf"({_NAME})(/[^:]*)?(?::(.*))?", re.DOTALL)
_OPTIONS = ("ro", "rw", "nocopy")
_KERNEL_FOLDERS = ("dev", "proc", "sys")

VolumeName = Annotated[str, Meta(pattern=rf"^{_NAME}\Z")]
VolumeId = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}-[0-9]{1,16}\Z")]
SizeMb = Annotated[int, Meta(ge=8, le=4 << 20)]
_MountPoint = Annotated[str, Meta(max_length=3072, pattern=r"^/[^\x00]*\Z")]
_Owner = Annotated[int, Meta(ge=0, le=65_535)]


class Tmpfs(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A folder in memory, whose files count against the sandbox's `memory_mb`."""

    size_mb: Annotated[int, Meta(ge=1, le=1 << 40)] | None = None
    """By default, half of the sandbox's memory."""
    mode: Annotated[int, Meta(ge=0, le=0o7777)] | None = None
    """By default, that of the image's folder, or 0o1777."""
    exec: bool = False
    uid: _Owner = 0
    gid: _Owner = 0


Volumes = Annotated[
    dict[_MountPoint, Annotated[str, Meta(max_length=3072, pattern=r"^[^\x00]*\Z")]],
    Meta(max_length=MAX_MOUNTS),
]
TmpfsMounts = Annotated[dict[_MountPoint, Tmpfs], Meta(max_length=MAX_MOUNTS)]


class Mount(NamedTuple):
    """One entry of a spec's `volumes`."""

    target: str
    name: str
    subpath: tuple[str, ...]
    read_only: bool
    copies: bool
    """Whether the volume, if it is empty, is first filled with what the image has at `target`."""


def parse_mount(target: str, source: str) -> Mount:
    """Parse `NAME[/SUBPATH][:ro][:nocopy]`, or raise a `ValueError` that says what is wrong."""
    if (match := _SOURCE.fullmatch(source)) is None:
        why = "it takes a volume's name"
        if source.startswith(("/", ".", "~")):
            why = "a request cannot name a host path. Use a volume, or a published directory"
        raise ValueError(f"cannot mount {source[:200]!r} at {target[:200]}: {why}")
    name, subpath = match[1], path_parts(match[2] or "")
    options = set() if match[3] is None else set(re.split("[:,]", match[3]))
    if not options.issubset(_OPTIONS) or options >= {"ro", "rw"}:
        raise ValueError(f"the options of {source[:200]!r} can be `ro` or `rw`, and `nocopy`")
    if ".." in subpath or any(len(part.encode()) > 255 for part in subpath):
        raise ValueError(f"the sub-path of {source[:200]!r} has `..`, or a name over 255 bytes")
    return Mount(target, name, subpath, "ro" in options, not subpath and "nocopy" not in options)


def path_parts(path: str) -> tuple[str, ...]:
    return tuple(part for part in path.split("/") if part not in ("", "."))


def validate_mounts(volumes: dict[str, str], tmpfs: dict[str, Tmpfs]) -> None:
    """Raise a `ValueError` for mounts that no image could have."""
    for target, source in volumes.items():
        parse_mount(target, source)
    seen = set()
    for target in (*volumes, *tmpfs):
        parts = path_parts(target)
        if not parts or ".." in parts:
            raise ValueError(f"cannot mount at {target[:200]}: name a path below /, without `..`")
        if parts[0] in _KERNEL_FOLDERS and parts != ("dev", "shm"):
            raise ValueError(f"cannot mount at {target[:200]}: /{parts[0]} belongs to the kernel")
        if parts in seen:
            raise ValueError(f"two mounts are at {target[:200]}")
        seen.add(parts)


class Directory(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A host directory that a node's operator has published. Only the node knows its path."""

    writable: bool = False
    projects: Annotated[tuple[str, ...], Meta(max_length=256)] | None = None
    """The paths of the projects that may mount it, with those below them. `None` is all."""


Directories = Annotated[dict[VolumeName, Directory], Meta(max_length=MAX_DIRECTORIES)]


class Volume(Struct, kw_only=True, omit_defaults=True, gc=False):
    """The state of a managed volume. An assignment has a copy, for the node."""

    key: str
    size_mb: int
    created_at: float
    layer: str | None = None
    """What it holds at first."""
    composition: str | None = None
    node: str | None = None
    attempt: int = 0
    """How many nodes it has been given to. It moves on only if no sandbox started with it."""
    used: bool = False
    """Whether a sandbox has started with it. From then on, its node must never make it anew."""
    labels: dict[str, str] = {}

    @property
    def id(self) -> str:
        """Its name on its node."""
        return f"{self.key}-{self.attempt}"


class OwnVolumes(Struct):
    """A composition's own volumes, by name, and how many of its members have ended."""

    volumes: dict[str, Volume] = {}
    members_ended: int = 0
