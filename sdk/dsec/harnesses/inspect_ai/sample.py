"""One attempt at a sample: its sandboxes, its first fault and its scores.

A sample that met a fault is not scored, even if its code caught the exception. Inspect has nothing
public for that, or for a sandbox to see the scores.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress

from inspect_ai.log._samples import sample_active
from inspect_ai.scorer import CORRECT, INCORRECT, NOANSWER, PARTIAL, Score, value_to_float

import dsec
from dsec.compose.model import Project
from dsec.harnesses import rewards
from dsec.harnesses.faults import FaultGuard
from dsec.harnesses.inspect_ai.conversation import Conversation
from dsec.harnesses.messages import Messages
from dsec.harnesses.services import Services, replicas

HARNESS = "inspect"

_LETTERS = (CORRECT, PARTIAL, INCORRECT, NOANSWER)
_WORDS = ("yes", "no", "true", "false")

logger = logging.getLogger(__name__)


class Sample:
    """The sample that is current when this is made. `project` is its Compose file's, if any."""

    def __init__(self, services: Services, project: Project | None = None) -> None:
        self.services = services
        self.guard = FaultGuard(self._fail)
        self._project = project
        self._active = sample_active()
        self.messages = Messages(services.main)
        self._conversation = self._active and Conversation(self._active, self.messages)

    async def running(self) -> list[str]:
        """Return the default service and then the others, but none whose work is already done."""
        default, *others = self.services.sandboxes
        if not (others and (app := self.services.composition)):
            return [default]
        members = (await app.info()).services.values()
        exited = {each.id for each in members if each.main and each.main.state == "exited"}
        return [default, *(n for n in others if self.services.sandboxes[n].id not in exited)]

    async def forwards(self, service: str) -> dict[int, tuple[str, int]]:
        """Return a local host and port for each TCP port that a service publishes."""
        found = {}
        if (project := self._project) and (app := self.services.composition):
            for port in project.model.services[service].ports:
                if port.protocol == "tcp":
                    address = await app.address(replicas(project, service)[0], port.target)
                    host, _, local = address.rpartition(":")
                    found[port.target] = host, int(local)
        return found

    async def stop(self, *, interrupted: bool) -> None:
        """Record the scores and stop the sandboxes. After a fault, withdraw them and raise it."""
        if not interrupted:
            await self.services.check_sidecars(self.guard)
        if (fault := self.guard.fault) is not None:
            for score in self._scores.values():  # metrics count those of a failed sample too
                score.value, score.explanation = math.nan, f"Withdrawn, as dsec failed: {fault}"
        await self.record()
        await self.services.stop()
        if not interrupted:
            self.guard.check()

    async def record(self) -> None:
        """Record the last messages, and the scores."""
        if self._conversation:
            self._conversation.end()
        await self.messages.close(after_fault=self.guard.fault is not None)
        if self.guard.fault is None:
            try:
                await rewards.record(self.services.main, HARNESS, dict(numbers(self._scores)))
            except dsec.Error as error:
                logger.warning(f"The scores of {self.services.main.id} are not in dsec: {error}")

    @property
    def _scores(self) -> dict[str, Score]:
        state = self._active and self._active.live_state
        return (state.scores if state else None) or {}

    def _fail(self, fault: dsec.Error) -> dsec.Error:
        """Cancel the sample's solvers, and make `fault` its error."""
        if self._active:
            self._active.sentinel_failed(fault)
        return fault


def numbers(scores: Mapping[str, Score]) -> Iterator[tuple[str, float]]:
    """Yield each score as Inspect's metrics read it, and each part of a dict or a list.

    Other text is left out. Inspect would take it for 0, but only its own metric knows its meaning.
    """
    for scorer, score in scores.items():
        parts: Mapping[str, object]
        match score.value:
            case Mapping() as values:
                parts = {f"{scorer}_{key}": value for key, value in values.items()}
            case [*values]:
                parts = {f"{scorer}_{index}": value for index, value in enumerate(values)}
            case value:
                parts = {scorer: value}
        for name, part in parts.items():
            if isinstance(part, str) and (part in _LETTERS or part.lower() in _WORDS):
                yield name, value_to_float()(part)
            elif isinstance(part, str | int | float):
                with suppress(ValueError, OverflowError):
                    yield name, float(part)
