"""Keeps the API keys that a harness or a Compose file passes to a sandbox out of the log."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dsec_events.masking.keys import could_be_key, credentials_in, is_key, is_key_name, keys_of

MAX_FILE_BYTES = 1 << 20
"""A larger file is not searched for keys."""
MAX_FILE_KEYS = 16
"""How many keys one file may yield by their names, as a sandbox masks only so many."""

_PREFIX = "DSEC_MASKED_"
_SETTING = re.compile(
    r"""(?<![\w-])([\w-]{1,64})["']?[ \t]*[:=][ \t]*["']?(?:Bearer )?([\w.+/~=-]{8,8192})""",
    re.ASCII,
)
_SOURCE_SUFFIXES = (".py", ".js", ".mjs", ".ts", ".go", ".rs")


def add_variables(arguments: dict[str, Any], variables: Mapping[str, str]) -> None:
    """Add each variable to the `secrets` of `create`'s arguments if it is a key, else to `env`."""
    for name, value in variables.items():
        from_here = is_key_name(name) and os.environ.get(name) == value
        arguments["secrets" if from_here or is_key(name, value) else "env"][name] = value


def split_forwarded(names: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Look up these variables in this process.

    Return the ordinary ones, and the names of the keys.
    """
    found = {name: os.environ[name] for name in names if name in os.environ}
    masked = [name for name, value in found.items() if is_key_name(name) or could_be_key(value)]
    return {name: value for name, value in found.items() if name not in masked}, masked


def with_embedded_keys(
    command: str | Sequence[str],
    env: Mapping[str, str] | None,
    known: Mapping[str, str] = os.environ,
) -> dict[str, str]:
    """Return `env`, with a variable for each key among `known` that the command spells out.

    A node masks the keys in a command's variables, and cannot tell one in the midst of a text.
    """
    env = dict(env or {})
    text = "\0".join([*([command] if isinstance(command, str) else command), *env.values()])
    passed = {value for name, value in env.items() if is_key(name, value)}
    for name, value in known.items():
        if value in text and value not in passed and is_key(name, value):
            env[_PREFIX + name] = value
    return env


def without_keys(labels: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """Return the labels that hold none of the keys of `env`, as the log masks no label."""
    keys = {*keys_of(env).values()}
    keys |= {part for key in keys for _, part in credentials_in(key)}
    return {
        name: value
        for name, value in labels.items()
        if not any(key in name or key in value for key in keys)
    }


def in_upload(local: Path, *, by_name: bool) -> dict[str, str]:
    """Return a variable for each key in a file or folder that is about to be uploaded.

    Keys of this process are found anywhere. With `by_name`, so are settings that are named like
    keys, as in an `auth.json`, but not in source code or a folder, where those are seldom real.
    """
    found: dict[str, str] = {}
    if local.is_dir():
        if any(is_key(name, value) for name, value in os.environ.items()):
            for folder, _, names in os.walk(local):
                for name in names:
                    found |= with_embedded_keys(_text_of(Path(folder, name)), None)
        return found
    text = _text_of(local)
    settings = _SETTING.findall(text) if by_name and local.suffix not in _SOURCE_SUFFIXES else []
    named = {value: name for name, value in settings if is_key(name, value)}
    for number, (value, name) in enumerate([*named.items()][:MAX_FILE_KEYS], start=1):
        found[f"{_PREFIX}{number}_{name.replace('-', '_')}"] = value
    return with_embedded_keys(text, found)


def _text_of(file: Path) -> str:
    try:
        is_small = file.is_file() and file.stat().st_size <= MAX_FILE_BYTES
        return file.read_bytes().decode(errors="replace") if is_small else ""
    except OSError:  # which the upload reports
        return ""
