"""The rules for which changes reach a grader, applied path by path from the root down.

A path's reason for being dropped holds for all below it, until `paths` names something there.
"""

import os
import stat
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from dsec_events.api.node_calls import escape
from dsec_events.model.steps import Dropped
from dsec_layers.stack import MAX_LINKS, Found
from dsec_layers.submission import names
from dsec_layers.submission.tree import first_test, has, is_a
from dsec_layers.upper.exclusions import Patterns
from dsec_layers.upper.selection import Choice, Entry

if TYPE_CHECKING:
    from dsec_layers.submission.review import Review

MAX_LISTED_BYTES = 255
"""Paths in the report are truncated to this length."""

_KERNEL_FOLDERS = (b"/dev", b"/proc", b"/sys")
_GENERIC_REASONS = (Dropped.OUTSIDE, Dropped.SYSTEM)
"""Reasons that a more specific reason replaces."""


class ReviewedPath:
    """One path: what the sandbox has there `now`, and what the trusted image had `before`."""

    def __init__(
        self,
        review: "Review",
        parent: "ReviewedPath | None",
        name: bytes,
        now: Entry | None,
        before: Entry | None,
    ) -> None:
        self.name, self.now, self.before = name, now, before
        self._review, self._parent = review, parent
        self.path = b""
        """Truncated in a very deep tree, where no rule compares it any more."""
        self.test: Found | None = review.tests.find(b"") if parent is None else None
        """What the hidden tests have here."""
        self.scope = self.named = self.sealed = self.hidden = Patterns(())
        self.reason = Dropped.OUTSIDE if review.paths and not review.takes_all else None
        """Why a change here is dropped, if it is."""
        self.in_work_tree = False
        if parent is not None:
            self.path = (parent.path + b"/" + name)[:4096]
            self.scope, self.named = parent.scope.enter(name), parent.named.enter(name)
            self.sealed, self.hidden = parent.sealed.enter(name), parent.hidden.enter(name)
            self.test = parent._tests.get(name)
            self.in_work_tree = parent.in_work_tree or self.scope.match
            self.reason = self._find_reason(parent)

    @property
    def display_path(self) -> str:
        return escape(os.fsdecode(self.path[:MAX_LISTED_BYTES]))

    def enter(self, name: bytes) -> "ReviewedPath":
        now, before = (node and node.child(name) for node in (self.now, self.before))
        return ReviewedPath(self._review, self, name, now, before)

    def choose(self) -> Choice:
        review, reason = self._review, self.reason
        if reason is None and is_a(self.now, stat.S_IFLNK) and self._leads_to_answers():
            reason = Dropped.LINK
        if reason is None and is_a(self.now, stat.S_IFREG):
            reason = Dropped.FUTURE if self._is_dated_in_future() else review.scan(self)
        if reason is None:
            if is_a(self.now, stat.S_IFDIR):
                return Choice.TAKE
            was_folder = is_a(self.before, stat.S_IFDIR)
            if was_folder and review.guards_tests and first_test(self.path, self.before):
                return Choice.DESCEND  # delete everything but the tests
            review.note_arrived(self)
            return Choice.TAKE
        is_folder = is_a(self.before or self.now, stat.S_IFDIR)
        if is_folder and (
            self.scope or (is_a(self.now, stat.S_IFDIR) and self._lists_children(reason))
        ):
            return Choice.DESCEND
        review.note_dropped(self, reason)
        return Choice.SKIP

    def follow(self, path: bytes, *, in_image: bool) -> Iterator["ReviewedPath"]:
        """Yield each path visited in resolving `path` from here. Hidden tests cover other files."""
        here, pending, links = self, path.split(b"/")[::-1], 0
        if path.startswith(b"/"):
            yield (here := self._review.top)
        while pending and links <= MAX_LINKS:
            name = pending.pop()
            if name == b"..":
                yield (here := here._parent or here)
            elif name not in (b"", b"."):
                yield (step := here.enter(name))
                node = step.before if in_image else step.now
                if step.test is None and node is not None and node.kind == stat.S_IFLNK:
                    target, links = node.read(4096), links + 1
                    yield (here := self._review.top if target.startswith(b"/") else here)
                    pending += reversed(target.split(b"/"))
                else:
                    here = step

    def still_hidden(self) -> Iterator[bytes]:
        """Yield the parts of a hidden path that the grader must not see either: all but tests."""
        pending = [self]
        while pending:
            entry = pending.pop()
            if entry.test is None and not entry._is_test():
                yield entry.path
            elif entry.test and entry.test.is_folder and entry.before and not entry._is_test():
                pending += (each for each in map(entry.enter, entry.before.names()) if each.before)

    def _is_dated_in_future(self) -> bool:
        latest_ns = self._review.latest_ns
        return latest_ns is not None and self.now is not None and self.now.mtime_ns > latest_ns

    def _find_reason(self, parent: "ReviewedPath") -> Dropped | None:
        reason = self._own_reason(parent)
        is_covered = self.test is not None and not self.test.is_folder
        return Dropped.COVERED if is_covered and reason in (None, *_GENERIC_REASONS) else reason

    def _own_reason(self, parent: "ReviewedPath") -> Dropped | None:
        if self.sealed.match:
            return Dropped.TESTS
        if self.named.match:
            return None
        reason = parent.reason
        if reason in _GENERIC_REASONS and self.scope.match:
            reason = None
        if self._review.takes_all or reason not in (None, *_GENERIC_REASONS):
            return reason
        return self._reason_by_name(parent) or reason

    def _reason_by_name(self, parent: "ReviewedPath") -> Dropped | None:
        review, name = self._review, self.name
        if not self.in_work_tree and review.is_system(self.path):
            return Dropped.SYSTEM
        if names.CACHES.match(name):
            return (review.is_sidecar and self._harm_of_cache(parent)) or Dropped.CACHE
        if names.RUNNER_CONFIG.match(name) or self._starts_the_tests(parent):
            return Dropped.CONFIG
        if names.HOOKS.match(name) or (parent.name == b".git" and names.GIT_HOOKS.match(name)):
            return Dropped.HOOK
        if names.PACKAGES.match(name) or has(self.before or self.now, b"pyvenv.cfg"):
            return Dropped.PACKAGES
        is_new = self.before is None and parent.reason is not Dropped.SYSTEM
        if is_new and (self._shadows_module(parent) or self._shadows_program(parent)):
            return Dropped.SHADOWS
        if review.guards_tests and self._is_test() and (self.before or review.has_tests):
            return Dropped.TESTS
        return None

    def _harm_of_cache(self, folder: "ReviewedPath") -> Dropped | None:
        """What a service that stays live could load from it, which no edit could give it.

        A volume's folders of caches are set aside while the tests run.
        """
        if self.name.endswith(b".pyc"):
            return None if has(folder.now, self.name.removesuffix(b"c")) else Dropped.SHADOWS
        if self._review.mount_point is None and self.now and is_a(self.now, stat.S_IFDIR):
            return Dropped.TESTS if any(map(names.COMPILED_TESTS.match, self.now.names())) else None
        return None

    def _starts_the_tests(self, folder: "ReviewedPath") -> bool:
        """A new `GNUmakefile` would be read in place of the image's `Makefile`."""
        if self.path not in self._review.scripts:
            return False
        equivalents = names.MAKEFILES if self.name in names.MAKEFILES else (self.name,)
        return any(has(folder.before, name) for name in equivalents)

    def _shadows_module(self, folder: "ReviewedPath") -> bool:
        """Whether Python could import this new file in place of one of its own, or of pytest's."""
        if has(self.now, b"__init__.py"):
            module = self.name
        elif match := names.MODULE_FILE.fullmatch(self.name):
            module = match[1]
        else:
            return False
        if names.PYTEST_MODULES.match(module):
            return folder._is_import_root or not has(folder.before or folder.now, b"__init__.py")
        return module in names.STANDARD_MODULES and folder._is_import_root

    @cached_property
    def _is_import_root(self) -> bool:
        """Whether this folder is likely to be on `sys.path` while the tests run."""
        is_new_package = not self.before and self.name != b"src" and has(self.now, b"__init__.py")
        if is_new_package or has(self.before, b"__init__.py") or b"__init__.py" in self._tests:
            return False
        is_top = self.named.match or self._parent is None or self._parent._parent is None
        is_top = is_top or self.path == self._review.mount_point
        holds_tests = any(name.endswith(b".py") for name in self._tests)
        return is_top or holds_tests or self.name in (b"src", b"lib")

    def _shadows_program(self, folder: "ReviewedPath") -> bool:
        folders = self._review.program_folders
        return folder.path in folders and any(has(each, self.name) for each in folders.values())

    def _is_test(self) -> bool:
        node, folder = self.before or self.now, self._parent
        is_test = self._review.is_test
        return bool(node and folder and is_test(self.name, node, folder.before or folder.now))

    def _leads_to_answers(self) -> bool:
        """Whether this link could show the grader's own files in place of the agent's work.

        Some of the links on its way may be dropped, so it is followed through the image's too.
        """
        assert self.now is not None
        assert self._parent is not None
        for in_image in (False, True):
            visited = [self._parent, *self._parent.follow(self.now.read(4096), in_image=in_image)]
            if any(entry._is_secret for entry in visited[1:]):
                return True
            if visited[-1].test is not None or visited[-1].hidden:  # a folder that holds such files
                return True
        return False

    @property
    def _is_secret(self) -> bool:
        is_tests = self.reason is Dropped.TESTS or bool(self.test and not self.test.is_folder)
        return is_tests or self.hidden.match or self.path in _KERNEL_FOLDERS

    def _lists_children(self, reason: Dropped) -> bool:
        return len(self.path) < MAX_LISTED_BYTES and self._review.lists_files(reason)

    @cached_property
    def _tests(self) -> dict[bytes, Found]:
        is_folder = self.test is not None and self.test.is_folder
        return self._review.tests.entries(self.path[1:]) if is_folder else {}
