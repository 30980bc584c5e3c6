"""The host programs that building layers needs, and how to install what a host lacks."""

import os
import shutil

from dsec_events.model.errors import Unavailable

_PROGRAMS = {
    "busybox": "busybox-static",
    "bzip2": "bzip2",
    "env": "coreutils",
    "git": "git",
    "gzip": "gzip",
    "mount": "mount",
    "setpriv": "util-linux",
    "unshare": "util-linux",
    "xz": "xz-utils",
    "zstd": "zstd",
}
"""Each program, and the Debian package that has it."""
_WITH_APT = {
    "apt-cache": "apt",
    "apt-config": "apt",
    "apt-get": "apt",
    "dpkg-deb": "dpkg",
    "mmdebstrap": "mmdebstrap",
}
_WITHOUT_APT = {"chroot": "coreutils", "skopeo": "skopeo", "tar": "tar"}

_RENAMED = {
    "busybox-static": "busybox",
    "libseccomp2": "libseccomp",
    "mount": "util-linux",
    "xz-utils": "xz",
}
_INSTALLERS = {
    "apt install": {},
    "dnf install": _RENAMED | {"iproute2": "iproute", "libc6-dev": "glibc-static"},
    "pacman -S": _RENAMED | {"libc6-dev": "glibc"},
}
"""Each package manager's command, and its names for Debian's packages where they differ."""


def has_apt() -> bool:
    return _has_manager("apt")


def required_programs() -> dict[str, str]:
    return _PROGRAMS | (_WITH_APT if has_apt() else _WITHOUT_APT)


def how_to_install(*packages: str) -> str:
    """The command that installs what Debian has in these packages, on this host."""
    known = (each for each in _INSTALLERS.items() if _has_manager(each[0].split()[0]))
    command, names = next(known, ("install", _RENAMED))
    return " ".join([command, *dict.fromkeys(names.get(each, each) for each in packages)])


def find(program: str) -> str | None:
    return shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")


def require(program: str) -> str:
    """Return the program's path, or raise an error that says how to install it."""
    if path := find(program):
        return path
    package = (_PROGRAMS | _WITH_APT | _WITHOUT_APT).get(program, program)
    raise Unavailable(f"{program} is not installed: {how_to_install(package)}")


def _has_manager(name: str) -> bool:
    return os.path.exists(f"/usr/bin/{name}")
