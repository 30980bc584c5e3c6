"""Encodes and decodes the init's frames, with no I/O. The C side is `native/init/wire.h`."""

import math
import os
import signal
from collections.abc import Sequence
from enum import IntEnum
from struct import Struct

from dsec_nodes.guest.errors import BadProgram, InitViolation
from dsec_nodes.guest.process import (
    Chunk,
    Exit,
    Failure,
    File,
    Kind,
    Program,
    Progress,
    Stage,
    StdinState,
    Terminal,
    Times,
)
from dsec_nodes.guest.refusals import Refusal, name_refusal

VERSION = 1
MAX_FEED = 512 << 10
"""Bytes of stdin in one request."""
MAX_POLL = 1 << 20
"""Bytes of each stream in one reply."""
MAX_OUTPUT = 64 << 20
MAX_STRINGS = 2 << 20
"""Bytes of argv and environment together."""
MAX_PROCESSES = 1024
MAX_SUBJECT = 4000
MAX_REFUSALS = 32
MAX_MARKS = 2048
MAX_CGROUP_PATH = 24
MAX_WAIT_SECONDS = 60.0

HEADER = Struct("<IIB")  # size of the body, request id, operation or status
HELLO = Struct("<I")
HANDLE = Struct("<Q")
POLL = Struct("<QQQIIB")
FEED = Struct("<QQIB")
SIGNAL = Struct("<QB")
RESIZE = Struct("<QHH")
STDIN_STATE = Struct("<QB")
NAMES = Struct("<B?H4s4s")
REFUSAL = Struct("<iII")
EXPIRE = Struct("<QQ")
TIMES = Struct("<QQ")
TERMINAL = Struct("<???")
MARKS_QUERY = Struct("<QQQI")
MARK = Struct("<QQQ")
PID = Struct("<I")
_SPAWN = Struct("<QQQIIIBBHHIII")
_TIMED = Struct("<IB")
_FILES_SIZE = Struct("<I")
_FILE = Struct("<IIH")
_STATE = Struct("<BHQBHH")
_CHUNK = Struct("<QQIB")
PROGRESS_OVERHEAD = _STATE.size + STDIN_STATE.size + 2 * _CHUNK.size + MAX_SUBJECT

_MAX_SECONDS = 1e9
_EXEC, _SCRIPT, _APPLET, _SHELL_COMMAND, _EXEC_PASSED = range(5)
_OPEN_STDIN, _TTY, _LOSSLESS, _MAKE_CWD, _MERGE_OUTPUT, _MAIN = 1, 2, 4, 8, 16, 128
_TIMEOUT_KILLS = {"tree": 0, "group": 32, "nothing": 64}
_ENDED, _TIMED_OUT, _KILLED, _OOM_KILLED, _REFUSALS = 1, 2, 4, 8, 16
# Linux takes 128 KiB in one argument, and a character is at most four bytes.
_ARGUMENT_BYTES = 128 << 10
_PART_CHARACTERS = _ARGUMENT_BYTES // 4 - 1


class Op(IntEnum):
    HELLO = 1
    SPAWN = 2
    POLL = 3
    FEED = 4
    SIGNAL = 5
    KILL = 6
    RESIZE = 7
    RELEASE = 8
    LIST = 9
    SWEEP = 10
    REFUSALS = 11
    SPAWN_TIMED = 12
    EXPIRE = 13
    TERMINAL = 14
    CGROUP = 15
    SPAWN_WITH_FILES = 16
    MARKS = 17
    PID = 18
    NAMES = 19


class Status(IntEnum):
    OK = 0
    UNKNOWN_HANDLE = 1
    FULL = 2
    INVALID = 3
    SHELL_BUSY = 4
    NO_SHELL = 5


def encode_text(text: str) -> bytes:
    try:
        encoded = text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError as error:
        raise BadProgram(f"{text[:80]!r} is not valid Unicode: {error.reason}") from None
    if b"\0" in encoded:
        raise BadProgram(f"{text[:80]!r} holds a NUL, which no argument, path or variable can")
    return encoded


def decode_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def wait_ms(seconds: float) -> int:
    return math.ceil(min(max(seconds, 0), MAX_WAIT_SECONDS) * 1000)


