"""`history`."""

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
