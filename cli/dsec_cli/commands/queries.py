"""`history` and `sql`."""

from typing import Annotated

import typer

import dsec
from dsec_cli import output
from dsec_cli.commands import options


def history(id: options.SandboxId, json: output.Json = False) -> None:
    """Show all that happened to a sandbox: its events, commands and file writes, in order.

    Example: dsec history 3f9c1a7e5b2d8c40
    """
    from dsec_replay.timeline import timeline

    with dsec.Client() as client:
        found = client.history(id)
    if json:
        output.print_json(found)
        return
    output.print_table(
        ["TIME", "ELAPSED", "STEP", "WHAT", "DETAIL"],
        [
            (
                output.moment(each.at),
                f"{each.elapsed:+.3f}",
                each.step or "",
                each.kind,
                each.detail,
            )
            for each in timeline(found)
        ],
    )


def sql(
    query: Annotated[str, typer.Argument(help="One SELECT, in DuckDB's SQL.")],
    json: output.Json = False,
) -> None:
    """Query the history: the views include events, sandboxes and commands.

    Example: dsec sql "select image, count(*) as n from sandboxes group by all"
    """
    with dsec.Client() as client:
        rows = client.sql(query)
    if json:
        output.print_json(rows)
    elif rows:
        output.print_table(list(rows[0]), [list(row.values()) for row in rows])
    else:
        output.say("no rows")
