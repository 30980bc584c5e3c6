import asyncio
import json
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsec_cli import histories
from dsec_events.model.errors import InvalidRequest, NotFound
from dsec_events.model.steps import payloads_of
from dsec_replay import Recording, summary
from dsec_replay.exportfile import ExportFile

SAMPLE = Path(__file__).parents[1] / "samples/release_1/export.dsec"
with zipfile.ZipFile(SAMPLE) as sample:
    MEMBERS = {name: sample.read(name) for name in sample.namelist()}

reusing_tmp_path = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def all_of(path):
    """Use every part of an export, as the commands do."""
    recording, file = Recording.from_file(path), ExportFile(path)
    histories.print_sandbox(recording.history, summary(recording.history))

    async def payloads():
        return [await recording.read(p) for step in recording.steps for p in payloads_of(step)]

    assert (recording.lineage is None) == (recording.rewards is None)
    layers = [b"".join(file.layer(layer)) for layer in file.layers]
    return recording.spec, recording.image, asyncio.run(payloads()), layers


def rewritten(path, **changes):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (MEMBERS | changes).items():
            if data is not None:
                archive.writestr(name, data)
    return path


def test_what_is_wrong_is_named(tmp_path):
    blob = next(name for name in MEMBERS if name.startswith("blobs/"))
    for changes, words in [
        ({"manifest.json": b'{"format": "dsec-export", "version": 3}'}, "version 3.*Upgrade"),
        ({"manifest.json": b'{"format": "other", "version": 1}'}, "another program's"),
        ({"history.json": None}, "lacks 'history.json'"),
        ({blob: b"forged"}, "does not have its digest"),
        ({blob: bytes(1 << 20)}, "has over 120,000 bytes"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            all_of(rewritten(tmp_path / "export", **changes))


@reusing_tmp_path
@given(st.data())
def test_damaged_bytes_are_refused_or_change_nothing(tmp_path, data):
    whole = SAMPLE.read_bytes()
    at, length = data.draw(st.integers(0, len(whole))), data.draw(st.sampled_from([0, 1, 4, 9999]))
    (path := tmp_path / "export").write_bytes(
        whole[:at] + data.draw(st.binary(max_size=4)) + whole[at + length :]
    )
    with suppress(InvalidRequest):
        assert all_of(path) == all_of(SAMPLE)


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@reusing_tmp_path
@given(st.data())
def test_an_edited_history_is_refused_or_shown_harmlessly(tmp_path, capsys, data):
    history = json.loads(MEMBERS["history.json"])
    every = list(places(history))
    holder, key = every[data.draw(st.integers(0, len(every) - 1))]
    holder[key] = data.draw(st.sampled_from([..., None, -1, 1e300, 10**400, "\x1b[2J", [], {}]))
    if holder[key] is ...:
        del holder[key]
    with suppress(InvalidRequest, NotFound):
        all_of(rewritten(tmp_path / "export", **{"history.json": json.dumps(history)}))
    assert "\x1b" not in capsys.readouterr().out
