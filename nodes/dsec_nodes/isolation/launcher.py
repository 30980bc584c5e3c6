"""The client of the launcher, the C process that runs plans."""

import os
import socket
import struct
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from dsec_events.model.errors import Unavailable
from dsec_nodes.isolation.plan import Plan

BINARIES = Path(__file__).resolve().parent.parent / "bin"
LAUNCHER = BINARIES / "dsec-launcher"
INIT = BINARIES / "dsec-init"
TIMEOUT_SECONDS = 60
_REPORT = struct.Struct("=ii")


class Launcher:
    """Starts the launcher, and restarts it if it has died. Blocks, and is thread-safe."""

    def __init__(self, preparation: Plan) -> None:
        self._preparation = preparation
        self._lock = threading.Lock()
        self._start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def run(self, plan: Plan, fds: Sequence[int], meanwhile: Callable[[], None]) -> None:
        """Run `plan` as PID 1 of new PID and mount namespaces. Returns once it has exec'd.

        The plan does not pass its `await_agent` until `meanwhile` has returned.
        """
        with self.submit(plan, fds) as reports:
            meanwhile()
            with suppress(BrokenPipeError):  # it has failed already, and its report says how
                reports.send(b"\0", socket.MSG_NOSIGNAL)
            _await_success(plan, reports)

    def submit(self, plan: Plan, fds: Sequence[int]) -> socket.socket:
        """Start `plan` as `run` does, and return the stream of its reports. See `check_report`."""
        encoded = plan.encode()
        with self._lock:
            if self._process.poll() is not None:
                self.close()
                self._start()
            return self._send(encoded, fds)

    def close(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(TIMEOUT_SECONDS)
        with theirs:
            self._process = subprocess.Popen(
                [LAUNCHER],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env={},
                start_new_session=True,
            )
        try:
            with self._send(self._preparation.encode(), ()) as reports:
                _await_success(self._preparation, reports)
        except BaseException:
            self.close()
            raise

    def _send(self, plan: bytes, fds: Sequence[int]) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._socket, [plan], [theirs.fileno(), *fds])
            except BaseException:
                ours.close()
                raise
        return ours


def _await_success(plan: Plan, reports: socket.socket) -> None:
    # Not `settimeout`: a blocking socket can wait for the end of the stream in one call.
    timeout = struct.pack("ll", TIMEOUT_SECONDS, 0)
    reports.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
    try:
        received = reports.recv(2 * _REPORT.size, socket.MSG_WAITALL)
    except ConnectionResetError:  # it ended before `await_agent`, with no report
        received = b""
    except BlockingIOError:
        raise TimeoutError(f"the launcher did not answer in {TIMEOUT_SECONDS} s") from None
    check_report(plan, received)


def check_report(plan: Plan, received: bytes) -> None:
    """Raise unless the last of the reports in `received` is one of success."""
    if not received:
        raise Unavailable("the launcher was killed while it was starting a container; try again")
    step, error = _REPORT.unpack(received[-_REPORT.size :])
    if error:
        call = plan.describe(step) if step >= 0 else "clone3"
        raise OSError(error, f"{os.strerror(error)} in {call}")
