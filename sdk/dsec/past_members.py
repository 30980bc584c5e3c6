"""A composition's members and volumes as they were at a savepoint, for a fork or a grade."""

from collections import Counter
from collections.abc import Mapping
from typing import Self

from msgspec.structs import replace

from dsec import savepoints, volumes
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.concurrency import gather
from dsec.members import Member, Members
from dsec_events.api.control_calls import Create
from dsec_events.api.savepoint_calls import BuildLayer
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.savepoints import SavedMember
from dsec_events.model.spec import OwnVolume
from dsec_events.model.steps import Ending

_OF_COMPOSE = "DSEC_SECRET_"
"""Each service of a Compose file numbers its secrets from 1."""


class PastMembers(Members):
    saved: Mapping[str, SavedMember]
    layers: dict[str, tuple[str, ...]]
    """Those that show each service's files."""
    saved_volumes: dict[str, OwnVolume]

    @classmethod
    async def at(
        cls,
        connection: Connection,
        node: NodeClient,
        step: int,
        *,
        given: Create,
        evictable: bool = False,
    ) -> Self:
        """Have the layers made for a step of one member. The copy will get the `given` secrets."""
        saved = dict(sorted((await savepoints.of_step(connection, node, step)).members.items()))
        nodes = {
            name: NodeClient(connection, each.sandbox_id, None) for name, each in saved.items()
        }
        restored = await savepoints.restored_members(
            connection, nodes, saved, given, evictable=evictable
        )
        members = {name: Member(nodes[name], each.sandbox) for name, each in restored.items()}
        _require_secrets(members, given)
        self = cls(members, await volumes.for_copy(connection, [m.spec for m in members.values()]))
        self.saved = saved
        self.layers = {name: each.layers for name, each in restored.items()}
        self.ports = {name: each.ports for name, each in saved.items() if each.ports}
        self.saved_volumes = {
            **self.volumes,
            **await self._build_volumes(connection, given, evictable),
        }
        return self

    def has_completed(self, service: str, ending: Ending) -> bool:
        return self.saved[service].completed

    async def _build_volumes(
        self, connection: Connection, given: Create, evictable: bool
    ) -> dict[str, OwnVolume]:
        layers = savepoints.member_layers(each.resolved for each in self.values())
        calls = {
            name: BuildLayer(
                id=member.sandbox_id,
                serial=member.serial,
                delta=files.delta,
                of_volume=True,
                member_layers=layers,
                evictable=evictable,
            )
            for member in self.saved.values()
            for name, files in member.volumes.items()
            if files.delta
        }
        built = await gather(
            savepoints.build_layer(connection, NodeClient(connection, each.id, None), each, given)
            for each in calls.values()
        )
        return {
            name: replace(self.volumes[name], layer=each.layer)
            for name, each in zip(calls, built, strict=True)
        }


def _require_secrets(members: Mapping[str, Member], given: Create) -> None:
    """Refuse a copy that would lack a secret. Their values go when a member ends."""
    lost = [
        (name, service)
        for service, member in members.items()
        for name in member.spec.secret_names
        if name not in member.resolved.secrets | member.resolved.keys
    ]
    plain = [(name, service) for name, service in lost if f"{service}.{name}" not in given.secrets]
    counts = Counter(name for name, _ in plain)
    for name, service in plain:
        is_ambiguous = name.startswith(_OF_COMPOSE) and counts[name] > 1
        if is_ambiguous or name not in given.secrets | given.env:
            raise InvalidRequest(
                f"the service {service} has ended, and its secret {name} was not kept. Give it "
                f"again in `secrets`, as {service}.{name}"
            )
