"""`grade`."""

import sys
from typing import Annotated

import typer

import dsec
from dsec.grading import TIMEOUT_SECONDS
from dsec_cli import output
from dsec_cli.commands import options


def grade(
    id: options.SandboxId,
    command: options.Command,
    layers: options.Layers = None,
    paths: Annotated[
        list[str] | None,
        typer.Option("--path", metavar="PATH", help="Take only the changes there. Repeats."),
    ] = None,
    reward_file: Annotated[
        str | None, typer.Option(metavar="PATH", help="Holds the reward. Default: the exit code.")
    ] = None,
    timeout: options.Timeout = None,
    env: options.Env = None,
    user: options.User = None,
    workdir: options.Workdir = None,
    json: output.Json = False,
) -> None:
    """Run a grader on a sandbox's files, in a fresh sandbox. Record the reward and print it.

    Example: dsec grade ID --layer tests:1 --path /repo/src -- pytest /repo/tests
    """
    with dsec.Client() as client:
        graded = client.get(id).grade(
            command,
            layers=layers or (),
            paths=paths,
            reward_file=reward_file,
            timeout=TIMEOUT_SECONDS if timeout is None else timeout,
            env=options.pairs("--env", env),
            user=user,
            cwd=workdir,
        )
    if json:
        output.print_json(graded)
        return
    if graded.result is not None:
        sys.stderr.buffer.write(graded.result.stdout + graded.result.stderr)
    if graded.outcome != "scored":
        output.say(graded.refusal or "the grader gave no reward")
    print(graded.reward)
