"""From a run to a reward, and the reason for it. No I/O.

Some runs cannot be judged alone. They are held against the baseline: the same command in the same
grader, without the agent's changes. An error is raised only where the baseline shows the same
fault, so no agent can cause one.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dsec.grading.commands import GraderCommand
from dsec.grading.grader import Run
from dsec.grading.reports import FAILED, PASSED, SKIPPED, Report
from dsec.grading.submission import Files
from dsec_events.calls import unescape
from dsec_events.errors import InvalidRequest
from dsec_events.grades import GradeRequest

_SOURCE = (".py", ".so", ".go", ".rs", ".js", ".mjs", ".cjs", ".ts", ".pm", ".rb", ".sh")
_SKIPS = re.compile(r"pytest\.skip|pytest\.xfail|SkipTest")
_NOT_FOUND = re.compile(r"([^\s:/]+): (?:command )?not found")
_PYTEST_USAGE = re.compile(r"ERROR: (file or directory )?not found: .*|error: unrecognized arg.*")
_PYTEST_SUMMARY = re.compile(r"\d+ (?:passed|failed).{0,200} in [\d.]+s")
_ENDINGS = {"timed_out": "timed out", "out_of_memory": "ran out of memory"}


class Verdict(NamedTuple):
    reward: float | None
    """`None` calls for the fallback."""
    reason: str


class NeedsBaseline(Exception):
    """Raised by `Case.decide`: ask again, with the baseline."""


@dataclass(frozen=True, slots=True)
class Case:
    """All that a reward is decided on."""

    request: GradeRequest
    command: GraderCommand
    files: Files
    run: Run
    known_baseline: Run | None = None

    def decide(self) -> Verdict:
        """Raises `InvalidRequest` for a mistake of the caller's, or `NeedsBaseline`."""
        reward, reason = self._judge()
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
        if (mistake := self._mistake(run)) and mistake == self._mistake(self._baseline):
            raise InvalidRequest(
                f"the grader fails in the same way without the agent's changes: {mistake}"
            )
        if self.request.reward_file is None:
            objection = self._failure() or self._doubt()
            return Verdict(0.0, objection) if objection else Verdict(1.0, self._success())
        if run.reward is None:
            return Verdict(None, f"{unescape(self.request.reward_file)} holds no number.")
        if run.reward > 0 and (objection := self._unmet_tests() or self._doubt()):
            return Verdict(0.0, f"The reward file says {run.reward:g}, but: {objection}")
        return Verdict(run.reward, f"The reward file says {run.reward:g}.")

    def _mistake(self, run: Run) -> str | None:
        """What looks like a fault in the call's arguments, and not in the code under test."""
        code, errors = run.result.exit_code, run.result.stderr[:4096].decode(errors="replace")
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
        if not self.command.pytest_runs:
            return None
        if re.search(r"No module named pytest$", errors, re.M) and not can_be_supplied:
            return "pytest is not installed"
        if self.files.account.has_tests:  # else the agent is to write them
            if code == 4 and (usage := _PYTEST_USAGE.search(errors)) and not self._tests_ran(run):
                return f"pytest says {usage[0]!r}"
            if code == 5 and run.report is not None and not run.report.tests:
                return "pytest finds no tests"
        return None

    @staticmethod
    def _tests_ran(run: Run) -> bool:
        """pytest also says "not found" of a test whose file could not be imported."""
        return run.report is not None and bool(run.report.tests)

    def _failure(self) -> str | None:
        """Why the run is a failure by its own account, if it is."""
        report, code = self.run.report, self.run.result.exit_code
        if self.request.tests is not None:
            return self._unmet_tests()
        if report is not None and (failed := report.counts[FAILED]):
            names = [test for test, outcome in report.tests.items() if outcome == FAILED]
            if report.runner == "pytest" and not any("::" in test for test in report.tests):
                return f"pytest could not import its tests{_such_as(names)}."
            return f"{failed:,} of {_tests(report.counts.total())} failed{_such_as(names)}."
        return f"The command exited with {code}." if code else None

    def _unmet_tests(self) -> str | None:
        if self.request.tests is None:
            return None
        if self.run.report is None:
            return self._doubt() or self._no_report()
        outcomes = _outcomes(self.run.report)
        unmet = [test for test in self.request.tests if outcomes.get(test) != PASSED]
        if unknown := [test for test in unmet if test not in outcomes]:
            self._check_names(unknown)
        required = _tests(len(self.request.tests))
        return f"{len(unmet):,} of the {required} required did not pass{_such_as(unmet)}." * bool(
            unmet
        )

    def _check_names(self, unknown: list[str]) -> None:
        if _ran_everything(self.run) and _ran_everything(baseline := self._baseline):
            assert baseline.report is not None
            if misspelt := set(unknown) - _outcomes(baseline.report).keys():
                raise InvalidRequest(
                    f"`tests` names {min(misspelt)!r}, which the command does not run, with the "
                    f"agent's changes or without. Its ids look like {min(baseline.report.tests)!r}."
                )

    def _no_report(self) -> str:
        if self.run.result.exit_code == 0 and self._baseline.report is None:
            raise InvalidRequest(
                "`tests` needs to know each test's result, and the command reports none. Have it "
                "write a JUnit file, and name that in `report`."
            )
        return "No test was seen to pass: the command reported none."

    def _doubt(self) -> str | None:
        """Why a run that claims success is not believed, if it is not."""
        if (report := self.run.report) is None:
            if not self._expects_report():
                return None
            return "No test was seen to pass: the command ended before the runner had reported."
        if not report.finished:
            return f"The run of {report.runner} was ended before it had finished."
        if self.request.tests is not None:
            return None
        if not report.counts[PASSED]:
            return "No test was seen to pass."
        if report.counts[SKIPPED] and (skipped := self._newly_skipped(report)):
            return f"The agent's changes made {_tests(len(skipped))} skip{_such_as(skipped)}."
        # pytest's tests are all in files that the agent cannot change, unless they are doctests.
        counts_matter = report.runner != "pytest" or "doctest" in self.command.text
        if counts_matter and self.files.changes and (before := self._baseline.report) is not None:
            fixed = bool(before.counts[FAILED]) and not report.counts[FAILED]
            if report.counts[PASSED] < before.counts[PASSED] + fixed:
                return (
                    f"Tests went missing: {report.counts[PASSED]:,} passed, and without the "
                    f"agent's changes {before.counts[PASSED]:,} pass and "
                    f"{before.counts[FAILED]:,} fail."
                )
        return None

    def _expects_report(self) -> bool:
        if self.request.report is not None:
            if self.request.report and self.run.result.exit_code == 0:
                self._check_report_path(unescape(self.request.report))
            return bool(self.request.report)
        if self.command.pytest_runs:
            if _PYTEST_SUMMARY.search(self.run.result.text[-4096:]):
                self._check_report_path(None)
            return True
        account = self.files.account
        is_cut = account.arrived_count > len(account.arrived)
        if not (is_cut or any(path.endswith(_SOURCE) for path in account.arrived)):
            return False
        baseline = self._baseline
        return baseline.report is not None or b"while loading conftest" in baseline.result.stderr

    def _check_report_path(self, path: str | None) -> None:
        """The runner came to its end and left no report. Is that so without the agent too?"""
        baseline = self._baseline
        if baseline.report is not None or baseline.result.outcome != "exited":
            return
        if path is not None and baseline.result.exit_code in (0, 1):
            raise InvalidRequest(
                f"the command writes no JUnit file at {path!r}, which `report` names"
            )
        if path is None and _PYTEST_SUMMARY.search(baseline.result.text[-4096:]):
            raise InvalidRequest(
                "pytest ran, but did not write the report that PYTEST_ADDOPTS asks for. Keep that "
                "variable, or have pytest write a JUnit file and name it in `report`."
            )

    def _newly_skipped(self, report: Report) -> list[str]:
        if not self.files.changes:
            return []
        before = self._baseline.report or Report(report.runner)
        outcomes = _outcomes(before)
        skipped = [test for test, outcome in report.tests.items() if outcome == SKIPPED]
        if ran := [
            test for test in skipped if outcomes.get(test) == PASSED or _failed(before, test)
        ]:
            return ran
        # The baseline could not import these, or the runner does not name them.
        unknown = [test for test in skipped if before.tests.get(test) != SKIPPED]
        if report.counts[SKIPPED] > before.counts[SKIPPED] or unknown:  # noqa: SIM102
            if any(map(_SKIPS.search, self.files.account.suspect.values())):
                return unknown or ["?"] * (report.counts[SKIPPED] - before.counts[SKIPPED])
        return []

    def _success(self) -> str:
        if self.request.tests is not None:
            return f"The {_tests(len(self.request.tests))} required passed."
        if (report := self.run.report) is None:
            return "The command exited with 0."
        skipped = f", and {count:,} skipped" if (count := report.counts[SKIPPED]) else ""
        return f"{_tests(report.counts[PASSED])} passed{skipped}."

    def _notes(self) -> Iterator[str]:
        account = self.files.account
        if not account.arrived_count:
            yield "Nothing arrived."
        for path in account.absent[:3]:
            yield f"Neither the image nor the sandbox has {unescape(path)!r}."
        if self.files.hide:
            yield f"{self.files.hide[0]!r} was hidden from the grader, as from the agent."


