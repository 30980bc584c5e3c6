"""A Debian root file system with Python, and single packages, on any host.

They come from the host's mirrors of Debian, or else from mmdebstrap's default. A host without apt
pulls Debian's image, and bootstraps the same root file system inside that.
"""

import json
import os
import platform
import re
import shutil
import subprocess
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from dsec_events.model.errors import Unavailable
from dsec_layers.checks import has_apt, how_to_install, require
from dsec_layers.pack import Progress
from dsec_layers.programs import output_of, running

SUITE = "bookworm"
"""The release for a host that is not Debian."""
BASE_IMAGE = f"docker://docker.io/library/debian:{SUITE}-slim"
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
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_EARLIER_SUITE = "bullseye"
_IN_BASE_IMAGE = """
cd "$TMPDIR" && tar -xf "$1" && shift
cp -L --remove-destination /etc/resolv.conf /etc/hosts etc
mount --rbind /dev dev && mount -t proc proc proc
export TMPDIR=/tmp DEBIAN_FRONTEND=noninteractive
echo "I: installing mmdebstrap..." >&2
chroot . apt-get -qq update >&2
chroot . apt-get -qq install --no-install-recommends mmdebstrap >&2
exec chroot . mmdebstrap "$@"
"""


def is_host() -> bool:
    """Whether the host is Debian, so that its apt has Debian's packages and keys."""
    return _host_codename() is not None


def host_suite() -> str:
    return _host_codename() or SUITE


def _host_codename() -> str | None:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return None
    return release.get("VERSION_CODENAME") if release.get("ID") == "debian" else None


def write_debian_tar(
    path: Path, suite: str, progress: Progress, recipe: Sequence[str] = RECIPE
) -> None:
    """Bootstrap `suite` into the tar file `path`, whose private folder also gets working files."""
    (work := path.with_name("work")).mkdir()
    if has_apt():
        bootstrap = _with_host_apt(suite, recipe, path.parent)
    else:
        progress(f"pulling {BASE_IMAGE}")
        base = _pull_base(path.with_name("base"))
        bootstrap = ["sh", "-ec", _IN_BASE_IMAGE, "sh", str(base), *recipe, suite, "-"]
    command = [*_ISOLATED, "sh", "-c", _IN_MEMORY, "sh", *bootstrap]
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
                f"mmdebstrap could not make Debian {suite}; check that this host reaches a mirror "
                "of Debian. It ended with:\n" + "\n".join(last_lines)
            )


def _with_host_apt(suite: str, recipe: Sequence[str], scratch: Path) -> list[str]:
    (settings := scratch / "apt.conf").write_text(_host_network_settings())
    command = [require("mmdebstrap"), *recipe, f"--aptopt={settings}"]
    command += ['--customize-hook=rm -f "$1/etc/apt/apt.conf.d/99mmdebstrap"']  # those settings
    if is_host():
        return [*command, suite, "-", *_host_sources(suite)]
    # Given no sources, it would name the host's keyring in them, which may be too old.
    sources = _host_sources(suite) or _sources(suite, _default_mirrors(scratch))
    # In a folder: apt warns of a single file, and an old mmdebstrap fails at any warning.
    (trusted := scratch / "trusted").mkdir()
    shutil.copy(_keyring(scratch), trusted)
    return [*command, f"--keyring={trusted}", suite, "-", *sources]


def _pull_base(folder: Path) -> Path:
    """Pull Debian's image, and return the tar file of its one layer."""
    output_of(["skopeo", "copy", BASE_IMAGE, f"dir:{folder}"], timeout=MAX_DOWNLOAD_SECONDS)
    digest: str = json.loads((folder / "manifest.json").read_bytes())["layers"][0]["digest"]
    return folder / digest.partition(":")[2]


def unpack_package(package: str, suite: str, scratch: Path) -> Path:
    """Download a package of any suite into an empty folder, and return the root of its files."""
    env = private_apt(suite, scratch)
    download = ["env", f"--chdir={scratch}", "apt-get", "-qq", "download", package]
    output_of(download, timeout=MAX_DOWNLOAD_SECONDS, env=env)
    tree = scratch / "package"
    output_of(["dpkg-deb", "--extract", str(next(scratch.glob("*.deb"))), str(tree)], timeout=300)
    return tree


