"""Remembers a gateway's port, socket and token, as a running trainer cannot be told new ones."""

import fcntl
import hashlib
import itertools
import os
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from dsec import Unavailable
from dsec_gateways.server import Token, listen


class _Saved(msgspec.Struct):
    port: int
    token: str


class Profile:
    """The private file of one running gateway, and the place for its socket."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.socket = path.with_suffix(".sock")
        self._file = file

    def listen(self, host: str, port: int) -> tuple[socket.socket, Token]:
        """Listen on `port`, or for 0 on the last run's, and return the token that goes with it.

        Whoever has taken that port may have been sent the token, so a new port has a new one.
        """
        try:
            saved = msgspec.json.decode(self._file.read(), type=_Saved)
            return listen(host, saved.port), Token(saved.token)
        except (msgspec.DecodeError, Unavailable):
            self._file.truncate(0)
        listener, token = listen(host, port), Token()
        self._file.write(msgspec.json.encode(_Saved(listener.getsockname()[1], token.text)))
        return listener, token


@contextmanager
def claimed(*settings: object) -> Iterator[Profile]:
    """Lock the first profile for these settings that no running gateway holds."""
    folder = _private_folder()
    key = hashlib.sha256(repr(settings).encode()).hexdigest()[:16]
    for number in itertools.count():
        with (path := folder / f"{key}-{number}.json").open("a+b", buffering=0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            file.seek(0)
            yield Profile(path, file)
            return


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"dsec-gateways-{os.geteuid()}")
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise Unavailable(f"{folder} is not a private folder of yours. Remove it, or set TMPDIR.")
    return folder
