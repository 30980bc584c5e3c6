"""Puts a recording's masked secrets back into each step's input, and keeps them out of diffs."""

import math
import re
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence

from dsec_events.api import wire
from dsec_events.api.node_calls import escape
from dsec_events.masking.keys import MARK, key_labels, placeholder
from dsec_events.masking.masks import ESCAPED_MARK, LAYER_ORIGIN, PART, RUN, Mask, shared_name
from dsec_events.masking.shared import SHARED_ORIGIN, Place, given_to, origin_of, without_tags
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.steps import Payload, Run, payloads_of
from dsec_replay.recording import Recording
from dsec_replay.rerun.results import Stream

_MASKED = b"[secret]"

_Runs = Iterable[tuple[int, int, int]]


class Secrets:
    """The values that the caller has given for a recording's secrets."""

    def __init__(self, recording: Recording, given: Mapping[str, str]) -> None:
        if member := recording.spec.member:  # two services may have one name for two secrets
            given = given_to(member.service, given, services=())
        self._first_steps = passed = _passed(recording)
        names = sorted({*recording.spec.secret_names, *_inherited(recording)} - {*passed})
        if missing := [name for name in (*names, *passed) if name not in given]:
            raise InvalidRequest(
                f"sandbox {recording.id} had secrets, whose values are never recorded. Give "
                f"{', '.join(missing)} again, with --secret NAME or `secrets`."
            )
        self.of_create = {name: given[name] for name in names}
        self.values = {name: given[name] for name in (*names, *passed)}
        self._recording = recording
        self._passed = [(name, given[name]) for name in passed]
        self._of_layers: Iterable[tuple[str, str]] = ()
        self._set_mask(())

    @property
    def has_any(self) -> bool:
        return bool(self._mask.places)

    def set_layer_secrets(self, of_layers: Iterable[tuple[str, str]]) -> None:
        """Add the secrets that the replay's layers hold, which the caller need not give."""
        self._of_layers = of_layers
        self._set_mask(())

    @staticmethod
    def share(members: Sequence["Secrets"]) -> None:
        """Have each member of a composition know the secrets of all, as on its node."""
        named = {
            (shared_name(member.service, name), value)
            for each in members
            if (member := each._recording.spec.member)
            for name, value, origin in each._mask.places
            if origin < SHARED_ORIGIN
        }
        for each in members:
            each._set_mask([(name, value, origin_of(name)) for name, value in sorted(named)])

    def _set_mask(self, shared: Sequence[Place]) -> None:
        self._mask = Mask(self.of_create, (), self._passed, self._of_layers, shared)
        self._marks: dict[str, tuple[str, float]] = {
            placeholder(name): (
                escape(value.decode()),
                self._first_steps.get(name.partition(PART)[0], 0),
            )
            for name, value, _ in self._mask.places
        }
        # A node escapes only once it has something to mask, which may be of another sandbox.
        spec, firsts = self._recording.spec, [step for _, step in self._marks.values()]
        first = 0 if spec.member or spec.origin else min(firsts, default=math.inf)
        self._marks[ESCAPED_MARK] = MARK, first
        self._mark = re.compile("|".join(map(re.escape, self._marks)))

    async def check(self, last_step: int) -> None:
        """Fail before any step is done, if an input's masks do not fit the values."""
        places = {(len(value), origin) for _, value, origin in self._mask.places}
        shared = {origin for _, origin in places if origin >= SHARED_ORIGIN}
        for step in self._recording.steps[:last_step]:
            for payload in payloads_of(step.action):
                for _, size, origin in RUN.iter_unpack(await self._table(payload)):
                    if (origin < LAYER_ORIGIN or origin in shared) and (size, origin) not in places:
                        raise InvalidRequest(
                            f"the input of step {step.step} held a secret of {size} bytes, and no "
                            f"given value fits there. Give {', '.join(self.values) or 'secrets'} "
                            "with the lengths that they had."
                        )

    def text(self, step: int, masked: str) -> str:
        """Unmask a command, a path or the like. Before a key came, its placeholder was text."""

        def unmask(found: re.Match[str]) -> str:
            value, first_step = self._marks[found[0]]
            return value if step >= first_step else found[0]

        return self._mark.sub(unmask, without_tags(masked))

    async def chunks(self, payload: Payload) -> AsyncIterator[bytes]:
        """Yield an input, unmasked."""
        table, offset = await self._table(payload), 0
        async for chunk in self._recording.chunks(payload):
            runs = len(table) // RUN.size
            yield self._mask.unmask(chunk, offset, runs, lambda at, size: table[at : at + size])
            offset += len(chunk)

    async def recorded(self, payload: Payload | None, size: int, cut: int | None) -> Stream:
        """Return a recorded output, ready to compare."""
        if payload is None:
            return Stream(dropped=size)
        data, runs = (
            await self._recording.read(payload),
            RUN.iter_unpack(await self._table(payload)),
        )
        # An older node did not mask a password inside a value.
        missed = self._runs_in(data, 0) if self._mask.finds(data) else []
        return _stream(data, sorted([*runs, *missed]), size, cut)

    def replayed(self, data: bytes, size: int, cut: int | None) -> Stream:
        """Return a replayed output, masked as a node would mask it."""
        runs = []
        if self._mask.places:
            done, partial_matches = 0, [] if cut is None else self._mask.partial_matches(data, cut)
            for match in [*partial_matches, (len(data), 0, 0)]:
                runs += self._runs_in(data[done : match[0]], done)
                done = match[0] + match[1]
            runs = sorted(runs + partial_matches)
        return _stream(data, runs, size, cut)

    def _runs_in(self, data: bytes, offset: int) -> list[tuple[int, int, int]]:
        tables = (table for _, table in self._mask.mask_chunks([data], offset))
        return list(RUN.iter_unpack(b"".join(tables)))

    async def _table(self, payload: Payload) -> bytes:
        table = b"" if payload.masked is None else await self._recording.read(payload.masked)
        if len(table) % RUN.size:
            raise InvalidRequest(
                f"a table of masks in the recording {self._recording.id} is damaged"
            )
        return table


def _passed(recording: Recording) -> dict[str, int]:
    """Return the names of the keys that commands had in their `env`, each with its first step."""
    first: dict[str, int] = {}
    for step in recording.steps:
        for label in key_labels(step.action.env) if isinstance(step.action, Run) else ():
            if label not in recording.spec.secret_names:
                first.setdefault(label, step.step)
    return first


def _inherited(recording: Recording) -> list[str]:
    """Return the secrets that a memory fork's steps name, which its spec may not list."""
    if recording.spec.origin is None:
        return []
    actions = wire.encode([step.action for step in recording.steps]).decode()
    return re.findall(rf"{re.escape(MARK)}(\w+)(?:{PART}[\w:]*)?\]", actions)


def _stream(data: bytes, runs: _Runs, size: int, cut: int | None) -> Stream:
    """Replace each secret by one word, so that a new value of another length is no difference."""
    spans = [(start, start + length) for start, length, _ in runs]

    def part(low: int, high: int) -> bytes:
        pieces = []
        for start, end in spans:
            if low <= start < high:
                pieces += [data[low:start], _MASKED]
                low = end
        return b"".join([*pieces, data[low:high]])

    cut = len(data) if cut is None else cut
    return Stream(part(0, cut), size - len(data), part(cut, len(data)))
