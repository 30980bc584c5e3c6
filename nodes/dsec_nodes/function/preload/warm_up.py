"""Finds the part of a Python call that can be done ahead, and shared with like calls."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dsec_events.model.errors import InvalidRequest
from dsec_nodes.guest import Program

_WARM, _DUMP = (Path(__file__).with_name(name).read_text() for name in ("warm.py", "dump.py"))
# `-c` keeps its syntax tree, which each call would copy, so `compile` takes the definitions. Its
# first use also makes the classes of `ast`, which each call would otherwise make and free.
_DEFINITIONS, _GUARD, _MAIN = _WARM.rpartition("if __name__ ==")
_WARM = f"exec(compile({_DEFINITIONS!r}, '<string>', 'exec'))\n{_GUARD}{_MAIN}"
_INTERPRETER = re.compile(r"python[0-9.]*")
_FLAGS = re.compile(r"-[bBEIOPqsSu]+|-[WX].+")
_FLAGS_WITH_A_VALUE = ("-W", "-X")


def check_command(command: str | Sequence[str]) -> None:
    if isinstance(command, str) or not _INTERPRETER.fullmatch(posixpath.basename(command[0])):
        raise InvalidRequest(
            "with `preload`, the command is a list that starts with Python, such as "
            '["python3", "solve.py"]; give its input as `stdin`, as there is no shell'
        )


@dataclass(frozen=True, slots=True)
class WarmUp:
    """All that an interpreter can have seen by the time that it has imported the modules."""

    interpreter: tuple[str, ...]
    """With its flags."""
    modules: tuple[str, ...]
    first_path: str
    """Where imports look first: the script's folder, or the working directory."""
    env: tuple[tuple[str, str], ...]
    cwd: str
    user: str
    has_input: bool
    """Whether stdin is a pipe. Python notes at its start whether stdin can seek."""

    @classmethod
    def of(cls, program: Program, modules: Sequence[str], *, has_input: bool) -> Self | None:
        """`None` unless the program is a script, `-c` or `-m`, after flags that are known."""
        argv, at = program.command, 1
        while at < len(argv) and (argv[at] in _FLAGS_WITH_A_VALUE or _FLAGS.fullmatch(argv[at])):
            at += 2 if argv[at] in _FLAGS_WITH_A_VALUE else 1
        match argv[at:]:
            case ["-c", _, *_]:
                first_path = ""
            case ["-m", _, *_]:
                first_path, modules = program.cwd, ["runpy", *modules]
            case [script, *_] if not script.startswith("-"):
                first_path = posixpath.dirname(posixpath.join(program.cwd, script))
            case _:
                return None
        first_path, env = first_path and posixpath.normpath(first_path), tuple(program.env.items())
        interpreter = tuple(argv[:at])
        return cls(interpreter, (*modules,), first_path, env, program.cwd, program.user, has_input)

    def dump(self) -> Program:
        """The program that prints the checkpoint."""
        warm = [*self.interpreter, "-c", _WARM, str(len(self.interpreter)), self.first_path]
        return self._program([self.interpreter[0], "-I", "-S", "-c", _DUMP, *warm, *self.modules])

    def trial(self) -> Program:
        """A call that does nothing."""
        return self._program([*self.interpreter, "-c", ""])

    def _program(self, argv: list[str]) -> Program:
        return Program(argv, dict(self.env), self.cwd, make_cwd=True, user=self.user)
