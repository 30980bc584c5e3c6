"""Rewards on their way into the log: one event for each grader, however often it is sent."""

from collections import OrderedDict
from dataclasses import dataclass

from msgspec.structs import asdict, replace

from dsec_events.errors import Conflict, InvalidRequest, NotFound
from dsec_events.events import Graded
from dsec_events.fold import Verdict
from dsec_events.grades import MAX_REWARD_CALL_BYTES, Reward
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
        self._words: OrderedDict[tuple[str, int | None, str], _Word] = OrderedDict()

    def record(self, call: Incoming) -> Outputs:
        if len(call.head) > MAX_REWARD_CALL_BYTES:
            raise InvalidRequest(
                f"a reward may have {MAX_REWARD_CALL_BYTES:,} bytes with its metadata, and this "
                f"has {len(call.head):,}"
            )
        asked = call.parse(Reward)
        if asked.serial is None or asked.id in self._state.project(call.project).sandboxes:
            asked = replace(asked, serial=answers.find(self._state, call.project, asked.id).serial)
        key = (call.project, asked.serial, asked.grader)
        if (word := self._words.get(key)) is None:
            word = self._words[key] = _Word(asked.reward, [call.reply])
            if len(self._words) > REMEMBER_REWARDS:
                self._words.popitem(last=False)
            event = Graded(call.project, **asdict(asked))
            yield Ask(event, lambda verdict: self._landed(word, event, verdict))
        elif word.reward != asked.reward:
            raise Conflict(f"{asked.grader} has already given {asked.id} the reward {word.reward}")
        elif word.replies is None:
            yield call.answer(self._describe(call.project, asked.id))
        else:
            word.replies = [*word.replies, call.reply][-MAX_WAITING:]

    def _landed(self, word: _Word, event: Graded, verdict: Verdict) -> Outputs:
        replies, word.replies = word.replies or [], None
        answer: object = NotFound(f"sandbox {event.id} ended too long ago to be given a reward")
        if verdict.accepted:
            answer = self._describe(event.project, event.id)
        return [Send(reply, answer) for reply in replies]

    def _describe(self, project: str, id: str) -> object:
        sandbox = self._state.project(project).sandboxes.get(id)
        return {} if sandbox is None else answers.describe(self._state, sandbox)
