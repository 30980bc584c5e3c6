"""What a test runner said: a JUnit file, or the output of unittest, Go, Cargo or a TAP producer.

The agent's code may have written any of it, so no input raises an error or takes long to read.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Self
from xml.etree import ElementTree

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
MAX_ID_CHARACTERS = 1024

_WORST_FIRST = (FAILED, SKIPPED, PASSED)
_NUMBER = re.compile(rb"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}m")


@dataclass(frozen=True, slots=True)
class Report:
    runner: str
    tests: dict[str, str] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    """Of each outcome. Some runners count tests that they do not name."""
    finished: bool = True
    """Whether the runner came to its end, and was not ended from within a test."""

    @classmethod
    def of(cls, runner: str, results: Iterable[tuple[str, str]], *, finished: bool = True) -> Self:
        """A test that is named twice has the worse of its outcomes."""
        tests: dict[str, str] = {}
        counts = Counter[str]()
        for test, outcome in results:
            test = test[:MAX_ID_CHARACTERS]
            tests[test] = min(outcome, tests.get(test, PASSED), key=_WORST_FIRST.index)
            counts[outcome] += 1
        return cls(runner, tests, counts, finished)


def parse_reward(content: bytes) -> float | None:
    """One finite decimal number, and nothing else but white space around it."""
    if _NUMBER.fullmatch(text := content.strip()) and math.isfinite(reward := float(text)):
        return reward
    return None


# JUnit


def read_junit(files: Iterable[bytes]) -> Report:
    results, finished, runner = [], True, "JUnit"
    for content in files:
        if (root := _parse_xml(content)) is None:
            finished = False
            continue
        from_pytest = any(suite.get("name") == "pytest" for suite in root.iter("testsuite"))
        runner = "pytest" if from_pytest else runner
        for case in root.iter("testcase"):
            if not case.get("name"):  # pytest's, for a test in which the session was ended
                finished = False
                continue
            tags = {child.tag for child in case}
            outcome = FAILED if tags & {"failure", "error"} else PASSED
            if outcome == PASSED and ("skipped" in tags or case.get("status") == "notrun"):
                outcome = SKIPPED
            results.append((_pytest_id(case) if from_pytest else _junit_id(case), outcome))
    return Report.of(runner, results, finished=finished)


def _parse_xml(content: bytes) -> ElementTree.Element | None:
    try:
        return ElementTree.fromstring(content)  # expat limits the expansion of entities
    except (ElementTree.ParseError, ValueError, LookupError):  # the last two: of its encoding
        return None


def _junit_id(case: ElementTree.Element) -> str:
    return "::".join(filter(None, (case.get("classname"), case.get("name"))))


def _pytest_id(case: ElementTree.Element) -> str:
    """The id as on pytest's command line. The report has it with dots for `/` and `::`."""
    name, place, file = case.get("name", ""), case.get("classname", ""), case.get("file", "")
    module = file.removesuffix(".py").replace("/", ".")
    if not place:  # a whole file, which was skipped or could not be imported
        return file if module == name else name
    if file and f"{place}.".startswith(f"{module}."):
        return "::".join((file, *place.split(".")[module.count(".") + 1 :], name))
    # An inherited test has its base class's file.
    parts = place.split(".")
    end = next((n for n in range(len(parts), 1, -1) if not parts[n - 1][:1].isupper()), 1)
    return "::".join(("/".join(parts[:end]) + ".py", *parts[end:], name))


# Output

_UNITTEST_END = re.compile(r"^Ran (\d{1,9}) tests? in \S+\n\n(?:OK|FAILED|NO TESTS RAN)(.*)", re.M)
_UNITTEST_TEST = re.compile(
    r"^(\w+) \(([\w.]+)\)(?:\n.{1,200})? \.\.\. (ok|FAIL|ERROR|skipped|expected failure)", re.M
)
_UNITTEST_FAILURE = re.compile(r"^(?:FAIL|ERROR): (\w+) \(([\w.]+)\)()", re.M)
_GO_TEST = re.compile(r" *--- (PASS|FAIL|SKIP): (\S+)")
_GO_PACKAGE = re.compile(r"(ok  |FAIL)\t(\S+)")
_CARGO_TEST = re.compile(r"^test (.{1,1000}?) \.\.\. (ok|FAILED|ignored)", re.M)
_CARGO_END = re.compile(
    r"^test result: \w+\. (\d{1,9}) passed; (\d{1,9}) failed; (\d{1,9}) ignored", re.M
)
_TAP_PLAN = re.compile(r"^(?:1\.\.\d+|TAP version \d+)$", re.M)
_TAP_TEST = re.compile(r"^ *(not )?ok (\d+)(?: -)? ?(.*)", re.M)
_TAP_FILE = re.compile(r"(?=\S*test)\S*\.[cm]?[jt]s")


