"""A sandbox's secrets: given to its commands, and kept out of its record."""

import asyncio
import itertools
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from dsec_events.api import wire
from dsec_events.api.node_calls import NO_SECRETS, escape, key_source, unescape
from dsec_events.masking.keys import MARK, is_key, placeholder
from dsec_events.masking.masks import MIN_MASKED_BYTES, Mask
from dsec_events.masking.notes import mask_note
from dsec_events.masking.shared import SHARED_ORIGIN, Place
from dsec_events.model import steps
from dsec_events.model.errors import Conflict, InvalidRequest
from dsec_events.model.steps import AnyAction, Ending
from dsec_nodes.exec.journal import Journal
from dsec_nodes.exec.tasks import wait_at_most

MAX_PASSED_KEYS = 64
"""A further key is masked only in the `env` that has it."""


class Secrets:
    """Masks a sandbox's own secrets, its parent's in memory or in layers, and commands' keys.

    In a composition, it also masks those of the other members. New commands are given only the
    first kind. A sandbox with none of these has no `Secrets`.
    """

    def __init__(self, sandbox: str, names: tuple[str, ...], journal: Journal) -> None:
        self._sandbox = sandbox
        self._names = names
        self._journal = journal
        self._passed = journal.passed_keys()
        self._sources = journal.key_sources()
        self._inherits = bool(journal.inherited_secrets() or journal.layer_secrets())
        self.shared = journal.shared_secrets()
        """Those of all members of its composition. The list only grows."""
        self.shared_mask = Mask({}, shared=self.shared)
        """It has no name that a member could guess, so it suits what several can write to."""
        self._mask: Mask | None = None
        self._arrived = asyncio.Event()
        self.has_values = (kept := journal.secrets()) is not None or not names
        """Whether those of its `create` are here. After a recovery, keys may still be missing."""
        self.values = kept or {}
        self._make_mask()

    @property
    def mask(self) -> Mask:
        if self._mask is not None:
            return self._mask
        if not self.has_values:
            raise Conflict(
                f"sandbox {self._sandbox} has not been given the values of its secrets "
                f"({', '.join(self._names)}); send its create again, with its id and `secrets`",
                reason=NO_SECRETS,
            )
        lacking = (label for label in self._sources if label not in self._passed)
        raise Conflict(
            f"sandbox {self._sandbox} has lost its node, and with it the keys that commands had in "
            f"their `env` ({', '.join(lacking)}); make any call with the handle that sent them",
            reason=NO_SECRETS,
        )

    def accept(self, values: dict[str, str]) -> None:
        if values.keys() != set(self._names):
            raise InvalidRequest(
                f"sandbox {self._sandbox} takes the secrets {', '.join(self._names)}, all at once"
            )
        if not self.has_values:
            self._journal.save_secrets(values)
            self.values, self.has_values = values, True
            self._make_mask()
        elif values != self.values:
            raise Conflict(f"sandbox {self._sandbox} has other values for its secrets")

    def accept_keys(self, keys: dict[str, str]) -> None:
        """Take back those of the commands' keys, by their sources, that a recovery has lost."""
        if self._mask is None:
            known = {label: keys[each] for label, each in self._sources.items() if each in keys}
            known |= self._passed
            if known != self._passed:
                self._set_passed({label: known[label] for label in self._sources if label in known})

    def add_keys(self, keys: dict[str, str], step_id: str | None = None) -> None:
        """Mask these keys of a command's `env` from now on. A name's second value is NAME_2.

        With `step_id`, it notes which command brought each, so that another node can ask for it.
        """
        passed, known = dict(self._passed), {value for _, value in self.mask.secrets}
        sources = dict(self._sources)
        for name, value in keys.items():
            if value not in known and len(passed) < MAX_PASSED_KEYS:
                labels = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
                taken = {*passed, *self._names}
                passed[label := next(each for each in labels if each not in taken)] = value
                known.add(value)
                if step_id is not None:
                    sources[label] = key_source(step_id, name)
        if sources != self._sources:  # first: if the value is then not saved, its sender has it
            self._journal.save_key_sources(sources)
            self._sources = sources
        if passed != self._passed:
            self._set_passed(passed)

    def add_shared(self, places: Sequence[Place]) -> None:
        """Mask these secrets of its composition from now on."""
        if len(shared := [*dict.fromkeys((*self.shared, *places))]) > len(self.shared):
            self._journal.save_shared_secrets(shared)
            self.shared, self.shared_mask = shared, Mask({}, shared=shared)
            self._make_mask()

    def own_places(self) -> list[Place]:
        """What it masks so far, apart from what its composition has told it."""
        places = self._mask.places if self._mask else ()
        return [p for p in places if p[2] < SHARED_ORIGIN and len(p[1]) >= MIN_MASKED_BYTES]

    @property
    def has_others(self) -> bool:
        """Whether it masks any but the sandbox's own."""
        of_members = {*self.shared_mask.values} - {value for _, value, _ in self.own_places()}
        return self._inherits or bool(self._passed or self._sources or of_members)

    @property
    def has_arrived(self) -> bool:
        return self._arrived.is_set()

    async def arrived(self) -> None:
        await self._arrived.wait()

    async def wait(self, seconds: float) -> Mask:
        """Wait for the values. They are sent after the sandbox starts, so a client can be first."""
        await wait_at_most(seconds, self._arrived)
        return self.mask

    def mask_action(self, action: AnyAction) -> AnyAction:
        """Mask an action's text. Its bytes were masked as they came in."""
        if isinstance(action, steps.Note):
            return replace(action, data=mask_note(self.mask, action.data))
        masked = steps.map_text(action, self._exact_text)  # as a replay puts the values back
        if not isinstance(masked, steps.Run):
            return masked
        if any(self._text(path) != path for path in (*masked.files, *masked.outputs)):
            raise InvalidRequest("a path in `files` or `outputs` holds a secret; rename it")
        env = {name: self._variable(name, value) for name, value in masked.env.items()}
        labels = {name: self.mask.text(value) for name, value in masked.labels.items()}
        return replace(masked, env=env, labels=labels)

    def mask_json(self, encoded: memoryview) -> object:
        try:
            return mask_note(self.mask, msgspec.json.decode(encoded))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidRequest(f"cannot read the JSON to mask: {error}") from None

    def mask_problem(self, ending: Ending) -> Ending:
        if self._mask is None:
            return ending
        if (submitted := ending.submitted) is not None:  # a file may be named after a secret
            arrived = tuple(map(self._text, submitted.arrived))
            dropped = {self._text(path): why for path, why in submitted.dropped.items()}
            suspect = {self._text(path): self._text(why) for path, why in submitted.suspect.items()}
            submitted = replace(submitted, arrived=arrived, dropped=dropped, suspect=suspect)
            return replace(ending, submitted=submitted)
        if (problem := ending.problem) is None:
            return ending
        return replace(ending, problem=replace(problem, message=self._mask.text(problem.message)))

    def _set_passed(self, passed: dict[str, str]) -> None:
        self._journal.save_passed_keys(passed)
        self._passed = passed
        self._make_mask()

    def _make_mask(self) -> None:
        """There is none until every value is here."""
        if not self.has_values or self._sources.keys() - self._passed.keys():
            return
        inherited, of_layers = self._journal.inherited_secrets(), self._journal.layer_secrets()
        self._mask = Mask(self.values, inherited, self._passed.items(), of_layers, self.shared)
        self._arrived.set()

    def _variable(self, name: str, value: str) -> str:
        if is_key(name, value) and value.encode() not in self.mask.values:
            return placeholder(name)  # it came after `MAX_PASSED_KEYS`
        return self.mask.exact_text(value)

    def _text(self, escaped: str) -> str:
        return escape(self.mask.text(unescape(escaped)))

    def _exact_text(self, escaped: str) -> str:
        return escape(self.mask.exact_text(unescape(escaped)))


def is_masked(action: AnyAction) -> bool:
    """Whether the record's text may differ from what the client sent."""
    return MARK.encode() in wire.encode(action)
