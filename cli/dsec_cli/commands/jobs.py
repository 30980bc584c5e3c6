"""The `job` commands, which act on all of a job's sandboxes at once."""

from collections.abc import Callable
from typing import Annotated

import typer

import dsec
from dsec_cli import completion, output

Name = Annotated[
    str, typer.Argument(metavar="JOB", show_default=False, autocompletion=completion.jobs)
]


def ls(json: output.Json = False) -> None:
    """List the jobs that have a sandbox or a lease.

    Example: dsec job ls
    """
    with dsec.Client() as client:
        found = client.list_jobs()
    if json:
        output.print_json(found)
    else:
        _print(found)


def pause(name: Name, json: output.Json = False) -> None:
    """Pause all of a job's sandboxes.

    Example: dsec job pause run-7
    """
    _change(name, dsec.Job.pause, json)


def resume(name: Name, json: output.Json = False) -> None:
    """Resume all of a job's sandboxes.

    Example: dsec job resume run-7
    """
    _change(name, dsec.Job.resume, json)


def stop(name: Name, json: output.Json = False) -> None:
    """Stop all of a job's sandboxes, and end its lease.

    Example: dsec job stop run-7
    """
    _change(name, dsec.Job.stop, json)


def renew(
    name: Name,
    seconds: Annotated[float, typer.Argument(metavar="SECONDS")],
    json: output.Json = False,
) -> None:
    """Take or renew a job's lease. The job pauses if the lease is not renewed in time.

    Example: dsec job renew run-7 600
    """
    _change(name, lambda job: job.renew(seconds), json)


def release(name: Name, json: output.Json = False) -> None:
    """Release a job's lease, and leave its sandboxes as they are.

    Example: dsec job release run-7
    """
    _change(name, dsec.Job.release, json)


def follow(
    name: Name,
    after: Annotated[
        str | None,
        typer.Option(
            metavar="POSITION",
            help="Continue after this position from --json, or `now`. Default: the beginning.",
        ),
    ] = None,
    wait: Annotated[bool, typer.Option(help="Wait for more, or exit once caught up.")] = True,
    json: Annotated[bool, typer.Option("--json", help="Print JSON lines.")] = False,
) -> None:
    """Print a job's events and steps as they happen, and miss none.

    Example: dsec job follow run-7 --after now
    """
    from dsec_replay.timelines import describe_event, describe_step

    with dsec.Client() as client:
        for update in client.job(name).follow(after, wait=wait):
            if json:
                output.print_json(update)
            elif event := update.event:
                _print_line(event.at, update.sandbox_id, event.kind, describe_event(event))
            elif step := update.step:
                kind = f"{step.step} {step.action.kind}"
                _print_line(step.started_at, update.sandbox_id, kind, describe_step(step))


def _print_line(at: float, id: str, kind: str, detail: str) -> None:
    line = f"{output.local_time(at)}  {id:<16}  {kind:<16}  {detail}"
    print(output.printable(line).rstrip(), flush=True)


def _change(name: str, change: Callable[[dsec.Job], dsec.JobInfo], json: bool) -> None:
    with dsec.Client() as client:
        job = client.job(name)
        if not job.info().sandboxes:  # the name may be a typo
            output.say(f"the job {name} has no sandboxes. `dsec job ls` lists those that have.")
        info = change(job)
    if json:
        output.print_json(info)
    else:
        _print([info])


def _print(jobs: list[dsec.JobInfo]) -> None:
    output.print_table(
        ["JOB", "SANDBOXES", "LEASE", "RENEWED"],
        [
            (
                job.name,
                ", ".join(f"{count} {state}" for state, count in job.sandboxes.items()) or None,
                job.lease_seconds and f"{job.lease_seconds:g} s",
                output.local_time(job.renewed_at),
            )
            for job in jobs
        ],
    )
