"""The calls that manage volumes, and which of them a copy of a sandbox may share."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict

from dsec._transport.connection import Connection
from dsec_events.api import subjects
from dsec_events.api.control_calls import Call
from dsec_events.api.volumes import CreateVolume, RemoveVolume, VolumeInfo, VolumeList, VolumeRef
from dsec_events.model.errors import NotFound
from dsec_events.model.spec import OwnVolume, Spec
from dsec_events.model.volumes import Mount, parse_mount


async def create(
    connection: Connection,
    name: str,
    size_mb: int,
    layer: str | None,
    labels: Mapping[str, str] | None,
) -> VolumeInfo:
    request = CreateVolume(name=name, size_mb=size_mb, layer=layer, labels=dict(labels or {}))
    return await connection.call(subjects.VOLUME_CREATE, request, VolumeInfo)


async def get(connection: Connection, name: str) -> VolumeInfo:
    return await connection.call(subjects.VOLUME_GET, VolumeRef(name=name), VolumeInfo)


async def list_all(connection: Connection) -> list[VolumeInfo]:
    return (await connection.call(subjects.VOLUME_LIST, Call(), VolumeList)).volumes


async def remove(connection: Connection, name: str) -> None:
    id = None
    with suppress(NotFound):  # the removal says so
        id = (await get(connection, name)).id  # so that a repeat of the call removes no other
    await connection.call(subjects.VOLUME_REMOVE, RemoveVolume(name=name, id=id), object)


async def writable(connection: Connection, mounts: Iterable[Mount]) -> dict[str, VolumeInfo | None]:
    """Return the project's volumes and directories that can be written to through these mounts.

    One that has since been removed is `None`.
    """
    found: dict[str, VolumeInfo | None] = {}
    for name in sorted({each.name for each in mounts if not each.read_only}):
        found[name] = None
        with suppress(NotFound):
            found[name] = await get(connection, name)
    return {name: info for name, info in found.items() if info is None or info.writable}


async def for_copy(connection: Connection, members: Collection[Spec]) -> dict[str, OwnVolume]:
    """Return the volumes that a copy of a composition has for itself, as they were at first.

    They are the composition's own, and the project's managed ones that a member can write to.
    """
    own = {k: v for each in members if each.member for k, v in each.member.volumes.items()}
    others = (mount for each in members for mount in each.volume_mounts() if mount.name not in own)
    return own | {
        name: OwnVolume(size_mb=info.size_mb, layer=info.layer)
        for name, info in (await writable(connection, others)).items()
        if info and info.size_mb is not None
    }


def mounts_of(spec: Mapping[str, Any]) -> list[Mount]:
    return [parse_mount(*each) for each in spec.get("volumes", {}).items()]


def read_only(mounts: Iterable[Mount]) -> dict[str, str]:
    """Return the `volumes` argument that mounts the same, and can change nothing."""
    return {each.target: f"{'/'.join((each.name, *each.subpath))}:ro:nocopy" for each in mounts}


def as_arguments(volumes: Mapping[str, OwnVolume]) -> dict[str, dict[str, Any]]:
    """Return volumes in the form that `create_composition` takes."""
    return {name: asdict(volume) for name, volume in volumes.items()}
