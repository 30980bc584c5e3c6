"""Turns the friendly forms of a main process's arguments into those that the log has."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec import UNSET

from dsec_events.model.errors import InvalidRequest
from dsec_events.model.main_process import FIELDS, signal_number
from dsec_events.model.spec import Healthcheck

HealthcheckArgument = str | Sequence[str] | Mapping[str, Any] | Healthcheck
Ulimit = int | Sequence[int] | Mapping[str, int]

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_AMOUNT = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})")
_MIN_SECONDS = 0.001
_TIMES = ("interval", "timeout", "start_period", "start_interval")


def seconds_of(name: str, text: str) -> float:
    """Read a duration as Go writes it."""
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _AMOUNT.findall(text))
    if (text != "0" and _AMOUNT.sub("", text)) or 0 < seconds < _MIN_SECONDS:
        raise InvalidRequest(f"{name} takes a time of 1ms or more, such as 1m30s, not {text!r}")
    return seconds


def signal_of(signal: str | int) -> int:
    """Read the name or the number of a signal on Linux."""
    try:
        return signal_number(signal)
    except ValueError as error:
        raise InvalidRequest(str(error)) from None


def normalized(arguments: dict[str, Any]) -> dict[str, Any]:
    """Give `create`'s arguments the forms that the log has. `None` leaves one out."""
    for name in arguments.keys() & {*FIELDS, "ulimits", "image_settings"}:
        value = arguments.pop(name)
        if not any(value is absent for absent in (None, False, UNSET)):
            arguments[name] = _NORMALIZERS[name](value) if name in _NORMALIZERS else value
    return arguments


def without_orphaned_settings(arguments: dict[str, Any], own: Collection[str]) -> dict[str, Any]:
    """Drop the settings that a fork would inherit for a main process that it goes without."""
    if arguments.get("command") or arguments.get("entrypoint"):
        return arguments
    return {name: value for name, value in arguments.items() if name in own or name not in FIELDS}


def _words(command: object) -> object:
    if isinstance(command, list | tuple):
        return [os.fspath(word) if isinstance(word, os.PathLike) else word for word in command]
    return command


def _healthcheck(given: object) -> object:
    if isinstance(given, Healthcheck):
        return given
    check = dict(given) if isinstance(given, Mapping) else {"test": given}
    if unknown := check.keys() - {*Healthcheck.__struct_fields__, "disable"}:
        known = ", ".join(Healthcheck.__struct_fields__)
        raise InvalidRequest(f"`healthcheck` has no key {unknown.pop()!r}; it has {known}, disable")
    test = ["NONE"] if check.pop("disable", False) else _words(check.get("test", ()))
    if isinstance(test, str):
        test = ["NONE"] if test == "NONE" else ["CMD-SHELL", test]
    elif isinstance(test, list) and test and test[0] not in ("NONE", "CMD", "CMD-SHELL"):
        test = ["CMD", *test]
    for name in _TIMES:
        if isinstance(text := check.get(name), str):
            check[name] = seconds_of(f"the health check's `{name}`", text)
    return {name: value for name, value in check.items() if value != 0} | {"test": test}


def _ulimits(given: object) -> object:
    def pair(limit: object) -> object:
        if isinstance(limit, Mapping) and limit.keys() == {"soft", "hard"}:
            return limit["soft"], limit["hard"]
        return (limit, limit) if isinstance(limit, int) else limit

    return {name: pair(each) for name, each in given.items()} if isinstance(given, dict) else given


_NORMALIZERS = {
    "command": _words,
    "entrypoint": _words,
    "healthcheck": _healthcheck,
    "stop_timeout": lambda it: seconds_of("`stop_timeout`", it) if isinstance(it, str) else it,
    "ulimits": _ulimits,
}
