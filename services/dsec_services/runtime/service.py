"""The interface of a service: pure decisions, with no I/O and no clock.

Each method looks at the state and at what just happened, and yields what should happen next. The
runner carries that out. A service causes an effect only for an event that it has read back from the
log as accepted.
"""

import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from msgspec import Struct

from dsec_events.api import subjects, wire
from dsec_events.api.assignments import Heartbeat, Reconcile
from dsec_events.fold.verdicts import Verdict
from dsec_events.model.errors import Error, Problem, Unauthorized
from dsec_events.model.events import Event
from dsec_events.model.state import State

logger = logging.getLogger(__name__)

K = TypeVar("K")
T = TypeVar("T")
FromNode = TypeVar("FromNode", Heartbeat, Reconcile)


class Send(Struct, frozen=True):
    """Publish a plain message. With no subject, as for a call that wants no reply, do nothing."""

    subject: str
    message: object
    reply: str = ""


class AsyncTask(Struct, Generic[T], frozen=True):
    """Await `run` in a task, and pass its outcome and the time to `then`, for more outputs.

    No other decision is made between the end of `run` and `then`.
    """

    description: str
    run: Callable[[], Awaitable[T]]
    then: Callable[[T | Error, float], "Outputs"]

    async def outcome(self) -> T | Error:
        try:
            return await self.run()
        except Exception as error:
            return as_reply_error(error, self.description)


class AppendThen(Struct, frozen=True):
    """Append an event. Once it is read back, pass its verdict to `then`, for more outputs."""

    event: Event
    then: Callable[[Verdict], "Outputs"]


class CatchUpThen(Struct, frozen=True):
    """Read all that the log has now, and then call `then`, for more outputs. It may be dropped."""

    then: Callable[[], "Outputs"]


Effect: TypeAlias = Event | Send | AsyncTask[Any] | CatchUpThen
"""What the runner carries out."""
Output: TypeAlias = Effect | AppendThen
Outputs: TypeAlias = Iterable[Output]


class Incoming(Struct, frozen=True):
    """A message on one of a service's routes. `head` is its JSON, and `body` its raw bytes."""

    subject: str
    reply: str
    head: bytes
    body: memoryview = memoryview(b"")
    refusal: Problem | None = None
    """Why the log cannot take new work now, if it cannot."""

    @property
    def project(self) -> str:
        return subjects.project_of(self.subject)

    @property
    def node(self) -> str:
        """The sender of a message on a node's subject, which the server has authenticated."""
        return self.subject.split(".", 2)[1]

    def parse_own(self, kind: type[FromNode]) -> FromNode:
        """Parse a node's message about itself, and refuse one that names another node."""
        message = self.parse(kind)
        if message.node != self.node:
            raise Unauthorized(f"node {self.node} cannot speak for another")
        return message

    def check_node_serves(self, state: State, project: str) -> None:
        if not state.has_run_project(self.node, project):
            raise Unauthorized(f"node {self.node} holds no sandbox of that project")

    def parse(self, kind: type[T]) -> T:
        return wire.decode_call(self.head, kind)

    def check_backpressure(self) -> None:
        """Raise if the log cannot take new work. A retry of work in progress is exempt."""
        if self.refusal is not None:
            raise self.refusal.exception()

    def answer(self, message: object) -> Send:
        return Send(self.reply, message)


Handler: TypeAlias = Callable[[Incoming, float], Outputs]
"""Handles one message, given the time. An error that it raises becomes the reply."""


class Waiters(Generic[K, T]):
    """The calls in progress, by key, each with its callers. A retry joins the first call.

    Only the latest `limit` callers of each are answered. Earlier ones retry.
    """

    def __init__(self, limit: int = 16) -> None:
        self._limit = limit
        self._waiting: dict[K, list[T]] = {}

    def __contains__(self, key: K) -> bool:
        return key in self._waiting

    def __iter__(self) -> Iterator[K]:
        return iter(self._waiting)

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, key: K, caller: T) -> None:
        callers = self._waiting.setdefault(key, [])
        if caller in callers:
            callers.remove(caller)
        callers.append(caller)
        del callers[: -self._limit]

    def join(self, key: K, caller: T) -> bool:
        """Add the caller if the call is in progress, and say whether it is."""
        if in_progress := key in self._waiting:
            self.add(key, caller)
        return in_progress

    def pop(self, key: K) -> list[T]:
        return self._waiting.pop(key, [])

    def answer(self: "Waiters[K, str]", key: K, message: object) -> Outputs:
        """End the call, and send `message` to each caller. The callers must be reply subjects."""
        return [Send(reply, message) for reply in self.pop(key)]


def as_reply_error(error: Exception, description: str) -> Error:
    """Turn an exception into a reply, so that one request's fault does not end the service."""
    if isinstance(error, Error):
        return error
    logger.error("%s failed", description, exc_info=error)
    return Error(f"{description} failed: {error!r}. The service's log has more.")


class Service:
    """The base of the five services. The runner calls these hooks while it holds `role`."""

    role: ClassVar[str]
    ignores: ClassVar[tuple[type[Event], ...]] = ()
    """The kinds of events for which `on_event` is not called."""

    def __init__(self, state: State) -> None:
        self.state = state

    def routes(self) -> Mapping[str, Handler]:
        """The subjects that the service listens on. The runner asks again at each tick."""
        return {}

    def recover(self, now: float) -> Outputs:
        """Called when the service wins its role, to finish what the last holder left undone."""
        return ()

    def on_own_verdict(self, verdict: Verdict) -> Outputs:
        """Called, in order, for each of its own events that is read back, except `AppendThen`s."""
        return ()

    def on_event(self, verdict: Verdict, now: float) -> Outputs:
        """Called for every folded event that is not a repeat, whoever wrote it."""
        return ()

    def on_batch_end(self, now: float) -> Outputs:
        """Called once the events that have arrived are folded, for decisions made in bulk."""
        return ()

    def tick(self, now: float) -> Outputs:
        """Called periodically, except while the runner is cut off from the log or is behind."""
        return ()
