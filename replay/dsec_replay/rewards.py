"""A reward as exports hold it: with its reasons, and with what its grader printed."""

from datetime import UTC, datetime
from typing import Any

import msgspec

from dsec_events.api.control_calls import History
from dsec_events.model.events import Explanation, Graded, name_of_reward
from dsec_events.model.steps import Payload, Step
from dsec_replay.jsonwriter import readable, text_of


def rewards_in(history: History) -> list[Graded]:
    graded = (each for each in history.events if each.kind == "graded" and each.accepted)
    return [msgspec.convert(each.data, Graded) for each in graded]


def reward_record(reward: Graded, tests_step: Step | None) -> dict[str, Any]:
    """Flatten a reward. `tests_step` is the grader's command, if dsec ran one."""
    why = reward.explanation or Explanation(reason="")
    record = {
        "name": name_of_reward(reward.name, reward.grader),
        "grader": reward.grader,
        "reward": reward.reward,
        "outcome": reward.outcome,
        "at": datetime.fromtimestamp(reward.at, UTC),
        "reason": readable(why.reason) or None,
        "metadata": reward.metadata,
        "tests": {readable(id): outcome for outcome, ids in why.tests.items() for id in ids},
        "dropped": {readable(path): cause for path, cause in why.dropped.items()},
        "suspect": {readable(path): words for path, words in why.suspect.items()},
        "exit_code": None,
        "stdout": None,
        "stderr": None,
    }
    if tests_step is not None and (result := tests_step.result) is not None:
        record["exit_code"] = result.exit_code
        record["stdout"] = text_of(tests_step, result.stdout or Payload(0))
        record["stderr"] = text_of(tests_step, result.stderr or Payload(0))
    return record
