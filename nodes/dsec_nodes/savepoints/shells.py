"""Reads a persistent shell's state, as a script that gives a new shell the same."""

import asyncio
import re
import shlex
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import suppress

from dsec_events.model.shell_states import MAX_SCRIPT_BYTES, NOT_KEPT
from dsec_nodes.guest import InitClient, InitError, Kind, Program

PATIENCE_SECONDS = 5.0

Start = Callable[[Coroutine[None, None, None]], asyncio.Task[None]]

# The directory, the variables, and then what can be run as it is printed. Only bash can print its
# functions. They come after `shopt`, as some parse only with `extglob`, and before the aliases,
# which would be expanded in them. The options come last: `set -e` would end the script.
_DUMP = r"""
\command printf '%s\0' "${PWD:-.}"
if \command test -n "${BASH_VERSION-}"; then
    \builtin declare -p; \builtin printf '\0'
    \builtin shopt -p; \builtin declare -f; \builtin alias -p
else
    \command set; \command export -p; \command printf '\0'
fi
\command printf 'umask '; \command umask; \command set +o
"""
_STATEMENT = re.compile(
    r"""(?:\$'(?:[^'\\]|\\.)*+'|'[^']*+'|"(?:[^"\\]|\\.)*+"|\\.|[^\n])++""", re.DOTALL
)
_VARIABLE = re.compile(r"(?:declare -\S+ |export )?(\w+)(?:=|$)")
_PLAIN = re.compile(r"[\w/:.,=+@%-]+", re.ASCII)
_OF_THE_SHELL = re.compile(
    r"BASH\w*|COMP_\w+|EPOCH\w+|HIST\w+|PS[0124]|S?RANDOM|SHELLOPTS|SHLVL|SECONDS|LINENO|PIPESTATUS"
    r"|DIRSTACK|FUNCNAME|GROUPS|E?UID|PPID|PWD|HOSTNAME|_"
)
_NOT_AN_OPTION = re.compile(
    r"^(shopt -. (login_shell|restricted_shell)"
    r"|set .o (interactive|monitor|stdin|history|emacs|vi))\n",
    re.MULTILINE,
)


class StateReader:
    """Asks one sandbox's shells for their state, one at a time, with a command under `handle`."""

    def __init__(self, init: InitClient, handle: int, start: Start) -> None:
        self._init, self._handle, self._start = init, handle, start
        self._releasing: asyncio.Task[None] | None = None

    async def read(self, shell: int, env: Mapping[str, str]) -> str:
        """Return the script, or `NOT_KEPT` if the state is too large or the shell does not give it.

        The script leaves out the variables that are as in `env`, so that a fork can have its own.
        Raises `NoShell` if the shell has ended, and `ShellBusy` while it runs a command.
        """
        dump = Program(
            _DUMP,
            timeout=PATIENCE_SECONDS,
            max_output=2 * MAX_SCRIPT_BYTES,
            kind=Kind.SHELL_COMMAND,
            shell=shell,
        )
        releasing, self._releasing = self._releasing, None
        await (releasing or self._release())  # an earlier agent, or a failed read, may have left it
        progress = await self._init.spawn(self._handle, dump, wait=2 * PATIENCE_SECONDS)
        if not progress.done:
            await self._release()
            return NOT_KEPT
        self._releasing = self._start(self._release())
        if progress.stdout.offset or progress.stdout.end >= dump.max_output:
            return NOT_KEPT
        return script_of(progress.stdout.data.decode(errors="replace"), env)

    async def _release(self) -> None:
        with suppress(InitError):  # the session notices a broken init by itself
            await self._init.release(self._handle)


def script_of(dump: str, env: Mapping[str, str]) -> str:
    if dump.count("\0") != 2:
        return NOT_KEPT
    directory, variables, rest = dump.split("\0")
    lines = [f"cd {shlex.quote(directory)}", *_own_variables(variables, env)]
    return "\n".join([*lines, _NOT_AN_OPTION.sub("", rest)])


def _own_variables(dump: str, env: Mapping[str, str]) -> Iterator[str]:
    unset = {name for name in env if name.isidentifier()}
    for statement in _STATEMENT.findall(dump):
        if found := _VARIABLE.match(statement):
            unset.discard(name := found[1])
            if not _OF_THE_SHELL.fullmatch(name) and not _assigns(statement, name, env.get(name)):
                yield statement
    yield from (f"unset {name}" for name in sorted(unset) if not _OF_THE_SHELL.fullmatch(name))


def _assigns(statement: str, name: str, value: str | None) -> bool:
    if value is not None:
        if _PLAIN.fullmatch(value):  # `shlex` is slow
            return statement.partition("=")[2] in (value, f"'{value}'", f'"{value}"')
        with suppress(ValueError):
            return shlex.split(statement)[-1] == f"{name}={value}"
    return False
