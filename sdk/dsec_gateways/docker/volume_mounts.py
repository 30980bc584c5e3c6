"""Mounts named and anonymous volumes in containers. Each is created at its first use."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web
from msgspec.structs import replace

import dsec
from dsec_gateways.docker import ownership, volumes
from dsec_gateways.docker.config import Config, HostConfig
from dsec_gateways.docker.container import Container, Record
from dsec_gateways.docker.containers import CONTAINERS
from dsec_gateways.docker.extensions import Draft, Extension
from dsec_gateways.docker.parsing import Message, decode

_KEY = "volumes"
_MODES = {"ro", "rw", "nocopy", "z", "Z", "consistent", "cached", "delegated"}


class _Options(Message):
    no_copy: bool = False
    subpath: str = ""
    labels: dict[str, str] = {}
    driver_config: volumes.Driver = msgspec.field(default_factory=volumes.Driver)


class VolumeMount(msgspec.Struct, omit_defaults=True):
    """What a container's record keeps of one volume."""

    target: str
    name: str = ""
    """An anonymous one has none until it is created."""
    read_only: bool = False
    is_anonymous: bool = False
    options: _Options = msgspec.field(default_factory=_Options)

    def source(self, stored_name: str) -> str:
        """As the SDK takes it."""
        if ":" in (subpath := self.options.subpath):
            raise dsec.InvalidRequest(f"dsec cannot honour a Subpath with a colon: {subpath}")
        path = f"{stored_name}/{subpath}" if subpath else stored_name
        return path + ":ro" * self.read_only + ":nocopy" * self.options.no_copy


class VolumeMounts(Extension):
    async def prepare(self, app: web.Application, draft: Draft) -> None:
        host = draft.config.host_config
        inherited = [each for text in host.volumes_from for each in await _of_other(app, text)]
        kept = draft.record.extra[_KEY] = []
        for mount in wanted(draft.config, inherited):
            driver, labels = mount.options.driver_config, mount.options.labels
            info = await volumes.ensure(app, mount.name, driver, labels)
            made = replace(mount, name=ownership.shown_name(info), is_anonymous=not mount.name)
            kept.append(msgspec.to_builtins(made))
            draft.options.setdefault("volumes", {})[made.target] = made.source(info.name)

    async def abandon(self, app: web.Application, draft: Draft) -> None:
        await _remove_anonymous(app, draft.record)

    async def removed(self, app: web.Application, container: Container, volumes: bool) -> None:
        if volumes:
            await _remove_anonymous(app, container.record)

    def describe(self, container: Container, document: dict[str, Any]) -> None:
        document["Mounts"] += [
            {
                "Type": "volume",
                "Name": each.name,
                "Source": "",
                "Destination": each.target,
                "Driver": "local",
                "Mode": "ro" if each.read_only else "",
                "RW": not each.read_only,
                "Propagation": "",
            }
            for each in _of(container.record)
        ]


def wanted(config: Config, inherited: list[VolumeMount]) -> list[VolumeMount]:
    """Return the volumes to mount. The request's own come first, and its image's last."""
    host, taken, mounts = config.host_config, set[str](), []
    for target, mount in _explicit(host):
        if target in taken:
            raise dsec.InvalidRequest(f"Duplicate mount point: {target}")
        taken.add(target)
        mounts += [mount] if mount else []
    for mount in (*reversed(inherited), *(VolumeMount(_target(each)) for each in config.volumes)):
        if mount.target not in taken:
            taken.add(mount.target)
            mounts.append(mount)
    return mounts


def _explicit(host: HostConfig) -> Iterator[tuple[str, VolumeMount | None]]:
    """Yield each mount point that the request names, with its volume if it has one."""
    for text in host.binds:
        name, target, *rest = text.split(":") if ":" in text else ("", text)
        modes, target = {each for part in rest for each in part.split(",")}, _target(target)
        if name.startswith("/"):
            yield target, None
        elif len(rest) > 1 or modes - _MODES or modes >= {"ro", "rw"}:
            raise dsec.InvalidRequest(f"invalid volume specification: '{text}'")
        else:
            options = _Options(no_copy="nocopy" in modes)
            yield target, VolumeMount(target, name, "ro" in modes, options=options)
    for each in host.mounts:
        target = _target(each.target)
        if each.type == "volume":
            options = decode(msgspec.json.encode(each.volume_options), _Options)
            yield target, VolumeMount(target, each.source, each.read_only, options=options)
        elif each.type in ("bind", "tmpfs"):
            yield target, None
        else:
            raise dsec.InvalidRequest(f"dsec cannot honour a mount of the type {each.type!r}")
    yield from ((_target(path), None) for path in host.tmpfs)


def _target(path: str) -> str:
    if not path.startswith("/"):
        raise dsec.InvalidRequest(f"invalid mount path: '{path}' mount path must be absolute")
    return posixpath.normpath(f"/{path.lstrip('/')}")


async def _of_other(app: web.Application, text: str) -> list[VolumeMount]:
    reference, _, mode = text.partition(":")
    if mode not in ("", "ro", "rw"):
        raise dsec.InvalidRequest(f"invalid mode: {mode}")
    try:
        other = await app[CONTAINERS].find(reference)
    except dsec.NotFound as error:  # at a 404, clients would pull the image
        raise dsec.InvalidRequest(str(error)) from None
    host = other.config.host_config
    if any(it.startswith("/") and ":" in it for it in host.binds) or any(
        it.type == "bind" for it in host.mounts
    ):
        raise dsec.InvalidRequest(
            f"dsec cannot honour HostConfig.VolumesFrom: {reference} has bind mounts"
        )
    return [replace(each, read_only=each.read_only or mode == "ro") for each in _of(other.record)]


def _of(record: Record) -> list[VolumeMount]:
    return msgspec.convert(record.extra.get(_KEY, []), list[VolumeMount])


async def _remove_anonymous(app: web.Application, record: Record) -> None:
    for each in _of(record):
        if each.is_anonymous:
            with suppress(dsec.Conflict, dsec.NotFound):
                await volumes.remove_volume(app, await volumes.find(app, each.name))
