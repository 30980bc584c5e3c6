"""The rules for what arrives in a grader, applied path by path from the root down.

A path's reason for being dropped holds for all below it, until `paths` names something there.
"""

import os
import stat
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import cached_property

from dsec_events.calls import escape, unescape
from dsec_events.steps import Dropped, Submission, Submitted
from dsec_layers.stack import MAX_LINKS, Found, Stack
from dsec_layers.submission import names
from dsec_layers.upper.exclusions import Names, Patterns, split_pattern
from dsec_layers.upper.selection import Choice, Node

MAX_ARRIVED = 500
MAX_DROPPED = 100
"""Listed for each reason. Past half of it, a dropped folder is listed in place of its files."""
MAX_SUSPECT = 20
MAX_LISTED_BYTES = 512
"""Of a path in a list."""
MAX_SCANNED_BYTES = 32 << 20
MAX_SOURCE_BYTES = 1 << 20
MAX_SEARCHED = 50_000
"""How many of the image's entries one search for tests looks at."""

_KERNEL_FOLDERS = (b"/dev", b"/proc", b"/sys")
_GLOB = frozenset("*?[")
_HARMLESS = (Dropped.OUTSIDE, Dropped.SYSTEM)
"""The reasons that give way to a more exact one."""


class Review:
    """One submission: its rules, and the account of what they let through and what they dropped."""

    def __init__(self, asked: Submission, tests: Stack) -> None:
        self.tests = tests
        self.has_tests = False
        self.paths = [*map(unescape, asked.paths)]
        self.takes_all = "/" in self.paths
        self.guards_tests = asked.find_tests and not self.takes_all
        self.scripts = {os.fsencode(unescape(each)) for each in asked.scripts}
        self._asked = asked
        self._arrived: list[str] = []
        self._dropped: dict[str, str] = {}
        self._suspect: dict[str, str] = {}
        self._reasons: Counter[Dropped] = Counter()
        self._arrivals = self._scanned_bytes = 0

    def root(self, sandbox: Node, image: Node | None) -> "Place":
        self.top = root = Place(self, None, b"", sandbox, image)
        self.program_folders: dict[bytes, Node | None] = {}
        self.program_homes: set[bytes] = set()
        """The folders on `PATH`, and the libraries beside those that are called `bin`."""
        for folder in [self.at(os.fsencode(unescape(each))) for each in self._asked.programs]:
            self.program_folders[folder.path] = folder.before
            self.program_homes |= {folder.path, folder.path.removesuffix(b"bin") + b"lib"}
        self._absent = [path for path in self.paths if self._is_absent(path)]
        paths = [*self._spellings(self.paths)]
        root.scope = Patterns(paths)
        root.named = Patterns(each for each in paths if each and _GLOB.isdisjoint(each[-1]))
        root.sealed = Patterns(self._spellings(map(unescape, self._asked.sealed)))
        root.hidden = Patterns(self._spellings(map(unescape, self._asked.hidden)))
        hidden = {path: self.at(os.fsencode(unescape(path))) for path in self._asked.hidden}
        self._hidden_tests = tuple(path for path, at in hidden.items() if at.test or at.is_test())
        trees = (self.at(os.fsencode(path.partition("*")[0])) for path in self.paths or ["/"])
        self.has_tests = bool(self._asked.tests) or any(tree.holds_tests for tree in trees)
        """Without any, the task must be to write some."""
        return root

    def account(self) -> Submitted:
        return Submitted(
            arrived=tuple(self._arrived),
            dropped=self._dropped,
            arrived_count=self._arrivals,
            dropped_count=self._reasons.total(),
            suspect=self._suspect,
            absent=tuple(map(escape, self._absent)),
            hidden_tests=self._hidden_tests,
            has_tests=self.has_tests,
        )

    def note_arrived(self, place: "Place") -> None:
        self._arrivals += 1
        if len(self._arrived) < MAX_ARRIVED:
            self._arrived.append(place.listed)

    def note_dropped(self, place: "Place", reason: Dropped) -> None:
        self._reasons[reason] += 1
        if self._reasons[reason] <= MAX_DROPPED:
            self._dropped[place.listed] = reason.value

    def lists_files(self, reason: Dropped) -> bool:
        return reason is not Dropped.CACHE and self._reasons[reason] < MAX_DROPPED // 2

    def at(self, path: bytes) -> "Place":
        """Where a path leads through the image's links."""
        *_, end = self.top, *self.top.follow(path, in_image=True)
        return end

    def scan(self, place: "Place") -> Dropped | None:
        """Note a source file's suspicious new words, and say if they are plainly tampering."""
        if not names.SOURCE_FILES.match(place.name) or self._scanned_bytes > MAX_SCANNED_BYTES:
            return None
        content = _content(place.now)
        self._scanned_bytes += len(content)
        if not (words := Counter(names.SUSPICIOUS.findall(content))):
            return None
        before = _content(place.before)
        words -= Counter(names.SUSPICIOUS.findall(before))
        if words and len(self._suspect) < MAX_SUSPECT:
            self._suspect[place.listed] = b", ".join(sorted(words))[:200].decode()
        is_exempt = self.takes_all or place.named.match or not self.has_tests
        if is_exempt or names.ABOUT_TESTING.search(place.path + before):
            return None
        return Dropped.TAMPERS if names.TAMPERING.search(content) else None

    def _is_absent(self, path: str) -> bool:
        place = self.at(os.fsencode(path))
        return _GLOB.isdisjoint(path) and not (place.now or place.before or place.test)

    def _spellings(self, patterns: Iterable[str]) -> Iterator[Names]:
        """Each pattern as it is, and as the image's links lead it on up to its first glob."""
        for pattern in map(split_pattern, patterns):
            fixed = next((n for n, name in enumerate(pattern) if _GLOB & set(name)), len(pattern))
            led = self.at(os.fsencode("/".join(pattern[:fixed]))).path
            yield pattern
            yield (*split_pattern(os.fsdecode(led) or "/"), *pattern[fixed:])


