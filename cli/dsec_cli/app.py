"""Builds the tree of commands, with their help and their error handling."""

import copy
import functools
import inspect
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any, cast

import typer
from typer.core import TyperCommand, TyperGroup
from typer.main import get_command

from dsec_cli import output
from dsec_cli.commands import (
    build,
    cluster,
    compose,
    dashboard,
    deployment,
    doctor,
    events,
    functions,
    gateway,
    grading,
    history,
    images,
    jobs,
    machines,
    main_process,
    networks,
    nodes,
    processes,
    projects,
    record,
    replay,
    report,
    sandboxes,
    savepoints,
    snapshots,
    sql,
    stats,
    status,
    tasks,
    transfers,
    up,
    volumes,
)
from dsec_events.model.errors import Error
from dsec_events.telemetry.failures import cause_of, describe

DSEC_FAILED = 125
"""The exit code for a failure of dsec itself, where a program's code is passed on, as in Docker."""
_BY_SIGNAL = 128
_SIGPIPE = 13
_LONGEST_SUMMARY = 200
_SECTIONS = _CLUSTER, _EXEC, _SANDBOXES, _FILES, _HISTORY, _PROJECTS, _DEPLOYMENT = (
    "Cluster",
    "Running commands",
    "Sandboxes",
    "Files and images",
    "History",
    "Jobs and projects",
    "Deployment",
)


class _SectionedGroup(TyperGroup):
    """Lists commands in sections. Typer does that only in its rich help, which is slow to load."""

    def format_commands(self, ctx: object, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for section in (*_SECTIONS, None):
            rows = [
                (name.ljust(width), each.get_short_help_str(_LONGEST_SUMMARY))
                for name, each in self.commands.items()
                if (getattr(each, "rich_help_panel", None) or None) == section
            ]
            if rows:
                with formatter.section(section or "Commands"):
                    formatter.write_dl(rows)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Hint at `--` on an unknown option: in `dsec run busybox ls -l`, it is the program's."""
        lacks_separator = "--" not in args and any(each.name == "command" for each in self.params)
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Typer does not export its usage errors
            if lacks_separator and hasattr(error, "option_name") and hasattr(error, "message"):
                error.message += " (a program with options of its own goes after `--`)"
            raise


def _group(help: str) -> typer.Typer:
    return typer.Typer(
        cls=_SectionedGroup,
        help=help,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


def _add(
    group: typer.Typer, *commands: Callable[..., None], section: str | None = None, failure: int = 1
) -> None:
    for command in commands:
        # \b keeps a paragraph from being wrapped, so that the example can be copied.
        help = inspect.cleandoc(command.__doc__ or "").replace("\n\nExample", "\n\n\b\nExample")
        name = command.__name__.rstrip("_")
        group.command(name, cls=_Command, help=help, rich_help_panel=section)(
            _reporting(command, failure)
        )


def _reporting(command: Callable[..., None], failure: int) -> Callable[..., None]:
    """Report an error of the platform or the host in one line. A bug keeps its traceback."""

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


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"dsec {version('dsec')}")
        raise typer.Exit


app = _group(
    "Sandboxes for training and evaluating LLM agents.\n\n\b\n"
    "Example: dsec up --detach && dsec run busybox -- echo hello"
)


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


_add(app, up.up, cluster.down, status.status, cluster.url, doctor.doctor, section=_CLUSTER)
_add(app, processes.run, processes.exec_, processes.shell, section=_EXEC, failure=DSEC_FAILED)
_add(app, functions.call, section=_EXEC, failure=DSEC_FAILED)
_add(app, grading.grade, section=_EXEC)
_add(app, processes.logs, gateway.gateway, section=_EXEC)
_add(app, sandboxes.create, sandboxes.ls, sandboxes.stop, sandboxes.renew, section=_SANDBOXES)
_add(app, stats.stats, section=_SANDBOXES)
_add(app, sandboxes.pause, sandboxes.resume, snapshots.fork, transfers.forward, section=_SANDBOXES)
_add(app, machines.console, machines.screenshot, section=_SANDBOXES)
_add(app, transfers.cp, snapshots.snapshot, savepoints.diff, savepoints.rewind, section=_FILES)
_add(app, history.history, history.state, history.export, section=_HISTORY)
_add(app, record.note, record.reward, section=_HISTORY)
_add(app, replay.replay, section=_HISTORY, failure=DSEC_FAILED)
_add(app, events.events, sql.sql, report.report, dashboard.dashboard, section=_HISTORY)
_add(
    app,
    up.init,
    deployment.units,
    deployment.backup,
    deployment.restore,
    deployment.holds,
    section=_DEPLOYMENT,
)
_add(app, cluster.serve, section=_DEPLOYMENT)

image = _group("Import, build, list, inspect, tag and remove images.")
_add(image, images.import_, build.build, images.ls, images.inspect, images.tag, images.rm)
_add(image, images.gc, images.agent)
app.add_typer(image, name="image", rich_help_panel=_FILES)

main = _group("Start and stop the main process of a sandbox that has --manual-start.")
_add(main, main_process.start, main_process.stop)
app.add_typer(main, name="main", rich_help_panel=_SANDBOXES)

composition = _group("Check, start, list and stop the services of Compose files.")
_add(composition, compose.config, compose.up, compose.ls, compose.down)
app.add_typer(composition, name="compose", rich_help_panel=_SANDBOXES)

volume = _group("Create, list and remove volumes: folders that outlive sandboxes.")
_add(volume, volumes.create, volumes.ls, volumes.rm)
app.add_typer(volume, name="volume", rich_help_panel=_FILES)
network = _group("Manage private networks, on which sandboxes meet.")
_add(network, networks.create, networks.ls, networks.rm, networks.join, networks.leave)
app.add_typer(network, name="network", rich_help_panel=_FILES)

task = _group("Check a task's rewards before training on it.")
_add(task, tasks.check)
app.add_typer(task, name="task", rich_help_panel=_EXEC)

job = _group("Follow, pause, resume or stop all of a job's sandboxes, and manage its lease.")
_add(job, jobs.ls, jobs.follow, jobs.pause, jobs.resume, jobs.stop, jobs.renew, jobs.release)
app.add_typer(job, name="job", rich_help_panel=_PROJECTS)

node = _group("Add other hosts as nodes, drain them, and remove them.")
_add(node, nodes.add, nodes.join, nodes.ls, nodes.drain, nodes.undrain, nodes.rm)
app.add_typer(node, name="node", rich_help_panel=_DEPLOYMENT)

project = _group("Create subprojects, and manage their quotas and credentials.")
_add(project, projects.create, projects.ls, projects.quota, projects.rm)
credential = _group("Issue, list and revoke a project's credentials.")
_add(credential, projects.issue, projects.ls_, projects.revoke)
project.add_typer(credential, name="credential")
app.add_typer(project, name="project", rich_help_panel=_PROJECTS)


@functools.cache
def for_command(name: str) -> TyperGroup:
    """Build the parser, with only this command or group, if there is one of that name.

    Typer would otherwise build the options of every command before it runs one.
    """
    commands = [each for each in app.registered_commands if each.name == name]
    groups = [each for each in app.registered_groups if each.name == name]
    pruned = copy.copy(app)
    if commands or groups:
        pruned.registered_commands, pruned.registered_groups = commands, groups
    return cast(TyperGroup, get_command(pruned))