def spawn_op(program: Program) -> Op:
    if program.files:
        return Op.SPAWN_WITH_FILES
    return Op.SPAWN if program.backstop is None else Op.SPAWN_TIMED


def encode_spawn(handle: int, program: Program, stdin: bytes, limit: int, wait: float) -> bytes:
    """The body of the request that `spawn_op` names."""
    _check(program, stdin)
    kind, argv = _arguments(program)
    env = [f"{name}={value}" for name, value in program.env.items()]
    strings = b"\0".join(map(encode_text, (program.user, program.cwd, *argv, *env, "")))
    if len(strings) > MAX_STRINGS:
        raise BadProgram(
            f"the command and its environment take {len(strings)} bytes, over the limit of "
            f"{MAX_STRINGS}; pass large data in a file or on stdin"
        )
    flags = (
        _OPEN_STDIN * program.open_stdin
        | _TTY * (program.tty is not None)
        | _LOSSLESS * program.lossless
        | _MAKE_CWD * program.make_cwd
        | _MERGE_OUTPUT * program.merge_output
        | _MAIN * program.main
        | _TIMEOUT_KILLS[program.timeout_kills]
    )
    rows, columns = program.tty or (0, 0)
    timeout, timed = program.backstop, b""
    if spawn_op(program) is not Op.SPAWN:
        timed = _TIMED.pack(min(round(program.elapsed * 1000), 0xFFFFFFFF), program.count_cpu)
    if timeout is None and program.timeout is not None:
        timeout = max(program.timeout - program.elapsed, 0.001)
    timeout_ms = 0 if timeout is None else math.ceil(min(timeout, _MAX_SECONDS) * 1000)
    sizes = (program.max_output, limit, wait_ms(wait))
    counts = (len(argv), len(env), len(strings))
    head = _SPAWN.pack(
        handle, program.shell, timeout_ms, *sizes, kind, flags, rows, columns, *counts
    )
    return head + timed + _encode_files(program.files) + strings + stdin


def _encode_files(files: Sequence[File]) -> bytes:
    encoded = b""
    for file in files:
        path = encode_text(file.path) + b"\0"
        encoded += _FILE.pack(len(path), len(file.content), file.mode) + path + file.content
    return encoded and _FILES_SIZE.pack(len(encoded)) + encoded


def encode_expire(handle: int, limit: float) -> bytes:
    return EXPIRE.pack(handle, math.ceil(min(limit, _MAX_SECONDS) * 1e6))


def check_terminal_size(size: tuple[int, int]) -> None:
    if not all(0 <= side < 1 << 16 for side in size):
        raise BadProgram(f"a terminal has 0 to 65535 rows and columns, not {size}")


def _check(program: Program, stdin: bytes) -> None:
    least = int(program.lossless)
    if not least <= program.max_output <= MAX_OUTPUT:
        raise BadProgram(f"max_output is {least} to {MAX_OUTPUT} bytes, not {program.max_output}")
    if program.timeout is not None and not program.timeout > 0:
        raise BadProgram(f"a timeout is above zero, not {program.timeout}")
    if len(stdin) > MAX_FEED:
        raise BadProgram(f"a process starts with at most {MAX_FEED} bytes of stdin; feed the rest")
    if program.tty is not None:
        check_terminal_size(program.tty)
    for name in program.env:
        if not name or "=" in name:
            raise BadProgram(f"{name!r} cannot name an environment variable")


def _arguments(program: Program) -> tuple[int, Sequence[str]]:
    command = program.command
    if not isinstance(command, str):
        if not command:
            raise BadProgram("the command is an empty list; name a program")
        if program.executable is not None:
            return _EXEC_PASSED, command
        return (_APPLET if program.kind is Kind.APPLET else _EXEC), command
    if program.kind is Kind.SHELL_COMMAND:
        return _SHELL_COMMAND, [command]
    if len(encode_text(command)) < _ARGUMENT_BYTES:
        return _SCRIPT, ["-c", "--", command]
    # Too long for one argument: the shell joins the parts, and forgets them before the text runs.
    starts = range(0, len(command), _PART_CHARACTERS)
    parts = [command[start : start + _PART_CHARACTERS] for start in starts]
    joined = "".join(f"${{{number}}}" for number in range(1, len(parts) + 1))
    return _SCRIPT, ["-c", f'eval "set --; {joined}"', "sh", *parts]


