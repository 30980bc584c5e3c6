"""Reads the binds of a create request, and refuses those that no copy can stand in for."""

import os
import posixpath
from collections.abc import Iterator
from typing import NamedTuple

from dsec import InvalidRequest
from dsec_gateways.docker.config import HostConfig

_OPTIONS = {"", "ro", "rw", "z", "Z", "cached", "delegated", "consistent", "private", "rprivate"}
_KERNEL_FOLDERS = ("/dev/", "/proc/", "/sys/")


class Bind(NamedTuple):
    source: str
    target: str
    read_only: bool
    mode: str
    """Its options, as they were given."""
    creates: bool
    """Whether a missing source is created, as a folder."""


def binds_of(host: HostConfig) -> list[Bind]:
    found = list(_given(host))
    for bind in found:
        if not bind.target.startswith("/") or not bind.source.startswith("/"):
            raise _invalid(f"invalid mount path: '{bind.source}:{bind.target}' must be absolute")
        if "\0" in bind.source or not _OPTIONS.issuperset(bind.mode.split(",")):
            raise _invalid(f"dsec cannot honour {bind.source!r} with the mode {bind.mode!r}")
    return [bind._replace(target=posixpath.normpath(bind.target)) for bind in found]


def _given(host: HostConfig) -> Iterator[Bind]:
    for text in host.binds:
        source, _, rest = text.partition(":")
        target, _, mode = rest.partition(":")
        if source.startswith("/") and rest:  # the others are volumes
            yield Bind(source, target, "ro" in mode.split(","), mode, creates=True)
    for mount in host.mounts:
        if mount.type == "bind":
            options = mount.bind_options
            mode, creates = str(options.get("Propagation") or ""), options.get("CreateMountpoint")
            yield Bind(mount.source, mount.target, mount.read_only, mode, bool(creates))


def real_source(bind: Bind) -> str:
    """Return the folder or file that a bind names, without links. This blocks."""
    path = os.path.realpath(bind.source)
    if path == "/" or (f"{path}/".startswith(_KERNEL_FOLDERS) and not path.startswith("/dev/shm/")):
        raise _invalid(
            f"dsec cannot bind {bind.source}: a sandbox sees nothing of the host's system"
        )
    if not os.path.exists(path):
        if path.endswith(".sock") or not bind.creates:
            raise _invalid(f"bind source path does not exist: {bind.source}")
        os.makedirs(path, exist_ok=True)
    if not (os.path.isdir(path) or os.path.isfile(path)):
        raise _invalid(f"dsec cannot bind {bind.source}: it copies only folders and regular files")
    return path


def _invalid(why: str) -> InvalidRequest:
    return InvalidRequest(f'invalid mount config for type "bind": {why}')
