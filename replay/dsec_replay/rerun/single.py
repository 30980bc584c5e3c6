"""The replay of one sandbox, or of one composition."""

import heapq
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from operator import attrgetter
from typing import TypedDict, Unpack

from msgspec import UNSET, Struct
from msgspec.structs import replace

from dsec import AsyncClient
from dsec.snapshots import describe
from dsec_events.api import wire
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.main_process import command_of
from dsec_events.model.spec import BACKENDS, MAX_SECONDS, Spec
from dsec_events.model.steps import Feed, SetNetwork, Step, WriteConsole
from dsec_replay.clients import either, node_client_of
from dsec_replay.compositions import load_whole
from dsec_replay.recording import Progress, Recording, file_of
from dsec_replay.rerun import replay_sandbox
from dsec_replay.rerun.composition_files import CompositionFileCheck, Member, MemberFileCheck
from dsec_replay.rerun.file_check import FileCheck
from dsec_replay.rerun.installing import install
from dsec_replay.rerun.noise import Noise
from dsec_replay.rerun.parts import Part, play
from dsec_replay.rerun.player import SLOWDOWN, Player
from dsec_replay.rerun.replay_sandbox import Fresh
from dsec_replay.rerun.results import Difference
from dsec_replay.rerun.schedule import Begin, Finish, schedule
from dsec_replay.rerun.secrets import Secrets

OVERTIME_SECONDS = 60.0
GRACE_SECONDS = 3600.0
"""How long a kept sandbox may be idle, and how long any other may outlive its steps."""


class Options(TypedDict, total=False):
    """The keyword arguments of `replay` and `replay_job`. docs/replay.md explains them."""

    ignore: Iterable[str]
    ignore_patterns: Iterable[str]
    keep_going: bool
    swap: Mapping[str, str]
    backend: str | None
    secrets: Mapping[str, str]
    offline: bool
    real_time: bool
    overtime: float


