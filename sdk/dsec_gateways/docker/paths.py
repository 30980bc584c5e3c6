"""Where a path in a sandbox leads."""

import posixpath
import re

import dsec

ROOT = "0:0"
_MAX_LINKS = 40
_OCTAL_ESCAPE = re.compile(r"\\([0-7]{3})")


async def resolve(sandbox: dsec.AsyncSandbox, path: str) -> str:
    """Follow every link in a path, as far as it exists."""
    resolved, pending, links = "/", path.split("/"), 0
    while pending:
        step = posixpath.normpath(posixpath.join(resolved, pending.pop(0)))
        try:
            target = (await sandbox.stat(step, user=ROOT)).target
        except (dsec.NotFound, dsec.NotADirectory):
            target = None
        if target is None:
            resolved = step
        elif (links := links + 1) > _MAX_LINKS:
            raise dsec.InvalidRequest(f"{path} leads through too many links")
        else:
            resolved, pending = "/" if target[:1] == "/" else resolved, target.split("/") + pending
    return resolved


async def is_mount_point(sandbox: dsec.AsyncSandbox, path: str) -> bool:
    table = await sandbox.read("/proc/self/mountinfo", user=ROOT)
    lines = table.decode(errors="surrogateescape").rstrip("\n").split("\n")
    points = {_OCTAL_ESCAPE.sub(lambda it: chr(int(it[1], 8)), row.split(" ")[4]) for row in lines}
    return path in points or await resolve(sandbox, path) in points
