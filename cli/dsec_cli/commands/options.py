"""The options that several commands share. An option that is not given has the SDK's default."""

import os
from contextlib import suppress
from typing import Annotated, Any

import typer

import dsec
from dsec_cli import completion
from dsec_events.model.errors import InvalidRequest, NotFound
from dsec_events.model.spec import BACKENDS

SandboxId = Annotated[
    str, typer.Argument(metavar="ID", show_default=False, autocompletion=completion.sandboxes)
]
SandboxIds = Annotated[list[str], typer.Argument(metavar="ID", autocompletion=completion.sandboxes)]
Image = Annotated[
    str,
    typer.Argument(
        metavar="IMAGE",
        help="busybox, python, or an imported image.",
        autocompletion=completion.images,
    ),
]
Command = Annotated[
    list[str], typer.Argument(metavar="CMD", help="After `--`: a program and its arguments.")
]

Layers = Annotated[
    list[str] | None,
    typer.Option(
        "--layer",
        "-l",
        metavar="NAME",
        help="Add a layer on top of the image. Repeats.",
        autocompletion=completion.images,
    ),
]
Backend = Annotated[
    str | None, typer.Option(help=f"One of {', '.join(BACKENDS)}. Default: container.")
]
Cpus = Annotated[float | None, typer.Option(help="CPU limit. Default: 1.")]
Memory = Annotated[int | None, typer.Option(help="Memory limit, in MiB. Default: 1024.")]
Disk = Annotated[int | None, typer.Option(help="Disk limit, in MiB. Default: 10240.")]
Pids = Annotated[int | None, typer.Option(help="Limit of processes and threads. Default: 1024.")]
Job = Annotated[
    str | None,
    typer.Option(help="The job that the sandbox belongs to.", autocompletion=completion.jobs),
]
Labels = Annotated[
    list[str] | None, typer.Option("--label", metavar="KEY=VALUE", help="A label. Repeats.")
]
Lifetime = Annotated[float | None, typer.Option(help="Seconds until the sandbox is stopped.")]
Qos = Annotated[str | None, typer.Option(help="latency, standard (the default) or best_effort.")]
Retention = Annotated[
    float | None, typer.Option(help="Seconds to keep it once paused. Default: a week.")
]
IdleTimeout = Annotated[
    float | None, typer.Option(help="Idle seconds until it is stopped. Default: 3600.")
]
StartTimeout = Annotated[
    float | None, typer.Option(help="Seconds to wait until it is ready. Default: 300.")
]
Network = Annotated[
    list[str] | None,
    typer.Option(
        metavar="RULE", help="`open`, or a HOST[:PORT], address or @SERVICE to allow. Repeats."
    ),
]
StepService = Annotated[
    str | None, typer.Option(metavar="NAME", help="If ID is a composition: whose step it is.")
]
Savepoints = Annotated[
    bool | None,
    typer.Option("--savepoints", help="Keep the files after each step, to diff, fork or rewind."),
]
Recover = Annotated[
    bool | None,
    typer.Option("--recover", help="If the node is lost, go on from the last savepoint elsewhere."),
]
Protect = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="Make a path read-only, even to root. Repeats."),
]
Hide = Annotated[
    list[str] | None, typer.Option(metavar="PATH", help="Hide a path, even from root. Repeats.")
]
Secrets = Annotated[
    list[str] | None,
    typer.Option("--secret", metavar="NAME", help="Pass this variable, unlogged. Repeats."),
]

Env = Annotated[
    list[str] | None,
    typer.Option("--env", "-e", metavar="NAME=VALUE", help="Repeats. The history records it."),
]
User = Annotated[str | None, typer.Option("--user", "-u", help="The user: a name, or UID[:GID].")]
Workdir = Annotated[str | None, typer.Option("--workdir", "-w", help="The working directory.")]
Timeout = Annotated[float | None, typer.Option(help="Seconds until the command is killed.")]
CpuTimeout = Annotated[
    float | None, typer.Option(help="Kill the command after this many CPU seconds in all.")
]
MergeOutput = Annotated[
    bool, typer.Option("--merge-output", help="Send stderr to stdout, in the order written.")
]
Interactive = Annotated[
    bool, typer.Option("--interactive", "-i", help="Forward stdin. Otherwise it is empty.")
]


def pairs(option: str, items: list[str] | None) -> dict[str, str]:
    """Parse the NAME=VALUE items of a repeated option."""
    found = {}
    for item in items or []:
        name, equals, value = item.partition("=")
        if not (name and equals):
            raise InvalidRequest(f"{option} takes NAME=VALUE, and got `{item}`")
        found[name] = value
    return found


def network(rules: list[str] | None) -> str | list[str]:
    return rules[0] if rules in (["none"], ["open"]) else rules or "none"


def secrets(names: list[str] | None) -> dict[str, str]:
    """Read secrets from our environment. On a command line, any user of the host could see them."""
    for name in names or []:
        if name not in os.environ:
            name = name.partition("=")[0]
            raise InvalidRequest(
                f"--secret takes the name of a variable that is set: export {name}"
            )
    return {name: os.environ[name] for name in names or []}


def past(client: dsec.Client, id: str) -> dsec.Sandbox | dsec.Composition:
    """Return the sandbox or the composition with this id, however long ago it ended."""
    try:
        return client.get(id, from_history=True)
    except NotFound:
        with suppress(NotFound, InvalidRequest, dsec.Unauthorized):
            return client.get_composition(id, from_history=True)
        raise


def of_service(found: dsec.Sandbox | dsec.Composition, service: str | None) -> dict[str, Any]:
    """The argument that says whose step a number is. Only a composition takes one."""
    if service is not None and isinstance(found, dsec.Sandbox):
        raise InvalidRequest(f"{found.id} is no composition, so it takes no --service")
    return {} if service is None else {"service": service}


def sandbox(client: dsec.Client, id: str) -> dsec.Sandbox:
    """Return the sandbox with this id. For a composition's, the error names its members."""
    found = sandbox_or_composition(client, id)
    if isinstance(found, dsec.Composition):
        members = ", ".join(found[service].id for service in found)
        raise InvalidRequest(f"{id} is a composition. Name one of its members: {members}")
    return found


def sandbox_or_composition(client: dsec.Client, id: str) -> dsec.Sandbox | dsec.Composition:
    """Return the sandbox with this id or, if there is none, the composition."""
    try:
        return client.get(id)
    except NotFound:
        with suppress(NotFound, InvalidRequest):
            return client.get_composition(id)
        raise
