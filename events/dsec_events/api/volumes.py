"""The calls about volumes, and their replies."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct, field

from dsec_events.api import wire
from dsec_events.api.control_calls import Call
from dsec_events.model.events import VolumeCreated
from dsec_events.model.spec import Digest, Id, Labels
from dsec_events.model.volumes import DEFAULT_SIZE_MB, MAX_MOUNTS, SizeMb, VolumeName


class VolumeSpec(Call, frozen=True, kw_only=True):
    """A new volume: the most that it may hold, and the layer that it starts as a copy of."""

    size_mb: SizeMb = DEFAULT_SIZE_MB
    layer: Digest | None = None


VolumeSpecs = Annotated[dict[VolumeName, VolumeSpec], Meta(max_length=4 * MAX_MOUNTS)]


class CreateVolume(VolumeSpec, frozen=True, kw_only=True):
    """`dsec.volume.create`: answered with `VolumeInfo`, also if that very volume exists."""

    name: VolumeName
    labels: Labels = field(default_factory=dict)


class VolumeRef(Call, frozen=True, kw_only=True):
    """`dsec.volume.get`: answered with `VolumeInfo`."""

    name: VolumeName


class RemoveVolume(VolumeRef, frozen=True, kw_only=True):
    """`dsec.volume.remove`: answered with `{}`."""

    id: Id | None = None
    """If given, only this volume is removed, and it is no error if it is gone. A retry is safe."""


class VolumeInfo(Struct, frozen=True, kw_only=True):
    """A managed volume, or a published directory, which has no id, size or time."""

    name: str
    kind: str
    """Either "managed" or "published"."""
    writable: bool = True
    id: str | None = None
    size_mb: int | None = None
    layer: str | None = None
    created_at: float | None = None
    nodes: tuple[str, ...] = ()
    """Where it is. A managed volume has no node until its first use."""
    sandboxes: int = 0
    """How many of the project's sandboxes mount it, or wait to."""
    labels: dict[str, str] = {}


class VolumeList(Struct, frozen=True):
    """The answer to `dsec.volume.list`."""

    volumes: list[VolumeInfo]


def creation_events(
    project: str, volumes: Mapping[str, VolumeSpec], composition: str | None = None
) -> list[VolumeCreated]:
    """The events that create volumes. A composition's must precede its members' `requested`."""
    return [
        VolumeCreated(project, name, wire.new_id(), spec.size_mb, spec.layer, composition)
        for name, spec in volumes.items()
    ]
