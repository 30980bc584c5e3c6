"""Plans: lists of system calls that Python builds and the launcher runs. See `plan.h`."""

import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import starmap
from typing import TypeAlias

from dsec_events.model.errors import InvalidRequest
from dsec_nodes.host import linux

MAX_BYTES = 200 << 10
MAX_STEPS = 4096
_ITEM = struct.Struct("=IIq")
_CALL, _NUMBER, _BYTES, _RESULT, _PASSED, _VECTOR = range(6)
NEW_USER_NAMESPACE = "new_user_namespace"
_BUILTINS = {
    NEW_USER_NAMESPACE: -1,
    "in_child": -2,
    "repeat": -3,
    "remove_cgroup": -4,
    "save_text": -5,
    "expect_text": -6,
    "kill_on_order": -7,
}


@dataclass(frozen=True, slots=True, eq=False)
class StepResult:
    """What an earlier step returned."""

    step: int


_result = cache(StepResult)  # one for each step, so that they hash by identity, which is quicker


@dataclass(frozen=True, slots=True)
class PassedFd:
    """A descriptor that is sent with the plan. Number 0 is the launcher's own."""

    number: int


Argument: TypeAlias = "int | str | bytes | StepResult | PassedFd | tuple[Argument, ...]"
"""Text and bytes are passed by address, and so is a tuple, as an array of words."""


def _encode(argument: Argument) -> bytes:
    match argument:
        case int():
            return _ITEM.pack(_NUMBER, 0, argument)
        case str():
            if "\0" in argument:
                raise ValueError(f"{argument!r} would be cut short at its NUL")
            return _encode(os.fsencode(argument) + b"\0")
        case bytes():
            return _ITEM.pack(_BYTES, len(argument), 0) + argument + bytes(-len(argument) % 8)
        case StepResult():
            return _ITEM.pack(_RESULT, 0, argument.step)
        case PassedFd():
            return _ITEM.pack(_PASSED, 0, argument.number)
        case tuple():
            return _ITEM.pack(_VECTOR, len(argument), 0) + b"".join(map(_encode, argument))


@lru_cache(maxsize=2048)  # most steps are the same for every sandbox
def _encode_step(name: str, arguments: tuple[Argument, ...]) -> bytes:
    number = _BUILTINS.get(name) or linux.syscall_number(name)
    return _ITEM.pack(_CALL, len(arguments), number) + b"".join(map(_encode, arguments))


class Plan:
    """A list of system calls. Each method appends steps, and nothing runs until it is sent."""

    def __init__(self) -> None:
        self._steps: list[tuple[str, tuple[Argument, ...]]] = []
        self._per_run: dict[int, Callable[[], tuple[Argument, ...]]] = {}
        self._encoded: list[bytes] = []

    def encode(self) -> bytes:
        """Serialize the plan for one run. Encoding it again is cheap."""
        self._encoded += starmap(_encode_step, self._steps[len(self._encoded) :])
        for step, arguments in self._per_run.items():
            self._steps[step] = self._steps[step][0], arguments()
            self._encoded[step] = _encode_step.__wrapped__(*self._steps[step])
        encoded = b"".join(self._encoded)
        if len(encoded) > MAX_BYTES or len(self._steps) > MAX_STEPS:
            raise InvalidRequest(
                "a container cannot have this many layers and guarded paths together; "
                "use fewer layers, or fewer and shorter paths in `protect` and `hide`"
            )
        return encoded

    def describe(self, step: int) -> str:
        """One step as `strace` would show it, with descriptors traced to where they came from."""
        name, arguments = self._steps[step]
        shown = (self.describe(a.step) if isinstance(a, StepResult) else repr(a) for a in arguments)
        return f"{name}({', '.join(text[:160] for text in shown)})"

    def call(self, name: str, *arguments: Argument) -> None:
        self._steps.append((name, arguments))

    def call_per_run(self, name: str, arguments: Callable[[], tuple[Argument, ...]]) -> None:
        """Add a call whose arguments are computed again for each run of the plan."""
        self._per_run[len(self._steps)] = arguments
        self.call(name)

    def result(self, name: str, *arguments: Argument) -> StepResult:
        """Add a call whose result later steps can use as an argument."""
        self._steps.append((name, arguments))
        return _result(len(self._steps) - 1)

    @contextmanager
    def in_child(self, clone_flags: int) -> Iterator[StepResult]:
        """Have a child run the block's steps, of which the last may exec. Gives its pid."""
        pid = self.result("in_child")
        yield pid
        self._steps[pid.step] = "in_child", (clone_flags, len(self._steps) - 1 - pid.step)

    def open(self, path: str, flags: int, at: Argument = linux.AT_FDCWD) -> StepResult:
        return self.result("openat", at, path, flags | os.O_CLOEXEC, 0o644)

    def write(self, path: str, text: object, flags: int = 0, at: Argument = linux.AT_FDCWD) -> None:
        """Write to a file, which stays open until the plan ends."""
        data = str(text).encode()
        self.call("write", self.open(path, os.O_WRONLY | flags, at), data, len(data))

    def create(self, path: str, text: str) -> None:
        """Create a file, and close it."""
        file, data = self.open(path, os.O_WRONLY | os.O_CREAT), text.encode()
        self.call("write", file, data, len(data))
        self.call("close", file)

    def symlink(self, path: str, target: str) -> None:
        self.call("symlinkat", target, linux.AT_FDCWD, path)

    def mkdir(self, path: str, mode: int = 0o755) -> None:
        self.call("mkdirat", linux.AT_FDCWD, path, mode)

    def chown(self, path: str, owner: int) -> None:
        self.call("fchownat", linux.AT_FDCWD, path, owner, owner, 0)

    def mount(self, kind: str, target: str, flags: int, options: str, source: str = "") -> None:
        self.call("mount", source or kind, target, kind, flags, options)

    def bind(self, source: str, target: str, *, read_only: bool = False) -> None:
        self.call("mount", source, target, 0, linux.MS_BIND, 0)
        if read_only:
            attributes = (linux.MOUNT_ATTR_RDONLY, 0, 0, 0)
            self.call("mount_setattr", linux.AT_FDCWD, target, 0, attributes, 32)

    def set_fds(self, fds: Sequence[Argument]) -> None:
        """Renumber `fds` from 0, and have the next exec close all others."""
        for number, fd in enumerate(fds):
            self.call("dup3", fd, number, 0)
        self.call("close_range", len(fds), 0xFFFFFFFF, linux.CLOSE_RANGE_CLOEXEC)

    def await_agent(self) -> None:
        """Wait for `meanwhile` of `Launcher.run` to return, and fail if the agent is gone."""
        self.call("read", PassedFd(0), bytes(1), 1)
        self.call("write", PassedFd(0), b"", 0)

    def pivot(self, root: str) -> None:
        """Make `root` the root, and detach every mount outside it."""
        self.call("chdir", root)
        self.call("pivot_root", ".", ".")
        self.call("umount2", ".", linux.MNT_DETACH)
