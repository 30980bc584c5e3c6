"""What each release stored must go on opening. If one of these fails, fix the code: see `make`."""

import asyncio
import gzip
import json
import shutil
import tarfile
from io import BytesIO
from pathlib import Path

import duckdb
import pytest
from msgspec.structs import replace

from dsec_events.api import subjects
from dsec_events.fold.apply import fold
from dsec_events.log import checkpoint
from dsec_events.log.archive import Archive, Folder
from dsec_events.log.node_validation import events_of
from dsec_events.log.stream import EVENTS, Record
from dsec_events.model.decoding import decode_events
from dsec_events.model.state import State
from dsec_events.transport.bus import Bus
from dsec_layers.location import open_store
from dsec_layers.manifest import read_manifest
from dsec_layers.store import FolderStore, digest_of, hex_of
from dsec_projections import archivefile, database
from dsec_projections.projector import serve
from dsec_replay import Recording
from tests.events.logs import fold_all
from tests.projections.cluster import Cluster
from tests.replay.test_exportfile import all_of
from tests.s3_server import BUCKET

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(HERE.glob("release_*")), ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def archive(release, tmp_path):
    store = FolderStore(tmp_path / "store")
    shutil.copytree(release / "archive", store.root / "v1/archive", dirs_exist_ok=True)
    return Archive(store, archivefile.decode)


def members(release):
    """The sandboxes of its composition. The first two samples have none."""
    return [] if release.name in ("release_1", "release_2") else ["app-agent", "app-db"]


def keys(release):
    return json.loads((release / "keys.json").read_text())


def messages(release, stream):
    lines = (release / f"{stream.lower()}.jsonl").read_text().splitlines()
    return [(each["subject"], each["data"].encode()) for each in map(json.loads, lines)]


def events(release, after=0):
    return [
        event
        for sequence, (subject, data) in enumerate(messages(release, EVENTS), 1)
        if sequence > after
        for event in events_of(Record(sequence, data, 0, subjects.author_of(subject)))
    ]


@pytest.mark.parametrize(("rules", "variety"), [(1, (37, 14)), (2, (12, 5))])
def test_a_stored_log_gets_the_verdicts_that_it_always_got(rules, variety):
    """Made-up events, to meet each verdict. If this fails, put the change behind new rules."""
    state, kinds, verdicts = State(), set(), set()
    for stored in map(json.loads, (HERE / f"rules_{rules}.jsonl").read_text().splitlines()):
        (event,) = decode_events(json.dumps(stored["event"]).encode())
        verdict = fold(state, event)
        assert verdict.set_aside == stored["set_aside"], stored
        assert [[each.phase, each.end_reason] for each in verdict.sandboxes] == stored["after"]
        kinds.add(type(event))
        verdicts.add(verdict.set_aside)
    assert (len(kinds), len(verdicts)) == variety


def test_the_log_folds_and_its_checkpoints_lead_to_the_same_state(release):
    whole, _ = fold_all(events(release))
    ids = ["exported", "worked", "group-0", "group-1", "group-2", *members(release)]
    left = "stopped" if release.name == "release_1" else "shutdown"
    ends = {id: each.end_reason for id, each in whole.project("default").sandboxes.items()}
    assert ends == dict.fromkeys(ids, "stopped") | {"left": left}
    paths = [*release.glob("archive/*/*.gz")]
    assert paths
    for path in paths:
        header, state = checkpoint.read(path)
        assert state.project("default").sandboxes
        assert fold_all(events(release, header.sequence), state)[0] == whole


def test_the_archive_has_the_first_messages_of_the_log(release, archive):
    for stream, key in keys(release).items():
        folder = Folder(archive, stream, key)
        read = [(m.subject, m.data) for part in folder.ranges() for m in folder.messages(part)]
        assert read == messages(release, stream)[: folder.ranges()[-1].last]


def test_the_documented_query_reads_the_archive(archive, monkeypatch):
    page = (HERE.parents[1] / "docs/retention.md").read_text()
    monkeypatch.chdir(archive.files.root)
    with duckdb.connect() as own:
        counts = dict(own.execute(page.split("```sql")[1].split("```")[0]).fetchall())
    assert (counts["rules_announced"], counts["role_claimed"]) == (1, 5)


