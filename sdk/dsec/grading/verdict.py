"""Decides on a run's reward, and gives the reason for it. No I/O.

A run that claims success is compared with the baseline: the same command in the same grader,
without the agent's changes. An error is raised only if the baseline shows the same fault, so no
agent can cause one.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dsec.grading.commands import GraderCommand
from dsec.grading.reports import FAILED, PASSED, SKIPPED, Report, masked_id
from dsec.grading.run import Run
from dsec.grading.submission import Files
from dsec_events.api.grades import GradeRequest
from dsec_events.api.node_calls import unescape
from dsec_events.masking.masks import Mask
from dsec_events.model.errors import InvalidRequest

MAX_ID_PARTS = 8

_SOURCE = (".py", ".so", ".go", ".rs", ".js", ".mjs", ".cjs", ".ts", ".pm", ".rb", ".sh")
_SKIPS = re.compile(r"pytest\.(?:skip|xfail|importorskip)|from pytest|SkipTest")
_EXITS = re.compile(r"os\._exit|os\.Exit|process\.exit")
_NOT_FOUND = re.compile(r"([^\s:/]+): (?:command )?not found")
_PYTEST_USAGE = re.compile(r"ERROR: (file or directory )?not found: .*|error: unrecognized arg.*")
_RUNNER_TRACES = re.compile(rb"while loading conftest|/unittest/|/_pytest/")
_UNITTEST_ID = re.compile(r"(\w+) \(([\w.]+?)(?:\.\1)?\)")
_ENDINGS = {"timed_out": "timed out", "out_of_memory": "ran out of memory"}
_NO_REPORT = "No test was seen to pass: the command ended before the runner had reported."


class Verdict(NamedTuple):
    reward: float | None
    """`None` means that the reward is the fallback."""
    reason: str


class NeedsBaseline(Exception):
    """Raised by `Case.decide` when it has to be called again with the baseline."""


@dataclass(frozen=True, slots=True)
class Case:
    """The evidence that a reward is decided on."""

    request: GradeRequest
    command: GraderCommand
    files: Files
    run: Run
    mask: Mask | None = None
    """The grader's secrets, if it has any. The reason is logged, so it must hold none."""
    known_baseline: Run | None = None

    def decide(self) -> Verdict:
        """Return the verdict. Raise `InvalidRequest` for a caller's mistake, or `NeedsBaseline`."""
        reward, reason = self._judge()
        if reward is not None and reward >= self.request.fallback:  # so that no doubt pays
            is_in_doubt = self.files.doubts_success if reward > 0 else self.files.doubts_failure
            reward = None if is_in_doubt else reward
        if reward is None or reward <= 0:
            reason = " ".join((reason, *self._notes()))
        return Verdict(reward, reason)

    @property
    def _baseline(self) -> Run:
        if self.known_baseline is None:
            raise NeedsBaseline
        return self.known_baseline

    def _judge(self) -> Verdict:
        run, result = self.run, self.run.result
        if result.outcome != "exited":
            return Verdict(None, f"The command {_ENDINGS.get(result.outcome, 'was killed')}.")
        if (mistake := self._caller_mistake(run)) and mistake == self._caller_mistake(
            self._baseline
        ):
            raise InvalidRequest(
                f"the grader fails in the same way without the agent's changes: {mistake}"
            )
        if self.request.reward_file is None:
            failure = self._failure() or self._suspicion()
            return Verdict(0.0, failure) if failure else Verdict(1.0, self._success())
        if run.reward is None:
            return Verdict(None, f"{unescape(self.request.reward_file)} holds no number.")
        if run.reward > 0 and (failure := self._unmet_tests() or self._suspicion()):
            return Verdict(0.0, f"The reward file says {run.reward:g}, but: {failure}")
        return Verdict(run.reward, f"The reward file says {run.reward:g}.")

    def _caller_mistake(self, run: Run) -> str | None:
        """Describe what looks like a fault in the call's arguments, not in the tested code."""
        code, errors = run.result.exit_code, run.result.stderr[-4096:].decode(errors="replace")
        missing = _NOT_FOUND.search(errors) if code == 127 else None
        program = missing[1] if missing else None
        if code in (126, 127) and errors.startswith("dsec: "):  # it could not be started
            subject = errors.removeprefix("dsec: ").rpartition(": ")[0]
            if subject != self.command.words[0]:  # so it is the directory, or the user
                return errors.removeprefix("dsec: ").strip()
            program = None if "/" in subject else subject
        can_be_supplied = self.files.reaches_programs or "PATH" in self.command.words
        if program in self.command.words and not can_be_supplied:
            return f"there is no program {program!r}"
        if not self.command.runs_pytest:
            return None
        if re.search(r"No module named pytest$", errors, re.M) and not can_be_supplied:
            return "pytest is not installed"
        if self.files.submitted.has_tests:  # else the agent is to write them
            if code == 4 and (usage := _PYTEST_USAGE.search(errors)) and not self._tests_ran(run):
                return f"pytest says {usage[0]!r}"
            if code == 5 and run.report is not None and not run.report.tests:
                return "pytest finds no tests"
        return None

    @staticmethod
    def _tests_ran(run: Run) -> bool:
        """Whether pytest listed any test. It also says "not found" if an import failed."""
        return run.report is not None and bool(run.report.tests)

    def _failure(self) -> str | None:
        """Return why the run failed by its own report, or `None`."""
        report, code = self.run.report, self.run.result.exit_code
        if self.request.tests is not None:
            return self._unmet_tests()
        if report is not None and (failed := report.counts[FAILED]):
            names = [test for test, outcome in report.tests.items() if outcome == FAILED]
            if report.runner == "pytest" and names and all(map(_is_file, report.tests)):
                return f"pytest could not import its tests{_such_as(names, self.mask)}."
            example = _such_as(names, self.mask)
            return f"{failed:,} of {_tests(report.counts.total())} failed{example}."
        errors = self.run.result.stderr
        if self.mask is not None:  # first, as cutting or quoting would disguise a secret
            errors = self.mask.text(errors.decode(errors="replace")).encode()
        last_error = errors[-200:].decode(errors="replace").strip().split("\n")[-1]
        quoted = f": {last_error!r}" if last_error and report is None else ""
        return f"The command exited with {code}{quoted}." if code else None

    def _unmet_tests(self) -> str | None:
        if (required := self.request.tests) is None:
            return None
        report = self.run.report
        if report is None or not report.names_all:
            self._check_naming()
            return _NO_REPORT
        outcomes = _outcomes(report, required)
        unmet = [test for test in required if outcomes.get(test) != PASSED]
        if unknown := [test for test in unmet if test not in outcomes]:
            self._check_ids(unknown)
        if not unmet:
            return None
        example = _such_as(unmet, self.mask)
        return f"{len(unmet):,} of the {_tests(len(required))} required did not pass{example}."

    def _check_naming(self) -> None:
        """Raise if the command names no passing test, whatever the agent does."""
        baseline = self._baseline
        report = baseline.report or baseline.printed
        if not report.names_all if report else baseline.result.exit_code == 0:
            raise InvalidRequest(
                "`tests` needs each test's result, and the command does not name them. Make it "
                "verbose, or have it write a JUnit file and name that in `report`."
            )

    def _check_ids(self, unknown: list[str]) -> None:
        """Raise if `tests` names a test that does not exist.

        A test's parameters may come from the code under test, so they are ignored.
        """
        if _ran_everything(self.run) and _ran_everything(baseline := self._baseline):
            assert baseline.report is not None
            functions = [test.partition("[")[0] for test in unknown]
            if misspelt := set(functions) - _outcomes(baseline.report, functions).keys():
                raise InvalidRequest(
                    f"`tests` names {min(misspelt)!r}, which the command does not run, with the "
                    f"agent's changes or without. Its ids look like {min(baseline.report.tests)!r}."
                )

    def _suspicion(self) -> str | None:
        """Return why a run that claims success is not believed, or `None`."""
        report, submitted = self.run.report, self.files.submitted
        if self.request.report is False:
            return None
        # Node passes a file that ends without running a test.
        is_weak = report is None or (report.runner == "TAP" and any(map(_is_file, report.tests)))
        exits = [path for path, words in submitted.suspect.items() if _EXITS.search(words)]
        if is_weak and exits and submitted.has_tests:
            return f"No test was seen to pass, and {unescape(exits[0])} now ends the process."
        if report is None:
            return self._missing_report()
        if not report.finished:
            return f"The run of {report.runner} was ended before it had finished."
        if self.request.tests is not None:
            return None
        if not report.counts[PASSED]:
            return "No test was seen to pass."
        before = self._baseline.report or Report(report.runner)
        return self._newly_skipped(report, before) or _missing_tests(report, before, self.mask)

    def _missing_report(self) -> str | None:
        submitted = self.files.submitted
        if path := self.request.report:
            if self._baseline.report is None and (
                self._baseline.printed or self._baseline.result.exit_code == 0
            ):
                raise InvalidRequest(
                    f"the command writes no JUnit file at {path!r}, as `report` says"
                )
            return f"No test was seen to pass: there is no JUnit file at {unescape(path)}."
        has_source = submitted.arrived_count > len(submitted.arrived) or any(
            path.endswith(_SOURCE) for path in submitted.arrived
        )
        if not (submitted.has_tests or has_source or self.command.runs_pytest):
            return None
        baseline = self._baseline
        result, command = baseline.result, self.command
        # The fault that the agent is to fix may keep the runner from reporting there.
        was_stopped = (
            (command.runs_pytest and result.exit_code != 0)
            or (command.names_a_runner and result.outcome != "exited")
            or _RUNNER_TRACES.search(result.stdout + result.stderr)
        )
        return _NO_REPORT if baseline.report is not None or was_stopped else None

    def _newly_skipped(self, report: Report, before: Report) -> str | None:
        skipped = [test for test, outcome in report.tests.items() if outcome == SKIPPED]
        ran = {test: how for test, how in before.tests.items() if how != SKIPPED}
        files = {test.partition("::")[0] for test in ran if not _is_file(test)}
        new = [test for test in skipped if (test in ran and not _is_file(test)) or test in files]
        # The baseline could not import these, or the runner does not name them.
        unknown = [test for test in skipped if before.tests.get(test) != SKIPPED]
        more = unknown or report.counts[SKIPPED] > before.counts[SKIPPED]
        if new or (more and any(map(_SKIPS.search, self.files.submitted.suspect.values()))):
            return f"The agent's changes made tests skip{_such_as(new or unknown, self.mask)}."
        return None

    def _success(self) -> str:
        if self.request.tests is not None:
            return f"The {_tests(len(self.request.tests))} required passed."
        if (report := self.run.report) is None:
            return "The command exited with 0."
        skipped = f", and {count:,} skipped" if (count := report.counts[SKIPPED]) else ""
        return f"{_tests(report.counts[PASSED])} passed{skipped}."

    def _notes(self) -> Iterator[str]:
        submitted = self.files.submitted
        if not submitted.arrived_count:
            own = " to its service's own files" if self.files.around else ""
            yield f"No change{own} reached the grader."
        for path in submitted.absent[:3]:
            yield f"Neither the image nor the sandbox has {unescape(path)!r}."
        if self.files.hide:
            yield f"{self.files.hide[0]!r} was hidden from the grader, as from the agent."
        yield from self.files.notes


