"""A Debian root file system with Python, and single packages, from the host's own mirrors."""

import os
import platform
import re
import subprocess
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from dsec_events.model.errors import Unavailable
from dsec_layers.checks import require
from dsec_layers.pack import Progress
from dsec_layers.programs import output_of, running

MAX_BOOTSTRAP_SECONDS = 900.0
MAX_DOWNLOAD_SECONDS = 600.0

_PACKAGES = (
    "python3",
    "python-is-python3",
    "python3-pip",
    "python3-venv",
    "python3-pytest",
    "git",
    "adduser",
    "procps",
    "ca-certificates",
)
_EXCLUDED_FOLDERS = ("doc", "man", "info", "locale", "lintian")
RECIPE = (
    "--mode=root",
    "--variant=apt",
    "--format=tar",
    f"--include={','.join(_PACKAGES)}",
    *(f"--dpkgopt=path-exclude=/usr/share/{folder}/*" for folder in _EXCLUDED_FOLDERS),
    # Packages' scripts expect the manual's folders, and their licences ask to be kept.
    "--dpkgopt=path-include=/usr/share/man/man[0-9]",
    "--dpkgopt=path-include=/usr/share/doc/*/copyright",
    # The essential packages are unpacked before dpkg is there to apply those rules.
    '--customize-hook=cd "$1/usr/share" && rm -rf info/* locale/* lintian/* man/*/*'
    " && find doc -mindepth 2 ! -type d ! -name copyright -delete",
    # As in Docker's image of Python, pip may install outside a virtual environment.
    '--customize-hook=rm -f "$1"/usr/lib/python3*/EXTERNALLY-MANAGED',
    # mmdebstrap copies these from the host.
    '--customize-hook=cd "$1/etc" && rm -f hostname resolv.conf',
    '--customize-hook=cd "$1/etc" && printf "127.0.0.1 localhost\\n::1 localhost\\n" >hosts',
    '--customize-hook=cd "$1/var" && rm -f cache/debconf/*-old lib/dpkg/*-old',
)
SCIENCE_RECIPE = (
    *RECIPE,
    "--include=python3-numpy,python3-scipy,python3-sympy,python3-pandas,python3-sortedcontainers",
)

# A PID namespace ends every descendant at once, and the mounts go with their namespace.
_ISOLATED = ("unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")
# dpkg syncs each file that it writes, which is free in memory.
_IN_MEMORY = 'mount -t tmpfs -o size=2g tmpfs "$TMPDIR" && exec "$@"'
_NETWORK_SETTING = re.compile(r"Acquire::(https?::|Check-|Force|Retries)", re.IGNORECASE)
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def host_suite() -> str:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        release = {}
    if release.get("ID") != "debian" or "VERSION_CODENAME" not in release:
        raise Unavailable(
            "the built-in image python is made from the host's Debian packages, and this host is "
            f"{release.get('PRETTY_NAME', 'not Debian')}; import a root file system instead, "
            "with `dsec image import rootfs.tar NAME`"
        )
    return release["VERSION_CODENAME"]


def write_debian_tar(
    path: Path, suite: str, progress: Progress, recipe: Sequence[str] = RECIPE
) -> None:
    """Bootstrap `suite` into the tar file `path`, whose private folder also gets working files."""
    settings, work = path.with_name("apt.conf"), path.with_name("work")
    settings.write_text(_host_network_settings())
    work.mkdir()
    command = [
        *(*_ISOLATED, "sh", "-c", _IN_MEMORY, "sh", require("mmdebstrap"), *recipe),
        f"--aptopt={settings}",
        '--customize-hook=rm -f "$1/etc/apt/apt.conf.d/99mmdebstrap"',  # those settings, if any
        *(suite, "-", *_host_sources(suite)),
    ]
    env = _environment(TMPDIR=str(work))
    last_lines: deque[str] = deque(maxlen=12)
    with (
        path.open("wb") as tar,
        running(
            command,
            name="mmdebstrap",
            timeout=MAX_BOOTSTRAP_SECONDS,
            stdout=tar,
            stderr=subprocess.PIPE,
            env=env,
        ) as process,
    ):
        assert process.stderr
        for raw in process.stderr:
            line = raw.decode(errors="replace").strip()
            last_lines.append(line)
            if line.startswith("I: ") and line.endswith("...") and str(work) not in line:
                progress(f"Debian {suite}: {line.removeprefix('I: ').removesuffix('...')}")
        if process.wait() != 0:
            raise Unavailable(
                f"mmdebstrap could not make Debian {suite}; check that `apt-get update` works "
                "on this host. It ended with:\n" + "\n".join(last_lines)
            )


