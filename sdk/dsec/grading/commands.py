"""What a grader's command says of itself: its runner, and the files that it names."""

import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

_PYTEST = re.compile(
    r"""(?: (?:^|[;&|(\n]|\s-c\s['"]?) \s* (?:\w+=\S*\s+)* (?:(?:exec|env|time)\s+)?
            (?:\S*/)? (?:pytest(?:-3)?|py\.test)
          | \s-m\s*pytest )
        (?= [\s;&|)'"] | $ )
        (?! [^;&|\n]* \s(?:--version|--help|-h|--co|--collect-only)\b )""",
    re.VERBOSE,
)
_OWN_REPORT = re.compile(r"--junit-?xml[= ]['\"]?([^\s;&|'\"]+)")
_TEST_SCRIPT = re.compile(r"(?:run[-_]?)?(?:tests?|checks?|grader?|verify)(?:\.\w+)?|setup\.py")
_BUILD_FILES = {
    "make": ("Makefile", "makefile", "GNUmakefile"),
    "just": ("justfile",),
    "rake": ("Rakefile",),
    "ctest": ("CTestTestfile.cmake",),
    "./gradlew": ("gradlew",),
    "./mvnw": ("mvnw",),
}


@dataclass(frozen=True, slots=True)
class GraderCommand:
    given: str | tuple[str, ...]
    directory: str

    @property
    def text(self) -> str:
        return self.given if isinstance(self.given, str) else shlex.join(self.given)

    @property
    def words(self) -> list[str]:
        return re.findall(r"[^\s;&|()<>'\"=]+", self.text)

    @property
    def pytest_runs(self) -> int:
        return len(_PYTEST.findall(self.text))

    def with_reports(self, stem: str) -> tuple[str | tuple[str, ...], list[str]]:
        """The command, and the files that its runs of pytest report to.

        The first is for `PYTEST_ADDOPTS`. Several runs would overwrite it, so each gets its own.
        """
        if own := _OWN_REPORT.findall(self.text):
            return self.given, [*dict.fromkeys(self.resolve(path)[-1] for path in own)]
        if self.pytest_runs < 2 or not isinstance(self.given, str):
            return self.given, [f"{stem}.xml"]
        files = [f"{stem}-{n}.xml" for n in range(self.pytest_runs)]
        each = iter(files)
        return _PYTEST.sub(lambda run: f"{run[0]} --junitxml={next(each)}", self.given), files

    @property
    def has_branches(self) -> bool:
        return "||" in self.text or not {"if", "case"}.isdisjoint(self.words)

    def resolve(self, word: str) -> list[str]:
        """The paths that a word may mean: from the directory, or from one that it changes to."""
        folders = [self.directory]
        for before, folder in pairwise(self.words):
            if before in ("cd", "-C"):
                folders.append(posixpath.join(folders[-1], folder))
        return [posixpath.normpath(posixpath.join(folder, word)) for folder in folders]

    def paths(self) -> set[str]:
        return {path for word in self.words for path in self.resolve(word.partition("::")[0])}

    def scripts(self) -> Iterator[str]:
        """The files that it starts the tests with."""
        for word in self.words:
            is_file = "/" in word or "." in word
            if is_file and _TEST_SCRIPT.fullmatch(posixpath.basename(word)):
                yield from self.resolve(word)
            for name in _BUILD_FILES.get(word, ()):
                yield from self.resolve(name)