def _missing_tests(report: Report, before: Report, mask: Mask | None) -> str | None:
    """Return why the baseline's failed tests cannot be taken to pass now, or `None`."""
    if report.runner == "pytest" and report.tests and before.tests:
        # An id may change with its parameters, but their number must not shrink.
        had, has = (Counter(test.partition("[")[0] for test in r.tests) for r in (before, report))
        files = {test.partition("::")[0] for test in report.tests}
        missing = [
            test
            for test, outcome in before.tests.items()
            if outcome == FAILED
            and test not in report.tests
            and test not in files
            and has[function := test.partition("[")[0]] < had[function]
        ]
        return (
            f"Tests that fail without the changes are gone{_such_as(missing, mask)}."
            if missing
            else None
        )
    fixed = bool(before.counts[FAILED]) and not report.counts[FAILED]
    if report.counts[PASSED] >= before.counts[PASSED] + fixed:
        return None
    return (
        f"Tests went missing: {report.counts[PASSED]:,} passed, and without the agent's changes "
        f"{before.counts[PASSED]:,} pass and {before.counts[FAILED]:,} fail."
    )


def _outcomes(report: Report, ids: Iterable[str]) -> dict[str, str]:
    """Return the outcome of each id in the report.

    A file, class or function has its tests' worst.
    """
    spelt = {id: id for id in ids}
    if report.runner == "unittest":  # as it prints them
        spelt = {_UNITTEST_ID.sub(r"\2.\1", id): id for id in spelt}
    found: dict[str, str] = {}
    for test, outcome in report.tests.items():
        parts = test.partition("[")[0].split("::", MAX_ID_PARTS)
        names = {test, *("::".join(parts[:end]) for end in range(1, len(parts) + 1))}
        for name in names | ({parts[-1]} if report.runner != "pytest" else set()):
            id = spelt.get(name)
            if id is not None and (found.get(id, PASSED) == PASSED or outcome == FAILED):
                found[id] = outcome
    return found


def _is_file(test: str) -> bool:
    """Whether the id is a whole file: one that could not be imported, or that has no tests."""
    return (
        "::" not in test
        and " " not in test
        and test.endswith((".py", ".js", ".mjs", ".cjs", ".ts"))
    )


def _ran_everything(run: Run) -> bool:
    report = run.report
    if report is None or not (report.finished and report.tests and report.names_all):
        return False
    if report.runner == "pytest":
        is_cut = b"stopping after" in run.result.stdout[-4096:]
        return not (is_cut or any(map(_is_file, report.tests)))
    return not report.counts[FAILED] or (
        report.runner == "unittest" and not any("_FailedTest" in test for test in report.tests)
    )


def _tests(count: int) -> str:
    return f"{count:,} test{'s' * (count != 1)}"


def _such_as(names: list[str], mask: Mask | None) -> str:
    return f": {masked_id(names[0], mask)[:200]}{', and more' * (len(names) > 1)}" if names else ""
