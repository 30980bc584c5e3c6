"""Which folders a task's layers have: the workspace's, and those of the hidden tests alone."""

from collections.abc import Sequence

from dsec_layers.stack import Stack
from dsec_layers.submission import names


def top_folders(workspace: Stack) -> list[bytes]:
    """The folders at the root that are not the system's."""
    found = (b"/" + name for name, each in workspace.entries(b"").items() if each.is_folder)
    return [path for path in found if not names.SYSTEM.match(path)]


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
