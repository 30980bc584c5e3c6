"""The `main start` and `main stop` commands, for a sandbox that has `--manual-start`."""

from typing import Annotated

import typer

import dsec
from dsec_cli.commands import options


def start(id: options.SandboxId) -> None:
    """Start a sandbox's main process, unless it is running.

    Example: dsec main start 3f9c1a7e5b2d8c40
    """
    with dsec.Client() as client:
        options.sandbox(client, id).start_main()


def stop(
    id: options.SandboxId,
    signal: Annotated[str | None, typer.Option(help="Default: its stop signal.")] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds until the kill. Default: its stop timeout.")
    ] = None,
) -> None:
    """Stop a sandbox's main process and all its commands, and keep its files.

    Example: dsec main stop 3f9c1a7e5b2d8c40 --timeout 2
    """
    with dsec.Client() as client:
        options.sandbox(client, id).stop_main(signal=signal, timeout=timeout)
