"""Rewards on their way into the log: one event for each grader, however often it is sent."""

from collections import OrderedDict
from dataclasses import dataclass

from dsec_events import requests
from dsec_events.errors import Conflict, NotFound
from dsec_events.events import Graded
from dsec_events.fold import Verdict
from dsec_events.state import State
from dsec_services.intake import answers
from dsec_services.service import Ask, Incoming, Outputs, Send

REMEMBER_REWARDS = 100_000
MAX_WAITING = 16


@dataclass(slots=True)
class _Word:
    reward: float
    replies: list[str] | None
    """Of those who wait, until the event has landed."""


class Rewards:
    def __init__(self, state: State) -> None:
        self._state = state
        self._words: OrderedDict[tuple[int, str], _Word] = OrderedDict()

    def record(self, call: Incoming) -> Outputs:
        asked = call.parse(requests.Reward)
        sandbox = answers.find(self._state, call.project, asked.id)
        key = (sandbox.serial, asked.grader)
        if (word := self._words.get(key)) is None:
            word = self._words[key] = _Word(asked.reward, [call.reply])
            if len(self._words) > REMEMBER_REWARDS:
                self._words.popitem(last=False)
            event = Graded(call.project, asked.id, asked.grader, asked.reward, asked.outcome)
            yield Ask(event, lambda verdict: self._landed(word, asked.id, verdict))
        elif word.reward != asked.reward:
            raise Conflict(f"{asked.grader} has already given {asked.id} the reward {word.reward}")
        elif word.replies is None:
            yield call.answer(answers.describe(self._state, sandbox))
        else:
            word.replies = [*word.replies, call.reply][-MAX_WAITING:]

    def _landed(self, word: _Word, id: str, verdict: Verdict) -> Outputs:
        replies, word.replies = word.replies or [], None
        answer: object = NotFound(f"sandbox {id} ended too long ago to be given a reward")
        if verdict.sandboxes:
            answer = answers.describe(self._state, verdict.sandboxes[0])
        return [Send(reply, answer) for reply in replies]
