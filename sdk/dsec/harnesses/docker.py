"""What tasks that were written for Docker take for granted."""

import asyncio
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import anyio

import dsec

BUILD_NETWORK = "open"
KEEP_ALIVE = ("tail", "-f", "/dev/null")
"""The command with which a harness keeps a container up. A sandbox needs none."""

_KILL_SECONDS = 5.0


def image_name(harness: str, title: str, tag: str) -> str:
    """A valid name for a build, whatever its task is called."""
    return f"{harness}/{re.sub(r'[^A-Za-z0-9._-]+', '-', title)[:128]}:{tag}"


def pull_source(image: str, missing: dsec.NotFound) -> str | None:
    """Where an image that the cluster lacks is to be pulled from; None, if it is built in.

    As on the command line, no registry is asked about a bare word.
    """
    if missing.reason == "not_built":
        return None
    if image.startswith("sha256:") or not {":", "/"} & set(image):
        raise missing
    return f"docker://{image}"


async def pull_if_missing(client: dsec.AsyncClient, image: str) -> dsec.ImageInfo | None:
    """None stands for a built-in image that its first sandbox will have made."""
    try:
        return await client.inspect_image(image)
    except dsec.NotFound as missing:
        source = pull_source(image, missing)
    return await client.import_image(source, image) if source else None


async def start_entrypoint(
    sandbox: dsec.AsyncSandbox, image: dsec.ImageInfo | None, command: Sequence[str] = KEEP_ALIVE
) -> None:
    """Start what a container of the image would run. An empty `command` stands for its CMD."""
    argv = (*image.entrypoint, *(command or image.cmd)) if image else tuple(command)
    if argv in ((), KEEP_ALIVE):
        return
    # Detached, so that it does not keep a forgotten sandbox from reaching its idle timeout.
    script = 'command -v "$1" >/dev/null || exit; "$@" >/dev/null 2>&1 &'
    if (await sandbox.run(["/bin/sh", "-c", script, "sh", *argv])).exit_code:
        raise dsec.InvalidRequest(f"cannot start {argv[0]!r}: the image lacks it, or /bin/sh")


async def run_attached(
    sandbox: dsec.AsyncSandbox, command: str | Sequence[str], **options: Any
) -> dsec.Result:
    """Cancelling this ends the command, so an agent that is out of time works no longer."""
    id = uuid.uuid4().hex
    try:
        return await sandbox.run(command, id=id, **options)
    except asyncio.CancelledError:
        with anyio.move_on_after(_KILL_SECONDS, shield=True), suppress(dsec.Error):
            await (await sandbox.process(id)).kill()
        raise
