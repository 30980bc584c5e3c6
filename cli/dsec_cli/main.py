"""The `dsec` command."""

import functools
import os
import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

import typer

from dsec_cli import output
from dsec_cli.commands import (
    build,
    cluster,
    dashboard,
    deployment,
    doctor,
    events,
    functions,
    grading,
    history,
    images,
    jobs,
    machines,
    nodes,
    processes,
    projects,
    replay,
    report,
    sandboxes,
    snapshots,
    sql,
    transfers,
    up,
)
from dsec_cli.failures import cause_of, describe
from dsec_events.errors import Error

OUR_FAULT = 125
"""How a command that passes on another's exit code says that dsec failed, as Docker does."""
_BY_SIGNAL = 128
_SIGPIPE = 13


def _group(help: str) -> typer.Typer:
    return typer.Typer(
        help=help,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


def _add(group: typer.Typer, *commands: Callable[..., None], failure: int = 1) -> None:
    for command in commands:
        group.command(command.__name__.rstrip("_"))(_reporting(command, failure))


def _reporting(command: Callable[..., None], failure: int) -> Callable[..., None]:
    """Turn what the platform or the host refuses into one line. A bug keeps its traceback."""

    @functools.wraps(command)
    def reported(**arguments: object) -> None:
        try:
            command(**arguments)
            sys.stdout.flush()
        except KeyboardInterrupt:
            sys.exit(_BY_SIGNAL + signal.SIGINT)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python fails again as it flushes
            sys.exit(_BY_SIGNAL + _SIGPIPE)
        except Exception as error:
            if not isinstance(cause_of(error), Error | OSError):
                raise
            output.say(describe(error))
            sys.exit(failure)

    return reported


app = _group("Sandboxes for training and evaluating LLM agents. Start with `dsec up --detach`.")
_add(app, up.up, up.init, deployment.units, deployment.backup, deployment.restore)
_add(app, cluster.down, cluster.status, cluster.url, cluster.serve, doctor.doctor)
_add(app, processes.run, processes.exec_, processes.shell, functions.call, failure=OUR_FAULT)
_add(app, sandboxes.create, sandboxes.ls, sandboxes.stop, sandboxes.renew)
_add(app, sandboxes.pause, sandboxes.resume, machines.console, machines.screenshot)
_add(app, snapshots.snapshot, snapshots.fork, grading.grade)
_add(app, transfers.cp, transfers.forward, events.events, sql.sql, report.report)
_add(app, history.history, history.state, history.export)
_add(app, replay.replay, failure=OUR_FAULT)
_add(app, dashboard.dashboard)

image = _group("Import, build, list, inspect and remove images.")
_add(image, images.import_, build.build, images.ls, images.inspect, images.rm, images.gc)
_add(image, images.agent)
app.add_typer(image, name="image")

job = _group("Pause, resume or stop all of a job's sandboxes, and keep its lease.")
_add(job, jobs.ls, jobs.pause, jobs.resume, jobs.stop, jobs.renew, jobs.release)
app.add_typer(job, name="job")

node = _group("Add other hosts as nodes, drain them, and remove them.")
_add(node, nodes.add, nodes.join, nodes.ls, nodes.drain, nodes.undrain, nodes.rm)
app.add_typer(node, name="node")

project = _group("Make subprojects, and hand them quotas and credentials.")
_add(project, projects.create, projects.ls, projects.quota, projects.rm)
credential = _group("Issue, list and revoke a project's credentials.")
_add(credential, projects.issue, projects.ls_, projects.revoke)
project.add_typer(credential, name="credential")
app.add_typer(project, name="project")


def _exit_in_order(number: int, _: FrameType | None) -> NoReturn:
    sys.exit(_BY_SIGNAL + number)


def _open_closed_streams() -> None:
    """Otherwise the next file that we open, a lock or a socket, would be taken for one of them."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))


def main() -> None:
    _open_closed_streams()
    # These unwind as Ctrl-C does, so that `run` stops its sandbox and `shell` resets the terminal.
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number is not None and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _exit_in_order)
    app(prog_name="dsec")
