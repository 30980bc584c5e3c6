"""Writes a history to one file, in the format that `exportfile` describes and reads."""

import asyncio
import hashlib
import os
import zipfile
from collections.abc import AsyncIterator
from contextlib import suppress
from operator import attrgetter
from typing import Any

import msgspec

from dsec import AsyncClient
from dsec.atomic import replacing
from dsec.grading.run import STEP as TESTS_STEP
from dsec_events.api import subjects
from dsec_events.api.control_calls import ReadLayer
from dsec_events.model.errors import InvalidRequest, NotFound, Unauthorized
from dsec_events.model.events import Graded, name_of_reward
from dsec_events.model.spec import GRADES
from dsec_events.model.steps import FORKED_FROM, Step, blobs_of
from dsec_replay import exportfile, saved_files
from dsec_replay.changes import read_changes
from dsec_replay.clients import either
from dsec_replay.jsonwriter import write_json
from dsec_replay.lineage import Lineages, lineage_in_job
from dsec_replay.recording import Progress, Recording, download
from dsec_replay.rewards import reward_record, rewards_in


@either
async def export(
    client: AsyncClient,
    id: str,
    path: str | os.PathLike[str],
    *,
    layers: bool = True,
    progress: Progress = lambda _: None,
) -> None:
    """Export a sandbox's history to a file that any cluster can replay.

    The file holds the sandbox's `env`, commands, input and output, notes, lineage and rewards, and
    no secrets. It also holds the image's layers, unless `layers` is false.
    It is written atomically.
    """
    recording = Recording(await client.history(id), client)
    history = msgspec.json.encode(recording.history)
    if len(history) > exportfile.MAX_HISTORY_BYTES:
        raise InvalidRequest(
            f"the history of {id} has {len(history):,} bytes, and an export holds at most "
            f"{exportfile.MAX_HISTORY_BYTES:,}. Export its job as JSON Lines."
        )
    results = {
        "lineage": await _lineage(client, recording),
        "rewards": await _rewards(client, recording),
        "step_rewards": await _step_rewards(client, recording),
        "changes": await read_changes(client, recording),
    }
    blobs = dict(each for step in recording.steps for each in blobs_of(step))
    resolved = any(each.accepted and each.kind == "resolved" for each in recording.events)
    stack = recording.image.layers if layers and resolved else ()

    with (
        replacing(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        await asyncio.to_thread(archive.writestr, exportfile.HISTORY, history)
        with archive.open(exportfile.RESULTS, "w", force_zip64=True) as member:
            await write_json(client, results, member.write)
        if recording.spec.savepoints:
            files = await saved_files.for_export(client, id, recording.steps)
            await asyncio.to_thread(archive.writestr, exportfile.FILES, msgspec.json.encode(files))
        for n, (blob, payload) in enumerate(blobs.items(), start=1):
            progress(f"writing payload {n:,} of {len(blobs):,}")
            await _add(archive, exportfile.blob_member(blob), recording.chunks(payload))
        tars: dict[str, str] = {}
        for n, layer in enumerate(stack):
            progress(f"writing layer {n + 1} of {len(stack)}")
            tar = download(client, subjects.IMAGE_DOWNLOAD, ReadLayer(layer=layer, below=stack[:n]))
            try:
                tars[layer] = await _add(archive, exportfile.layer_member(layer), tar)
            except NotFound:
                raise NotFound(
                    f"the cluster no longer has the layer {layer} of sandbox {id}. Import its "
                    "image again, or export without the layers."
                ) from None
        manifest = exportfile.Manifest(exportfile.FORMAT, exportfile.VERSION, tars)
        archive.writestr(exportfile.MANIFEST, msgspec.json.encode(manifest))


async def _lineage(client: AsyncClient, recording: Recording) -> list[dict[str, Any]]:
    labels, serial = recording.spec.labels, recording.history.serial
    if FORKED_FROM not in labels or serial is None:
        return []
    try:
        return (await Lineages.read(client, [serial])).of(serial)
    except Unauthorized:  # a job's credential has no SQL
        return await lineage_in_job(client, labels, serial)


async def _rewards(client: AsyncClient, recording: Recording) -> list[dict[str, Any]]:
    """The sandbox's latest reward of each name."""
    first_of_grader: dict[str, Graded] = {}
    for each in rewards_in(recording.history):
        if each.step is None:
            first_of_grader.setdefault(each.grader, each)
    latest = {name_of_reward(each.name, each.grader): each for each in first_of_grader.values()}
    given = sorted(latest.values(), key=attrgetter("at"))
    return [reward_record(each, await _tests_step(client, each)) for each in given]


async def _step_rewards(client: AsyncClient, recording: Recording) -> list[dict[str, Any]]:
    """Each step's latest reward of each name."""
    given = (each for each in rewards_in(recording.history) if each.step is not None)
    latest = {(each.step, name_of_reward(each.name, each.grader)): each for each in given}
    records = []
    for each in sorted(latest.values(), key=attrgetter("step", "at")):
        tests_step = await _tests_step(client, each) if each.explanation else None
        records.append({"step": each.step} | reward_record(each, tests_step))
    return records


async def _tests_step(client: AsyncClient, reward: Graded) -> Step | None:
    with suppress(NotFound):  # no sandbox gave it
        grader = Recording(await client.history(reward.grader), client)
        if GRADES in grader.spec.labels:
            return next((each for each in grader.steps if each.id == TESTS_STEP), None)
    return None


async def _add(archive: zipfile.ZipFile, name: str, chunks: AsyncIterator[bytes]) -> str:
    """Write a member, and return its digest."""
    hashed = hashlib.sha256()
    with archive.open(name, "w", force_zip64=True) as member:
        async for chunk in chunks:
            hashed.update(chunk)
            await asyncio.to_thread(member.write, chunk)
    return f"sha256:{hashed.hexdigest()}"
