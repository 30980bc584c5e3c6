"""The `task check` command."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import asdict

import dsec
from dsec_cli import output, taskfile
from dsec_cli.commands import grading, options
from dsec_cli.taskfile import TaskFile
from dsec_events.api import wire
from dsec_events.model.errors import InvalidRequest

_FOR_ALL_SERVICES = ("build_network", "network")


def check(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH | CMD",
            help="Task folders, or folders to search. With --image: the command, after `--`.",
        ),
    ],
    image: Annotated[str | None, typer.Option(help="Check a task that has no folder.")] = None,
    solution: Annotated[
        str | None, typer.Option(metavar="CMD", help="The shell command that solves the task.")
    ] = None,
    layers: options.Layers = None,
    test_layers: Annotated[
        list[str] | None,
        typer.Option("--test-layer", metavar="NAME", help="The hidden tests. Repeats."),
    ] = None,
    workdir: options.Workdir = None,
    paths: grading.Paths = None,
    tests: grading.Tests = None,
    report: grading.Report = None,
    reward_file: grading.RewardFile = None,
    timeout: options.Timeout = None,
    verbose: Annotated[bool, typer.Option("--all", help="Also show the correct trials.")] = False,
    json: output.Json = False,
) -> None:
    """Grade a no-op, the reference solution and common cheats. Exits with 1 if any is misgraded.

    Example: dsec task check ./tasks
    """
    given: dict[str, Any] = {
        "workdir": workdir,
        "paths": paths,
        "tests": tests,
        "report": report,
        "reward_file": reward_file,
        "timeout": timeout,
        "solution": solution,
        "layers": layers,
        "test_layers": test_layers,
    }
    given = {name: value for name, value in given.items() if value is not None}
    if image is None and given:
        raise InvalidRequest(
            f"a task's folder has its arguments in {taskfile.FILE}; or give --image"
        )
    if image is not None and solution is None:
        raise InvalidRequest("--image needs a --solution: the command that solves the task")
    files = [] if image else [file for path in command for file in taskfile.find(Path(path))]
    if not (image or files):
        raise InvalidRequest(f"there is no {taskfile.FILE} in {', '.join(command)} or below")

    with dsec.Client() as client:
        if image is None:
            results = _check_files(client, files)
        else:
            results = iter(
                [(image, _check(client, TaskFile(image=image, command=command, **given)))]
            )
        wrong = sum(not _show(name, result, verbose, json) for name, result in results)
    if len(files) > 1:
        output.say(f"{len(files) - wrong} of {len(files)} tasks are right")
    sys.exit(wrong > 0)


def _check_files(
    client: dsec.Client, files: list[Path]
) -> Iterator[tuple[str, dsec.TaskCheck | Exception]]:
    """Check each task. An error in one does not stop the others."""
    for file in files:
        try:
            yield str(file.parent), _check(client, taskfile.read(file), file.parent)
        except (dsec.Error, OSError) as error:
            yield str(file.parent), error


def _check(client: dsec.Client, task: TaskFile, folder: Path | None = None) -> dsec.TaskCheck:
    arguments = {name: value for name, value in asdict(task).items() if value is not None}
    with ExitStack() as imported:
        if folder is not None:
            if task.compose is not None:
                given = {n: arguments.pop(n) for n in _FOR_ALL_SERVICES if n in arguments}
                file = folder / arguments.pop("compose")
                arguments["image"] = client.prepare_compose(file, **given)
            for part, layers in ((taskfile.WORKSPACE, "layers"), (taskfile.HIDDEN, "test_layers")):
                if (folder / part).is_dir():
                    name = f"task-check/{wire.new_id()}"
                    client.import_image(folder / part, name, at=task.workdir)
                    imported.callback(client.remove_image, name)
                    arguments[layers] = [*arguments[layers], name]
            if (folder / taskfile.SOLUTION).is_dir():
                arguments["solution_files"] = folder / taskfile.SOLUTION
        return client.check_task(**arguments)


def _show(name: str, result: dsec.TaskCheck | Exception, verbose: bool, json: bool) -> bool:
    """Print a task's result, and say whether it is right."""
    if isinstance(result, Exception):
        if json:
            output.print_json({"task": name, "ok": False, "error": str(result), "trials": []})
        else:
            print(output.printable(f"{name}: could not be checked: {result}"), flush=True)
        return False
    if json:
        fields = ("name", "kind", "right", "reward", "reason", "sandbox")
        trials = [{field: getattr(each, field) for field in fields} for each in result.trials]
        output.print_json({"task": name, "ok": result.ok, "error": None, "trials": trials})
        return result.ok
    count = len(result.trials)
    summary = (
        f"all {count} trials are right" if result else f"{len(result.wrong)} of {count} are wrong"
    )
    print(output.printable(f"{name}: {summary}"))
    if shown := result.trials if verbose else result.wrong:
        rows = (
            (
                "",
                "right" if each.right else "WRONG",
                each.name,
                f"{each.reward:g}",
                each.sandbox,
                each.reason,
            )
            for each in shown
        )
        output.print_table(("", "VERDICT", "TRIAL", "REWARD", "SANDBOX", "REASON"), rows)
    sys.stdout.flush()
    return result.ok