def unpack_package(package: str, suite: str, scratch: Path) -> Path:
    """Download a package of any suite into an empty folder, and return the root of its files.

    apt checks it against Debian's keys. Of the host's settings it gets only those of the network,
    and it keeps its lists in `scratch`.
    """
    mirrors = _host_mirrors()
    codename = platform.freedesktop_os_release().get("VERSION_CODENAME", "")
    mirror = next(filter(None, map(mirrors.get, (suite, codename, "stable", "oldstable"))), None)
    if mirror is None:
        raise Unavailable("the host's apt sources name no mirror of Debian")
    for folder in ("lists/partial", "none"):
        (scratch / folder).mkdir(parents=True)
    (scratch / "status").touch()
    (scratch / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} {suite} main\n")
    own = {
        **{f"Dir::Etc::{each}parts": scratch / "none" for each in ("", "source", "preferences")},
        **{f"Dir::Etc::{each}": scratch / "status" for each in ("main", "preferences")},
        "Dir::Etc::sourcelist": scratch / "sources.list",
        "Dir::State::status": scratch / "status",
        "Dir::State": scratch,
        "Dir::Cache": scratch,
        "Acquire::Languages": "none",
        "APT::Sandbox::User": "root",  # its own user could not enter the folder
        "APT::Update::Error-Mode": "any",
    }
    settings = "".join(f'{key} "{value}";\n' for key, value in own.items())
    (scratch / "apt.conf").write_text(_host_network_settings() + settings)
    env = _environment(APT_CONFIG=str(scratch / "apt.conf"))
    for arguments in (["update"], ["download", package]):
        command = ["env", f"--chdir={scratch}", "apt-get", "-qq", *arguments]
        output_of(command, timeout=MAX_DOWNLOAD_SECONDS, env=env)
    tree = scratch / "package"
    output_of(["dpkg-deb", "--extract", str(next(scratch.glob("*.deb"))), str(tree)], timeout=300)
    return tree


def _environment(**own: str) -> dict[str, str]:
    proxies = {name: os.environ[name] for name in _PROXY_VARIABLES if name in os.environ}
    return proxies | {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"} | own


def _host_network_settings() -> str:
    dump = output_of(["apt-config", "dump", "--no-empty", "Acquire"], timeout=30)
    return "".join(line for line in dump.splitlines(True) if _NETWORK_SETTING.match(line))


def _host_sources(suite: str) -> list[str]:
    """The host's apt sources for Debian itself. With none, mmdebstrap uses its default mirror."""
    uris = _host_mirrors()
    if suite not in uris:
        return []
    releases = (suite, f"{suite}-updates", f"{suite}-security")
    return [f"deb {uris[release]} {release} main" for release in releases if release in uris]


def _host_mirrors() -> dict[str, str]:
    """The URI from which the host takes each of Debian's suites."""
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI) $(RELEASE)"]
    query += ["Identifier: Packages", "Component: main"]
    # Only fetched lists tell Debian from others who use its suites' names, and there may be none.
    targets = output_of([*query, "Origin: Debian"], timeout=60) or output_of(
        [*query, "--no-release-info"], timeout=60
    )
    return {release: uri for uri, release in map(str.split, reversed(targets.splitlines()))}
