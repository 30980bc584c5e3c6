"""The `dsec` command."""

import sys

import typer

from dsec_cli import output
from dsec_cli.commands import cluster
from dsec_cli.failures import cause_of, describe
from dsec_events.errors import Error

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (cluster.up, cluster.down, cluster.status, cluster.url, cluster.serve):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="dsec")
    except Exception as error:
        if not isinstance(cause_of(error), Error | OSError):
            raise
        output.say(describe(error))
        sys.exit(1)
