"""The `compose` commands."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

import dsec
from dsec_cli import output
from dsec_cli.commands import options
from dsec_cli.commands.create_options import CreateOptions, with_create_options
from dsec_cli.commands.images import reporting_leaks

FILE_LABEL = "dsec.compose.file"
"""Marks what `up` started, so that `down` leaves alone the copies that a trainer runs."""

Files = Annotated[
    list[Path] | None,
    typer.Option(
        "--file", "-f", metavar="FILE", help="A Compose file. Repeats. Default: this folder's."
    ),
]
Profiles = Annotated[
    list[str] | None, typer.Option("--profile", metavar="NAME", help="Turn a profile on. Repeats.")
]
EnvFiles = Annotated[
    list[Path] | None,
    typer.Option("--env-file", metavar="FILE", help="Read this in place of .env. Repeats."),
]
ProjectDirectory = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Where paths start. Default: the first file's folder."),
]
AllowPaths = Annotated[
    list[Path] | None,
    typer.Option("--allow-path", metavar="PATH", help="Let mounts copy from here too. Repeats."),
]


def config(
    files: Files = None,
    profiles: Profiles = None,
    env_files: EnvFiles = None,
    project_directory: ProjectDirectory = None,
    allow_paths: AllowPaths = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Only check the files.")] = False,
    json: output.Json = False,
) -> None:
    """Print the resolved Compose file, or fail if dsec would not run it. Needs no cluster.

    Example: dsec compose config -f task/compose.yaml
    """
    from dsec.compose import checking, loading, printing  # slow to import

    project = loading.load(
        files or ".",
        profiles=profiles or (),
        env_files=env_files or (),
        project_directory=project_directory,
    )
    checking.check(project, allow_paths or ())
    for missing in checking.missing_dockerfiles(project):
        output.say(f"there is no {missing} yet, and `up` will need it")
    if not quiet:
        model = project.model
        text = f"{output.to_json(printing.as_values(model))}\n" if json else printing.as_yaml(model)
        sys.stdout.buffer.write(text.encode())  # such a file is UTF-8 in any locale


@with_create_options(
    *("cpus", "memory_mb", "disk_mb", "pids", "job", "labels", "network", "secrets", "lifetime"),
    *("qos", "retention", "idle_timeout", "start_timeout", "savepoints"),
)
def up(
    files: Files = None,
    profiles: Profiles = None,
    env_files: EnvFiles = None,
    project_directory: ProjectDirectory = None,
    allow_paths: AllowPaths = None,
    *,
    spec: CreateOptions,
    build_network: Annotated[
        list[str] | None,
        typer.Option(metavar="RULE", help="As --network, for builds. Default: the same rules."),
    ] = None,
    id: Annotated[
        str | None, typer.Option(help="With the same id and files, you get the same composition.")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="It always does.")] = False,
    json: output.Json = False,
) -> None:
    """Start a new copy of a Compose file's services, and print its id once all are ready.

    Example: dsec compose up -f task/compose.yaml --network open
    """
    spec["labels"] = spec.get("labels", {}) | {FILE_LABEL: _identity(files)}
    if build_network:
        spec["build_network"] = options.network(build_network)
    with reporting_leaks(), dsec.Client() as client:
        app = client.compose(
            files or ".",
            id=id,
            profiles=profiles or (),
            env_files=env_files or (),
            project_directory=project_directory,
            allow_paths=allow_paths or (),
            progress=output.say,
            **spec,
        )
        if json:
            output.print_json(app.info())
        else:
            for service in app:
                output.say(f"{service} is the sandbox {app[service].id}")
            print(app.id)


def ls(
    job: Annotated[str | None, typer.Option(help="Only this job's compositions.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only the ids.")] = False,
    json: output.Json = False,
) -> None:
    """List the compositions that have not ended.

    Example: dsec compose ls
    """
    with dsec.Client() as client:
        found = client.list_compositions(job=job)
    if json:
        output.print_json(found)
    elif quiet:
        for each in found:
            print(each.id)
    else:
        output.print_table(["ID", "STATE", "SERVICES", "JOB", "FILE"], map(_row, found))


def down(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]", show_default=False)] = None,
    files: Files = None,
) -> None:
    """Stop these compositions, or all that `up` started from a file, and delete their volumes.

    Given a file, it stops their forks too.

    Example: dsec compose down -f task/compose.yaml
    """
    if ids and files:
        raise dsec.InvalidRequest("give the compositions' ids or --file, and not both")
    with dsec.Client() as client:
        if not ids:
            file = _identity(files)
            ids = [each.id for each in client.list_compositions(labels={FILE_LABEL: file})]
            if not ids:
                output.say(f"nothing is up from {file}. `dsec compose ls` lists what is.")
        for app in [client.get_composition(id) for id in ids]:
            app.stop()
            print(app.id)


def _identity(files: list[Path] | None) -> str:
    """Return the path of the first file. The file is not read, so `down` works after any edit."""
    from dsec.compose.loading import find_files

    return output.printable(str(find_files(files or ".")[0].resolve()))


def _row(composition: dsec.CompositionInfo) -> tuple[object, ...]:
    members = list(composition.services.values())
    states = Counter(each.state for each in members)
    return (
        composition.id,
        ", ".join(f"{count} {state}" for state, count in states.items()),
        ", ".join(composition.services),
        members[0].job,
        members[0].labels.get(FILE_LABEL),
    )