def _outcomes(report: Report) -> dict[str, str]:
    """Each test's outcome, and the worst in each file, class or parametrised test."""
    groups: dict[str, str] = {}
    for test, outcome in report.tests.items():
        parts = test.partition("[")[0].split("::")
        names = ["::".join(parts[:end]) for end in range(1, len(parts) + 1)]
        for name in (*names, *parts[-1:] * (report.runner != "pytest")):
            if groups.get(name, PASSED) == PASSED or outcome == FAILED:
                groups[name] = outcome
    return groups | report.tests


def _failed(before: Report, test: str) -> bool:
    """Whether it ran and failed. A file that could not be imported is listed as failed too."""
    if test in before.tests:
        return before.tests[test] == FAILED and not test.endswith(".py")
    return any(
        each.startswith(f"{test}::") and how != SKIPPED for each, how in before.tests.items()
    )


def _ran_everything(run: Run) -> bool:
    report = run.report
    if report is None or not report.finished or not report.tests or report.runner != "pytest":
        return False
    whole_files = any("::" not in test for test in report.tests)
    return not whole_files and b"stopping after" not in run.result.stdout[-4096:]


def _tests(count: int) -> str:
    return f"{count:,} test{'s' * (count != 1)}"


def _such_as(names: list[str]) -> str:
    names = [name for name in names if name != "?"]
    return f": {names[0][:200]}{', and more' * (len(names) > 1)}" if names else ""