def read_output(text: str) -> Report | None:
    """The report of the runner that printed this, if any that we know did."""
    text = _COLOUR.sub("", text).replace("\r\n", "\n")
    return _unittest(text) or _go(text) or _cargo(text) or _tap(text)


def _unittest(text: str) -> Report | None:
    if not (ends := _UNITTEST_END.findall(text)):
        return None
    counts = Counter[str]()
    for ran, notes in ends:
        said = {name: int(n) for name, n in re.findall(r"(\w[\w ]{0,30})=(\d{1,9})", notes[:200])}
        failed = sum(said.get(each, 0) for each in ("failures", "errors", "unexpected successes"))
        skipped = said.get("skipped", 0) + said.get("expected failures", 0)
        counts += {FAILED: failed, SKIPPED: skipped, PASSED: max(int(ran) - failed - skipped, 0)}
    outcomes = {"ok": PASSED, "skipped": SKIPPED, "expected failure": SKIPPED}
    named = (
        (place if place.endswith(f".{name}") else f"{place}.{name}", outcomes.get(word, FAILED))
        for name, place, word in _UNITTEST_TEST.findall(text) + _UNITTEST_FAILURE.findall(text)
    )
    return Report("unittest", Report.of("unittest", named).tests, counts)


def _go(text: str) -> Report | None:
    """With `-v`, a package's tests end in PASS or FAIL, and then comes a line with its name."""
    outcomes = {"PASS": PASSED, "FAIL": FAILED, "SKIP": SKIPPED}
    results: list[tuple[str, str]] = []
    unplaced: list[tuple[str, str]] = []
    packages = ends = 0
    for line in text.split("\n"):
        ends += line == "PASS"
        if test := _GO_TEST.match(line):
            unplaced.append((test[2], outcomes[test[1]]))
        elif package := _GO_PACKAGE.match(line):
            results += ((f"{package[2]}::{name}", outcome) for name, outcome in unplaced)
            if package[1] == "FAIL" and all(outcome != FAILED for _, outcome in unplaced):
                results.append((package[2], FAILED))  # it did not build, or it panicked
            packages += package[1] != "FAIL"
            unplaced = []
    return Report.of("go test", results, finished=ends >= packages) if results else None


def _cargo(text: str) -> Report | None:
    if not (begun := len(re.findall(r"^running \d+ tests?$", text, re.M))):
        return None
    counts, ends = Counter[str](), _CARGO_END.findall(text)
    for passed, failed, ignored in ends:
        counts += {PASSED: int(passed), FAILED: int(failed), SKIPPED: int(ignored)}
    outcomes = {"ok": PASSED, "FAILED": FAILED, "ignored": SKIPPED}
    named = ((name, outcomes[word]) for name, word in _CARGO_TEST.findall(text))
    return Report("cargo test", Report.of("cargo test", named).tests, counts, len(ends) >= begun)


def _tap(text: str) -> Report | None:
    if not _TAP_PLAN.search(text):
        return None
    finished = re.search(r"^1\.\.\d+$", text, re.M) is not None
    return Report.of("TAP", _tap_results(text), finished=finished)


def _tap_results(text: str) -> Iterator[tuple[str, str]]:
    for failed, number, rest in _TAP_TEST.findall(text):
        name, _, directive = rest.partition("# ")
        name = name.strip() or number
        if directive[:4].upper() in ("SKIP", "TODO"):
            yield name, SKIPPED
        elif failed:
            yield name, FAILED
        else:  # Node passes a file that ends without running a test
            yield name, SKIPPED if _TAP_FILE.fullmatch(name) else PASSED
