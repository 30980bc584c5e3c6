"""The public calls about compositions, on `dsec.composition.<verb>`, and their reply."""

from graphlib import CycleError, TopologicalSorter
from typing import Annotated

from msgspec import UNSET, Meta, Struct, field
from msgspec.structs import asdict

from dsec_events.api.control_calls import Call, Create, SandboxInfo
from dsec_events.api.node_calls import HAS_GUEST
from dsec_events.api.volumes import VolumeSpecs
from dsec_events.model.addresses import with_addresses
from dsec_events.model.errors import Unavailable
from dsec_events.model.spec import (
    MAX_SERVICES,
    Baseline,
    Dependencies,
    Id,
    Membership,
    OwnVolume,
    ServiceName,
    SetAside,
    WatchedPaths,
)

_MAX_ID = 64
CompositionId = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,60}\Z")]
"""Shorter than a sandbox's id, as those of its members start with it."""


class Service(Create, frozen=True, kw_only=True):
    """The arguments of `create` for one member, without an `id` or a `count`."""

    depends_on: Dependencies = field(default_factory=dict)
    completed: bool = False
    baseline: Baseline | None = None
    """These two are set by `fork`. `Membership` describes them."""
    watched: WatchedPaths = ()
    """Set by `grade`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.id is not None or self.count is not None:
            raise ValueError("a service is one sandbox, and takes neither an `id` nor a `count`")
        if self.backend != "container":
            raise ValueError(f"a composition's members are containers, not of {self.backend!r}")
        if self.recover:
            raise ValueError("a composition's members share a node, so one cannot `recover`")

    def _validate_savepoints(self) -> None:
        """Its composition does, as only that knows which volumes are its own."""


class CreateComposition(Call, frozen=True, kw_only=True):
    """`dsec.composition.create`: answered with `CompositionInfo`, once every member is ready."""

    id: CompositionId | None = None
    services: Annotated[dict[ServiceName, Service], Meta(min_length=1, max_length=MAX_SERVICES)]
    volumes: VolumeSpecs = field(default_factory=dict)
    """Its own volumes, which end with it."""
    guest_of: CompositionId | None = None
    """Set by `grade`: until it ends, its services replace those of that composition."""
    stand_ins: tuple[ServiceName, ...] = ()
    set_aside: SetAside = field(default_factory=dict)
    """These two are for a guest. `Membership` describes them."""

    def __post_init__(self) -> None:
        if len({service.job for service in self.services.values()}) > 1:
            raise ValueError("all services of a composition must have the same `job`")
        if (self.stand_ins or self.set_aside) and not self.guest_of:
            raise ValueError("`stand_ins` and `set_aside` need `guest_of`")
        if self.stand_ins and not {*self.stand_ins} < self.services.keys():
            raise ValueError("`stand_ins` must name some of the services, and not all")
        if any(each.savepoints for each in self.services.values()):
            self._check_savepoints()
        _check_dependencies({name: each.depends_on for name, each in self.services.items()})
        for name, service in self.services.items():
            owner = service.network_of
            if owner and owner != name and (owner in self.services or not self.guest_of):
                _check_sharing(name, owner, self.services)

    def _check_savepoints(self) -> None:
        for name, service in self.services.items():
            if not service.savepoints:
                raise ValueError(f"services are saved together, so {name} needs `savepoints` too")
            for mount in service.volume_mounts():
                if not mount.read_only and mount.name not in self.volumes:
                    raise ValueError(
                        f"`savepoints` would lack what {name} writes to {mount.name}, which is not "
                        "one of the composition's own volumes; mount it with `:ro`"
                    )

    def members(self, id: str) -> list[Create]:
        """The request for each service's sandbox, in the composition `id`."""
        requests = []
        wanted = {name: service.networks or {} for name, service in self.services.items()}
        networks = wanted if self.guest_of else with_addresses(wanted)
        owners = {service.network_of for service in self.services.values()}
        for index, (name, service) in enumerate(sorted(self.services.items())):
            fields = asdict(service)
            member = Membership(
                composition=id,
                service=name,
                size=len(self.services),
                depends_on=fields.pop("depends_on"),
                volumes={
                    each.name: OwnVolume(**asdict(self.volumes[each.name]))
                    for each in service.volume_mounts()
                    if each.name in self.volumes
                },
                completed=fields.pop("completed"),
                baseline=fields.pop("baseline"),
                watched=fields.pop("watched"),
                guest_of=self.guest_of,
                replaces=tuple(sorted(self.services)) if self.guest_of else (),
                stand_ins=tuple(sorted({*self.stand_ins})),
                set_aside=self.set_aside,
            )
            fields |= {"id": member_id(id, name, index), "member": member}
            fields["networks"] = networks[name] or UNSET
            if name in owners:
                fields["network_of"] = name
            requests.append(Create(**fields))
        return requests


class CompositionRef(Call, frozen=True, kw_only=True):
    """`dsec.composition.get`: answered with `CompositionInfo`."""

    id: CompositionId


class ChangeComposition(CompositionRef, frozen=True, kw_only=True):
    """`dsec.composition.pause`, `.resume` and `.stop`: answered once it is done, as `.get` is."""

    call: Id | None = None
    """An idempotency key, so that a late retry does not undo a later call."""


class CompositionInfo(Struct, frozen=True):
    """The current state of a composition: that of each service's sandbox."""

    id: str
    services: dict[str, SandboxInfo]


def has_guest(what: str, guest: str) -> Unavailable:
    """The error for a call on `what`, which has to wait until a guest has ended."""
    return Unavailable(
        f"{what} is in use by composition {guest}, as in a grade. Try again once that has ended.",
        reason=HAS_GUEST,
    )


def member_id(composition: str, service: str, index: int) -> str:
    """`COMPOSITION-SERVICE`, or `COMPOSITION_INDEX` if that would be no valid id."""
    id = f"{composition}-{service}"
    return id if len(id) <= _MAX_ID and "." not in id else f"{composition}_{index}"


def _check_dependencies(services: dict[str, Dependencies]) -> None:
    for name, dependencies in services.items():
        if unknown := dependencies.keys() - services.keys():
            raise ValueError(f"{name} depends on {min(unknown)}, which is not one of the services")
    try:
        TopologicalSorter(services).prepare()
    except CycleError as error:
        raise ValueError(f"`depends_on` has a cycle: {', '.join(error.args[1])}") from None


def _check_sharing(name: str, owner: str, services: dict[str, Service]) -> None:
    """Refuse what a service cannot have in another's network namespace."""
    sharing = f"{name} shares the network of {owner}"
    if owner not in services:
        raise ValueError(f"{sharing}, which is not one of the services")
    if (further := services[owner].network_of) and further != owner:
        raise ValueError(f"{sharing}, which shares that of {further}. Name the one that owns it")
    for option in ("networks", "hostname", "extra_hosts"):
        if getattr(services[name], option):
            raise ValueError(f"{sharing}, so it cannot have its own `{option}`")
    if services[name].network != services[owner].network:
        raise ValueError(f"{sharing}, so both must have the same `network`")
