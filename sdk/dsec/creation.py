"""Builds and sends the requests that create sandboxes and compositions."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypedDict, TypeVar

from msgspec import Raw

from dsec import main_process
from dsec._transport.connection import Connection
from dsec._transport.retry import GUESTS_TURN, Retries
from dsec.arguments import validated
from dsec_events.api import control_calls, subjects, wire
from dsec_events.api.compositions import CompositionInfo, CompositionRef, CreateComposition, Service
from dsec_events.api.node_calls import HAS_GUEST
from dsec_events.masking.keys import keys_of
from dsec_events.model.errors import InvalidRequest, NotFound, Unavailable
from dsec_events.model.main_process import start_timeouts

T = TypeVar("T")

Policy = str | Sequence[str] | Mapping[str, bool]
Settings = Mapping[str, Mapping[str, Any]]
"""The settings of each service or each volume of a composition, by its name."""


class CommonOptions(TypedDict, total=False):
    """The keyword arguments that `create` and `grade` share. Times are in seconds."""

    backend: str
    layers: Sequence[str]
    cpus: float
    memory_mb: int
    disk_mb: int
    pids: int
    env: Mapping[str, str]
    plain_env: Sequence[str]
    secrets: Mapping[str, str]
    user: str | None
    workdir: str | None
    job: str | None
    labels: Mapping[str, str]
    network: Policy
    networks: str | Sequence[str] | Mapping[str, Mapping[str, Any] | None]
    hostname: str
    extra_hosts: Mapping[str, str | Sequence[str]]
    entrypoint: bool | Sequence[str] | None
    healthcheck: main_process.HealthcheckArgument | None
    restart: str | None
    stop_signal: str | int | None
    stop_timeout: float | str | None
    tty: bool
    tty_size: Sequence[int]
    stdin_open: bool
    max_log_bytes: int
    ulimits: Mapping[str, main_process.Ulimit] | None
    volumes: Mapping[str, str]
    tmpfs: Sequence[str] | Mapping[str, Mapping[str, Any] | None]
    shm_mb: int
    read_only: bool
    protect: Sequence[str]
    hide: Sequence[str]
    qos: str
    retention: float | None
    idle_timeout: float | None
    lifetime: float | None
    start_timeout: float
    id: str | None


class Options(CommonOptions, total=False):
    """The keyword arguments of `create`, `create_many` and `fork`."""

    command: str | Sequence[str] | None
    savepoints: bool
    recover: bool
    manual_start: bool
    annotations: Mapping[str, Any]


def inheriting(
    logged: Mapping[str, str],
    keys: Mapping[str, str],
    request: control_calls.Create,
    secrets: Mapping[str, str] = {},
) -> Options:
    """Return the variable options for a sandbox that inherits from an image or a parent.

    `logged` is the inherited environment as the log has it, and the variables of `request` go on
    top. `keys` are the values for the placeholders in `logged`. Nothing else there is taken for a
    key, such as the public `GPG_KEY` of many images. `secrets` are inherited too.
    """
    inherited = {name: secrets[name] for name in secrets if name not in request.env}
    kept = {name: logged[name] for name in logged if name not in request.env | request.secrets}
    return {
        "env": kept | request.env,
        "plain_env": sorted({*keys_of(kept), *request.plain_env}),
        "secrets": inherited
        | {name: keys[name] for name in keys if name in kept}
        | request.secrets,
    }


def parse(arguments: Mapping[str, Any]) -> control_calls.Create:
    """Validate the arguments of `create`, and return them as a request."""
    return validated(normalized(arguments), control_calls.Create)


def normalized(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Expand the short forms of `create`'s arguments into those of the bus call."""
    plain = {k: dict(v) if isinstance(v, Mapping) else v for k, v in arguments.items()}
    for name in plain.keys() & {"networks", "tmpfs"}:
        plain[name] = _with_options(plain[name])
    if isinstance(hosts := plain.get("extra_hosts"), dict):
        plain["extra_hosts"] = {k: [v] if isinstance(v, str) else v for k, v in hosts.items()}
    return main_process.normalized(plain)


def _with_options(given: object) -> object:
    """Expand a name or a list of names to a dict of options. All else is left for validation."""
    match given:
        case str():
            return {given: {}}
        case [*names] if all(isinstance(name, str) for name in names):
            return {name: {} for name in names}
        case dict():
            return {name: {} if options is None else options for name, options in given.items()}
    return given


async def create(connection: Connection, arguments: Mapping[str, Any], kind: type[T]) -> T:
    """Send the request. If it is cancelled and the caller gave no `id`, stop the sandbox."""
    has_id = arguments.get("id") is not None
    request = parse(arguments if has_id else {**arguments, "id": wire.new_id()})
    checked = Raw(wire.encode(request))  # so that its fields are not checked a second time
    try:
        return await connection.call(
            subjects.CREATE, checked, kind, extra_timeout=_longest_start(request)
        )
    except asyncio.CancelledError:
        if not has_id:  # nobody else knows the id, so nobody else could stop it
            subject, stop = connection.subject(subjects.STOP), wire.encode({"id": request.id})
            with suppress(Unavailable):  # then its idle timeout ends it
                await (await connection.bus()).publish(subject, stop)
        raise


def secrets_of(arguments: Mapping[str, Any]) -> Mapping[str, str]:
    """The values that a handle keeps: for the sandbox's next node, and to mask after its end."""
    has_any = arguments.get("secrets") or arguments.get("env")
    return parse(arguments).secret_values() if has_any else {}


def parse_composition(
    services: Settings, volumes: Settings, id: str | None, **of_guest: Any
) -> CreateComposition:
    """Validate the arguments of `create_composition`, and return them as a request."""
    parsed = {name: _parse_service(name, arguments) for name, arguments in services.items()}
    own = {name: dict(options) for name, options in volumes.items()}
    request = {"id": id, "services": parsed, "volumes": own, **of_guest}
    return validated(request, CreateComposition)


def _parse_service(name: str, arguments: Mapping[str, Any]) -> Service:
    try:
        return validated(normalized(arguments), Service)
    except InvalidRequest as error:
        raise InvalidRequest(f"service {name}: {error}") from None


async def send_composition(connection: Connection, request: CreateComposition) -> CompositionInfo:
    """Create a composition. A guest waits for as long as its host has another."""
    timeout, retries = max(map(_longest_start, request.services.values())), Retries(GUESTS_TURN)
    while True:
        try:
            return await connection.call(
                subjects.COMPOSITION_CREATE, request, CompositionInfo, extra_timeout=timeout
            )
        except Unavailable as refusal:
            if refusal.reason != HAS_GUEST:
                raise
        await retries.wait()


def _longest_start(request: control_calls.Create) -> float:
    return request.start_timeout * start_timeouts(request)


async def get_composition(connection: Connection, id: str) -> CompositionInfo:
    return await connection.call(subjects.COMPOSITION_GET, CompositionRef(id=id), CompositionInfo)


async def stop_composition(connection: Connection, id: str) -> None:
    """Stop a composition, if it was ever made."""
    with suppress(NotFound):
        await connection.call(subjects.COMPOSITION_STOP, CompositionRef(id=id), CompositionInfo)
