"""Describes containers: inspect, and the list with its filters."""

import re
import time
from collections.abc import Callable
from typing import Any

import msgspec
from aiohttp import web

import dsec
from dsec_gateways.docker.container import Container
from dsec_gateways.docker.containers import CONTAINERS, find
from dsec_gateways.docker.extensions import EXTENSIONS
from dsec_gateways.docker.parsing import Filters, Message, flag, integer, is_found_in, rfc3339
from dsec_gateways.server import json_response

Document = dict[str, Any]

STATES = ("created", "running", "paused", "restarting", "removing", "exited", "dead")
_NULL_IF_EMPTY = ("Cmd", "Entrypoint", "Env", "Volumes", "ExposedPorts")
_UNITS = (
    ("second", 1, 60),
    ("minute", 60, 60),
    ("hour", 3600, 48),
    ("day", 24 * 3600, 14),
    ("week", 7 * 24 * 3600, 9),
    ("month", 30 * 24 * 3600, 24),
)
"""Each with its seconds, and the count from which the next one is used."""

routes = web.RouteTableDef()


@routes.get("/containers/{id}/json")
async def inspect(request: web.Request) -> web.Response:
    container = await find(request)
    if container.is_running:
        await container.refresh()
    return json_response(describe(request.app, container))


def describe(app: web.Application, container: Container) -> Document:
    config, run = _in_full(container.config), container.main.run
    host = config.pop("HostConfig")
    del config["NetworkingConfig"]
    if host["NetworkMode"] in ("", "default"):
        host["NetworkMode"] = "bridge"
    host["RestartPolicy"]["Name"] = host["RestartPolicy"]["Name"] or "no"
    host["LogConfig"] = {"Type": "json-file", "Config": {}}
    path, *args = container.config.argv
    document = {
        "Id": container.id,
        "Name": f"/{container.name}",
        "Created": rfc3339(container.info.requested_at),
        "Path": path,
        "Args": args,
        "State": _state(container),
        "Image": container.record.image_id,
        "RestartCount": run.retries + (container.state == "restarting") if run else 0,
        "Driver": "dsec",
        "Platform": "linux",
        "ExecIDs": None,
        "HostConfig": {"Privileged": False, **host},
        "Config": config | {name: config[name] or None for name in _NULL_IF_EMPTY},
        "Mounts": [],
        "NetworkSettings": {"Ports": {}, "IPAddress": "", "Gateway": "", "Networks": {}},
    }
    for extension in app[EXTENSIONS]:
        extension.describe(container, document)
    return document


def _in_full(message: Message) -> Document:
    """A message with the fields that have their defaults too, and its `others` among them."""
    document: Document = {}
    for name, key in zip(message.__struct_fields__, message.__struct_encode_fields__, strict=True):
        value = getattr(message, name)
        if name == "others":
            document |= value
        elif isinstance(value, Message):
            document[key] = _in_full(value)
        elif value is not None:
            document[key] = msgspec.to_builtins(value)
    return document


def _state(container: Container) -> Document:
    main, state, run = container.main, container.state, container.main.run
    ran = None if container.failed_to_start else run
    document = {
        "Status": state,
        "Running": container.is_running,
        "Paused": state == "paused",
        "Restarting": state == "restarting",
        "OOMKilled": run is not None and run.outcome == "out_of_memory",
        "Dead": state == "dead",
        "Pid": 0,
        "ExitCode": 0 if state in ("running", "paused") else container.exit_code,
        "Error": container.error,
        "StartedAt": rfc3339(ran.started_at if ran else None),
        "FinishedAt": rfc3339(ran.ended_at if ran else None),
    }
    if health := _health(container):
        failed = main.health == "unhealthy"
        retries = (check := container.config.healthcheck) and check.retries
        now = rfc3339(time.time())
        entry = {"Start": now, "End": now, "ExitCode": 1, "Output": main.detail}
        streak = (retries or 3) if failed else 0
        document["Health"] = {"Status": health, "FailingStreak": streak, "Log": [entry] * failed}
    return document


def _health(container: Container) -> str | None:
    """The engine calls a container with a check unhealthy once it has stopped."""
    check = container.config.healthcheck
    if check is None or check.test[:1] in ([], ["NONE"]) or container.state == "created":
        return None
    return (container.is_running and container.main.health) or "unhealthy"


