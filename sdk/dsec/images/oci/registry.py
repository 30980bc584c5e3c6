"""Talks to registries through skopeo, and so uses its logins, mirrors and trust policy."""

import asyncio
import base64
import ipaddress
import json
import os
import re
import shutil
import subprocess
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_exponential_jitter

from dsec.images.layers import Progress
from dsec_events.model.errors import InvalidRequest, NotFound, Unavailable

T = TypeVar("T")
Login = tuple[str, str]
"""A user name and a password."""

PREFIX = "docker://"
MAX_PULL_SECONDS = 3600.0
MAX_PULL_ATTEMPTS = 5
"""The attempts are about 1, 2, 4 and 8 s apart."""
MAX_REFERENCE_LENGTH = 512

_PROGRESS_SECONDS = 0.5
_WORD = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    r"(?!-)(?:(?P<host>localhost|[a-zA-Z0-9-]+(?:\.[a-zA-Z0-9-]+)+|[a-zA-Z0-9-]+(?=:))(?::[0-9]+)?/)?"
    rf"{_WORD}(?:/{_WORD})*(?P<tag>:\w[\w.-]{{0,127}})?(?P<digest>@sha256:[0-9a-f]{{64}})?",
    re.ASCII,
)
_ABSENT = re.compile(
    "manifest unknown|name unknown|not found|denied|unauthorized|authentication required"
    "|StatusCode: 404",
    re.IGNORECASE,
)
_TRANSIENT = re.compile(
    r"(?:status|code|registry|StatusCode):? (?:408|429|5\d\d)\b|too ?many ?requests"
    r"|service unavailable|connection reset|broken pipe|\bEOF\b|timeout|timed out|stream error",
    re.IGNORECASE,
)
_TRY_AGAIN = "registry_busy"


def is_reference(text: str) -> bool:
    return _parse(text) is not None


def names_registry(text: str) -> bool:
    return bool((parts := _parse(text)) and parts["host"])


def login_options(reference: str, login: Login | None, private_folder: Path) -> list[str]:
    """Return skopeo's options for a login. It goes in a file, as anyone may read a command line."""
    if login is None:
        return []
    if not isinstance(login, tuple | list) or [type(each) for each in login] != [str, str]:
        raise InvalidRequest("`login` takes a user name and a password")
    host = reference.partition("/")[0] if names_registry(reference) else "docker.io"
    entry = {"auth": base64.b64encode(":".join(login).encode()).decode()}
    (file := private_folder / "auth.json").write_text(json.dumps({"auths": {host: entry}}))
    return [f"--authfile={file}"]


async def with_retries(reference: str, pull: Callable[[], Awaitable[T]]) -> T:
    """Pull again if the registry is overloaded or breaks off.

    skopeo itself does that for only some failures.
    """
    retrying = AsyncRetrying(
        retry=retry_if_exception(lambda error: getattr(error, "reason", None) == _TRY_AGAIN),
        stop=stop_after_attempt(MAX_PULL_ATTEMPTS),
        wait=wait_exponential_jitter(),
        reraise=True,
    )
    try:
        async with asyncio.timeout(MAX_PULL_SECONDS):
            return await retrying(pull)
    except TimeoutError:
        raise Unavailable(f"pulling {reference} took over {MAX_PULL_SECONDS:g} s") from None


async def inspect(reference: str, architecture: str, *options: str) -> bytes:
    """Return what `skopeo inspect` prints. It downloads no layer."""
    return await _run(
        reference, _command(reference, architecture, "inspect", *options), lambda: None
    )


async def copy(
    reference: str,
    architecture: str,
    transport: str,
    folder: Path,
    progress: Progress,
    *options: str,
) -> None:
    command = _command(reference, architecture, "copy", "--quiet", *options)
    command.append(f"{transport}:{folder}")
    await _run(reference, command, lambda: progress(f"pulled {_size(folder) / 2**20:,.0f} MiB"))


async def _run(reference: str, command: list[str], report: Callable[[], None]) -> bytes:
    process = await asyncio.create_subprocess_exec(
        *command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    ended = asyncio.create_task(process.communicate())
    try:
        while not (await asyncio.wait([ended], timeout=_PROGRESS_SECONDS))[0]:
            report()
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
        stdout, stderr = await ended
    if process.returncode != 0:
        raise _failure(reference, stderr.decode(errors="replace"))
    return stdout


def _parse(text: str) -> re.Match[str] | None:
    is_digest = text.startswith("sha256:")
    return None if is_digest or len(text) > MAX_REFERENCE_LENGTH else _REFERENCE.fullmatch(text)


def _command(reference: str, architecture: str, verb: str, *options: str) -> list[str]:
    if (parts := _parse(reference)) is None:
        raise InvalidRequest(f"{reference[:200]!r} is not of the form [REGISTRY/]NAME[:TAG]")
    if (skopeo := shutil.which("skopeo")) is None:
        raise Unavailable(
            f"pulling {reference} needs skopeo on this machine. Install it (`apt-get install "
            f"skopeo`), or {_import_by_file_advice(reference)}"
        )
    command = [skopeo, "--override-os=linux", f"--override-arch={architecture}"]
    if settings := os.environ.get("CONTAINERS_REGISTRIES_CONF"):  # older skopeos overlook it
        command.append(f"--registries-conf={settings}")
    command += [verb, *options]
    if _is_loopback(parts["host"] or ""):  # as under Docker, it may speak plain HTTP
        command.append("--src-tls-verify=false" if verb == "copy" else "--tls-verify=false")
    if parts["tag"] and parts["digest"]:  # skopeo takes one or the other
        reference = reference[: parts.start("tag")] + parts["digest"]
    return [*command, PREFIX + reference]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _size(folder: Path) -> int:
    size = 0
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):  # skopeo renames a blob when it is whole
            size += file.stat().st_size
    return size


def _failure(reference: str, stderr: str) -> NotFound | Unavailable:
    cause = stderr.strip().rpartition(" msg=")[2].strip('"').replace('\\"', '"')[-600:]
    if _TRANSIENT.search(cause.replace(reference, "")):
        return Unavailable(
            f"cannot pull {reference}: its registry is overloaded or does not answer. Try again "
            f"later, or {_import_by_file_advice(reference)} skopeo says: {cause}",
            reason=_TRY_AGAIN,
        )
    if _ABSENT.search(cause):
        return NotFound(
            f"the registry has no image {reference}, or wants a login first (`skopeo login "
            f"REGISTRY`). skopeo says: {cause}"
        )
    return Unavailable(
        f"cannot pull {reference}. If its registry cannot be reached from here, "
        f"{_import_by_file_advice(reference)} skopeo says: {cause}"
    )


def _import_by_file_advice(reference: str) -> str:
    return (
        f"run `docker save -o image.tar {reference}` elsewhere, and then "
        f"`dsec image import image.tar {reference}`."
    )
