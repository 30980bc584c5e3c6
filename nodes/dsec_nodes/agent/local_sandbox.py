"""The node agent's state for one sandbox, in memory and on disk."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from dsec_events.api.assignments import AttemptRef
from dsec_events.model.errors import Problem
from dsec_events.model.interning import intern
from dsec_events.model.spec import Image, Spec
from dsec_events.model.volumes import Volume
from dsec_nodes.agent.activity import Activity
from dsec_nodes.agent.disk_space import Baseline
from dsec_nodes.agent.pause import PauseController
from dsec_nodes.backend import Instance
from dsec_nodes.exec import Session
from dsec_nodes.exec.guest_gate import GuestGate
from dsec_nodes.network.manager import Egress
from dsec_nodes.network.private.endpoints import Endpoints, Joined


class SandboxRecord(msgspec.Struct, frozen=True, gc=False):
    """What a restarted agent needs to take a sandbox over. It is stored in the table `records`."""

    sandbox: AttemptRef
    spec: Spec
    image: Image
    mount: str | None = None
    """The layer cache's mount that it reads from, if it uses the cache."""
    began: float = 0.0
    """When its backend started it, by the host's monotonic clock."""
    revisions: tuple[str, ...] = ()
    """The revisions of its layers' files at its start, if they are the store's own."""
    disk_baseline: Baseline | None = None
    volumes: dict[str, Volume | None] = {}
    """As its assignment had them."""
    interfaces: dict[str, str] | None = None
    """Its address and prefix length on each private network."""
    joined: dict[str, Joined] = {}
    """Those of its `interfaces` that it did not start with."""

    def shared(self) -> tuple[str, ...]:
        """As its spec's, but with the networks that it is on now."""
        return self.spec.shared(self.interfaces)

    @property
    def own_volumes(self) -> tuple[str, ...]:
        """The names of its volumes that end with its composition."""
        return tuple(name for name, each in self.volumes.items() if each and each.composition)


@dataclass(slots=True, eq=False)
class LocalSandbox:
    """A sandbox that this node holds, from its assignment until it has been destroyed."""

    record: SandboxRecord
    generation: int = 0
    instance: Instance | None = None
    session: Session | None = None
    """Set while it runs: not before it has started, nor once it is being destroyed."""
    pause: PauseController | None = None
    """Set once it has started."""
    egress: Egress | None = None
    """Set once it has been given a network."""
    endpoints: Endpoints | None = None
    """Set once it has addresses on private networks."""
    disk_limit_mb: int | None = None
    """Set if its node lets it write less than its `disk_mb`."""
    gate: GuestGate = field(default_factory=GuestGate)
    is_replaced: bool = False
    """Whether a guest's member has its place, and it is frozen."""
    ending: bool = False
    failure: Problem | None = None
    """Set if it ends because its main process failed."""
    activity: Activity = field(default_factory=Activity)
    groups: Sequence[list["LocalSandbox"]] = ()
    """The sandboxes of its composition, or of each of its private networks."""

    @property
    def with_peers(self) -> Iterable["LocalSandbox"]:
        """This sandbox, and the others in its `groups`."""
        return itertools.chain.from_iterable(self.groups) if self.groups else (self,)

    @property
    def active_with(self) -> Iterable["LocalSandbox"]:
        """Those whose activity is its own too. A host's must not keep an abandoned guest alive."""
        return self.own_members() if self.guest_of else self.with_peers

    @property
    def idle_since(self) -> float | None:
        """When the last call on it or on a peer ended. `None` during a call, a start or an end."""
        latest = 0.0
        for each in self.active_with:
            if each.session is None or (since := each.session.idle_since) is None:
                return None
            latest = max(latest, since)
        return latest

    @property
    def ref(self) -> AttemptRef:
        return self.record.sandbox

    @property
    def name(self) -> str:
        return name_of(self.record.sandbox)

    @property
    def guest_of(self) -> str | None:
        return member.guest_of if (member := self.record.spec.member) else None

    @property
    def paused(self) -> bool:
        return self.pause is not None and self.pause.paused

    @property
    def network_owner(self) -> "LocalSandbox | None":
        """The other member whose network namespace it joins, unless that one is gone."""
        owners = (each for each in self.with_peers if self.joins(each) and not each.ending)
        return next(owners, None) if self.record.spec.network_owner else None

    @property
    def lends_network(self) -> bool:
        """Whether a member that is not ending is in its network namespace."""
        is_shared = bool(self.record.spec.network_of)
        return is_shared and any(each.joins(self) for each in self.with_peers if not each.ending)

    def joins(self, owner: "LocalSandbox") -> bool:
        """Whether it is in the network namespace of that one."""
        spec, other = self.record.spec, owner.record.spec.member
        if not (spec.member and other):
            return False
        composition = spec.member.guest_of if spec.member.joins_host else spec.member.composition
        return (other.composition, other.service) == (composition, spec.network_owner)

    async def wait_for_network(self) -> None:
        """Wait for its egress if that is being restored."""
        if (egress := (self.network_owner or self).egress) is not None:
            await egress.wait_until_up()

    def fellow_member(self, service: str) -> "LocalSandbox | None":
        """The sandbox of a service of its composition, if that is here and is not ending."""
        for each in self.own_members():
            member = each.record.spec.member
            if member and member.service == service and not each.ending:
                return each
        return None

    def members_of(self, composition: str | None) -> list["LocalSandbox"]:
        """Those of its peers that are in a composition: its own, its host or a guest."""
        members = ((each, each.record.spec.member) for each in self.with_peers)
        return [each for each, member in members if member and member.composition == composition]

    def own_members(self) -> list["LocalSandbox"]:
        """Its composition's members, with itself."""
        member = self.record.spec.member
        return self.members_of(member.composition) if member else []

    def fellow_members(self) -> list["LocalSandbox"]:
        """The members that its results depend on: its composition's, and a guest's host's."""
        return self.own_members() + self.members_of(self.guest_of)

    def fellow_services(self) -> set[str]:
        """The services of its `own_members` that are not ending."""
        members = (each.record.spec.member for each in self.own_members() if not each.ending)
        return {each.service for each in members if each}

    def pauses_to_end(self) -> list[PauseController]:
        """What a call wakes: all peers, except a network's member that was paused on purpose."""
        return [
            each.pause
            for each in dict.fromkeys(self.with_peers)
            if each.pause is not None and each.pause.needs_waking
            if each is self or each.record.spec.member or each.pause.explicit_since is None
        ]


def name_of(ref: AttemptRef) -> str:
    """The name of an attempt in backends and journals."""
    return f"{ref.serial}-{ref.attempt}"


def decode_record(data: bytes) -> SandboxRecord:
    record = msgspec.json.decode(data, type=SandboxRecord)
    return replace(record, spec=intern(record.spec), image=intern(record.image))