class Place:
    """One path: what the sandbox has there `now`, and what the trusted image had `before`."""

    def __init__(
        self,
        review: Review,
        parent: "Place | None",
        name: bytes,
        now: Node | None,
        before: Node | None,
    ) -> None:
        self.name, self.now, self.before = name, now, before
        self._review, self._parent = review, parent
        self.path = b""
        """Cut short in a deep tree, where no rule compares it any more."""
        self.test: Found | None = review.tests.find(b"") if parent is None else None
        """What the hidden tests have here."""
        self.scope = self.named = self.sealed = self.hidden = Patterns(())
        self.reason = Dropped.OUTSIDE if review.paths and not review.takes_all else None
        """Why a change here is dropped, if it is."""
        self._in_work_tree = False
        if parent is not None:
            self.path = (parent.path + b"/" + name)[:4096]
            self.scope, self.named = parent.scope.enter(name), parent.named.enter(name)
            self.sealed, self.hidden = parent.sealed.enter(name), parent.hidden.enter(name)
            self.test = parent._tests.get(name)
            self._in_work_tree = parent._in_work_tree or self.scope.match
            self.reason = self._find_reason(parent)

    @property
    def listed(self) -> str:
        return escape(os.fsdecode(self.path[:MAX_LISTED_BYTES]))

    def enter(self, name: bytes) -> "Place":
        now, before = (node and node.child(name) for node in (self.now, self.before))
        return Place(self._review, self, name, now, before)

    def choose(self) -> Choice:
        review, reason = self._review, self.reason
        if reason is None and _is(self.now, stat.S_IFLNK) and self._leads_to_answers():
            reason = Dropped.LINK
        if reason is None and _is(self.now, stat.S_IFREG):
            reason = review.scan(self)
        if reason is None:
            if _is(self.now, stat.S_IFDIR):
                return Choice.TAKE
            if _is(self.before, stat.S_IFDIR) and review.guards_tests and self.holds_tests:
                return Choice.DESCEND  # all goes but the tests
            review.note_arrived(self)
            return Choice.TAKE
        is_folder = _is(self.before or self.now, stat.S_IFDIR)
        if is_folder and (self.scope or (_is(self.now, stat.S_IFDIR) and self._is_listed(reason))):
            return Choice.DESCEND
        review.note_dropped(self, reason)
        return Choice.SKIP

    def follow(self, path: bytes, *, in_image: bool) -> Iterator["Place"]:
        """Every place on the way from this folder. The hidden tests cover the other files."""
        here, ahead, links = self, path.split(b"/")[::-1], 0
        if path.startswith(b"/"):
            yield (here := self._review.top)
        while ahead and links <= MAX_LINKS:
            name = ahead.pop()
            if name == b"..":
                yield (here := here._parent or here)
            elif name not in (b"", b"."):
                yield (step := here.enter(name))
                node = step.before if in_image else step.now
                if step.test is None and node is not None and node.kind == stat.S_IFLNK:
                    target, links = node.read(4096), links + 1
                    yield (here := self._review.top if target.startswith(b"/") else here)
                    ahead += reversed(target.split(b"/"))
                else:
                    here = step

    def _find_reason(self, parent: "Place") -> Dropped | None:
        if self.test is not None and not self.test.is_folder:
            return Dropped.COVERED
        if self.sealed.match:
            return Dropped.TESTS
        if self.named.match:
            return None
        reason = parent.reason
        if reason in _HARMLESS and self.scope.match:
            reason = None
        if self._review.takes_all or reason not in (None, *_HARMLESS):
            return reason
        return self._reason_by_name(parent) or reason

    def _reason_by_name(self, parent: "Place") -> Dropped | None:
        review, name = self._review, self.name
        if not self._in_work_tree and (
            names.SYSTEM.match(self.path) or self.path in review.program_homes
        ):
            return Dropped.SYSTEM
        if names.CACHES.match(name):
            return Dropped.CACHE
        if names.RUNNER_CONFIG.match(name) or (self.before and self.path in review.scripts):
            return Dropped.CONFIG
        if names.HOOKS.match(name) or (parent.name == b".git" and name in names.GIT_HOOKS):
            return Dropped.HOOK
        if names.PACKAGES.match(name) or _has(self.before or self.now, b"pyvenv.cfg"):
            return Dropped.PACKAGES
        is_new = self.before is None and parent.reason is not Dropped.SYSTEM
        if is_new and (self._shadows_module(parent) or self._shadows_program(parent)):
            return Dropped.SHADOWS
        if review.guards_tests and self.is_test() and (self.before or review.has_tests):
            return Dropped.TESTS
        return None

    def _shadows_module(self, folder: "Place") -> bool:
        """Whether Python could import this new file in place of one of its own, or of pytest's."""
        if _has(self.now, b"__init__.py"):
            module = self.name
        elif match := names.MODULE_FILE.fullmatch(self.name):
            module = match[1]
        else:
            return False
        if names.PYTEST_MODULES.match(module):
            return folder._is_import_root or not _has(folder.before or folder.now, b"__init__.py")
        return module in names.STANDARD_MODULES and folder._is_import_root

    @cached_property
    def _is_import_root(self) -> bool:
        """Whether this folder is likely to be on `sys.path` while the tests run."""
        if _has(self.before, b"__init__.py") or b"__init__.py" in self._tests:
            return False
        is_top = self.named.match or self._parent is None or self._parent._parent is None
        holds_tests = any(name.endswith(b".py") for name in self._tests)
        return is_top or holds_tests or self.name in (b"src", b"lib")

    def _shadows_program(self, folder: "Place") -> bool:
        folders = self._review.program_folders
        return folder.path in folders and any(_has(each, self.name) for each in folders.values())

    def is_test(self) -> bool:
        node = self.before or self.now
        if node is None or node.kind != stat.S_IFDIR:
            return bool(names.TEST_FILES.match(self.name))
        return _is_test_folder(self.name, node)

    @cached_property
    def holds_tests(self) -> bool:
        """Whether the image has tests in this folder or below, its installed packages aside."""
        ahead, seen = deque([(self.path, self.before)] if self.before else []), 0
        while ahead and seen < MAX_SEARCHED:
            path, folder = ahead.popleft()
            for name in folder.names():
                seen, below = seen + 1, path + b"/" + name
                if names.SYSTEM.match(below) and not self._in_work_tree:
                    continue
                if name == b".git" or names.PACKAGES.match(name):
                    continue
                if (node := folder.child(name)) is None:
                    continue
                if node.kind != stat.S_IFDIR:
                    if names.TEST_FILES.match(name):
                        return True
                elif _is_test_folder(name, node):
                    return True
                else:
                    ahead.append((below, node))
        return bool(ahead)

    def _leads_to_answers(self) -> bool:
        """Whether this link could show the grader's own files in place of the agent's work.

        Some of the links on its way may be dropped, so it is followed through the image's too.
        """
        assert self.now is not None
        assert self._parent is not None
        for in_image in (False, True):
            way = [self._parent, *self._parent.follow(self.now.read(4096), in_image=in_image)]
            if any(place._is_secret for place in way[1:]):
                return True
            if way[-1].test is not None or way[-1].hidden:  # a folder that holds such files
                return True
        return False

    @property
    def _is_secret(self) -> bool:
        is_tests = self.reason in (Dropped.TESTS, Dropped.COVERED)
        return is_tests or self.hidden.match or self.path in _KERNEL_FOLDERS

    def _is_listed(self, reason: Dropped) -> bool:
        return len(self.path) < MAX_LISTED_BYTES and self._review.lists_files(reason)

    @cached_property
    def _tests(self) -> dict[bytes, Found]:
        is_folder = self.test is not None and self.test.is_folder
        return self._review.tests.entries(self.path[1:]) if is_folder else {}


def _is(node: Node | None, kind: int) -> bool:
    return node is not None and node.kind == kind


def _content(node: Node | None) -> bytes:
    return node.read(MAX_SOURCE_BYTES) if node and node.kind == stat.S_IFREG else b""


def _has(folder: Node | None, name: bytes) -> bool:
    return folder is not None and folder.child(name) is not None


def _is_test_folder(name: bytes, folder: Node) -> bool:
    if name not in names.MAYBE_TEST_FOLDERS:
        return name in names.TEST_FOLDERS
    inside = folder.names()
    is_no_package = name == b"test" and b"__init__.py" not in inside
    return is_no_package or any(map(names.TEST_FILES.match, inside))
