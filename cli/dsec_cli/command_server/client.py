"""Hands this process's command to a command server, and stands in for it until it ends.

`socket`, `signal` and `contextlib` take as long to import as a command takes to run, so this uses
the C modules below them.
"""

import _socket
import marshal
import os
import sys

from dsec_cli.command_server.identity import identity, is_same_user

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal

COMMANDS = {
    *("run", "exec", "call", "grade", "logs", "cp", "compose", "snapshot", "fork"),
    *("create", "ls", "stop", "renew", "pause", "resume", "history", "state", "job", "volume"),
    *("note", "reward"),
}
"""Those that are only clients of a cluster: they start no server, and need no terminal."""
MAX_FILES = 64
"""A process with more open files runs its command itself."""
_ANSWER_SECONDS = 3.0
"""How long to wait for a server, which may still be importing."""


def delegate() -> None:
    """Have a server run the command, and exit as it does. Return if the command has to run here."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    if on_interrupt is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # an early Ctrl-C is quiet
    if _is_suitable():
        _try_server()
    signal.signal(signal.SIGINT, on_interrupt)


def _is_suitable() -> bool:
    return (
        os.environ.get("DSEC_COMMAND_SERVER") != "0"
        and "".join(sys.argv[1:2]) in COMMANDS
        and os.path.basename(sys.argv[0]) == "dsec"  # and not a program that calls `main`
        and sys.orig_argv[-len(sys.argv) :] == sys.argv
        and not os.environ.get("DSEC_URL", "").startswith("ws")  # a server's nats lacks aiohttp
        and "" not in os.environ  # a variable that a worker could not set
        and None not in (sys.stdin, sys.stdout, sys.stderr)
        and not _needs_job_control()
    )


def _needs_job_control() -> bool:
    """Whether the command may use a terminal in a way that only the terminal's own session can."""
    words = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
    for word in words:
        is_interactive = word == "--interactive" or (word[:1] == "-" != word[1:2] and "i" in word)
        may_read_stdin = is_interactive or word == "-" or "/dev/" in word or "/proc/" in word
        if "/dev/tty" in word or (may_read_stdin and os.isatty(0)):
            return True
    for terminal in filter(os.isatty, (1, 2)):
        import termios

        if termios.tcgetattr(terminal)[3] & termios.TOSTOP:
            return True
    return False


def _try_server() -> None:
    opened: list[int] = []
    connection = None
    try:
        files = _open_files()
        if not _can_hand_over(files) or not (name := identity()):
            return
        opened.append(cwd := os.open(".", os.O_PATH))
        opened.extend(pipe := os.pipe())  # its writing end closes when we die
        opened.append(folder := _private_folder())
        connection = _socket.socket(_socket.AF_UNIX)
        if not (worker := _find_worker(connection, f"/proc/self/fd/{folder}/{name}")):
            from dsec_cli.command_server.launch import launch

            launch(folder, name, files)
            return
    except OSError:
        return
    else:
        _stand_in(connection, worker, cwd, pipe[0], files)
    finally:
        if connection:
            connection.close()
        for descriptor in opened:
            os.close(descriptor)


def _open_files() -> list[int]:
    """Return all of our descriptors, because an argument such as /dev/fd/63 may name any."""
    listed = os.listdir("/proc/self/fd")  # with the listing's own, which is closed by now
    return [int(each) for each in listed if os.path.lexists(f"/proc/self/fd/{each}")]


def _can_hand_over(files: list[int]) -> bool:
    """A worker first moves what it receives above the highest of them, so it needs room there."""
    return len(files) <= MAX_FILES and max(files) + 2 * MAX_FILES < os.sysconf("SC_OPEN_MAX")


def _private_folder() -> int:
    """Open the folder of this user's sockets. Once it is open, nobody can swap it for another."""
    path = f"{os.environ.get('XDG_RUNTIME_DIR') or '/tmp'}/dsec-commands-{os.geteuid()}"
    if not os.path.lexists(path):
        os.mkdir(path, 0o700)
    found = os.fstat(folder := os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW))
    if found.st_uid != os.geteuid() or found.st_mode & 0o077:
        os.close(folder)
        raise PermissionError(path)
    return folder


def _find_worker(connection: _socket.socket, address: str) -> int | None:
    """Return the pid of a worker that waits for our command, or None if there is no server."""
    connection.settimeout(_ANSWER_SECONDS)
    try:
        connection.connect(address)
        if not is_same_user(connection):
            raise PermissionError(address)
        return int.from_bytes(connection.recv(4))
    except (FileNotFoundError, ConnectionError):
        return None


def _stand_in(
    connection: _socket.socket, worker: int, cwd: int, pipe: int, files: list[int]
) -> None:
    """Send the command, and exit as it does. It may then have run, so this never returns."""
    passed_on = _pass_signals_on(worker)
    streams = [(each.encoding, each.errors) for each in (sys.stdin, sys.stdout, sys.stderr)]
    request = marshal.dumps((sys.argv, dict(os.environb), streams, files))
    rights = b"".join(each.to_bytes(4, sys.byteorder) for each in (cwd, pipe, *files))
    connection.settimeout(None)
    try:
        size = len(request).to_bytes(4)
        connection.sendmsg([size], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
        connection.sendall(request)
        code = connection.recv(1)
    except ConnectionError:
        code = b""
    if code:
        os._exit(code[0])
    for number in passed_on:  # it came before the command had set its handlers
        _take_default_action(number)
    os.kill(os.getpid(), signal.SIGKILL)  # something killed the worker
    os._exit(128 + signal.SIGKILL)  # a namespace's first process cannot kill itself


def _pass_signals_on(worker: int) -> list[int]:
    """Return a list that grows by each signal that is passed on to end the command.

    Any other fatal signal kills us, and the kernel then kills the worker.
    """
    passed_on: list[int] = []

    def send(target: int, number: int) -> None:
        try:  # noqa: SIM105
            os.kill(target, number)
        except ProcessLookupError:
            pass

    def end(number: int, _: object) -> None:
        passed_on.append(number)
        send(worker, number)

    def suspend(number: int, _: object) -> None:
        send(-worker, signal.SIGSTOP)
        _take_default_action(number)  # returns once we are continued
        signal.signal(number, suspend)
        send(-worker, signal.SIGCONT)

    for handler, numbers in (
        (end, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)),
        (suspend, (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)),
    ):
        for number in numbers:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, handler)
    return passed_on


def _take_default_action(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
