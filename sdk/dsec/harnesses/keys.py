"""Keeps the keys that a harness hands to a sandbox out of the log."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dsec_events.keys import could_be_key, is_key, is_key_name

_PREFIX = "DSEC_MASKED_"


def add_variables(arguments: dict[str, Any], variables: Mapping[str, str]) -> None:
    """Add each variable to the `secrets` of `create`'s arguments if it is a key, else to `env`."""
    for name, value in variables.items():
        from_here = is_key_name(name) and os.environ.get(name) == value
        arguments["secrets" if from_here or is_key(name, value) else "env"][name] = value


def split_forwarded(names: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """This process's variables of these names: the ordinary ones, and the names of the others."""
    found = {name: os.environ[name] for name in names if name in os.environ}
    masked = [name for name, value in found.items() if is_key_name(name) or could_be_key(value)]
    return {name: value for name, value in found.items() if name not in masked}, masked


def with_embedded_keys(
    command: str | Sequence[str], env: Mapping[str, str] | None
) -> dict[str, str]:
    """Return `env`, with a variable for each key of this process that the command spells out.

    A node masks the keys in a command's variables, and cannot tell one in the midst of a text.
    """
    env = dict(env or {})
    text = "\0".join([*([command] if isinstance(command, str) else command), *env.values()])
    passed = {value for name, value in env.items() if is_key(name, value)}
    for name, value in os.environ.items():
        if value in text and value not in passed and is_key(name, value):
            env[_PREFIX + name] = value
    return env