class Replay(Struct, frozen=True, kw_only=True):
    """The result of `replay`: which steps gave another result than in the recording."""

    original: str
    """The id of the sandbox or the composition that was replayed."""
    sandbox_id: str
    """The one that the replay ran in, which has a history of its own."""
    kept: bool
    """Whether that was left running."""
    steps: int
    """How many steps were repeated."""
    recorded_steps: int
    diverged_at: int | None
    """The first step whose result differs."""
    differences: list[Difference]
    """In the order in which the recorded steps ended."""
    unchecked: list[int]
    """Steps that were begun and not compared: they had not ended, or the platform failed them."""
    notes: list[str]
    """The known ways in which the replay was unlike the original."""
    services: dict[str, "Replay"] = {}
    """For a composition: each member's part. Steps keep the numbers that they had in their
    members, so only these parts list the `unchecked` ones."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """The validated `Options`."""

    noise: Noise
    keep_going: bool
    swap: Mapping[str, str]
    backend: str | None
    secrets: Mapping[str, str]
    offline: bool | None
    """With `None`, only an export file is replayed offline, as anyone may have written it."""
    real_time: bool
    overtime: float

    @classmethod
    def parse(cls, options: Options) -> "Plan":
        if unknown := sorted(options.keys() - Options.__optional_keys__):
            raise InvalidRequest(f"a replay has no option `{unknown[0]}`")
        backend, overtime = options.get("backend"), options.get("overtime", OVERTIME_SECONDS)
        if backend not in (None, *BACKENDS):
            raise InvalidRequest(f"there is no backend {backend!r}; use {', '.join(BACKENDS)}")
        if not 0 < overtime <= MAX_SECONDS:
            raise InvalidRequest(f"`overtime` is over 0 seconds and up to a year, not {overtime}")
        if not isinstance(swap := options.get("swap", {}), Mapping):
            raise InvalidRequest('`swap` maps old names to new ones: {"tools:1": "tools:2"}')
        return cls(
            noise=Noise.parse(options.get("ignore", ()), options.get("ignore_patterns", ())),
            keep_going=options.get("keep_going", False),
            swap=swap,
            backend=backend,
            secrets=options.get("secrets", {}),
            offline=options.get("offline"),
            real_time=options.get("real_time", False),
            overtime=overtime,
        )


@either
async def replay(
    client: AsyncClient,
    source: str | os.PathLike[str] | Recording,
    *,
    to: int | None = None,
    progress: Progress = lambda _: None,
    **options: Unpack[Options],
) -> Replay:
    """Repeat a sandbox's steps in a fresh sandbox, until a result differs from the recorded one.

    `source` is a sandbox's id, an export file or a `Recording`. With `to`, the steps up to that one
    are repeated whatever their results, and the sandbox is left running. A fault of the platform is
    raised. A composition is replayed whole, given its id or a member's.

    `keep_going` continues past a difference. `ignore` and `ignore_patterns` hide noise, such as
    times. `swap` replaces images, and `backend` the backend. `secrets` gives the original's secrets
    again. `offline` turns the network off, and `real_time` keeps the gaps between steps. A command
    may take ten times its recorded duration, plus `overtime` seconds.
    """
    plan = Plan.parse(options)
    recordings = await load_whole(client, source)
    if to is None:
        return await run_replay(client, recordings, plan, None, progress)
    named = source.id if isinstance(source, Recording) else source
    found = [each for each in recordings if each.id == named or len(recordings) == 1]
    if not found:
        raise InvalidRequest(
            f"each member of {named} has steps of its own. To stop at one of those, give that "
            f"member's id, such as {recordings[0].id}"
        )
    if not 0 <= to <= (count := len(found[0].steps)):
        raise InvalidRequest(f"sandbox {found[0].id} has {count} steps, so there is no step {to}")
    last = _in_order(recordings).index(found[0].steps[to - 1]) + 1 if to else 0
    return await run_replay(client, recordings, plan, last, progress)


async def run_replay(
    client: AsyncClient,
    recordings: Sequence[Recording],
    plan: Plan,
    to: int | None,
    progress: Progress,
) -> Replay:
    """Replay one sandbox, or all members of a composition. `to` counts the steps of them all."""
    steps, keep = _in_order(recordings), to is not None
    last = len(steps) if to is None else to
    for recording in recordings:
        _check_steps(recording, steps[:last])
    began = max(map(_started_at, recordings))
    await replay_sandbox.check_allowed(client, recordings[0])
    images = await replay_sandbox.swapped(client, recordings, plan.swap)
    parts = [Part(each, Secrets(each, plan.secrets)) for each in recordings]
    Secrets.share([part.secrets for part in parts])
    for index, part in enumerate(parts):
        await part.secrets.check(sum(step.sandbox_id == part.recording.id for step in steps[:last]))
        images[index] = await install(client, part.recording, images[index], progress)
    real_time = plan.real_time or images[0].disk is not None  # nothing else says that it has booted
    operations = list(schedule(steps, last, began, real_time=real_time))
    offline = file_of(recordings[0]) is not None if plan.offline is None else plan.offline
    wanted = []
    for part, image in zip(parts, images, strict=True):
        spec = _adapt(replay_sandbox.spec_for(part.recording, image), plan, operations, keep=keep)
        spec = replace(spec, network="none") if offline else spec
        wanted.append(Fresh(part.recording.spec, spec, image, part.secrets.of_create))

    id, member = f"replay-{wire.new_id()}", recordings[0].spec.member
    original = member.composition if member else recordings[0].id
    async with AsyncExitStack() as stack:
        fresh = replay_sandbox.fresh_sandboxes(client, id, wanted, keep=keep)
        sandboxes = await stack.enter_async_context(fresh)
        ids = (original, id, *(each.id for each in recordings), *(each.id for each in sandboxes))
        noise = Noise(plan.noise.kinds, plan.noise.patterns, ids)
        for part, sandbox in zip(parts, sandboxes, strict=True):
            part.secrets.set_layer_secrets((await describe(node_client_of(sandbox))).layer_secrets)
        Secrets.share([part.secrets for part in parts])
        for part, sandbox, each in zip(parts, sandboxes, wanted, strict=True):
            part.sandbox = sandbox
            part.player = Player(
                sandbox,
                part.recording.steps,
                part.secrets,
                noise,
                overtime=plan.overtime,
                offline=offline,
                has_main=bool(command_of(each.spec, each.image)),
            )
            stack.push_async_callback(part.player.aclose)
        if wanted[0].spec.savepoints and not noise.hides_files:
            _add_file_checks(client, parts, steps, noise)
        differences = await play(parts, operations, progress, keep_going=plan.keep_going or keep)
    by_default = offline and plan.offline is None
    results = [_result(part, differences, kept=keep, is_offline=by_default) for part in parts]
    if not member:
        return results[0]
    return Replay(
        original=original,
        sandbox_id=id,
        kept=keep,
        steps=sum(each.steps for each in results),
        recorded_steps=len(steps),
        diverged_at=differences[0].step if differences else None,
        differences=differences,
        unchecked=[],
        notes=[*dict.fromkeys(note for each in results for note in each.notes)],
        services={part.service or "": each for part, each in zip(parts, results, strict=True)},
    )


def _add_file_checks(
    client: AsyncClient, parts: list[Part], steps: list[Step], noise: Noise
) -> None:
    first, has_secrets = parts[0].recording, parts[0].secrets.has_any
    if not first.spec.member or file_of(first):
        id = parts[0].sandbox.id
        parts[0].files = FileCheck(client, first, id, noise, has_secrets=has_secrets)
        return
    members = {
        part.recording.id: Member(part.recording.spec, part.sandbox.id, part.player.has_main)
        for part in parts
    }
    whole = CompositionFileCheck(client, members, steps, noise, has_secrets=has_secrets)
    for part in parts:
        part.files = MemberFileCheck(whole, part.recording.id)


def _in_order(recordings: Sequence[Recording]) -> list[Step]:
    """Return all steps. Members share a node, so one clock has timed them."""
    return list(heapq.merge(*(each.steps for each in recordings), key=attrgetter("started_at")))


def _result(part: Part, differences: list[Difference], *, kept: bool, is_offline: bool) -> Replay:
    own = [each for each in differences if each.service == part.service]
    return Replay(
        original=part.recording.id,
        sandbox_id=part.sandbox.id,
        kept=kept,
        steps=part.begun,
        recorded_steps=len(part.recording.steps),
        diverged_at=own[0].step if own else None,
        differences=own,
        unchecked=[number for number in range(1, part.begun + 1) if number not in part.checked],
        notes=_notes(part.recording, offline_by_default=is_offline)
        + (part.files.notes(part.begun) if part.files else []),
    )


def _check_steps(recording: Recording, to_repeat: list[Step]) -> None:
    count = len(recording.steps)
    for number, step in enumerate(recording.steps, 1):
        if (step.step, step.sandbox_id) != (number, recording.id):
            raise InvalidRequest(f"the recording of {recording.id} lacks step {number}")
    if len({step.id for step in recording.steps}) < count:
        raise InvalidRequest(f"the recording of {recording.id} has two steps with one id")
    for step in (each for each in to_repeat if each.sandbox_id == recording.id):
        if isinstance(step.action, Feed | WriteConsole) and step.action.withheld:
            raise InvalidRequest(
                f"step {step.step} of {recording.id} is typed input that was not recorded, as it "
                f"may have been a password. Replay up to it, with --to {step.step - 1} or `to`."
            )


def _started_at(recording: Recording) -> float:
    for event in recording.events:
        if event.kind == "started" and event.accepted:
            return event.at
    raise InvalidRequest(f"sandbox {recording.id} has never run, so there is nothing to replay")


def _adapt(spec: Spec, plan: Plan, operations: list[Begin | Finish], *, keep: bool) -> Spec:
    """Set the replay's backend and timers.

    The original's timers could cut a slower replay short. These only end one whose client died.
    """
    longest = GRACE_SECONDS
    for operation in operations:
        if isinstance(operation, Begin):
            longest += operation.pause
        elif operation.step.result is not None:
            longest += SLOWDOWN * operation.step.result.duration + plan.overtime
    pause = max((each.pause for each in operations if isinstance(each, Begin)), default=0)
    return replace(
        spec,
        backend=plan.backend or spec.backend,
        savepoints=spec.savepoints if plan.backend in (None, spec.backend) else UNSET,
        idle_timeout=min(GRACE_SECONDS + pause, MAX_SECONDS),
        lifetime=None if keep else min(longest, MAX_SECONDS),
    )


def _notes(recording: Recording, *, offline_by_default: bool) -> list[str]:
    notes = []
    if recording.spec.origin is not None:
        notes.append(
            "the original was forked with its parent's memory, and the replay has only the files: "
            "shells start afresh, and inherited commands run from their start"
        )
    own = member.volumes if (member := recording.spec.member) else {}
    if member and member.guest_of:
        notes.append(
            f"the original was a guest of composition {member.guest_of}. The replay lacks that "
            "one's live services, and its volumes are empty"
        )
    notes += (
        f"others use {each.name} too. The replay has a copy of it as it was created, or can only "
        "read it if it is a published directory"
        for each in recording.spec.volume_mounts()
        if each.name not in own and not each.read_only and not (member and member.guest_of)
    )
    changes = (s.action.network for s in recording.steps if isinstance(s.action, SetNetwork))
    if offline_by_default and any(each != "none" for each in (recording.spec.network, *changes)):
        notes.append(
            "the original had a network, and the replay of a file has none. If you trust the "
            "file, give --online or `offline=False`"
        )
    return notes
