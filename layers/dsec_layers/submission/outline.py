"""Which folders a task's layers have: the workspace's, and those of the hidden tests alone."""

from collections.abc import Iterator, Sequence

from dsec_layers.stack import Found, Stack
from dsec_layers.submission import names

MAX_FILES = 20_000
MAX_TEXT_BYTES = 8 << 20


def files_of(tests: Stack) -> Iterator[tuple[bytes, Found]]:
    """Each regular file and its path, up to `MAX_FILES`."""
    ahead, count = [b""], 0
    while ahead and count < MAX_FILES:
        folder = ahead.pop()
        for name, entry in tests.entries(folder[1:]).items():
            count += 1
            if entry.is_folder:
                ahead.append(folder + b"/" + name)
            elif entry.is_file:
                yield folder + b"/" + name, entry


def text_of(tests: Stack) -> bytes:
    """The source files in a row, up to `MAX_TEXT_BYTES`."""
    text = bytearray()
    for path, file in files_of(tests):
        if names.SOURCE_FILES.match(path) and len(text) + file.inode.size <= MAX_TEXT_BYTES:
            text += b"".join(file.content())
    return bytes(text)


def top_folders(workspace: Stack) -> list[bytes]:
    """The folders at the root that are not the system's. In one like `/usr`, where it branches."""
    found = []
    for top, entry in workspace.entries(b"").items():
        path = top
        while top in names.SHARED and len(inside := workspace.entries(path)) == 1:
            ((name, only),) = inside.items()
            if not only.is_folder:
                break
            path += b"/" + name
        is_own = path.startswith(b"usr/src/") or not names.SYSTEM.match(b"/" + top)
        if entry.is_folder and is_own:
            found.append(b"/" + path)
    return found


def test_folders(tests: Stack, shared: Sequence[bytes]) -> list[bytes]:
    """The topmost folders that are named as tests' folders are, and hold no `shared` path."""
    found, ahead = [], [b""]
    while ahead:
        path = ahead.pop()
        name, entries = path.rpartition(b"/")[2], tests.entries(path[1:])
        folders = [each for each, entry in entries.items() if entry.is_folder]
        holds_files = len(folders) < len(entries)
        theirs = name in (b"test", *names.TEST_FOLDERS) or (
            holds_files and name in names.MAYBE_TEST_FOLDERS
        )
        if theirs and not any((each + b"/").startswith(path + b"/") for each in shared):
            found.append(path)
        else:
            ahead += (path + b"/" + each for each in folders)
    return sorted(found)
