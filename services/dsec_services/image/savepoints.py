"""Keeps sandboxes' savepoints: grants their space, serves them, and deletes them when they expire.

Nodes write the deltas. Only the project that reserved a sandbox's space can have them read.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice, takewhile

from msgspec.structs import replace

from dsec_events.api import subjects
from dsec_events.api.control_calls import Call, CollectGarbage, LayerInfo
from dsec_events.api.savepoint_calls import (
    BuildLayer,
    DeltaCall,
    FileDiffs,
    ReadDiffs,
    ReserveSpace,
    SavepointLayer,
)
from dsec_events.fold.verdicts import SetAside, Verdict
from dsec_events.model.errors import Error, NotFound, QuotaExceeded, SandboxEnded, Unauthorized
from dsec_events.model.events import SavepointsDeleted, SavepointsExpired, SavepointsReserved
from dsec_events.model.savepoints import KeptSavepoints
from dsec_events.model.state import Project, State
from dsec_services.image.catalog import LayerCatalog
from dsec_services.image.limits import MAX_CALLERS, check_task_limit
from dsec_services.image.storage import Storage
from dsec_services.runtime.service import AppendThen, AsyncTask, Handler, Incoming, Outputs, Waiters

logger = logging.getLogger(__name__)

SWEEP_SECONDS = 5.0
MAX_KEPT = 200_000
"""How many sandboxes of one project have savepoints. Past this, the oldest that have ended go."""
MAX_EXPIRED_AT_ONCE = 20_000
MAX_DELETED_AT_ONCE = 200
MAX_REMEMBERED = 256
"""How many of the layers made last are remembered, for further forks from the same step."""

_Key = tuple[str, DeltaCall]


class SavepointKeeper:
    def __init__(self, state: State, storage: Storage, catalog: LayerCatalog) -> None:
        self._state = state
        self._storage = storage
        self._catalog = catalog
        self._waiters = Waiters[_Key, str](MAX_CALLERS)
        self._built: dict[_Key, SavepointLayer] = {}
        self._sweep_at = 0.0
        self._deleting: set[str] = set()

    def routes(self) -> Mapping[str, Handler]:
        return {
            subjects.reserve(): self._reserve,
            subjects.served(subjects.IMAGE_FROM_SAVEPOINT): self._build,
            subjects.served(subjects.IMAGE_DIFF): self._diff,
            subjects.served(subjects.IMAGE_GC): self._collect,
        }

    def tick(self, now: float) -> Outputs:
        if now < self._sweep_at:
            return
        self._sweep_at = now + SWEEP_SECONDS
        for name, project in self._state.projects.items():
            if serials := _first(MAX_EXPIRED_AT_ONCE, _due(project, now)):
                yield SavepointsExpired(name, serials)
            yield from self._delete_expired(name, project)

    def _reserve(self, call: Incoming, now: float) -> Outputs:
        args = call.parse(ReserveSpace)
        sandbox = self._state.project(args.project).sandboxes.get(args.id)
        if sandbox is None or sandbox.node != call.node:
            raise Unauthorized(f"node {call.node} does not hold sandbox {args.id}")

        def answer(verdict: Verdict) -> Outputs:
            if verdict.set_aside is SetAside.OVER_QUOTA:
                full = (
                    "the project's `stored_mb` is used up. Free some with `dsec image gc "
                    "--unused-for`, or ask for a larger quota"
                )
                return [call.answer(QuotaExceeded(full))]
            ended = SandboxEnded(f"sandbox {args.id} has ended")
            return [call.answer(Call() if verdict.accepted else ended)]

        kept = self._state.project(args.project).savepoints.get(args.serial)
        yield from self._catalog.evict(args.project, args.size - (kept.size if kept else 0), now)
        yield AppendThen(SavepointsReserved(args.project, args.id, args.serial, args.size), answer)

    def _build(self, call: Incoming, now: float) -> Outputs:
        args = call.parse(BuildLayer)
        is_kept = partial(self._state.layer, call.project)
        usable = ((name, (*takewhile(is_kept, layers),)) for name, layers in args.member_layers)
        args = replace(args, member_layers=tuple(usable))
        image, key = self._kept(call.project, args).layers, (call.project, args)

        def built(outcome: SavepointLayer | Error, now: float) -> Outputs:
            if isinstance(outcome, Error) or outcome.layer is None:
                return self._waiters.answer(key, outcome)
            then = partial(logged, outcome)
            return self._catalog.add(key[0], outcome.layer, None, then, evictable=args.evictable)

        def logged(reply: SavepointLayer, outcome: LayerInfo | Error) -> Outputs:
            if isinstance(outcome, Error):
                return self._waiters.answer(key, outcome)
            if not args.secrets:  # whose values are not to be kept
                self._built[key] = reply
                if len(self._built) > MAX_REMEMBERED:
                    del self._built[next(iter(self._built))]
            return self._waiters.answer(key, reply)

        call.check_backpressure()
        if not self._is_first(key, call):
            return
        known = self._built.pop(key, None)
        if known and known.layer and self._state.layer(call.project, known.layer):
            yield from built(known, now)  # which logs it again, so that `gc` spares it
        else:
            build = partial(self._storage.build_savepoint, call.project, args, image)
            yield AsyncTask(f"making a layer of savepoint {args.delta}", build, built)

    def _diff(self, call: Incoming, now: float) -> Outputs:
        args = call.parse(ReadDiffs)
        image, key = self._kept(call.project, args).layers, (call.project, args)

        def answer(outcome: FileDiffs | Error, now: float) -> Outputs:
            return self._waiters.answer(key, outcome)

        if self._is_first(key, call):
            read = partial(self._storage.read_diffs, call.project, args, image)
            yield AsyncTask(f"comparing savepoints of {args.id}", read, answer)

    def _is_first(self, key: _Key, call: Incoming) -> bool:
        """Have the call wait for its answer. It is the first unless an equal one is under way."""
        if self._waiters.join(key, call.reply):
            return False
        check_task_limit(call.project, self._waiters, "reads of savepoints")
        self._waiters.add(key, call.reply)
        return True

    def _kept(self, project: str, call: DeltaCall) -> KeptSavepoints:
        kept = self._state.project(project).savepoints.get(call.serial)
        if kept is None or kept.sandbox_id != call.id or kept.expired_at is not None:
            raise NotFound(
                f"the savepoints of sandbox {call.id} are no longer stored. They expire once its "
                "`retention` has passed since its end, and `gc` can drop them earlier"
            )
        return kept

    def _collect(self, call: Incoming, now: float) -> Outputs:
        """Run `gc`. Savepoints go first, as they keep their sandbox's layers in use."""
        args = call.parse(CollectGarbage)
        if (age := args.unused_for) is not None and not args.dry_run:
            old = _ended(self._state.project(call.project), lambda at, _: at + age <= now)
            if serials := _first(MAX_EXPIRED_AT_ONCE, old):
                expired = SavepointsExpired(call.project, serials)
                return [AppendThen(expired, lambda _: self._collect(call, now))]
        return self._catalog.collect(call, now)

    def _delete_expired(self, name: str, project: Project) -> Outputs:
        def deleted(serials: tuple[int, ...] | Error, now: float) -> Outputs:
            self._deleting.discard(name)
            if isinstance(serials, Error):
                logger.warning("cannot delete expired savepoints: %s", serials)
            elif serials:
                yield SavepointsDeleted(name, serials)
                if len(serials) == MAX_DELETED_AT_ONCE:
                    self._sweep_at = now

        expired = {
            serial: kept.expired_at
            for serial, kept in project.savepoints.items()
            if kept.expired_at is not None and kept.ended_at is not None
        }
        if expired and name not in self._deleting:
            self._deleting.add(name)
            delete = partial(self._storage.delete_savepoints, expired, MAX_DELETED_AT_ONCE)
            yield AsyncTask("deleting savepoints", delete, deleted)


def _due(project: Project, now: float) -> Iterable[int]:
    yield from _ended(project, lambda at, kept: kept is not None and at + kept <= now)
    if (excess := len(project.savepoints) - MAX_KEPT) > 0:
        excess -= sum(kept.expired_at is not None for kept in project.savepoints.values())
        yield from _first(max(excess, 0), _ended(project, lambda *_: True))


def _ended(project: Project, is_due: Callable[[float, float | None], bool]) -> Iterable[int]:
    """The ended sandboxes that have savepoints, if `is_due` for their end and their retention."""
    for serial, kept in project.savepoints.items():
        if kept.ended_at and kept.expired_at is None and is_due(kept.ended_at, kept.retention):
            yield serial


def _first(count: int, serials: Iterable[int]) -> tuple[int, ...]:
    return tuple(islice(serials, count))
