"""Describes a composition's members, saves them at one instant, and makes services of them again.

Forks and graders of a composition are both built from this.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from dsec import creation, snapshots, volumes
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.concurrency import gather
from dsec_events.api import node_calls
from dsec_events.api.control_calls import Create
from dsec_events.masking.shared import given_to
from dsec_events.model.main_process import has_completed
from dsec_events.model.spec import (
    Baseline,
    Dependencies,
    Image,
    Membership,
    OwnVolume,
    Spec,
    settings_of,
)
from dsec_events.model.steps import Ending
from dsec_events.model.volumes import Mount

Volumes = Mapping[str, OwnVolume]

_NOT_COPIED = ("member", "shells")


@dataclass(frozen=True)
class Member:
    """A member, as its node or its history describes it."""

    node: NodeClient
    resolved: node_calls.ResolvedSpec = field(repr=False)

    @cached_property
    def spec(self) -> Spec:
        return msgspec.convert(self.resolved.spec, Spec)

    @property
    def membership(self) -> Membership:
        assert self.spec.member
        return self.spec.member


@dataclass(frozen=True, slots=True)
class Saved:
    """One snapshot of a whole composition."""

    steps: dict[str, int]
    endings: dict[str, Ending]
    """The number and the result of each service's snapshot step."""
    volumes: dict[str, OwnVolume]
    volume_endings: dict[str, Ending]
    """The results for those of the volumes that were saved."""
    extra: list[Ending]


class Members(dict[str, Member]):
    """The members of one composition, by service."""

    def __init__(self, members: Mapping[str, Member], volumes: Volumes) -> None:
        super().__init__(members)
        self.volumes = volumes
        """Those that a copy has for itself, as they were when this composition started."""
        self.ports: dict[str, int] | None = None
        """If they are not as they run now: what `listening.count_ports` would have found."""

    @classmethod
    async def describe(cls, connection: Connection, composition: str) -> Self:
        """Describe those that run. One that a client has stopped by itself is left out."""
        found = (await creation.get_composition(connection, composition)).services
        going = {name: each for name, each in found.items() if each.end_reason != "stopped"}
        nodes = {
            name: NodeClient(connection, each.id, each.node if each.started_at else None)
            for name, each in sorted((going or found).items())
        }
        described = await gather(map(snapshots.describe, nodes.values()))
        members = dict(zip(nodes, map(Member, nodes.values(), described), strict=True))
        return cls(members, await volumes.for_copy(connection, [m.spec for m in members.values()]))

    def baseline(self, service: str) -> Baseline:
        """What a member started from, before any agent changed it or its ancestors."""
        member = self[service]
        known = member.membership.baseline or Baseline(completed=member.membership.completed)
        mounted = {each.name for each in member.spec.volume_mounts()} & self.volumes.keys()
        seeds = {name: self.volumes[name] for name in sorted(mounted)}
        return replace(known, volumes=seeds | known.volumes)

    def nodes(self) -> dict[str, NodeClient]:
        return {service: member.node for service, member in self.items()}

    def mounts(self) -> list[tuple[str, Mount]]:
        """Every member's mounts, each with its service."""
        return [(name, m) for name, each in self.items() for m in each.spec.volume_mounts()]

    def written(self) -> list[str]:
        """The volumes that an agent may have changed.

        A member that has stopped may have written to one, and so may an ancestor.
        """
        found = set()
        for service, member in self.items():
            has_lost_members = len(self) < member.membership.size
            seeds = self.baseline(service).volumes
            for mount in member.spec.volume_mounts():
                own = self.volumes.get(mount.name)
                if not mount.read_only or (own and (has_lost_members or own != seeds[mount.name])):
                    found.add(mount.name)
        return sorted(found)

    async def save(
        self,
        id: str,
        call: node_calls.Snapshot,
        *,
        instead: Mapping[str, node_calls.Snapshot] = {},
        volumes: Mapping[str, node_calls.Snapshot] | None = None,
        extra: Iterable[snapshots.Call] = (),
    ) -> Saved:
        """Save each member's files, as `call` or `instead` says, and the volumes, at one instant.

        Given `volumes`, only those are saved, each as its call says. The `extra` snapshots are of
        that instant too. The same `id` gives the same ones again.
        """
        if volumes is None:
            whole = replace(call, exclude=(), inherited=False)
            volumes = {name: whole for name in self.written() if name in self.volumes}
        at = {each.name: (self[service].node, each.target) for service, each in self.mounts()}
        calls = [
            *((at[name][0], replace(each, volume=at[name][1])) for name, each in volumes.items()),
            *((member.node, instead.get(name, call)) for name, member in self.items()),
            *extra,
        ]
        taken = iter(await snapshots.take_together(calls, id))
        saved = {name: next(taken)[1] for name in volumes}
        copies = {name: replace(self.volumes[name], layer=digest_of(saved[name])) for name in saved}
        files = {name: next(taken) for name in self}
        return Saved(
            steps={name: step for name, (step, _) in files.items()},
            endings={name: ending for name, (_, ending) in files.items()},
            volumes={**self.volumes, **copies},
            volume_endings=saved,
            extra=[ending for _, ending in taken],
        )

    def has_completed(self, service: str, ending: Ending) -> bool:
        """Whether a service's main process was done for good at a snapshot, as a migration is."""
        specs, code = [each.spec for each in self.values()], ending.main_exit_code
        return has_completed(self[service].spec, specs, code, reached=ending.main_reached)

    def as_service(
        self, service: str, layers: tuple[str, ...], request: Create, *, completed: bool
    ) -> dict[str, Any]:
        """Return the arguments for a copy of a member that starts from `layers`.

        The variables of `request` go on top of the member's.
        """
        spec, resolved = self[service].spec, self[service].resolved
        image: Image = resolved.image
        request = replace(request, secrets=given_to(service, request.secrets, self))
        return {
            **{name: value for name, value in resolved.spec.items() if name not in _NOT_COPIED},
            **creation.inheriting(image.env | spec.env, resolved.keys, request, resolved.secrets),
            "image": layers[0],
            "layers": layers[1:],
            "image_settings": settings_of(image),
            "user": spec.user or image.user,
            "workdir": spec.workdir or image.workdir,
            "secret_names": (),
            "depends_on": _among(self[service].membership.depends_on, self),
            "completed": completed,
            **self._shared_network(service),
        }

    def _shared_network(self, service: str) -> dict[str, Any]:
        """The owner and the current policy of a network namespace that members share.

        If the owner has been stopped, the others have only their `localhost` left.
        """
        if not (owner := self[service].spec.network_of):
            return {}
        if owner in self:
            return {"network": self[owner].resolved.spec["network"]}
        remaining = (name for name, each in self.items() if each.spec.network_of == owner)
        return {"network_of": min(remaining), "network": "none"}


def digest_of(ending: Ending) -> str:
    assert ending.layer is not None
    return ending.layer.digest


def size_of(ending: Ending) -> int:
    """The size of a snapshot's layer, or 0 if it is empty."""
    return ending.layer.size if ending.layer and ending.layer.entries else 0


def _among(dependencies: Dependencies, services: Collection[str]) -> Dependencies:
    return {name: condition for name, condition in dependencies.items() if name in services}
