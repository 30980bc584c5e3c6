"""Reviews a shared volume. A change arrives only if it may do so wherever the volume is mounted."""

import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from dsec_events.api.node_calls import escape
from dsec_events.model.steps import Dropped, Submitted, VolumeUse
from dsec_events.model.volumes import path_parts
from dsec_layers.stack import Stack
from dsec_layers.submission import names
from dsec_layers.submission.review import MAX_DROPPED, Review
from dsec_layers.submission.rules import MAX_LISTED_BYTES, ReviewedPath
from dsec_layers.submission.tree import differences, is_a
from dsec_layers.upper.selection import Choice, Entry

MAX_ADDED_TESTS = 256

_Names = tuple[bytes, ...]


class VolumeReview:
    def __init__(self, uses: Sequence[VolumeUse], tests: Stack) -> None:
        self._dropped: dict[str, str] = {}
        self._added_tests: dict[str, tuple[str, ...]] = {}
        lists = self._dropped, self._added_tests
        self._reviews = [
            _MountReview(use, tests if use.submission.tests else Stack([]), *lists) for use in uses
        ]

    def root(self, now: Entry, before: Entry | None) -> "_VolumePath":
        return _VolumePath([each.view(now, before) for each in self._reviews])

    def report(self) -> Submitted:
        return Submitted(dropped=self._dropped, added_tests=self._added_tests)


class _View(NamedTuple):
    """A path as one mount shows it."""

    ahead: _Names
    """If the mount shows only a part of the volume: the names that have yet to lead to that."""
    path: ReviewedPath


class _VolumePath(NamedTuple):
    views: list[_View]

    def enter(self, name: bytes) -> "_VolumePath":
        return _VolumePath(
            [
                _View(ahead[1:], path if ahead else path.enter(name))
                for ahead, path in self.views
                if not ahead or ahead[0] == name
            ]
        )

    def choose(self) -> Choice:
        shown = [path for ahead, path in self.views if not ahead]
        named = [path for path in shown if path.scope or path.in_work_tree]
        choice = Choice.TAKE
        for path in named or shown:
            if (own := path.choose()) is Choice.SKIP:
                return own
            choice = own if own is Choice.DESCEND else choice
        return choice


class _MountReview(Review):
    """The review of one mount. It sees nothing of the sandbox but that."""

    def __init__(
        self,
        use: VolumeUse,
        tests: Stack,
        dropped: dict[str, str],
        added_tests: dict[str, tuple[str, ...]],
    ) -> None:
        super().__init__(use.submission, tests)
        self._use, self._dropped, self._added_tests = use, dropped, added_tests

    def view(self, now: Entry | None, before: Entry | None) -> _View:
        subpath = tuple(map(os.fsencode, self._use.subpath))
        target = tuple(map(os.fsencode, path_parts(self._use.target)))
        for name in subpath:
            now, before = (each and each.child(name) for each in (now, before))
        path = self.root(_Parent(target, now), _Parent(target, before))
        for name in target:
            path = path.enter(name)
        self.mount_point = path.path
        self._inspect_task([path])
        # In a volume, the `lib` beside a `bin` on the PATH is an application's own code.
        inside = {each for each in self._toolchain_paths if each.startswith(path.path + b"/")}
        self._toolchain_paths -= inside - self.program_folders.keys()
        return _View(subpath, path)

    def is_test(self, name: bytes, node: Entry, folder: Entry | None) -> bool:
        """A database or a bucket is often called `test`."""
        if name in names.MAYBE_TEST_FOLDERS and is_a(node, stat.S_IFDIR):
            return any(map(names.TEST_FILES.match, node.names()))
        return super().is_test(name, node, folder)

    def lists_files(self, reason: Dropped) -> bool:
        return reason is Dropped.SYSTEM

    def note_dropped(self, entry: ReviewedPath, reason: Dropped) -> None:
        if reason is Dropped.CACHE or len(self._dropped) >= MAX_DROPPED:
            return
        room = MAX_ADDED_TESTS - sum(map(len, self._added_tests.values()))
        if not (found := [*islice(differences(entry.path, entry.now, entry.before), room + 1)]):
            return
        self._dropped[shown := self._use.prefix + entry.display_path] = reason.value
        are_new = len(found) <= room and all(now and not before for _, now, before in found)
        if are_new and reason in (Dropped.TESTS, Dropped.COVERED):
            paths = tuple(self._in_volume(path) for path, _, _ in found)
            if max(map(len, paths)) <= MAX_LISTED_BYTES:
                self._added_tests[shown] = paths

    def _in_volume(self, path: bytes) -> str:
        below = os.fsdecode(path.removeprefix(self.mount_point or b""))
        return escape("/".join((*self._use.subpath, *path_parts(below))))


@dataclass(frozen=True, slots=True)
class _Parent:
    """A folder on the way to a mount point."""

    way: _Names
    mounted: Entry | None
    kind: int = stat.S_IFDIR
    mtime_ns: int = 0

    def child(self, name: bytes) -> Entry | None:
        if name not in self.way[:1]:
            return None
        return _Parent(self.way[1:], self.mounted) if self.way[1:] else self.mounted

    def names(self) -> set[bytes]:
        return set(self.way[:1])

    def read(self, limit: int) -> bytes:
        return b""