def test_the_export_and_the_manifest_of_its_layer(release, tmp_path, capsys):
    spec, image, payloads, (layer,) = all_of(release / "export.dsec")
    assert spec.job == "run-7"
    assert payloads == [b"small", b"large\n" * 20_000]
    with tarfile.open(fileobj=BytesIO(layer)) as tar:
        assert tar.extractfile("note").read() == b"hello"
    assert "a client stopped it" in capsys.readouterr().out

    store, (digest,) = FolderStore(tmp_path), image.layers
    store.put_manifest(digest, (release / "manifest.json").read_bytes())
    assert read_manifest(store, digest).chunks == (digest,)


def test_a_compressed_layer(s3, tmp_path):
    content = bytes(range(256)) * 2500
    layer, store = digest_of(content), open_store(tmp_path, s3.bucket(tmp_path.name))
    key = f"{tmp_path.name}/v1/layers/{hex_of(layer)}.zst"
    s3.client.upload_file(str(HERE / "layer_1.zst"), BUCKET, key)
    assert store.path(layer).read_bytes() == content


def test_an_export_of_version_2_has_its_notes_and_rewards():
    old = Recording.from_file(HERE / "release_1/export.dsec")
    assert (old.lineage, old.rewards) == (None, None)
    new = Recording.from_file(HERE / "release_4/export.dsec")
    assert new.steps[-1].action.data == {"role": "assistant", "content": "written"}
    assert [each.data["data"] for each in new.events if each.kind == "noted"] == ["after the end"]
    assert new.lineage == []
    assert [(each["name"], each["metadata"]) for each in new.rewards] == [
        ("style", {"why": "brief"})
    ]


def without_nulls(history):
    """Reading an export adds the fields that its events have gained since, as nulls.

    An older export also lacks the serial.
    """
    events = [
        replace(event, data={name: each for name, each in event.data.items() if each is not None})
        for event in history.events
    ]
    return replace(history, events=events, serial=None)


@pytest.mark.parametrize("later", [0, 1], ids=["as it is", "by a release with other tables"])
async def test_the_projection_opens_or_is_rebuilt_from_archive_and_log(
    release, archive, later, nats_url, tmp_path, monkeypatch
):
    bus = await Bus.connect(nats_url)
    for stream, key in keys(release).items():
        config = {"name": stream, "description": key}
        config["subjects"] = [subjects.stream(stream), subjects.stream(stream, "*")]
        await bus.call(f"$JS.API.STREAM.CREATE.{stream}", config, dict, patience=10)
        for subject, data in messages(release, stream):
            await bus.exchange(subject, data, patience=10)
        purge = {"seq": Folder(archive, stream, key).ranges()[-1].last + 1}
        assert (await bus.call(f"$JS.API.STREAM.PURGE.{stream}", purge, dict, patience=10))[
            "purged"
        ]

    cluster, ready = Cluster(bus, nats_url, tmp_path), asyncio.Event()
    cluster.file.write_bytes(gzip.decompress((release / "projection.duckdb.gz").read_bytes()))
    monkeypatch.setattr(database, "FORMAT", database.FORMAT + later)
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(serve(nats_url, tmp_path, ready.set, archive=archive))
        await ready.wait()
        exported = Recording.from_file(release / "export.dsec").history
        assert without_nulls(await cluster.history("exported")) == without_nulls(exported)
        assert await cluster.rows(
            "SELECT exit_code, stdout_size FROM commands WHERE sandbox_id = 'worked' ORDER BY step"
        ) == [[0, 8893], [3, 0]]
        ended = await cluster.rows("SELECT count(*) FROM sandboxes WHERE state = 'ended'")
        assert ended == [[6 + len(members(release))]]
        for view in ("mounts", "network_members"):
            rows = await cluster.rows(f"SELECT sandbox_id FROM {view} ORDER BY ALL")
            assert rows == [[id] for id in members(release)]
        serving.cancel()
    await bus.close()
    assert not later or [*tmp_path.glob("projection-*.duckdb")]
