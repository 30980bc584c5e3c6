"""The `run`, `exec` and `shell` commands. Each exits with its program's exit code."""

import os
import sys
from typing import Annotated, Any

import typer

import dsec
from dsec_cli import output
from dsec_cli.attach import attach, relay, show
from dsec_cli.commands import options
from dsec_cli.commands.create_options import CreateOptions, with_create_options
from dsec_cli.commands.launching import launch, pull_if_missing
from dsec_events.api.node_calls import INTERACTIVE_SHELL, MAX_OUTPUT_BYTES


@with_create_options(without=("idle_timeout",))
def run(
    image: options.Image,
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CMD]", help="After `--`. Default: the image's ENTRYPOINT and CMD."
        ),
    ] = None,
    interactive: options.Interactive = False,
    timeout: options.Timeout = None,
    cpu_timeout: options.CpuTimeout = None,
    merge_output: options.MergeOutput = False,
    *,
    spec: CreateOptions,
) -> None:
    """Run one command in a new sandbox, and then stop the sandbox.

    Example: dsec run busybox -- sh -c 'echo $((6*7))'
    """
    if command:
        reject_trailing_options(command)
    elif "entrypoint" in spec:
        raise dsec.InvalidRequest(
            "give a command to run beside the ENTRYPOINT, or drop --entrypoint"
        )
    with dsec.Client() as client:
        command = command or _default_command(client, image)
        with launch(client, image, **spec) as sandbox:
            code = _execute(
                sandbox,
                command,
                interactive,
                timeout=timeout,
                cpu_timeout=cpu_timeout,
                merge_output=merge_output,
            )
    raise typer.Exit(code)


def exec_(
    id: options.SandboxId,
    command: options.Command,
    interactive: options.Interactive = False,
    timeout: options.Timeout = None,
    cpu_timeout: options.CpuTimeout = None,
    merge_output: options.MergeOutput = False,
    env: options.Env = None,
    user: options.User = None,
    workdir: options.Workdir = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Leave it running, and print its step's id.")
    ] = False,
    step_id: Annotated[
        str | None, typer.Option("--id", help="A command with this id runs only once.")
    ] = None,
) -> None:
    """Run a command in a sandbox.

    Example: dsec exec -i 3f9c1a7e5b2d8c40 -- git apply < fix.patch
    """
    reject_trailing_options(command)
    if detach and interactive:
        raise dsec.InvalidRequest("a detached command gets no input; drop --interactive")
    given: dict[str, Any] = {"timeout": timeout, "cpu_timeout": cpu_timeout, "user": user}
    given |= {"merge_output": merge_output, "env": options.pairs("--env", env), "cwd": workdir}
    given["id"] = step_id
    with dsec.Client() as client:
        if not detach:
            raise typer.Exit(_execute(options.sandbox(client, id), command, interactive, **given))
        print(options.sandbox(client, id).start(command, stdin=b"", **given).id)


def logs(
    id: options.SandboxId,
    step: Annotated[
        str | None,
        typer.Argument(
            metavar="[STEP]", help="The id that `exec --detach` printed. It is followed."
        ),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until it has exited for good.")
    ] = False,
) -> None:
    """Print the output of a sandbox's main process, even after the sandbox has ended.

    Example: dsec logs --follow 3f9c1a7e5b2d8c40
    """
    with dsec.Client() as client:
        sandbox, ends = options.sandbox(client, id), {"stdout": 0, "stderr": 0}
        for chunk in sandbox.process(step).output() if step else sandbox.logs(follow=follow):
            if (dropped := chunk.offset - ends[chunk.source]) > 0:
                output.say(f"{dropped:,} bytes of {chunk.source} were dropped here")
            ends[chunk.source] = chunk.offset + len(chunk.data)
            relay(chunk)


def shell(
    id: options.SandboxId,
    env: options.Env = None,
    user: options.User = None,
    workdir: options.Workdir = None,
) -> None:
    """Open an interactive bash, or else sh, in a sandbox. The history records what you type.

    Example: dsec shell 3f9c1a7e5b2d8c40
    """
    tty = os.isatty(0)
    terminal = {"TERM": os.environ["TERM"]} if tty and "TERM" in os.environ else {}
    with dsec.Client() as client:
        code = attach(
            options.sandbox(client, id),
            INTERACTIVE_SHELL,
            interactive=True,
            tty=tty,
            env=terminal | options.pairs("--env", env),
            user=user,
            cwd=workdir,
        )
    raise typer.Exit(code)


def _execute(sandbox: dsec.Sandbox, command: list[str], interactive: bool, **options: Any) -> int:
    if sandbox.info().backend != "function":
        return attach(sandbox, command, interactive=interactive, **options)
    stdin = sys.stdin.buffer.read() if interactive else None
    show(result := sandbox.run(command, stdin=stdin, max_output=MAX_OUTPUT_BYTES, **options))
    return result.exit_code


def _default_command(client: dsec.Client, image: str) -> list[str]:
    with output.progress() as report:
        pull_if_missing(client, image, report)
    try:
        info = client.inspect_image(image)
    except dsec.NotFound as error:
        if error.reason != "not_built":
            raise
    else:
        if command := [*info.entrypoint, *info.cmd]:
            return command
    raise dsec.InvalidRequest(f"{image} has no ENTRYPOINT or CMD. Give a command after `--`.")


def reject_trailing_options(command: list[str]) -> None:
    """Refuse options after the command. Without `--`, we would take the `-i` of `grep -i x`."""
    if sys.argv[-len(command) :] != command:
        raise dsec.InvalidRequest("put dsec's options first, and then `--` before the command")