def private_apt(suite: str, scratch: Path) -> dict[str, str]:
    """Fetch a suite's lists into an empty folder, and return an environment that uses them.

    apt checks them against Debian's keys. Of the host's settings it gets only those of the network.
    """
    if not has_apt():
        raise Unavailable("this host has no apt, to download Debian's packages with")
    mirrors, suites = _host_mirrors(), (suite, host_suite(), "stable", "oldstable")
    mirror = next(filter(None, map(mirrors.get, suites)), None) or _default_mirrors(scratch)[SUITE]
    keyring = _KEYRING if suite == _EARLIER_SUITE else _keyring(scratch)
    for folder in ("lists/partial", "none"):
        (scratch / folder).mkdir(parents=True)
    (scratch / "status").touch()
    (scratch / "sources.list").write_text(f"deb [signed-by={keyring}] {mirror} {suite} main\n")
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
    output_of(["apt-get", "-qq", "update"], timeout=MAX_DOWNLOAD_SECONDS, env=env)
    return env


def _keyring(scratch: Path) -> Path:
    """A keyring with the keys of `SUITE`, which also sign the release after it.

    Ubuntu 22.04's ends with the release before, whose own package has them.
    """
    if not _KEYRING.exists():
        raise Unavailable(f"Debian's keys are missing: {how_to_install('debian-archive-keyring')}")
    if is_host() or any(_KEYRING.parent.glob(f"debian-archive-{SUITE}-*")):
        return _KEYRING
    (scratch / "keys").mkdir()
    package = unpack_package("debian-archive-keyring", _EARLIER_SUITE, scratch / "keys")
    return package / "usr/share/keyrings" / _KEYRING.name


def _default_mirrors(scratch: Path) -> dict[str, str]:
    """Ask mmdebstrap, by ending it as soon as it has written its sources."""
    hook = '--setup-hook=cat "$1"/etc/apt/sources.list "$1"/etc/apt/sources.list.d/*; exit 1'
    mode = "--mode=root" if os.geteuid() == 0 else "--mode=chrootless"
    # It would read all of the host's keys, and an old one fails at any that is in ASCII.
    (no_keys := scratch / "no-keys").mkdir()
    command = ["mmdebstrap", mode, "--verbose", "--variant=custom", hook, f"--keyring={no_keys}"]
    with running([*command, SUITE, str(scratch / "sources")], timeout=60) as process:
        said = process.communicate()[0].decode(errors="replace")
    found = {suite: uri for uri, suite in re.findall(r"^deb (?:\[.*\] )?(\S+) (\S+)", said, re.M)}
    if SUITE not in found:
        raise Unavailable(f"mmdebstrap named no mirror of Debian, and said: {said[-1000:]}")
    return found


def _environment(**own: str) -> dict[str, str]:
    proxies = {name: os.environ[name] for name in _PROXY_VARIABLES if name in os.environ}
    return proxies | {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"} | own


def _host_network_settings() -> str:
    dump = output_of(["apt-config", "dump", "--no-empty", "Acquire"], timeout=30)
    return "".join(line for line in dump.splitlines(True) if _NETWORK_SETTING.match(line))


def _host_sources(suite: str) -> list[str]:
    """The host's apt sources for Debian itself. With none, mmdebstrap uses its default mirror."""
    return _sources(suite, _host_mirrors())


def _sources(suite: str, uris: dict[str, str]) -> list[str]:
    if suite not in uris:
        return []
    releases = (suite, f"{suite}-updates", f"{suite}-security")
    return [f"deb {uris[release]} {release} main" for release in releases if release in uris]


def _host_mirrors() -> dict[str, str]:
    """The URI from which the host takes each of Debian's suites."""
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI) $(RELEASE)"]
    query += ["Identifier: Packages", "Component: main"]
    # Only fetched lists tell Debian from others who use its suites' names, and there may be none.
    targets = output_of([*query, "Origin: Debian"], timeout=60)
    if not targets and is_host():
        targets = output_of([*query, "--no-release-info"], timeout=60)
    return {release: uri for uri, release in map(str.split, reversed(targets.splitlines()))}
