"""The `replay` command."""

import sys
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

import dsec
from dsec_cli import completion, output
from dsec_cli.commands import options
from dsec_events.model.errors import InvalidRequest, Unavailable

if TYPE_CHECKING:
    from dsec_replay import Difference, JobReplay, Replay

DIVERGED = 1
"""The exit code for a difference, as with `diff`."""

_COLOURS = {"-": "red", "+": "green", "@": "cyan"}


def replay(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="ID|FILE",
            help="A sandbox, its export, or a composition.",
            show_default=False,
            autocompletion=completion.sandboxes,
        ),
    ] = None,
    to: Annotated[
        int | None,
        typer.Option(metavar="STEP", help="Stop at this step, and leave the sandbox running."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND",
            help="times, durations, addresses, temp or id; noise for all those; files; output to "
            "compare exit codes only. Repeats, or takes a list with commas.",
        ),
    ] = None,
    ignore_pattern: Annotated[
        list[str] | None,
        typer.Option(
            metavar="REGEX", help="Ignore what this matches in output and files. Repeats."
        ),
    ] = None,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", "-k", help="Continue past the first difference.")
    ] = False,
    swap: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Use another layer or image. Repeats."),
    ] = None,
    backend: Annotated[str | None, typer.Option(help="Use another backend.")] = None,
    secrets: options.Secrets = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Give it no network, whatever the original had.")
    ] = False,
    online: Annotated[
        bool, typer.Option("--online", help="Give the replay of a file its recorded network.")
    ] = False,
    real_time: Annotated[
        bool, typer.Option("--real-time", help="Keep every gap between steps, in full.")
    ] = False,
    overtime: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            help="A command counts as hung after this plus ten times its recorded time.",
        ),
    ] = 60,
    job: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Replay a whole job, and list flaky tasks.",
            autocompletion=completion.jobs,
        ),
    ] = None,
    times: Annotated[
        int | None, typer.Option(metavar="N", help="With --job: replays per sandbox. Default: 1.")
    ] = None,
    concurrency: Annotated[
        int | None, typer.Option(metavar="N", help="With --job: parallel replays. Default: 8.")
    ] = None,
    json: output.Json = False,
) -> None:
    """Replay a sandbox's steps in a fresh sandbox, and show the first result that differs.

    The exit code is 0 if none does, 1 if one does, and 125 if the replay could not be done.

    Example: dsec replay 3f9c1a7e5b2d8c40 --ignore noise --swap tools:1=tools:2
    """
    import dsec_replay
    from dsec_replay.rerun.single import Options

    counts = {"times": times, "concurrency": concurrency}
    given = {name: count for name, count in counts.items() if count is not None}
    if (source is None) == (job is None):
        raise InvalidRequest("give one of a sandbox's id, an export file and --job NAME")
    if job is None and given:
        raise InvalidRequest(f"--{next(iter(given))} goes with --job")
    if job is not None and to is not None:
        raise InvalidRequest("--to is for one sandbox, and cannot go with --job")
    if offline and online:
        raise InvalidRequest("give --offline or --online, and not both")
    settings = Options(
        ignore=[kind.strip() for kinds in ignore or () for kind in kinds.split(",")],
        ignore_patterns=ignore_pattern or (),
        keep_going=keep_going,
        swap=options.pairs("--swap", swap),
        backend=backend,
        secrets=options.secrets(secrets),
        real_time=real_time,
        overtime=overtime,
    )
    if offline or online:
        settings["offline"] = offline
    found: Replay | JobReplay
    with dsec.Client() as client, output.progress() as progress:
        if source is not None:
            found = dsec_replay.replay(client, source, to=to, progress=progress, **settings)
        elif job is not None:
            found = dsec_replay.replay_job(client, job, progress=progress, **given, **settings)
    if json:
        output.print_json(found)
    elif isinstance(found, dsec_replay.Replay):
        _print_replay(found)
    else:
        _print_job(found)
    sys.stdout.flush()
    if isinstance(found, dsec_replay.Replay):
        raise SystemExit(DIVERGED if found.differences else 0)
    if found.failed:
        raise Unavailable(f"{len(found.failed):,} of the job's sandboxes could not be replayed")
    raise SystemExit(DIVERGED if found.flaky or found.changed else 0)


def _print_replay(found: "Replay") -> None:
    for note in found.notes:
        output.say(note)
    for difference in found.differences:
        _print_difference(difference)
    count = len(found.differences)
    verdict = f"diverged at step {found.diverged_at}" if count else "no difference"
    verdict += f" of {found.differences[0].service}" if count and found.services else ""
    verdict += f", and in {count - 1:,} more" if count > 1 else ""
    done = f"replayed {found.steps:,} of the {found.recorded_steps:,} steps of {found.original}"
    print(output.printable(f"{verdict}: {done} in {found.sandbox_id}"))
    for service, part in (found.services or {"": found}).items():
        if part.unchecked:
            numbers = ", ".join(map(str, part.unchecked)) + (service and f" of {service}")
            print(f"not compared, for want of a result: step {numbers}")
    if found.kept:
        id = found.sandbox_id
        first = next(iter(found.services.values()), found).sandbox_id
        stop = "compose down" if found.services else "stop"
        print(f"it runs on: `dsec shell {first}`, `dsec fork {id}` or `dsec {stop} {id}`")


def _print_difference(difference: "Difference") -> None:
    title, *lines = str(difference).split("\n")
    typer.secho(title, bold=True)
    for line in lines:
        typer.secho(line, fg=_COLOURS.get(line[:1]))
    print()


def _print_job(found: "JobReplay") -> None:
    rows = []
    for task in found.tasks:
        diverged = [each.differences[0] for each in task.replays if each.differences]
        first = min(diverged, key=lambda each: each.step, default=None)
        if task.verdict not in ("same", "skipped"):
            labels = " ".join(
                f"{k}={v}" for k, v in task.labels.items() if not k.startswith("dsec.")
            )
            detail = task.problem.message if task.problem else first and first.action
            share = f"{len(diverged)} of {len(task.replays)}"
            rows.append(
                (task.id, task.verdict, share, first and first.step, labels or None, detail)
            )
    if rows:
        output.print_table(["SANDBOX", "VERDICT", "DIVERGED", "STEP", "LABELS", "DETAIL"], rows)
    verdicts = Counter(task.verdict for task in found.tasks)
    tally = ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.most_common())
    print(output.printable(f"job {found.job}: {tally}"))
