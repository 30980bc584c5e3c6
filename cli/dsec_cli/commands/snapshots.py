"""The `snapshot` and `fork` commands."""

from typing import Annotated, Any

import typer

import dsec
from dsec_cli import output
from dsec_cli.commands import options
from dsec_cli.commands.create_options import CreateOptions, with_create_options
from dsec_cli.commands.images import reporting_leaks

Exclude = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH", help="An absolute path or glob to leave as in the image. Repeats."
    ),
]
Trusted = Annotated[
    bool,
    typer.Option("--trusted", help="Mark the changes as task setup, which grading keeps."),
]


def snapshot(
    id: options.SandboxId,
    name: str,
    exclude: Exclude = None,
    scrub: Annotated[
        bool, typer.Option("--scrub", help="Leave out what the leak check finds.")
    ] = False,
    trusted: Trusted = False,
    allow_secrets: Annotated[
        bool, typer.Option("--allow-secrets", help="Store files that hold the sandbox's secrets.")
    ] = False,
    json: output.Json = False,
) -> None:
    """Save a sandbox's current files as an image, and print its name.

    Example: dsec snapshot ID ready:1 --exclude /tmp --exclude '/**/__pycache__'
    """
    with reporting_leaks(), dsec.Client() as client:
        image = options.sandbox(client, id).snapshot(
            name, exclude=exclude or (), scrub=scrub, trusted=trusted, allow_secrets=allow_secrets
        )
    if json:
        output.print_json(image)
    else:
        print(image.name)


@with_create_options(
    "layers", "env", "job", "labels", "lifetime", "network", "networks", "volumes", "secrets"
)
def fork(
    id: options.SandboxId,
    count: Annotated[int, typer.Argument(help="How many forks to make.")] = 1,
    at: Annotated[
        int | None, typer.Option(metavar="STEP", help="Start from this step's savepoint.")
    ] = None,
    service: options.StepService = None,
    exclude: Exclude = None,
    memory: Annotated[
        bool | None,
        typer.Option(help="Keep its memory and processes. Default: if possible."),
    ] = None,
    trusted: Trusted = False,
    *,
    spec: CreateOptions,
    json: output.Json = False,
) -> None:
    """Copy a sandbox's files and settings, and a VM's memory, into new ones. Print their ids.

    ID may be a composition, which is copied whole.

    Example: dsec fork ID 16
    """
    with dsec.Client() as client:
        found = (options.sandbox_or_composition if at is None else options.past)(client, id)
        given: dict[str, Any] = {**spec} if memory is None else {"memory": memory, **spec}
        given |= {} if at is None else {"at": at}
        given |= options.of_service(found, service)
        forks = found.fork(count, exclude=exclude or (), trusted=trusted, **given)
        if json:
            output.print_json([each.info() for each in forks])
        else:
            print(*(each.id for each in forks), sep="\n")