@routes.get("/containers/json")
async def list_containers(request: web.Request) -> web.Response:
    filters = Filters.of(request, (*_FILTERS, "label", "before", "since"))
    limit = integer(request, "limit", 0)
    if wrong := set(filters.get("status")) - set(STATES):
        raise dsec.InvalidRequest(f"invalid filter 'status={min(wrong)}'")
    containers = request.app[CONTAINERS]
    found = await containers.all()
    for reference in filters.get("before"):
        created = (await containers.find(reference)).info.requested_at
        found = [each for each in found if each.info.requested_at < created]
    for reference in filters.get("since"):
        created = (await containers.find(reference)).info.requested_at
        found = [each for each in found if each.info.requested_at > created]
    shows_all = flag(request, "all") or limit > 0 or filters.get("status")
    summaries = [
        summary
        for each in found
        if (shows_all or each.is_running) and filters.matches_labels(each.config.labels)
        if _matches(filters, each, summary := _summary(request.app, each))
    ]
    return json_response(summaries[:limit] if limit > 0 else summaries)


def _summary(app: web.Application, container: Container) -> Document:
    document = describe(app, container)
    ports = []
    for port, bindings in document["NetworkSettings"]["Ports"].items():
        number, _, protocol = port.partition("/")
        private = {"PrivatePort": int(number), "Type": protocol}
        public = [{"IP": it["HostIp"], "PublicPort": int(it["HostPort"])} for it in bindings or ()]
        ports += [private | each for each in public] or [private]
    words = [f"'{each}'" if " " in each else each for each in document["Args"]]
    return {
        "Id": container.id,
        "Names": [document["Name"]],
        "Image": container.config.image,
        "ImageID": container.record.image_id,
        "Command": " ".join([document["Path"], *words]),
        "Created": int(container.info.requested_at),
        "Ports": ports,
        "Labels": container.config.labels,
        "State": container.state,
        "Status": _status(container),
        "HostConfig": {"NetworkMode": document["HostConfig"]["NetworkMode"]},
        "NetworkSettings": {"Networks": document["NetworkSettings"]["Networks"]},
        "Mounts": document["Mounts"],
    }


def _status(container: Container) -> str:
    """Such as `Up 5 minutes (healthy)`."""
    state, run, health = container.state, container.main.run, _health(container)
    if run is None or state in ("created", "dead", "removing"):
        return "Removal In Progress" if state == "removing" else state.capitalize()
    if state in ("exited", "restarting"):
        return f"{state.capitalize()} ({container.exit_code}) {_age(run.ended_at or 0)} ago"
    remark = "Paused" if state == "paused" else health and health.replace("st", "health: st")
    return f"Up {_age(run.started_at)}" + (f" ({remark})" if remark else "")


def _age(instant: float) -> str:
    seconds = time.time() - instant
    if seconds < 1:
        return "Less than a second"
    for unit, size, most in _UNITS:
        if (count := int(seconds // size)) < most:
            one = {"minute": "About a minute", "hour": "About an hour"}.get(unit, f"1 {unit}")
            return one if count == 1 else f"{count} {unit}s"
    return f"{int(seconds // (365 * 24 * 3600))} years"


def _matches(filters: Filters, container: Container, summary: Document) -> bool:
    return all(
        any(test(container, summary, value) for value in values)
        for name, test in _FILTERS.items()
        if (values := filters.get(name))
    )


def _has_name(container: Container, _: Document, pattern: str) -> bool:
    return any(is_found_in(pattern, name) for name in (container.name, f"/{container.name}"))


def _has_image(container: Container, _: Document, image: str) -> bool:
    if image.removesuffix(":latest") == container.config.image.removesuffix(":latest"):
        return True
    return container.record.image_id.removeprefix("sha256:").startswith(
        image.removeprefix("sha256:")
    )


def _has_port(summary: Document, key: str, ports: str) -> bool:
    numbers, _, protocol = ports.partition("/")
    if not (found := re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", numbers)):
        raise dsec.InvalidRequest(f"invalid port range '{ports}'")
    wanted = range(int(found[1]), int(found[2] or found[1]) + 1)
    return any(
        it.get(key) in wanted and it["Type"] == (protocol or "tcp") for it in summary["Ports"]
    )


_FILTERS: dict[str, Callable[[Container, Document, str], bool]] = {
    "id": lambda container, _, value: container.id.startswith(value),
    "name": _has_name,
    "ancestor": _has_image,
    "status": lambda container, _, value: container.state == value,
    "exited": lambda it, _, value: it.state == "exited" and str(it.exit_code) == value,
    "health": lambda container, _, value: (_health(container) or "none") == value,
    "is-task": lambda _, __, value: value == "false",
    "expose": lambda _, summary, value: _has_port(summary, "PrivatePort", value),
    "publish": lambda _, summary, value: _has_port(summary, "PublicPort", value),
    "network": lambda _, summary, value: any(
        name == value or endpoint.get("NetworkID", "").startswith(value)
        for name, endpoint in summary["NetworkSettings"]["Networks"].items()
    ),
    "volume": lambda _, summary, value: any(
        value in (each.get("Name"), each.get("Source"), each.get("Destination"))
        for each in summary["Mounts"]
    ),
}
