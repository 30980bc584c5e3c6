"""The `diff` and `rewind` commands."""

import sys
from typing import Annotated

import typer

import dsec
from dsec.wording import place, printable
from dsec_cli import output
from dsec_cli.commands import options


def diff(
    id: options.SandboxId,
    step: Annotated[
        int | None, typer.Option(metavar="N", help="Only what this step changed.")
    ] = None,
    service: options.StepService = None,
    names: Annotated[bool, typer.Option("--names", help="List only the paths.")] = False,
    json: output.Json = False,
) -> None:
    """Show what a sandbox or a composition with savepoints has changed, even after its end.

    Example: dsec diff ID --step 3
    """
    with dsec.Client() as client:
        found = options.past(client, id)
        changes = found.diff(step, **options.of_service(found, service))
    if json:
        output.print_json(changes)
        return
    for change in changes:
        print(change.kind, printable(place(change.path, change.service, change.volume)))
        if change.diff and not names:
            lines = change.diff.split("\n")  # a terminal must not obey what the workload wrote
            safe = ("\t".join(map(printable, line.split("\t"))) for line in lines)
            print("\n".join(safe if sys.stdout.isatty() else lines), end="")


def rewind(
    id: options.SandboxId,
    step: Annotated[int, typer.Argument(help="The step to go back to. 0 is the start.")],
    service: options.StepService = None,
) -> None:
    """End a sandbox's processes, and put its files back as they were after a step.

    ID may be a composition, which goes back whole and starts its main processes again.

    Example: dsec rewind ID 3
    """
    with dsec.Client() as client:
        found = options.sandbox_or_composition(client, id)
        found.rewind(step, **options.of_service(found, service))
