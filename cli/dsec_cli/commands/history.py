"""The `history`, `state` and `export` commands."""

import os
import re
import time
from contextlib import suppress
from typing import Annotated, Any

import msgspec
import typer

import dsec
from dsec_cli import completion, output, units
from dsec_events.model.errors import InvalidRequest, NotFound, Unauthorized

_BY_SHORT_ID = """
    SELECT id FROM sandboxes WHERE id = ? OR (length(id) = 64 AND starts_with(id, ?))
    ORDER BY length(id) LIMIT 1
"""


def history(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="ID",
            help="A sandbox, a composition, an export file, or a job.",
            autocompletion=completion.sandboxes,
        ),
    ] = None,
    job: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Summarize this job.", autocompletion=completion.jobs),
    ] = None,
    json: output.Json = False,
) -> None:
    """Show what happened to a sandbox, a composition or a job, where the time went, and why.

    Example: dsec history 3f9c1a7e5b2d8c40
    """
    from dsec_cli import histories
    from dsec_replay import Recording, job_history, load, load_composition
    from dsec_replay.changes import read_changes
    from dsec_replay.recording import is_file

    name = source if job is None else job
    if name is None or None not in (source, job):
        raise InvalidRequest("give one of a sandbox's ID, an export file and --job NAME")
    if job is None and is_file(name) and os.path.lexists(name):
        file = Recording.from_file(name)
        return _show(file.history, file.changes or [], None, json)
    with dsec.Client() as client:
        if job is None and not is_file(name):
            with suppress(NotFound):
                recording = load(client, _long_id(client, name))
                return _show(recording.history, read_changes(client, recording), time.time(), json)
            with suppress(NotFound, Unauthorized):
                members = {k: each.history for k, each in load_composition(client, name).items()}
                return _show_composition(name, members, json)
        try:
            found = job_history(client, name)
        except (NotFound, Unauthorized):  # a job's credential may not ask about jobs
            if job is not None:
                raise
            hint = f". For the file, write ./{name}" if os.path.lexists(name) else ""
            what = "file" if is_file(name) else "sandbox"
            raise NotFound(f"there is no {what} or job named {name}{hint}") from None
    return output.print_json(found) if json else histories.print_job(found)


def _long_id(client: dsec.Client, name: str) -> str:
    """Docker shows an id by its first 12 digits. A sandbox of that very id goes first."""
    if re.fullmatch("[0-9a-f]{12}", name):
        with suppress(Unauthorized):
            if rows := client.sql(_BY_SHORT_ID, [name, name]):
                return str(rows[0]["id"])
    return name


def _show(
    found: dsec.History, changes: list[dict[str, Any]], now: float | None, json: bool
) -> None:
    from dsec_cli import histories
    from dsec_replay import summary

    if json:
        more = {"summary": summary(found, now=now), "changes": changes}
        output.print_json(msgspec.structs.asdict(found) | more)
    else:
        histories.print_sandbox(found, summary(found, now=now), changes)


def _show_composition(id: str, members: dict[str, dsec.History], json: bool) -> None:
    from dsec_cli import histories
    from dsec_replay import summary

    summaries = {service: summary(each, now=time.time()) for service, each in members.items()}
    if json:
        services = {
            service: msgspec.structs.asdict(each) | {"summary": summaries[service]}
            for service, each in members.items()
        }
        output.print_json({"id": id, "services": services})
    else:
        histories.print_composition(id, members, summaries)


def state(
    id: Annotated[
        str | None,
        typer.Argument(
            metavar="ID",
            help="A sandbox. Default: the whole cluster.",
            autocompletion=completion.sandboxes,
        ),
    ] = None,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Show this node.")] = None,
    at: Annotated[
        str | None,
        typer.Option(
            metavar="TIME|POSITION",
            help="Such as '10m ago', 14:30, 2026-03-01T14:30Z, or the log position 812 or 812.3. "
            "Default: now.",
        ),
    ] = None,
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=0, help="How many sandboxes to list.")
    ] = 20,
    json: output.Json = False,
) -> None:
    """Show the state of a sandbox, a node or the cluster at a past moment.

    Example: dsec state --node local --at "10m ago"
    """
    import dsec_replay
    from dsec_cli import histories

    with dsec.Client() as client:
        found = dsec_replay.state(client, id, node=node, at=at, limit=limit)
    if json:
        output.print_json(found)
    else:
        histories.print_state(found)


def export(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[ID] FILE", show_default=False, autocompletion=completion.sandboxes
        ),
    ],
    job: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Write this job's trajectories to FILE.jsonl or FILE.parquet.",
            autocompletion=completion.jobs,
        ),
    ] = None,
    no_layers: Annotated[
        bool, typer.Option("--no-layers", help="Omit the layers, if the reader has the images.")
    ] = False,
    unfinished: Annotated[
        bool,
        typer.Option(
            "--unfinished", help="With --job, also write rollouts that still run or were lost."
        ),
    ] = False,
) -> None:
    """Export a sandbox's history for replay on any cluster, or a job's for training.

    Example: dsec export 3f9c1a7e5b2d8c40 rollout.dsec
    """
    import dsec_replay

    if len(arguments) != (2 if job is None else 1):
        raise InvalidRequest("write `dsec export ID FILE`, or `dsec export --job NAME FILE`")
    if unfinished and job is None:
        raise InvalidRequest("--unfinished goes with --job")
    path = arguments[-1]
    with dsec.Client() as client, output.progress() as progress:
        if job is None:
            dsec_replay.export(client, arguments[0], path, layers=not no_layers, progress=progress)
            what = f"the history of {arguments[0]}"
        else:
            count = dsec_replay.export_job(
                client, job, path, unfinished=unfinished, progress=progress
            )
            what = "1 trajectory" if count == 1 else f"{count:,} trajectories"
    output.say(f"{path} has {what} ({units.size(os.path.getsize(path))})")
