"""Finds a nats-server that is new enough, and installs Debian's where the host has none.

Ours is kept in the Python environment, which is the same for a user, for sudo and for systemd.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dsec._transport.discovery import with_sudo
from dsec_events.files.private import sync
from dsec_events.model.errors import Unavailable
from dsec_layers.checks import has_apt
from dsec_layers.debian import unpack_package
from dsec_layers.pack import Progress

MIN_VERSION = (2, 10, 27)
"""Older versions let any account purge another's streams, and 2.9 cannot sync each append."""
SUITE = "trixie"
"""The first Debian release with such a version. Its build runs on Debian 12 too."""
OWN = Path(sysconfig.get_path("data"), "libexec/dsec/nats-server")
REMEDY = ". To get one, "

_NAME = "nats-server"
_VERSION_SECONDS = 30


class Binary(NamedTuple):
    path: str
    version: tuple[int, ...]
    """Empty if it does not run, or does not say."""

    def __str__(self) -> str:
        return f"{self.path} is {_dotted(self.version) or 'of no known version'}"


def find() -> Binary:
    """Return the host's nats-server if it is new enough, or else our own."""
    too_old = []
    for binary in _candidates():
        if binary.version >= MIN_VERSION:
            return binary
        too_old.append(str(binary))
    raise Unavailable(
        f"dsec needs {_NAME} {_dotted(MIN_VERSION)} or later, and "
        f"{', and '.join(too_old) or 'none is installed'}{REMEDY}{_how_to_get_one()}"
    )


def _how_to_get_one() -> str:
    if not has_apt():
        return "unpack a release from github.com/nats-io/nats-server into /usr/local/bin"
    return f"type {with_sudo('doctor', '--fix').removeprefix('sudo ' if os.geteuid() == 0 else '')}"


def provide(progress: Progress) -> None:
    """Install our own, unless `find` would succeed. The system's packages stay as they are."""
    if any(binary.version >= MIN_VERSION for binary in _candidates()):
        return
    progress(f"installing {_NAME} from Debian {SUITE} into {OWN.parent}")
    try:
        OWN.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=OWN.parent, prefix=".draft-") as scratch:
            draft = unpack_package(_NAME, SUITE, Path(scratch)) / "usr/sbin" / _NAME
            if (binary := _probe(str(draft))).version < MIN_VERSION:
                raise Unavailable(f"the package's {binary}")
            sync(draft)
            draft.replace(OWN)
    except (OSError, Unavailable) as error:
        raise Unavailable(
            f"cannot install {_NAME} into {OWN.parent}: {str(error).rstrip('.')}. Fix that, or "
            f"put an official release, {_dotted(MIN_VERSION)} or later, in /usr/local/bin."
        ) from error


def _candidates() -> Iterator[Binary]:
    folders = (None, "/usr/local/bin", "/usr/sbin", OWN.parent)  # None is PATH, which sudo replaces
    paths = dict.fromkeys(shutil.which(_NAME, path=folder) for folder in folders)
    return (_probe(os.path.abspath(path)) for path in paths if path)


def _probe(path: str) -> Binary:
    try:
        output = subprocess.check_output([path, "--version"], timeout=_VERSION_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return Binary(path, ())
    return Binary(path, tuple(map(int, re.findall(rb"\d+", output)[:3])))


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


if __name__ == "__main__":  # for ./run
    try:
        provide(lambda line: sys.stderr.writelines([f"run: {line}\n"]))
    except Unavailable as failure:
        sys.exit(f"run: {failure}")
