"""The `grade` command."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

import dsec
from dsec_cli import output
from dsec_cli.commands import options
from dsec_cli.commands.create_options import CreateOptions, with_create_options
from dsec_events.api.grades import TIMEOUT_SECONDS
from dsec_events.model.steps import Dropped

MAX_SHOWN = 10
"""How many dropped paths are listed."""

Paths = Annotated[
    list[str] | None,
    typer.Option("--path", metavar="PATH", help="Grade only the changes under this path. Repeats."),
]
Tests = Annotated[
    list[str] | None,
    typer.Option("--test", metavar="ID", help="A test that must pass. Repeats. Default: all."),
]
Report = Annotated[
    str | None, typer.Option(metavar="PATH", help="Where the command writes its JUnit file.")
]
RewardFile = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="The reward's file. Default: 1 if the tests pass."),
]


@with_create_options("networks", "volumes", "secrets")
def grade(
    id: options.SandboxId,
    command: options.Command,
    service: Annotated[
        str | None, typer.Option(metavar="NAME", help="If ID is a composition: the one to grade.")
    ] = None,
    layers: options.Layers = None,
    paths: Paths = None,
    tests: Tests = None,
    report: Report = None,
    no_report: Annotated[bool, typer.Option("--no-report", help="Use only the exit code.")] = False,
    reward_file: RewardFile = None,
    live: Annotated[
        bool | None,
        typer.Option(help="Test a composition's own services, or copies. Default: as is needed."),
    ] = None,
    name: Annotated[str, typer.Option(help="The reward's name in SQL.")] = "grade",
    grade_id: Annotated[
        str | None, typer.Option("--id", help="Grading again with this id gives the same grade.")
    ] = None,
    at: Annotated[
        int | None,
        typer.Option(metavar="STEP", help="Grade this step's savepoint. 0 is the start."),
    ] = None,
    timeout: options.Timeout = None,
    cpu_timeout: options.CpuTimeout = None,
    env: options.Env = None,
    user: options.User = None,
    workdir: options.Workdir = None,
    *,
    spec: CreateOptions,
    json: output.Json = False,
) -> None:
    """Run tests on a sandbox's files in a fresh sandbox, then record and print the reward.

    Example: dsec grade ID --layer tests:1 -- pytest -q
    """
    with dsec.Client() as client:
        graded = _grade_of(client, id, service)(
            command,
            **spec,
            layers=layers or (),
            paths=paths,
            tests=tests,
            report=False if no_report else report,
            reward_file=reward_file,
            live=live,
            name=name,
            id=grade_id,
            at=at,
            timeout=TIMEOUT_SECONDS if timeout is None else timeout,
            cpu_timeout=cpu_timeout,
            env=options.pairs("--env", env),
            user=user,
            cwd=workdir,
        )
    if json:
        output.print_json(graded)
        return
    if graded.result is not None:
        sys.stderr.buffer.write(graded.result.stdout + graded.result.stderr)
    dropped = [(path, why) for path, why in graded.dropped.items() if why != Dropped.CACHE]
    for path, why in dropped[:MAX_SHOWN]:
        output.say(f"dropped {path}: {why}")
    if len(dropped) > MAX_SHOWN:
        output.say(f"dropped {len(dropped) - MAX_SHOWN} more; --json lists them")
    for path, words in graded.suspect.items():
        output.say(f"suspect {path}: {words}")
    output.say(graded.reason)
    print(graded.reward)


def _grade_of(client: dsec.Client, id: str, service: str | None) -> Callable[..., dsec.Grade]:
    """Return the `grade` method of the sandbox or the composition that has this id."""
    if service is not None:
        return partial(client.get_composition(id, from_history=True).grade, service=service)
    try:
        return options.sandbox_or_composition(client, id).grade
    except dsec.NotFound:
        return options.past(client, id).grade
