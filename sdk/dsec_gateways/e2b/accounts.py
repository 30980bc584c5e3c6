"""A sandbox's users and groups. envd finds relative paths from a user's home."""

import posixpath
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import dsec
from dsec.concurrency import gather
from dsec_gateways.e2b.errors import Code, Failure

ROOT = "0:0"
"""envd reads and writes files as root, whichever user asks. That user owns what it creates."""
BASH = "/bin/bash"
MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Account:
    name: str
    uid: int
    gid: int
    home: str

    @property
    def owner(self) -> str:
        return f"{self.uid}:{self.gid}"

    def resolve(self, path: str) -> str:
        """Make a path absolute, from the home folder."""
        if path.startswith("~"):
            if path[1:2] not in ("", "/"):
                raise Failure(Code.INVALID, f"cannot expand the user's home in {path[:80]!r}")
            path = "." + path[1:]
        return path if path.startswith("/") else posixpath.normpath(f"{self.home}/{path}")


class Accounts:
    """What the account files said when they were read. The workload may have written anything."""

    def __init__(self, passwd: bytes, group: bytes, has_bash: bool = False) -> None:
        self.has_bash = has_bash
        self._users = [
            Account(row[0], int(row[2]), int(row[3]), "/" + row[5].lstrip("/"))
            for row in _rows(passwd)
            if len(row) >= 6 and _is_id(row[2]) and _is_id(row[3])
        ]
        self._users.append(Account("root", 0, 0, "/"))
        rows = [row for row in reversed(_rows(group)) if len(row) >= 3 and _is_id(row[2])]
        self.group_names = {0: "root"} | {int(row[2]): row[0] for row in rows}
        self.user_names = {each.uid: each.name for each in reversed(self._users)}

    def find(self, user: str) -> Account | None:
        """Find a user by name or number. A group may follow, as in an image's USER."""
        name = user.partition(":")[0]
        for account in self._users:
            if name in (account.name, str(account.uid)):
                return account
        return Account(name, int(name), 0, "/") if _is_id(name) else None


async def read_accounts(sandbox: dsec.AsyncSandbox) -> Accounts:
    async def read(path: str) -> bytes:
        with suppress(dsec.FileError, dsec.NotFound):
            return await sandbox.read(path, user=ROOT, max_bytes=MAX_FILE_BYTES)
        return b""

    calls: list[Coroutine[Any, Any, Any]] = [
        read("/etc/passwd"),
        read("/etc/group"),
        exists(sandbox, BASH),
    ]
    return Accounts(*await gather(calls))


async def exists(sandbox: dsec.AsyncSandbox, path: str) -> bool:
    try:
        await sandbox.stat(path, user=ROOT)
    except dsec.Error as error:
        if error.reason not in ("ENOENT", "ENOTDIR"):
            raise
        return False
    return True


def _rows(content: bytes) -> list[list[str]]:
    return [line.split(":") for line in content.decode(errors="replace").split("\n")]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 10