def decode_hello(body: bytes) -> None:
    if body != HELLO.pack(VERSION):
        raise InitViolation(f"the init does not speak version {VERSION}: it said {body!r}")


def decode_handles(body: bytes) -> list[int]:
    _require(len(body) % HANDLE.size == 0, "a list of handles of the wrong size")
    return [handle for (handle,) in HANDLE.iter_unpack(body)]


def decode_refusals(body: bytes) -> list[Refusal]:
    _require(len(body) % REFUSAL.size == 0, "a list of refusals of the wrong size")
    return [name_refusal(*entry) for entry in REFUSAL.iter_unpack(body)]


def decode_times(body: bytes) -> Times:
    _require(len(body) == TIMES.size, "times of the wrong size")
    elapsed_us, cpu_us = TIMES.unpack(body)
    return Times(min(elapsed_us / 1e6, _MAX_SECONDS), min(cpu_us / 1e6, _MAX_SECONDS))


def decode_terminal(body: bytes) -> Terminal:
    _require(len(body) == TERMINAL.size, "a terminal's state of the wrong size")
    return Terminal(*TERMINAL.unpack(body))


def decode_stdin_state(body: bytes) -> StdinState:
    _require(len(body) == STDIN_STATE.size, "a stdin state of the wrong size")
    offset, closed = STDIN_STATE.unpack(body)
    _require(closed <= 1 and offset < 1 << 63, "an impossible stdin state")
    return StdinState(offset, bool(closed))


def decode_progress(body: bytes, stdout_offset: int, stderr_offset: int, limit: int) -> Progress:
    """Read the answer to a poll at these offsets, trusting nothing in it."""
    _require(len(body) >= _STATE.size + STDIN_STATE.size, "a short process state")
    flags, status, duration_us, stage, errno, subject_size = _STATE.unpack_from(body)
    at = _STATE.size + STDIN_STATE.size
    stdin = decode_stdin_state(body[_STATE.size : at])
    stdout, at = _decode_chunk(body, at, stdout_offset, limit)
    stderr, at = _decode_chunk(body, at, stderr_offset, limit)
    _require(len(body) - at == subject_size <= MAX_SUBJECT, "a failure of the wrong size")
    if flags == 0:
        return Progress(stdout, stderr, stdin, None)
    _require(flags < 32 and flags & _ENDED, "unknown process flags")
    _require(stage <= Stage.APPLET, "an unknown stage of failure")
    number = os.WTERMSIG(status) or None
    _require(number is None or number < signal.NSIG, "an unknown signal")
    ending = Exit(
        exit_code=os.WEXITSTATUS(status) if number is None else 128 + number,
        signal=number,
        timed_out=bool(flags & _TIMED_OUT),
        killed=bool(flags & _KILLED),
        oom_killed=bool(flags & _OOM_KILLED),
        duration=duration_us / 1e6,
        failure=Failure(Stage(stage), errno, decode_text(body[at:])) if stage else None,
        refused=bool(flags & _REFUSALS),
    )
    return Progress(stdout, stderr, stdin, ending)


def _decode_chunk(body: bytes, at: int, asked: int, limit: int) -> tuple[Chunk, int]:
    start = at + _CHUNK.size
    _require(start <= len(body), "a short chunk header")
    offset, size, length, last = _CHUNK.unpack_from(body, at)
    _require(length <= limit and start + length <= len(body), "a chunk of the wrong size")
    _require(min(asked, size) <= offset <= size - length, "a chunk from the wrong place")
    _require(size < 1 << 63, "an impossible stream size")
    _require(last == 0 or (last == 1 and offset + length == size), "a false end of stream")
    _require(length or offset == size or not limit, "no output though it has some")
    return Chunk(offset, body[start : start + length], size, bool(last)), start + length


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise InitViolation(f"the init sent {otherwise}")
