"""Describes files as envd does."""

import posixpath
import stat
from typing import Any

import dsec
from dsec_gateways.e2b.accounts import ROOT, read_accounts
from dsec_gateways.e2b.messages import timestamp
from dsec_gateways.e2b.sandboxes import Sandbox

METADATA = "e2b."
"""Precedes the names of the extended attributes that hold a file's metadata."""
MAX_LINKS = 16

_TYPES = {"file": "FILE_TYPE_FILE", "directory": "FILE_TYPE_DIRECTORY"}
_LETTERS = {"directory": "d", "symlink": "L"}


async def entry_at(sandbox: Sandbox, path: str) -> dict[str, Any]:
    entry = await sandbox.handle.stat(path, user=ROOT, attributes=True)
    await learn_owners(sandbox, [entry])
    return await describe(sandbox, path, entry)


async def learn_owners(sandbox: Sandbox, entries: list[dsec.Entry]) -> None:
    """Read the account files again, if they had no name for an owner."""
    known = sandbox.accounts
    if not known or any(
        each.uid not in known.user_names or each.gid not in known.group_names for each in entries
    ):
        sandbox.accounts = await read_accounts(sandbox.handle)


async def describe(sandbox: Sandbox, path: str, entry: dsec.Entry) -> dict[str, Any]:
    """A symlink has the type and the mode of what it leads to."""
    assert sandbox.accounts is not None
    attributes = (entry.attributes or {}).items()
    described: dict[str, Any] = {
        "name": text(entry.name),
        "path": text(path),
        "size": str(entry.size),
        "permissions": _LETTERS.get(entry.kind, "-") + stat.filemode(entry.mode & 0o777)[1:],
        "owner": sandbox.accounts.user_names.get(entry.uid, str(entry.uid)),
        "group": sandbox.accounts.group_names.get(entry.gid, str(entry.gid)),
        "modifiedTime": timestamp(entry.modified_at),
        "metadata": {k.removeprefix(METADATA): v for k, v in attributes if k.startswith(METADATA)},
    }
    if entry.kind == "symlink":
        target, entry = await _follow(sandbox, path, entry)
        described |= {"isSymlink": True, "symlinkTarget": text(target), "type": "FILE_TYPE_SYMLINK"}
    kind = {"type": _TYPES[entry.kind]} if entry.kind in _TYPES else {}
    return described | kind | {"mode": entry.mode & 0o777}


def text(path: str) -> str:
    """JSON cannot hold a name that is not UTF-8."""
    return path.encode(errors="surrogateescape").decode(errors="replace")


async def _follow(sandbox: Sandbox, path: str, entry: dsec.Entry) -> tuple[str, dsec.Entry]:
    for _ in range(MAX_LINKS):
        if entry.target is None:
            break
        path = posixpath.join(posixpath.dirname(path), entry.target)
        try:
            entry = await sandbox.handle.stat(path, user=ROOT)
        except (dsec.NotFound, dsec.FileError):
            break
    return posixpath.normpath(path), entry
