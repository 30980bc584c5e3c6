"""Questions about a file or folder of the image or the sandbox. No link is followed."""

import os
import stat
from collections import deque
from collections.abc import Iterator

from dsec_layers.submission import names
from dsec_layers.upper.selection import Entry

MAX_SOURCE_BYTES = 1 << 20
MAX_SEARCHED = 50_000
"""How many entries one search for tests looks at."""


def is_a(node: Entry | None, kind: int) -> bool:
    return node is not None and node.kind == kind


def has(folder: Entry | None, name: bytes) -> bool:
    return folder is not None and folder.child(name) is not None


def content_of(node: Entry | None) -> bytes:
    return node.read(MAX_SOURCE_BYTES) if node and node.kind == stat.S_IFREG else b""


def is_test(name: bytes, node: Entry, folder: Entry | None) -> bool:
    """Whether this is a test or a folder of tests, by its name and, if need be, what it holds."""
    if node.kind == stat.S_IFDIR:
        if name not in names.MAYBE_TEST_FOLDERS:
            return name in names.TEST_FOLDERS
        inside = node.names()
        is_no_package = name == b"test" and b"__init__.py" not in inside
        return is_no_package or any(map(names.TEST_FILES.match, inside))
    if not names.TEST_FILES.match(name):
        return False
    if name.endswith(b".py") and has(folder, b"__init__.py"):  # such as Jinja's `tests.py`
        signs = names.ABOUT_TESTING if name == b"tests.py" else names.DEFINES_TESTS
        return node.kind != stat.S_IFREG or signs.search(content_of(node)) is not None
    return True


def differences(
    path: bytes, now: Entry | None, before: Entry | None
) -> Iterator[tuple[bytes, Entry | None, Entry | None]]:
    """Yield the paths at which two trees look different, apart from caches' and new folders."""
    pending = [(path, now, before)]
    while pending:
        path, one, two = pending.pop()
        if names.CACHE_FOLDERS.match(os.path.basename(path)):
            continue
        if one and one.kind == stat.S_IFDIR and (two is None or two.kind == stat.S_IFDIR):
            for name in one.names() | (two.names() if two else set()):
                pending.append((path + b"/" + name, one.child(name), two and two.child(name)))
        elif not (one and two and one.kind == two.kind) or (
            one.mtime_ns != two.mtime_ns and content_of(one) != content_of(two)
        ):
            yield path, one, two


def first_test(path: bytes, top: Entry | None) -> bytes:
    """The name of a test in this folder or below, or nothing. Installed packages have none."""
    pending, seen = deque([(path, top)] if top else []), 0
    while pending and seen < MAX_SEARCHED:
        at, folder = pending.popleft()
        for name in sorted(folder.names()):
            seen += 1
            is_system = not path and names.SYSTEM.match(at + b"/" + name)
            if is_system or name == b".git" or names.PACKAGES.match(name):
                continue
            if (node := folder.child(name)) is None:
                continue
            if is_test(name, node, folder):
                return name
            if node.kind == stat.S_IFDIR:
                pending.append((at + b"/" + name, node))
    return b"?" if pending else b""
