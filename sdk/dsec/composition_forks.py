"""Forks a composition: saves all of it at one instant, or takes a savepoint, and starts copies."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypedDict

from msgspec.structs import replace

from dsec import creation, listening, snapshots
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.arguments import validated
from dsec.concurrency import gather
from dsec.files import remote
from dsec.members import Members
from dsec.past_members import PastMembers
from dsec.volumes import as_arguments
from dsec_events.api import node_calls, wire
from dsec_events.api.compositions import CompositionInfo, CompositionRef, CreateComposition
from dsec_events.api.control_calls import Create
from dsec_events.model.errors import Conflict, Error, InvalidRequest
from dsec_events.model.steps import FORKED_AT_STEP, FORKED_FROM

MAX_FORKS = 1000


class ForkOptions(TypedDict, total=False):
    """The options of `create` that a composition's `fork` applies to every member."""

    env: Mapping[str, str]
    plain_env: Sequence[str]
    secrets: Mapping[str, str]
    job: str | None
    labels: Mapping[str, str]
    network: creation.Policy
    qos: str
    retention: float | None
    idle_timeout: float | None
    lifetime: float | None
    start_timeout: float
    id: str | None


class _Origin(NamedTuple):
    """What a member's fork starts from."""

    layers: tuple[str, ...]
    step: int
    completed: bool


async def fork(
    connection: Connection,
    composition: str,
    count: int,
    exclude: snapshots.Paths,
    overrides: ForkOptions,
    *,
    trusted: bool,
    at: tuple[NodeClient, int] | None = None,
) -> list[CompositionInfo]:
    """`at` is a member, and one of its steps."""
    if unknown := sorted(overrides.keys() - ForkOptions.__optional_keys__):
        known = ", ".join(sorted(ForkOptions.__optional_keys__))
        raise InvalidRequest(f"a composition's fork takes no `{unknown[0]}`, only {known}")
    if not isinstance(count, int) or not 1 <= count <= MAX_FORKS:
        raise InvalidRequest(f"a composition's `fork` makes 1 to {MAX_FORKS:,}, not {count!r}")
    request = creation.parse({"image": "parent", **overrides})  # fail before the work
    name = request.id or wire.new_id()
    ids = [f"{name}-{index}" for index in range(count)]
    validated(CompositionRef(id=ids[-1]), CompositionRef)

    excluded = tuple(map(remote, snapshots.listed(exclude)))
    if at is None:
        call = node_calls.Snapshot(
            sandbox="each", exclude=excluded, trusted=trusted, inherited=trusted
        )
        members = await Members.describe(connection, composition)
        ports = await listening.count_ports(members)
        copy = await save(members, name, call, overrides)
    elif excluded or trusted:
        raise InvalidRequest(
            f"a fork `at` a step takes no `{'exclude' if excluded else 'trusted'}`"
        )
    else:
        past = await PastMembers.at(connection, *at, given=request)
        ports, copy = await listening.count_ports(past), _restore(past, name, request, overrides)
    return await _create_all(connection, ids, copy, ports, is_named=request.id is not None)


async def save(
    members: Members, id: str, call: node_calls.Snapshot, overrides: ForkOptions
) -> CreateComposition:
    """Snapshot a composition as `call` says, and return the request that starts a copy of it."""
    request = creation.parse({"image": "parent", **overrides})
    saved = await members.save(id, call)
    services = {}
    for service, member in members.items():
        ending = saved.endings[service]
        layers = snapshots.stacked(member.node.sandbox, member.resolved.image.layers, ending)
        origin = _Origin(layers, saved.steps[service], members.has_completed(service, ending))
        services[service] = _service(members, service, origin, request, overrides)
        if call.trusted:
            services[service]["baseline"] = None
    return creation.parse_composition(services, as_arguments(saved.volumes), id)


def _restore(
    past: PastMembers, id: str, request: Create, overrides: ForkOptions
) -> CreateComposition:
    """Return the request that starts a copy of a composition as it was at a savepoint."""
    services = {}
    for service, saved in past.saved.items():
        origin = _Origin(past.layers[service], saved.steps, saved.completed)
        services[service] = _service(past, service, origin, request, overrides)
        if shells := past[service].spec.shells:
            services[service]["shells"] = shells
    return creation.parse_composition(services, as_arguments(past.saved_volumes), id)


def _service(
    members: Members, service: str, origin: _Origin, request: Create, overrides: ForkOptions
) -> dict[str, Any]:
    member = members[service]
    known = {name for each in members.values() for name in each.spec.secret_names}
    secrets = {
        name: value
        for name, value in request.secrets.items()
        if name in member.spec.secret_names or name not in known
    }
    ancestry = {FORKED_FROM: member.node.sandbox, FORKED_AT_STEP: str(origin.step)}
    merged = ("id", "env", "plain_env", "secrets")
    return {
        **members.as_service(
            service, origin.layers, replace(request, secrets=secrets), completed=origin.completed
        ),
        **{name: value for name, value in overrides.items() if name not in merged},
        "labels": member.spec.labels | request.labels | ancestry,
        "baseline": members.baseline(service),
    }


async def _create_all(
    connection: Connection,
    ids: list[str],
    request: CreateComposition,
    ports: Mapping[str, int],
    *,
    is_named: bool,
) -> list[CompositionInfo]:
    """Create a composition for each id. If one fails, stop the others."""
    conflicts: dict[str, Conflict] = {}

    async def create(id: str) -> CompositionInfo | None:
        try:
            return await listening.start_copy(connection, replace(request, id=id), ports)
        except Conflict as conflict:  # the others go on, to learn whether their ids are ours
            conflicts[id] = conflict
            return None

    try:
        made = await gather(map(create, ids))
        if conflicts:
            raise next(iter(conflicts.values()))
    except BaseException as error:
        if isinstance(error, Error) or not is_named:  # else a repeat of the call finds them
            ours = [id for id in ids if id not in conflicts]
            with suppress(Error):  # then their idle timeouts end them
                await gather(creation.stop_composition(connection, id) for id in ours)
        raise
    return [*filter(None, made)]
