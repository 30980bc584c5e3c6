"""Builds the arguments of the compositions that a grade starts. No I/O."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dsec import creation, volumes
from dsec.grading.composed.layout import Layout
from dsec.members import Members, Saved
from dsec.snapshots import stacked
from dsec_events.masking.shared import given_to
from dsec_events.model.spec import OwnVolume
from dsec_events.model.steps import Ending

Arguments = dict[str, Any]
Secrets = Mapping[str, str]

_NOT_IN_A_GRADER = ("network", "protect", "read_only", "qos")
_NOT_IN_A_COPY = ("stop_signal", "stop_timeout", "savepoints")
"""Nothing in a grader's composition is kept, so nothing has to be saved or stopped gently."""
_COMPOSE_SECRET = "DSEC_SECRET_1"
"""A service that has it has an entrypoint that only writes the secrets' files."""
_ONLY_THE_ENTRYPOINT = {
    "completed": False,
    "command": ["true"],
    "restart": "no",
    "healthcheck": {"test": ["NONE"]},
}


@dataclass(frozen=True, slots=True)
class Around:
    """The composition that a grader is to be a member of."""

    service: str
    services: dict[str, Arguments]
    """The grader's own arguments go on top of those of `service`."""
    volumes: dict[str, Arguments]
    ports: dict[str, int]
    """How many ports to wait for, in the services that are ready without a health check."""
    guest: Arguments = field(default_factory=dict)
    """For the rollout's guest: `guest_of`, and the arguments that go with it."""

    def watching(self, paths: Mapping[str, tuple[str, ...]]) -> "Around":
        """Have the node see which of these files each service reads."""
        watchers = {name: self.services[name] | {"watched": each} for name, each in paths.items()}
        return replace(self, services=self.services | watchers)

    def with_grader(self, grader: Mapping[str, Any]) -> dict[str, Arguments]:
        """Return the services. They all get the grader's job, labels and idle timeout."""
        common = {name: grader[name] for name in ("job", "labels", "idle_timeout")}
        services = {name: arguments | common for name, arguments in self.services.items()}
        own = services[self.service] = services[self.service] | dict(grader)
        for each in services.values():  # a network namespace has one policy
            if "network_of" in own and each.get("network_of") == own["network_of"]:
                each["network"] = own.get("network", "none")
        return services


def as_created(layout: Layout, endings: Mapping[str, Ending], secrets: Secrets) -> Around:
    """The composition as it was created, with all that the graded service had."""
    members, services, seeds = layout.members, {}, dict(layout.members.volumes)
    for name, member in members.items():
        layers = endings[name].base or stacked(member.node.sandbox, (), endings[name])
        baseline = members.baseline(name)
        services[name] = _service(members, name, layers, secrets, completed=baseline.completed)
        seeds |= baseline.volumes
    return _around(layout, services, seeds)


def as_baseline(layout: Layout, saved: Saved, secrets: Secrets) -> Around:
    """The grader's composition without any agent's changes."""
    return _for_grader(layout, as_created(layout, saved.endings, secrets))


def as_graded(layout: Layout, saved: Saved, secrets: Secrets) -> Around:
    """The grader's composition with the agent's changes."""
    members, services = layout.members, {}
    for name, ending in saved.endings.items():
        layers = stacked(members[name].node.sandbox, (), ending)
        completed = members.has_completed(name, ending)
        services[name] = _service(members, name, layers, secrets, completed=completed)
    return _for_grader(layout, _around(layout, services, saved.volumes))


def without_main(layout: Layout, copy: Around) -> Around:
    """The same, but the grader's main process does not run."""
    others = copy.services.keys() - {copy.service}
    services = {name: _among(each, others) for name, each in copy.services.items()}
    has_secrets = _COMPOSE_SECRET in layout.members[copy.service].spec.secret_names
    services[copy.service] |= _ONLY_THE_ENTRYPOINT if has_secrets else {"completed": True}
    return replace(copy, services=services)


def as_guest(
    layout: Layout,
    copy: Around,
    restarted: Collection[str],
    stand_ins: Collection[str],
    shared: Mapping[str, tuple[str, ...]],
) -> Around:
    """Those services of the `copy`, in the places of the rollout's own.

    The restarted ones use the rollout's `shared` volumes, without the files that are listed for
    each. A stand-in has copies of those, under other names.
    """
    names = sorted({*restarted, *stand_ins})
    services = {name: _among(copy.services[name], names) for name in names}
    renamed = {name: f"stand-in-{n}" for n, name in enumerate(copy.volumes) if name in shared}
    for each in (services[name] for name in stand_ins if services[name].get("volumes")):
        each["volumes"] = {
            mount.target: renamed.get(mount.name, mount.name) + source.removeprefix(mount.name)
            for mount, source in zip(volumes.mounts_of(each), each["volumes"].values(), strict=True)
        }
    mounted = {mount.name for each in services.values() for mount in volumes.mounts_of(each)}
    own = {renamed.get(name, name): each for name, each in copy.volumes.items()}
    return Around(
        copy.service,
        services,
        {name: each for name, each in own.items() if name in mounted},
        {name: count for name, count in copy.ports.items() if name in services},
        {
            "guest_of": layout.members[copy.service].membership.composition,
            "stand_ins": sorted(stand_ins),
            "set_aside": {name: shared[name] for name in layout.mounted() if name in shared},
        },
    )


def _service(
    members: Members, name: str, layers: tuple[str, ...], secrets: Secrets, *, completed: bool
) -> Arguments:
    spec, given = members[name].spec, given_to(name, secrets, members)
    own = {each: given[each] for each in spec.secret_names if each in given}
    request = creation.parse({"image": "parent", "secrets": own})
    arguments = members.as_service(name, layers, request, completed=completed)
    if spec.volumes:  # what the copy shares with the rollout, it must not change
        shared = (each for each in spec.volume_mounts() if each.name not in members.volumes)
        arguments["volumes"] = spec.volumes | volumes.read_only(shared)
    arguments = {k: v for k, v in arguments.items() if k not in _NOT_IN_A_COPY}
    return arguments | {"labels": {}, "lifetime": None}


def _around(layout: Layout, services: dict[str, Arguments], own: Mapping[str, OwnVolume]) -> Around:
    return Around(layout.service, services, volumes.as_arguments(own), layout.ports)


def _for_grader(layout: Layout, copy: Around) -> Around:
    own = {k: v for k, v in copy.services[copy.service].items() if k not in _NOT_IN_A_GRADER}
    for name in own.keys() & {"volumes", "tmpfs"}:
        own[name] = {at: each for at, each in own[name].items() if at not in layout.unmounted}
    return replace(copy, services=copy.services | {copy.service: own})


def _among(service: Arguments, names: Collection[str]) -> Arguments:
    """The service, depending on none but these."""
    return service | {"depends_on": {k: v for k, v in service["depends_on"].items() if k in names}}
