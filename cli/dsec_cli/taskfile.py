"""Reads a task folder: `dsec-task.toml`, with its workspace, hidden tests and solution."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from dsec_events.model.errors import InvalidRequest
from dsec_events.model.spec import AbsolutePath

FILE = "dsec-task.toml"
WORKSPACE, HIDDEN, SOLUTION = "workspace", "hidden", "solution"
MAX_BYTES = 16 << 20

_Command = str | Annotated[list[str], Meta(min_length=1)]


class TaskFile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The arguments of `check_task`. One that is `None` has its default."""

    image: str | None = None
    compose: str | None = None
    """In place of `image`: a Compose file, from the task's folder."""
    build_network: str | list[str] | None = None
    service: str | None = None
    live: bool | None = None
    command: _Command
    solution: _Command
    workdir: AbsolutePath | None = None
    layers: list[str] = []
    test_layers: list[str] = []
    paths: list[str] | None = None
    sealed: list[str] | None = None
    tests: list[str] | None = None
    report: str | Literal[False] | None = None
    reward_file: str | None = None
    timeout: float | None = None
    cpu_timeout: float | None = None
    cwd: str | None = None
    env: dict[str, str] | None = None
    user: str | None = None
    hide: list[str] | None = None
    protect: list[str] | None = None
    network: str | list[str] | None = None
    backend: str | None = None
    cpus: float | None = None
    memory_mb: int | None = None
    disk_mb: int | None = None


def find(path: Path) -> Iterator[Path]:
    """Yield the task files at or below a path. A task's own subfolders are not searched."""
    if path.is_file():
        yield path
        return
    if not path.is_dir():
        raise InvalidRequest(f"there is no file or folder {path}")
    for folder, folders, files in os.walk(path):
        folders[:] = [] if FILE in files else sorted(each for each in folders if each[0] != ".")
        if FILE in files:
            yield Path(folder, FILE)


def read(file: Path) -> TaskFile:
    if file.stat().st_size > MAX_BYTES:
        raise InvalidRequest(f"{file} has over {MAX_BYTES >> 20} MiB")
    try:
        task = msgspec.toml.decode(file.read_text(encoding="utf-8-sig"), type=TaskFile)
    except UnicodeDecodeError:
        raise InvalidRequest(f"{file} is not UTF-8. Save it as UTF-8.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidRequest(f"{file}: {error}") from None
    if (task.image is None) == (task.compose is None):
        raise InvalidRequest(f"{file} needs either an `image` or a `compose` file")
    if task.build_network is not None and task.compose is None:
        raise InvalidRequest(f"{file} has a `build_network`, which is for a `compose` file")
    for name in (WORKSPACE, HIDDEN):
        if task.workdir is None and file.with_name(name).is_dir():
            raise InvalidRequest(f"{file} needs a `workdir`, where the folder `{name}` goes")
    return task
