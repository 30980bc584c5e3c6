"""The arguments of `grade`, and the checks that need no sandbox."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from dsec import creation, snapshots
from dsec.arguments import validated
from dsec.files import AnyPath, remote
from dsec.process import Command
from dsec.snapshots import listed
from dsec_events.api.grades import GradeRequest
from dsec_events.model.errors import InvalidRequest


class GradeOptions(creation.CommonOptions, total=False):
    """The keyword arguments of `grade`."""

    paths: snapshots.Paths | None
    sealed: snapshots.Paths | None
    tests: Iterable[str] | None
    report: AnyPath | Literal[False] | None
    reward_file: AnyPath | None
    fallback: float
    timeout: float
    cpu_timeout: float | None
    cwd: AnyPath | None
    max_bytes: int
    live: bool | None
    name: str
    at: int | None


def request_of(
    sandbox: str, command: Command, arguments: Mapping[str, Any], options: Mapping[str, Any]
) -> GradeRequest:
    """Turn the arguments of `sandbox.grade` into a validated request."""
    fields, options = dict(arguments), dict(options)
    if fields["timeout"] is None:
        raise InvalidRequest("a grader needs a `timeout`: the agent's code may never return")
    if isinstance(fields["fallback"], float) and not math.isfinite(fields["fallback"]):
        raise InvalidRequest(f"the `fallback` must be a finite number, not {fields['fallback']}")
    for name in ("paths", "sealed"):
        fields[name] = None if fields[name] is None else [*map(remote, listed(fields[name]))]
    for name in ("report", "reward_file", "cwd"):
        if isinstance(fields[name], str | os.PathLike):
            fields[name] = remote(fields[name])
    if isinstance(tests := fields["tests"], Iterable):
        fields["tests"] = [tests] if isinstance(tests, str) else [*tests]
    fields["command"] = remote(command) if isinstance(command, str) else [*map(remote, command)]
    fields |= {"id": sandbox, "call": options.pop("id", None), "layers": options.pop("layers", ())}
    fields["options"] = {k: dict(v) if isinstance(v, Mapping) else v for k, v in options.items()}
    return validated(fields, GradeRequest)


def check(request: GradeRequest) -> None:
    if not {"image", "count", "layers", "id"}.isdisjoint(request.options):
        raise InvalidRequest("a grader is one sandbox on the same image; `layers` adds to it")
    if not (request.command.strip() if isinstance(request.command, str) else request.command[0]):
        raise InvalidRequest("the grader's command is empty")
    if request.paths == ():
        raise InvalidRequest("with no `paths`, nothing would arrive; leave it out, or name some")
    if request.tests == ():
        raise InvalidRequest("with no `tests`, anything would pass; leave it out, or name some")
    if request.tests and request.report is False:
        raise InvalidRequest("`tests` needs a report, so `report` cannot be false")
    is_named = request.reward_file is not None or request.report
    if is_named and request.options.get("backend") == "function":
        raise InvalidRequest(
            "a `reward_file` or a `report` needs a grader with state, which no function has"
        )
