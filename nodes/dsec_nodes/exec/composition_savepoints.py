"""Takes a savepoint of a whole composition after each step of any of its members.

All members are frozen while their files and volumes are read. Each stores the deltas of its own
files, and those of the volumes that it was the first to mount for writing. The record belongs to
the member whose step it was, and names all these deltas.

Services write much as they start, and no step did that. So the starts and ends of main processes
have no savepoints, and step 0 is saved just before the first step that a client sends.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import InitVar, dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from dsec_events.api.savepoint_calls import FindHeldSecrets
from dsec_events.masking.masks import Mask
from dsec_events.model import main_process
from dsec_events.model.errors import Error, InvalidRequest, Unavailable
from dsec_events.model.savepoints import (
    FileChange,
    Moment,
    SavedFiles,
    SavedMember,
    Savepoint,
)
from dsec_events.model.steps import Step
from dsec_layers.fair_executor import Yielding
from dsec_nodes.backend import Layered
from dsec_nodes.exec.context import SessionContext
from dsec_nodes.exec.execution import Execution
from dsec_nodes.exec.main_exit import main_exit
from dsec_nodes.exec.programs import printable
from dsec_nodes.exec.savepoint_workers import SavepointWorkers, Waiter
from dsec_nodes.exec.savepoints import PATIENCE_SECONDS, Savepoints
from dsec_nodes.exec.service_state import main_activity, main_ports
from dsec_nodes.guest import InitClient
from dsec_nodes.savepoints.together import Part, SavedPart, save_together
from dsec_nodes.savepoints.tracker import Tracker, Work
from dsec_nodes.savepoints.volumes import VolumeFiles

logger = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.02


class _Saved(NamedTuple):
    members: dict[str, SavedMember]
    changes: tuple[FileChange, ...] = ()
    size: int = 0


@dataclass(eq=False)
class SavedComposition:
    """What the savepoints of one composition's members share."""

    on_empty: Callable[[], object]
    workers: InitVar[SavepointWorkers]
    waiter: Waiter = field(init=False)
    members: dict[str, "MemberSavepoints"] = field(default_factory=dict)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    pending: int = 0
    has_begun: bool = False
    """Whether step 0 has been saved, or is about to be."""
    latest: Savepoint | None = None
    rewinding: asyncio.Lock = field(default_factory=asyncio.Lock)
    """New steps wait while it is held."""

    def __post_init__(self, workers: SavepointWorkers) -> None:
        self.waiter = Waiter(workers, self._close_trackers)

    async def _close_trackers(self) -> None:
        for member in [*self.members.values()]:
            await member._close_trackers()

    @property
    def kept(self) -> Mapping[str, SavedMember]:
        """The members at the last savepoint that was kept."""
        return self.latest.members if self.latest else {}

    def ready(self) -> set[str]:
        """The services that are here, and have been given their secrets."""
        secrets = {service: each.context.secrets for service, each in self.members.items()}
        return {service for service, each in secrets.items() if each is None or each.has_arrived}

    def threads(self) -> list[str]:
        return [id for each in [*self.members.values()] for id in each.instance.threads()]

    def parts(self) -> list[Part]:
        """Open all that is saved. It blocks."""
        stored_by = {name: each for each, saved in self.kept.items() for name in saved.volumes}
        for service, member in sorted(self.members.items()):
            for mount in member.context.spec.volume_mounts():
                if not mount.read_only:
                    stored_by.setdefault(mount.name, service)
        parts = [each.own_files() for each in self.members.values()]
        mounted = {m.name for each in self.members.values() for m in each.mounts}
        for name in sorted(mounted & stored_by.keys()):
            if (keeper := self.members.get(stored_by[name])) is None:
                raise InvalidRequest(
                    f"the volume {name} was saved with the service {stored_by[name]}, which has "
                    "been stopped"
                )
            parts.append(keeper.volume_files(name))
        return parts


class SavedCompositions:
    """A node's compositions that have savepoints."""

    def __init__(self) -> None:
        self._all: dict[tuple[str, str], SavedComposition] = {}

    def join(
        self, context: SessionContext, init: InitClient, services: Callable[[], set[str]]
    ) -> "MemberSavepoints":
        assert context.spec.member
        key = context.sandbox.project, context.spec.member.composition
        if key not in self._all:
            self._all[key] = SavedComposition(lambda: self._all.pop(key), context.node.savepoints)
        return MemberSavepoints(context, init, self._all[key], services)


