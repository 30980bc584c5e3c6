"""Translates a project's volumes, bind mounts, configs and tmpfs into dsec's mounts. No I/O."""

import posixpath
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from dsec.compose import syntax
from dsec.compose.copies import Copies, Copy
from dsec.compose.model import Model, Mount, Service, VolumeOptions
from dsec_events.model.spec import Image

Arguments = dict[str, Any]

_TMPFS_DEFAULTS = ("", "rw", "nosuid", "nodev", "relatime", "noatime", "defaults")


class _Use(NamedTuple):
    """A mount, and the replica whose mount it is. It may have come by `volumes_from`."""

    mount: Mount
    owner: str
    read_only: bool


class Mounts:
    """Gives each service its `volumes`, and gathers the composition's own volumes meanwhile."""

    def __init__(
        self,
        model: Model,
        images: Mapping[str, Image],
        copies: Copies,
        stored: Mapping[Copy, Arguments],
    ) -> None:
        self.volumes: dict[str, Arguments] = {}
        self._model = model
        self._images = images
        self._copies = copies
        self._stored = stored
        self._names: dict[Hashable, str] = {}
        self._external = {v.name or key for key, v in model.volumes.items() if v.external}
        lists = (service.volumes_from for service in model.services.values())
        self._shared = {entry.partition(":")[0] for entries in lists for entry in entries}
        self._uses: dict[tuple[str, str], dict[str, _Use]] = {}

    def of(self, name: str, replica: str) -> dict[str, str]:
        found = {target: self._source(use) for target, use in self._uses_of(name, replica).items()}
        for grant in self._model.services[name].configs:
            copy, path = self._copies.find(grant)
            target = posixpath.join("/", grant.target or grant.source)
            found[target] = f"{self._own(copy, 'config', self._stored[copy])}/{path}:ro"
        return found

    def _uses_of(self, name: str, replica: str) -> dict[str, _Use]:
        if (name, replica) not in self._uses:
            service = self._model.services[name]
            uses = {use.mount.target: use for use in self._all_uses(name, replica)}
            in_memory = tmpfs_of(service)
            self._uses[name, replica] = {k: use for k, use in uses.items() if k not in in_memory}
        return self._uses[name, replica]

    def _all_uses(self, name: str, replica: str) -> Iterator[_Use]:
        """Yield a service's mounts. A later one replaces an earlier one at the same path."""
        service = self._model.services[name]
        if service.read_only or name in self._shared:  # else an image's volume is like any folder
            for path in self._images[name].volumes:
                yield _Use(Mount("volume", syntax.clean_path(path)), replica, False)
        for entry in service.volumes_from:
            other, _, access = entry.partition(":")
            first = next(iter(self._model.services[other].replica_names(other)), other)
            for use in self._uses_of(other, first).values():
                yield use._replace(read_only=use.read_only or access == "ro")
        for mount in service.volumes:
            if mount.type != "tmpfs":
                yield _Use(mount, replica, mount.read_only)

    def _source(self, use: _Use) -> str:
        mount, options = use.mount, use.mount.volume
        if mount.type == "bind":
            copy, path = self._copies.find(mount)
            name, options = self._own(copy, "copy", self._stored[copy]), VolumeOptions(subpath=path)
        elif not mount.source:
            name = self._own((use.owner, mount.target), use.owner, {})
        else:
            volume = self._model.volumes[mount.source]
            name = volume.name or mount.source
            name = name if volume.external else self._own(name, name, {})
        source = f"{name}/{options.subpath}" if options.subpath else name
        return source + ":ro" * use.read_only + ":nocopy" * options.nocopy

    def _own(self, identity: Hashable, wanted: str, settings: Arguments) -> str:
        """Return the name of one of the composition's own volumes, which hides no external one."""
        if identity not in self._names:
            name = stem = re.sub(r"^[_.-]|[^A-Za-z0-9_.-]", "", wanted)[:100].lstrip("_.-") or "v"
            number = 1
            while name in self.volumes or name in self._external:
                name = f"{stem}-{(number := number + 1)}"
            self._names[identity], self.volumes[name] = name, dict(settings)
        return self._names[identity]


def tmpfs_of(service: Service) -> dict[str, Arguments]:
    """Return a service's `tmpfs` for `create`, or raise `ValueError`."""
    found = {}
    for entry in service.tmpfs:
        path, _, options = entry.partition(":")
        found[syntax.clean_path(path)] = dict(tmpfs_options(options))
    for mount in service.volumes:
        if mount.type == "tmpfs":
            settings = {"size_mb": mebibytes(mount.tmpfs.size), "mode": mount.tmpfs.mode}
            found[mount.target] = {key: value for key, value in settings.items() if value}
    return found


def tmpfs_options(options: str) -> Iterator[tuple[str, Any]]:
    for option in options.split(","):
        match option.partition("="):
            case ("exec" | "noexec", "", _):
                yield "exec", option == "exec"
            case ("size", _, size) if "%" not in size:
                yield "size_mb", mebibytes(syntax.size(size))
            case ("mode", _, mode) if re.fullmatch("[0-7]{1,5}", mode):
                yield "mode", int(mode, 8)
            case (("uid" | "gid") as key, _, id) if re.fullmatch("[0-9]{1,10}", id):
                yield key, int(id)
            case _ if option not in _TMPFS_DEFAULTS:
                raise ValueError(f"tmpfs: the option {option!r} is not supported")


def mebibytes(size: int | None) -> int | None:
    """Round bytes up to MiB. As in Docker, 0 and -1 set no limit."""
    return -(-size >> 20) if size and size > 0 else None
