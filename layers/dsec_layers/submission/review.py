"""Applies the rules to one submission, and reports which changes arrived and which were dropped."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator

from dsec_events.api.node_calls import escape, unescape
from dsec_events.model.steps import Dropped, Submission, Submitted
from dsec_layers.stack import Stack
from dsec_layers.submission import names
from dsec_layers.submission.outline import files_of, text_of
from dsec_layers.submission.rules import ReviewedPath
from dsec_layers.submission.tree import content_of, first_test, has, is_test
from dsec_layers.upper.exclusions import Names, Patterns, split_pattern
from dsec_layers.upper.selection import Entry

MAX_ARRIVED = 500
MAX_DROPPED = 100
"""How many paths are listed for each reason. Past half, a folder is listed instead of its files."""
MAX_SUSPECT = 20
MAX_SCANNED_BYTES = 32 << 20
MAX_HIDDEN = 256
MAX_TOUCHED = 1000
MAX_TOUCHED_BYTES = 1 << 20
"""The largest file that the grader touches, since touching a file copies it."""
CLOCK_SKEW_SECONDS = 60

_GLOB = frozenset("*?[")


class Review:
    def __init__(self, submission: Submission, tests: Stack) -> None:
        self.tests = tests
        self.has_tests = False
        """Whether the task has tests. If it has none, the task must be to write some."""
        self.latest_ns: int | None = None
        """Files with a later mtime are dropped. Set only if the task's build depends on mtimes."""
        self.is_sidecar = submission.sidecar
        self.paths = [] if submission.sidecar else [*map(unescape, submission.paths)]
        self.takes_all = "/" in self.paths
        self.guards_tests = submission.find_tests and not self.takes_all
        self.scripts = {os.fsencode(unescape(each)) for each in submission.scripts}
        self.mount_point: bytes | None = None
        """If it is the review of a volume: where that is mounted."""
        self._submission = submission
        self._arrived: list[str] = []
        self._dropped: dict[str, str] = {}
        self._suspect: dict[str, str] = {}
        self._reasons: Counter[Dropped] = Counter()
        self._arrived_count = self._scanned_bytes = 0

    def root(self, sandbox: Entry, image: Entry | None) -> ReviewedPath:
        self.top = root = ReviewedPath(self, None, b"", sandbox, image)
        self.program_folders: dict[bytes, Entry | None] = {}
        self._toolchain_paths: set[bytes] = set()
        """The folders on `PATH`, and the libraries beside those that are called `bin`."""
        for folder in [self.at(os.fsencode(unescape(each))) for each in self._submission.programs]:
            self.program_folders[folder.path] = folder.before
            self._toolchain_paths |= {folder.path, folder.path.removesuffix(b"bin") + b"lib"}
        self._absent = [path for path in self.paths if self._is_absent(path)]
        paths = [*self._with_resolved_links(map(unescape, self._submission.paths))]
        root.scope = Patterns(paths)
        root.named = Patterns(each for each in paths if each and _GLOB.isdisjoint(each[-1]))
        root.sealed = Patterns(self._with_resolved_links(map(unescape, self._submission.sealed)))
        unlinkable = map(unescape, self._submission.hidden + self._submission.mounts)
        root.hidden = Patterns(self._with_resolved_links(unlinkable))
        hidden = (self.at(os.fsencode(unescape(path))) for path in self._submission.hidden)
        still_hidden = [path for entry in hidden for path in entry.still_hidden()][:MAX_HIDDEN]
        self._hide = self._not_named_by_tests(still_hidden) if still_hidden else []
        trees = () if self._submission.sidecar else self.paths or "/"
        self._inspect_task([self.at(os.fsencode(path.partition("*")[0])) for path in trees])
        return root

    def is_system(self, path: bytes) -> bool:
        is_in_usr = self._submission.sidecar and path.startswith(b"/usr")
        known = names.PROGRAMS_IN_USR if is_in_usr else names.SYSTEM
        return bool(known.match(path)) or path in self._toolchain_paths

    def is_test(self, name: bytes, node: Entry, folder: Entry | None) -> bool:
        return is_test(name, node, folder)

    def _not_named_by_tests(self, paths: list[bytes]) -> list[bytes]:
        """The paths that the hidden tests name neither in full nor relative and in quotes."""
        text = text_of(self.tests)
        tops = [os.fsencode(each).rstrip(b"/") + b"/" for each in self.paths]

        def is_named(path: bytes) -> bool:
            spellings = [rb"(?<![\w./-])" + re.escape(path) + rb"(?![\w.-])"]
            for relative in (path.removeprefix(top) for top in tops if path.startswith(top)):
                is_word = re.fullmatch(rb"\w+", relative)  # which could be anything else
                spellings.append(rb"['\"]" + re.escape(relative) + (b"/" if is_word else b"['\"/]"))
            return re.search(b"|".join(spellings), text) is not None

        return [path for path in paths if not (os.path.basename(path) in text and is_named(path))]

    def _inspect_task(self, trees: list[ReviewedPath]) -> None:
        """Find out what kind of tests the task has, and how it is built."""
        hidden = {path: file.inode.size for path, file in files_of(self.tests)}
        visible = [] if hidden else [first_test(each.path, each.before) for each in trees]
        self.has_tests = bool(self._submission.tests) or any(visible)
        self._has_go_tests = any(each.endswith(b"_test.go") for each in (*hidden, *visible))
        self._touch = []
        if hidden and any(has(each.before, name) for each in trees for name in names.BUILD_FILES):
            self.latest_ns = time.time_ns() + CLOCK_SKEW_SECONDS * 10**9
            self._touch = [path for path, size in hidden.items() if size <= MAX_TOUCHED_BYTES]

    def report(self) -> Submitted:
        return Submitted(
            arrived=tuple(self._arrived),
            dropped=self._dropped,
            arrived_count=self._arrived_count,
            dropped_count=self._reasons.total(),
            suspect=self._suspect,
            absent=tuple(map(escape, self._absent)),
            hide=tuple(escape(os.fsdecode(path)) for path in self._hide),
            touch=tuple(escape(os.fsdecode(path)) for path in self._touch[:MAX_TOUCHED]),
            has_go_tests=self._has_go_tests,
            has_tests=self.has_tests,
        )

    def note_arrived(self, entry: ReviewedPath) -> None:
        self._arrived_count += 1
        if len(self._arrived) < MAX_ARRIVED:
            self._arrived.append(entry.display_path)

    def note_dropped(self, entry: ReviewedPath, reason: Dropped) -> None:
        self._reasons[reason] += 1
        if self._reasons[reason] <= MAX_DROPPED:
            self._dropped[entry.display_path] = reason.value

    def lists_files(self, reason: Dropped) -> bool:
        return reason is not Dropped.CACHE and self._reasons[reason] < MAX_DROPPED // 2

    def at(self, path: bytes) -> ReviewedPath:
        """Resolve a path through the image's symlinks."""
        *_, end = self.top, *self.top.follow(path, in_image=True)
        return end

    def scan(self, entry: ReviewedPath) -> Dropped | None:
        """Record a source file's new suspicious words. Return a reason if it plainly tampers."""
        if not names.SOURCE_FILES.match(entry.name) or self._scanned_bytes > MAX_SCANNED_BYTES:
            return None
        content = content_of(entry.now)
        self._scanned_bytes += len(content)
        if not (words := Counter(names.SUSPICIOUS.findall(content))):
            return None
        before = content_of(entry.before)
        words -= Counter(names.SUSPICIOUS.findall(before))
        if words and len(self._suspect) < MAX_SUSPECT:
            self._suspect[entry.display_path] = b", ".join(sorted(words))[:200].decode()
        is_exempt = self.takes_all or entry.named.match or not self.has_tests
        if is_exempt or names.ABOUT_TESTING.search(entry.path + before):
            return None
        return Dropped.TAMPERS if names.TAMPERING.search(content) else None

    def _is_absent(self, path: str) -> bool:
        entry = self.at(os.fsencode(path))
        return _GLOB.isdisjoint(path) and not (entry.now or entry.before or entry.test)

    def _with_resolved_links(self, patterns: Iterable[str]) -> Iterator[Names]:
        """Yield each pattern, and a copy with the image's links resolved up to its first glob."""
        for pattern in map(split_pattern, patterns):
            fixed = next((n for n, name in enumerate(pattern) if _GLOB & set(name)), len(pattern))
            resolved = self.at(os.fsencode("/".join(pattern[:fixed]))).path
            yield pattern
            yield (*split_pattern(os.fsdecode(resolved) or "/"), *pattern[fixed:])