class MemberSavepoints(Savepoints):
    """The savepoints after one member's steps. Those of all members take turns."""

    def __init__(
        self,
        context: SessionContext,
        init: InitClient,
        whole: SavedComposition,
        services: Callable[[], set[str]],
    ) -> None:
        super().__init__(context, init)
        assert context.spec.member
        assert isinstance(context.instance, Layered)
        self.context, self.init, self.whole = context, init, whole
        self.service, self.instance = context.spec.member.service, context.instance
        self.mounts = context.spec.volume_mounts()
        self._has_main = bool(main_process.command_of(context.spec, context.image))
        self._services, self._turn, self._waiter = services, whole.turn, whole.waiter
        self._volumes: dict[str, Tracker] = {}
        whole.members[self.service] = self
        if self._latest and (whole.latest is None or whole.latest.at < self._latest.at):
            whole.latest, whole.has_begun = self._latest, True

    @property
    def is_busy(self) -> bool:
        return self.whole.pending > 0

    def under_way(self) -> Iterable[Execution]:
        members = self.whole.members.values()
        return (each for member in members for each in member.context.live.values())

    def take_after(self, step: Step, moment: Moment) -> None:
        is_main = self._has_main and main_process.restarts_before(step.id) is not None
        is_ending = self.context.ended or self.service not in self._services()
        if not (is_main or is_ending):  # at its end, other members may be gone already
            self._begin()
            self._queue(step, moment)

    async def settle(self) -> None:
        self._begin()
        await self.wait_for_all()
        while self.whole.rewinding.locked():
            async with self.whole.rewinding:
                pass
            await self.wait_for_all()

    def _leave(self) -> None:
        del self.whole.members[self.service]
        if not self.whole.members:
            self.whole.on_empty()

    async def _close_trackers(self) -> None:
        while self._volumes:
            await asyncio.to_thread(self._volumes.popitem()[1].close)
        await super()._close_trackers()

    async def check_whole(self, check: Callable[[], None]) -> None:
        """Run a check that reads the store, while no savepoint is taken."""
        async with self._turn:
            await self._slowly(check)

    async def restore_whole(self, members: Mapping[str, SavedMember]) -> None:
        """Put back all files, volumes and shells of a savepoint. No process may live."""

        def restore() -> dict[str, Mapping[str, str] | None]:
            check, shells = Yielding(self._check()), {}
            for service, volume, tracker, _, mask in self.whole.parts():
                if volume is None:
                    shells[service] = tracker.restore(members[service].files.delta, mask, check)
                else:
                    tracker.restore(members[service].volumes[volume].delta, mask, check)
            return shells

        async with self._turn:
            try:
                shells = await self._slowly(restore)
            except OSError as error:
                raise Unavailable(f"cannot put the files back: {printable(error)}") from error
            for service, member in self.whole.members.items():
                found = shells[service]
                member._set_shells(member._first_shells if found is None else found)

    def own_files(self) -> Part:
        if self._tracker is None:  # the journal counts the deltas of its steps, not its own
            self._stored = self._reserved = self._kept.stored
        return Part(self.service, None, self._open(), self.shells, self.context.mask)

    def volume_files(self, name: str) -> Part:
        mask = self._shared_mask
        if name not in self._volumes:
            context = self.context
            target = next(each.target for each in self.mounts if each.name == name)
            files = VolumeFiles(context.volume_at(target), self.whole.threads)
            deltas, state = self._load(self._kept.volumes.get(name, SavedFiles()).delta, mask)
            self._volumes[name] = Tracker(files, deltas, state)
        return Part(self.service, name, self._volumes[name], {}, mask)

    @property
    def _shared_mask(self) -> Mask | None:
        return self.context.secrets.shared_mask if self.context.secrets else None

    @property
    def _kept(self) -> SavedMember:
        fresh = SavedMember(sandbox_id=self.context.sandbox.id, serial=self.context.sandbox.serial)
        return self.whole.kept.get(self.service, fresh)

    @property
    def _last_delta(self) -> str | None:
        return self._kept.files.delta

    def _mask_for(self, call: FindHeldSecrets) -> Mask | None:
        return self._shared_mask if call.of_volume else self.context.mask

    def _begin(self) -> None:
        if not self.whole.has_begun:
            self.whole.has_begun = True
            self._queue(None)

    def _queue(self, step: Step | None, moment: Moment = "end") -> None:
        self.whole.pending += 1
        self.context.node.tasks.start(self._take_whole(step, moment, time.monotonic()))

    async def _take_whole(self, step: Step | None, moment: Moment, began: float) -> None:
        """Take the savepoint after a step or, with none, every member's of step 0."""
        try:
            async with self._turn:
                if not self._closed:
                    outcome = await self._attempt_whole(step)
                    if step is None:
                        self._record_start(outcome, began)
                    else:
                        self._record_whole(step.step, outcome, began, moment)
        except Unavailable as error:
            logger.warning("lost a savepoint: %s", error, extra=self.context.sandbox.tags)
        finally:
            self.whole.pending -= 1

    async def _attempt_whole(self, step: Step | None) -> _Saved | Error:
        """Wait first for the members that are starting, or that a new agent has yet to find."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while absent := self._services() - self.whole.ready():
            if time.monotonic() > deadline:
                return Unavailable(f"the service {min(absent)} had not started")
            await asyncio.sleep(_POLL_SECONDS)
        return await self._attempt(step, partial(self._save_whole, {}))

    def _save_whole(
        self, members: dict[str, SavedMember], loop: asyncio.AbstractEventLoop, is_quick: bool
    ) -> _Saved:
        """Fill in `members`, in a thread. If it raises, every tracker is as it was."""
        whole = self.whole
        works = {name: each._counting_work(loop, is_quick) for name, each in whole.members.items()}

        def wait_for(work: Coroutine[None, None, T]) -> T:
            return asyncio.run_coroutine_threadsafe(work, loop).result()

        def note_activity() -> None:
            for name, each in whole.members.items():
                members[name] = replace(members[name], activity=each._activity())

        @contextmanager
        def frozen() -> Iterator[None]:
            with ExitStack() as stack:
                for name, each in whole.members.items():
                    stack.enter_context(each.instance.frozen(works[name].check))
                for name in wait_for(self._completed()):  # one may have exited meanwhile
                    members[name] = replace(members[name], completed=True)
                note_activity()
                yield

        parts = whole.parts()
        if not members:  # else a quick attempt has done it
            members.update(wait_for(self._describe_all()))
        note_activity()
        if all(map(Part.is_unchanged, parts)):
            return _Saved(members)
        saved, mask = save_together(parts, works, frozen()), self._shared_mask
        for each in saved:
            service = each.part.service
            members[service] = _with(members[service], each, whole.members[service]._stored)
        changes = (change for each in saved for change in each.changes(mask.text if mask else str))
        return _Saved(members, tuple(changes), sum(each.taken.size for each in saved))

    def _counting_work(self, loop: asyncio.AbstractEventLoop, is_quick: bool) -> Work:
        """Count each delta at once, as it stays in the store even if another part fails."""
        work = self._work(loop, is_quick)

        def will_store(size: int) -> None:
            work.will_store(size)
            self._stored += size

        return Work(work.check, work.will_read, will_store)

    async def _describe_all(self) -> dict[str, SavedMember]:
        """The members as they are now, if no file has changed."""
        members, completed = self.whole.members, await self._completed()
        found = await asyncio.gather(*(each._describe(completed) for each in members.values()))
        return dict(zip(members, found, strict=True))

    async def _describe(self, completed: set[str]) -> SavedMember:
        context = self.context
        is_checked = main_process.healthcheck_of(context.spec, context.image) is not None
        return replace(
            _unchanged(self._kept),
            steps=context.journal.count,
            network=context.journal.network(),
            completed=self.service in completed,
            ports=0 if is_checked else len(await main_ports(context) or ()),
        )

    def _activity(self) -> str | None:
        """See `SavedMember.activity`. A health check leaves no trace of what it did. It blocks."""
        if not self._has_main:
            return ""
        if main_process.healthcheck_of(self.context.spec, self.context.image) is not None:
            return None
        return f"{self.context.main_run} {main_activity(self.instance.threads())}"

    async def _completed(self) -> set[str]:
        """The services whose main processes are done for good."""
        members = [*self.whole.members.values()]
        specs = [each.context.spec for each in members]
        exits = await asyncio.gather(*(main_exit(each.context, each.init) for each in members))
        return {
            each.service
            for each, (code, reached) in zip(members, exits, strict=True)
            if main_process.has_completed(each.context.spec, specs, code, reached=reached)
        }

    def _record_start(self, outcome: _Saved | Error, began: float) -> None:
        """Give every member its step 0, with the size of its own deltas and no changes."""
        for each in self.whole.members.values():
            if isinstance(outcome, Error):
                each._record_whole(0, outcome, began)
            else:
                size = outcome.members[each.service].stored
                each._record_whole(0, _Saved(outcome.members, size=size), began)

    def _record_whole(
        self, step: int, outcome: _Saved | Error, began: float, moment: Moment = "end"
    ) -> None:
        sandbox, problem = self.context.sandbox, None
        if isinstance(outcome, Error):
            mask, problem = self._shared_mask, outcome.problem()
            problem = replace(problem, message=mask.text(problem.message)) if mask else problem
            outcome = _Saved({name: _unchanged(each) for name, each in self.whole.kept.items()})
        if not outcome.size and self._has_record(step, moment):
            return
        own = outcome.members.get(self.service, self._kept)
        self.whole.latest = self._latest = record = Savepoint(
            project=sandbox.project,
            sandbox_id=sandbox.id,
            serial=sandbox.serial,
            node=self.context.node.name,
            step=step,
            number=self._latest.number + 1 if self._latest else 1,
            at=round(time.time(), 6),
            moment=moment,
            duration=round(time.monotonic() - began, 6),
            before=own.files.before,
            delta=own.files.delta,
            size=outcome.size,
            network=own.network,
            problem=problem,
            members=outcome.members,
        )
        self._records.add(record, outcome.changes)
        self._log(replace(record, changes=outcome.changes))


def _with(member: SavedMember, saved: SavedPart, stored: int) -> SavedMember:
    if (volume := saved.part.volume) is None:
        return replace(member, files=saved.files, stored=stored)
    return replace(member, volumes=member.volumes | {volume: saved.files}, stored=stored)


def _unchanged(member: SavedMember) -> SavedMember:
    """The member at a later savepoint, with the same files."""
    files = SavedFiles(member.files.delta, member.files.delta)
    volumes = {name: SavedFiles(each.delta, each.delta) for name, each in member.volumes.items()}
    return replace(member, files=files, volumes=volumes)
