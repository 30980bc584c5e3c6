"""The init's built-in programs, which need nothing from the image.

Each function returns a `Program` to spawn like any other. It exits with 0, or with 1 and an
`Exit.failure` that has the errno and the path. A relative path starts at `cwd`.
"""

import re
import stat as modes
from collections.abc import Sequence
from dataclasses import dataclass
from struct import Struct
from typing import Literal

from dsec_nodes.guest.errors import InitViolation
from dsec_nodes.guest.process import Kind, Program
from dsec_nodes.guest.wire import decode_text

EntryKind = Literal["file", "directory", "symlink", "other"]
EventKind = Literal["added", "modified", "deleted", "moved", "attributes"]

_EVENT_KINDS: dict[bytes, EventKind] = {
    b"a": "added",
    b"m": "modified",
    b"d": "deleted",
    b"v": "moved",
    b"t": "attributes",
}
_ENTRY = Struct("<IIIQqHH")
_CHANGED_BYTES = 8
_ATTRIBUTE = re.compile(rb"user\.([^\0]*)\0([^\0]*)\0")
_KINDS: dict[int, EntryKind] = {
    modes.S_IFREG: "file",
    modes.S_IFDIR: "directory",
    modes.S_IFLNK: "symlink",
}


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    kind: EntryKind
    mode: int
    """The permission bits."""
    uid: int
    gid: int
    size: int
    modified: float
    target: str | None
    """Where a symlink points."""
    changed: float | None = None
    attributes: dict[str, str] | None = None


def read(path: str, *, user: str = "", cwd: str = "/") -> Program:
    """Copy a regular file to stdout. A folder is EISDIR, and a device or FIFO is EINVAL."""
    return _applet("read", path, user=user, cwd=cwd)


def write(
    path: str,
    *,
    size: int | None = None,
    mode: int | None = None,
    owner: str | None = None,
    attributes: Sequence[str] = (),
    user: str = "",
    cwd: str = "/",
) -> Program:
    """Replace a file with stdin, whole or not at all, making its parents and following symlinks.

    An existing file keeps its owner, and its mode unless `mode` is given. Input of another length
    than `size` is ENODATA. To give up half way, release the process.

    `owner`, as `UID:GID`, gets the file and its new parents. `attributes` are `NAME=VALUE`.
    """
    numbers = [str(-1 if number is None else number) for number in (size, mode)]
    more = [*(owner or "-1:-1").split(":"), *(f"user.{each}" for each in attributes)]
    argv = (
        ["write-with", path, *numbers, *more] if owner or attributes else ["write", path, *numbers]
    )
    return _applet(*argv, user=user, cwd=cwd, open_stdin=True)


def pack(path: str, *, exact: bool = False, user: str = "", cwd: str = "/") -> Program:
    """Write a GNU tar stream to stdout: `path` itself as the member `.`, then `./name`, ...

    It holds files, folders and symlinks. Only `path` itself is followed if it is a symlink.
    With `exact`, it also holds FIFOs, hard links and `user.` attributes, and is not for `unpack`.
    """
    return _applet("pack-exact" if exact else "pack", path, user=user, cwd=cwd)


def unpack(path: str, *, exact: bool = False, user: str = "", cwd: str = "/") -> Program:
    """Unpack the GNU tar stream on stdin at `path`. A member named `.` is `path` itself.

    Each file appears whole or not at all. A damaged stream, or a name with `..`, is EBADMSG.
    With `exact`, it keeps owners and FIFOs, sets the modes of folders that exist, and writes a file
    that is `path` itself in place.
    """
    return _applet("unpack-exact" if exact else "unpack", path, user=user, cwd=cwd, open_stdin=True)


def list_folder(path: str, *, attributes: bool = False, user: str = "", cwd: str = "/") -> Program:
    """Describe what a folder holds, for `parse_entries`."""
    return _applet("list-attributes" if attributes else "list", path, user=user, cwd=cwd)


def list_tree(path: str, *, user: str = "", cwd: str = "/") -> Program:
    """Describe `path`, with an empty name, and all below it on its file system, with `changed`."""
    return _applet("list-tree", path, user=user, cwd=cwd)


def stat(path: str, *, attributes: bool = False, user: str = "", cwd: str = "/") -> Program:
    """Describe `path`, not following a final symlink, as one entry for `parse_entries`."""
    return _applet("stat-attributes" if attributes else "stat", path, user=user, cwd=cwd)


def remove(path: str, *, recursive: bool = False, user: str = "", cwd: str = "/") -> Program:
    """Remove a file, a symlink or an empty folder; with `recursive`, any folder."""
    return _applet("remove-tree" if recursive else "remove", path, user=user, cwd=cwd)


def connect(port: int) -> Program:
    """Relay stdin and stdout to a TCP port on the sandbox's loopback; each way ends by itself."""
    return _applet("connect", str(port), user="", cwd="/", open_stdin=True)


def watch(path: str, *, recursive: bool = False) -> Program:
    """Write a NUL once a folder is watched, and then its events, for `parse_events`.

    If they come faster than they are read, it ends with EOVERFLOW.
    """
    return _applet("watch", path, str(int(recursive)), user="", cwd="/")


def parse_events(output: bytes) -> tuple[list[tuple[str, EventKind]], int]:
    """Return the path and kind of each whole event in `watch`'s output, and their size."""
    *records, rest = output.split(b"\0")
    if any(record[:1] not in _EVENT_KINDS for record in records):
        raise InitViolation("the init sent an unknown kind of event")
    events = [(decode_text(record[1:]), _EVENT_KINDS[record[:1]]) for record in records]
    return events, len(output) - len(rest)


def parse_entries(output: bytes, *, tree: bool = False, attributes: bool = False) -> list[Entry]:
    """Read the whole output of `list_folder`, `stat` or `list_tree`, and sort it by name."""
    entries = []
    at = 0
    while at < len(output):
        name_at = at + _ENTRY.size
        if name_at > len(output):
            raise InitViolation("the init sent a short folder entry")
        mode, uid, gid, size, modified_us, name_size, target_size = _ENTRY.unpack_from(output, at)
        target_at = name_at + name_size
        end = target_at + target_size
        at = end + _CHANGED_BYTES * tree
        if at > len(output):
            raise InitViolation("the init sent a folder entry that overruns its listing")
        name = decode_text(output[name_at:target_at])
        kind = _KINDS.get(mode & 0o170000, "other")
        target = decode_text(output[target_at:end]) if kind == "symlink" else None
        changed = int.from_bytes(output[end:at], "little", signed=True) / 1e6 if tree else None
        found, at = _parse_attributes(output, at) if attributes else (None, at)
        entries.append(
            Entry(
                name, kind, mode & 0o7777, uid, gid, size, modified_us / 1e6, target, changed, found
            )
        )
    return sorted(entries, key=lambda entry: entry.name)


def _parse_attributes(output: bytes, at: int) -> tuple[dict[str, str], int]:
    attributes = {}
    while found := _ATTRIBUTE.match(output, at):
        name, value = (each.decode(errors="replace") for each in found.groups())
        attributes[name], at = value, found.end()
    if output[at : at + 1] != b"\0":
        raise InitViolation("the init sent a folder entry whose attributes have no end")
    return attributes, at + 1


def _applet(*argv: str, user: str, cwd: str, open_stdin: bool = False) -> Program:
    return Program(argv, user=user, cwd=cwd, lossless=True, open_stdin=open_stdin, kind=Kind.APPLET)
