"""`Grade`, and its conversion to and from the `Explanation` that the log stores."""

from collections import defaultdict
from dataclasses import dataclass, field

from dsec.grading.reports import masked_id
from dsec.result import Result
from dsec_events.api import wire
from dsec_events.api.node_calls import escape, unescape
from dsec_events.masking.masks import Mask
from dsec_events.model.events import Explanation

MAX_LOGGED_TEST_BYTES = 2 << 20
"""The limit on the size of the test ids in one event."""
NOT_STARTED = "The services started in a copy, but not beside the live ones"
"""It begins the reason for the only `no_reward` whose command has not run."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Grade:
    """The result of `Sandbox.grade`: the reward, and how it came about.

    A fault of the platform is raised as an exception, and never becomes a grade.
    """

    reward: float
    outcome: str
    """`scored`, `no_reward` or `files_refused`. The last two have the `fallback` as reward."""
    result: Result | None = field(repr=False)
    """The result of the grader's command, or `None` if that has not run."""
    grader: str
    """The id of the sandbox that the command ran in."""
    refusal: str | None = field(default=None, repr=False)
    """Why the files were refused."""
    reason: str = ""
    """Why the reward is what it is, in words."""
    tests: dict[str, str] = field(default_factory=dict, repr=False, hash=False)
    """Each test's id, with `passed`, `failed` or `skipped`."""
    arrived: tuple[str, ...] = field(default=(), repr=False)
    """The changed paths that reached the grader."""
    dropped: dict[str, str] = field(default_factory=dict, repr=False, hash=False)
    """The changed paths that did not reach the grader, each with the reason."""
    suspect: dict[str, str] = field(default_factory=dict, repr=False, hash=False)
    """The changed files with new code that could forge a result, each with the matching words."""


def tests_that_fit(grade: Grade, bytes_left: int) -> dict[str, str]:
    """Return as many tests as fit in `bytes_left` of JSON. Passed tests are left out first."""
    kept = {}
    for test, outcome in sorted(grade.tests.items(), key=lambda each: each[1] == "passed"):
        if (bytes_left := bytes_left - len(wire.encode((test, outcome)))) < 0:
            break
        kept[test] = outcome
    return kept


def explanation_of(grade: Grade, arguments: str, mask: Mask | None = None) -> Explanation:
    """Return what the log keeps of a grade. `mask` has the secrets that a test id may hold."""
    kept = defaultdict[str, list[str]](list)
    for test, outcome in tests_that_fit(grade, MAX_LOGGED_TEST_BYTES).items():
        kept[outcome].append(masked_id(test, mask))
    return Explanation(
        reason=grade.reason,
        tests={outcome: tuple(tests) for outcome, tests in kept.items()},
        tests_omitted=len(grade.tests) - sum(map(len, kept.values())),
        arrived=tuple(map(escape, grade.arrived)),
        dropped={escape(path): why for path, why in grade.dropped.items()},
        suspect={escape(path): words for path, words in grade.suspect.items()},
        arguments=arguments,
    )


def grade_of(
    reward: float, outcome: str, grader: str, result: Result | None, explanation: Explanation
) -> Grade:
    return Grade(
        reward=float(reward),
        outcome=outcome,
        result=result,
        grader=grader,
        refusal=explanation.reason if outcome == "files_refused" else None,
        reason=explanation.reason,
        tests={test: state for state, tests in explanation.tests.items() for test in tests},
        arrived=tuple(map(unescape, explanation.arrived)),
        dropped={unescape(path): why for path, why in explanation.dropped.items()},
        suspect={unescape(path): words for path, words in explanation.suspect.items()},
    )
