"""A machine's snapshot step, which may save its memory too, for forks that run on from it."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from msgspec.structs import replace

from dsec_events import steps, wire
from dsec_events.errors import InvalidRequest, Unavailable
from dsec_events.spec import Origin
from dsec_events.steps import Ending, Step
from dsec_nodes.sessions.berth import Berth, age
from dsec_nodes.sessions.execution import Execution
from dsec_nodes.sessions.lineage import Bequest, Lineage
from dsec_nodes.sessions.outline import layers_of


def check(berth: Berth, action: steps.Snapshot) -> None:
    sandbox, tether = f"sandbox {berth.identity.id}", berth.tether
    if tether is not None and tether.machine.own_disk:
        raise InvalidRequest(
            f"{sandbox} booted a disk image, and so has no layers to snapshot, fork or grade"
        )
    if action.memory and tether is None:
        raise InvalidRequest(
            f"{sandbox} is a {berth.defaults.spec.backend}, and only a microvm or a vm can be "
            "forked with its memory"
        )
    if action.memory and (action.exclude or action.include is not None or action.inherited):
        raise InvalidRequest(
            "a snapshot with `memory` keeps all files; drop `exclude`, `include` or `inherited`"
        )


async def snapshot(
    berth: Berth, step: Step, action: steps.Snapshot, live: Mapping[str, Execution]
) -> Ending:
    snapshots, tether = berth.recorder.snapshots, berth.tether
    layers = berth.defaults.image.layers
    mask = berth.defaults.secrets.mask if berth.defaults.secrets else None
    if action.submission is not None:  # so that it reads no layer of another project
        await layers_of(berth, action.submission.tests)
    if tether is None:
        taken = await snapshots.take(step.project, berth.instance, layers, action, mask=mask)
        return replace(taken, duration=age(step))

    loop, origin = asyncio.get_running_loop(), Origin(berth.recorder.node, wire.new_id())
    saved: list[Bequest] = []

    async def save() -> None:
        saved.append(_bequest(berth, step, live))
        try:
            await tether.machine.save(origin.key)
        except OSError as error:
            raise Unavailable(f"cannot save the machine's memory: {error}") from error

    @contextmanager
    def moment() -> Iterator[None]:
        with tether.standing_still(loop):
            yield
            if action.memory:
                asyncio.run_coroutine_threadsafe(save(), loop).result()

    async with tether.kept_awake() as machine:
        taken = await snapshots.take(step.project, machine, layers, action, moment, mask=mask)
    if not saved or (layer := taken.layer) is None:
        return replace(taken, duration=age(step))
    secrets = mask.secrets if mask else ()
    berth.journal.bequeath(origin.key, replace(saved[0], changes=layer.digest), secrets)
    return replace(taken, duration=age(step), origin=origin)


def _bequest(berth: Berth, snapshot: Step, live: Mapping[str, Execution]) -> Bequest:
    """The stream is down, so the init holds every process whose step has no result yet."""
    running = [
        step
        for step in (execution.step for execution in live.values())
        if isinstance(step.action, steps.Run) and step.result is None and step.step < snapshot.step
    ]
    ours = berth.lineage
    lineage = Lineage(
        base=ours.base or berth.defaults.image.layers,
        inherited=tuple(ours.handle(step.step) for step in running),
        spent=ours.handle(berth.journal.count),
    )
    return Bequest(
        project=snapshot.project,
        spec=berth.defaults.spec,
        lineage=lineage,
        steps=tuple(running),
        layers=frozenset(berth.defaults.image.layers),
    )
