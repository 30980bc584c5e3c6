"""Large layers are compressed on S3, and nobody who reads them can tell."""

import io
import random
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsec_events.model.errors import NotFound, Unavailable
from dsec_layers import s3 as s3_module
from dsec_layers import seekable
from dsec_layers.integrity import DAMAGED
from dsec_layers.location import open_store
from dsec_layers.manifest import CHUNK_BYTES as CHUNK
from dsec_layers.manifest import Corrupt
from dsec_layers.store import digest_of, hex_of
from tests.layers.blobs import as_layer
from tests.s3_server import BUCKET

DATA = random.Random(0).randbytes(2 * CHUNK + 100).hex().encode()
CHUNKS = [DATA[at : at + CHUNK] for at in range(0, len(DATA), CHUNK)]
ALL = range(len(CHUNKS))
STORED = b"".join(seekable.compress(io.BytesIO(DATA)))
LAYER = digest_of(DATA)


def read(stored, frames=ALL):
    table = seekable.SeekTable(lambda size: stored[-size:])
    return table.read(lambda at, size: stored[at : at + size], frames)


@given(st.integers(0, 7), st.integers(0, 7))
def test_any_frames_give_their_chunks(start, stop):
    assert read(STORED, range(start, stop)) == [*CHUNKS, b"", b""][start:stop]


def test_a_long_table_is_read_whole(monkeypatch):
    monkeypatch.setattr(seekable, "_USUAL_TABLE_BYTES", 20)
    assert read(STORED) == CHUNKS


@given(st.integers(-60, -1), st.binary(max_size=3))
def test_a_damaged_table_is_refused_or_gives_only_real_chunks(at, damage):
    with suppress(ValueError):
        assert set(read(STORED[:at] + damage + STORED[at:][1:])) <= {*CHUNKS, b""}


def test_a_damaged_frame_spoils_only_its_own_chunk():
    assert read(b"rot" + STORED[3:]) == [b"", *CHUNKS[1:]]


class InBucket:
    def __init__(self, s3, folder: Path):
        self.store = open_store(folder / "local", s3.bucket(folder.name))
        self._client, self._prefix = s3.client, f"{folder.name}/v1/layers/"

    def layers(self):
        listed = self._client.list_objects_v2(Bucket=BUCKET, Prefix=self._prefix)
        names = [each["Key"].removeprefix(self._prefix) for each in listed.get("Contents", ())]
        return {name: self._get(name) for name in names}

    def _get(self, name):
        return self._client.get_object(Bucket=BUCKET, Key=self._prefix + name)["Body"].read()

    def put(self, name, data):
        self._client.put_object(Bucket=BUCKET, Key=self._prefix + name, Body=data)


@pytest.fixture
def bucket(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_module, "MIN_COMPRESSED_BYTES", len(DATA))
    return InBucket(s3, tmp_path)


def test_only_a_large_layer_is_compressed_and_it_keeps_its_size(bucket):
    store = bucket.store
    large, small = as_layer(store, DATA), as_layer(store, DATA[1:])
    assert bucket.layers() == {f"{hex_of(large)}.zst": STORED, hex_of(small): DATA[1:]}
    assert len(STORED) < 0.6 * len(DATA)
    assert (store.size(large), store.path(large).read_bytes()) == (len(DATA), DATA)
    for layer in (large, small):
        store.remove_layer(layer)
    assert (bucket.layers(), store.has(large)) == ({}, False)
    with pytest.raises(NotFound, match=large):
        store.read_chunks(large, ALL, CHUNK)


def test_a_layer_that_was_stored_plain_is_repaired_in_that_form(bucket):
    bucket.put(hex_of(LAYER), b"rotten")
    as_layer(bucket.store, DATA)
    assert bucket.layers() == {hex_of(LAYER): DATA}


def test_a_reader_follows_a_layer_that_is_compressed_anew(bucket, monkeypatch):
    assert bucket.store.read_chunks(as_layer(bucket.store, DATA), ALL, CHUNK) == CHUNKS
    monkeypatch.setattr(seekable, "_LEVEL", -50)
    as_layer(bucket.store, DATA)
    assert bucket.layers() != {f"{hex_of(LAYER)}.zst": STORED}
    assert bucket.store.read_chunks(LAYER, range(1, 2), CHUNK) == CHUNKS[1:2]


def test_a_corrupt_layer_is_refused_until_it_is_stored_again(bucket):
    for damaged, error in ((STORED[:-1], Corrupt), (b"rot" + STORED[3:], Unavailable)):
        bucket.put(f"{hex_of(LAYER)}.zst", damaged)
        with pytest.raises(error, match="is corrupt"):
            bucket.store.path(LAYER)
    assert bucket.store.path(as_layer(bucket.store, DATA)).read_bytes() == DATA


@pytest.mark.parametrize("at", [-1, -9, -17, -25, -49])  # the magic, the count, and frames' sizes
def test_a_damaged_seek_table_is_reported_as_a_damaged_layer(bucket, at):
    stored = bytearray(STORED)
    stored[at] ^= 1
    bucket.put(f"{hex_of(LAYER)}.zst", stored)
    with pytest.raises(Corrupt, match=f"layer {LAYER} is corrupt.*seek table") as caught:
        bucket.store.size(LAYER)
    assert caught.value.reason == DAMAGED


def test_a_folder_says_how_to_decompress_what_was_copied_from_a_bucket(store):
    (store.root / f"v1/layers/{hex_of(LAYER)}.zst").write_bytes(STORED)
    with pytest.raises(Unavailable, match="still compressed") as caught:
        store.path(LAYER)
    subprocess.run(str(caught.value).split("`")[1], shell=True, check=True)
    assert store.path(LAYER).read_bytes() == DATA
