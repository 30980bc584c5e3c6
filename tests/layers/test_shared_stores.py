"""One contract for a shared folder and S3."""

import random
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsec_events.model.errors import InvalidRequest, NotFound, Unavailable
from dsec_layers import s3 as s3_module
from dsec_layers.limits import StoreLimits
from dsec_layers.location import Bucket, SharedFolder, open_store, parse_location
from dsec_layers.manifest import CHUNK_BYTES as CHUNK
from dsec_layers.store import hex_of
from tests.layers.blobs import as_layer, payload
from tests.s3_server import BUCKET, Link

KEYS = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret"}


@pytest.fixture
def on_s3(s3, tmp_path):
    return open_store(tmp_path / "local", s3.bucket(tmp_path.name))


@pytest.fixture(params=["folder", "s3"])
def shared(request, mount, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("on_s3")
    return open_store(tmp_path / "local", SharedFolder(str(mount("-t", "tmpfs", "tmpfs"))))


@pytest.mark.slow
def test_a_layer_of_several_parts_comes_back_whole_and_in_ranges(shared):
    data = random.Random(0).randbytes(s3_module.PART_BYTES + 4096)
    layer = as_layer(shared, data)
    assert shared.size(layer) == len(data)
    assert shared.read_chunks(layer, range(63, 65), CHUNK) == [
        data[-CHUNK - 4096 : -4096],
        data[-4096:],
    ]
    assert shared.path(layer).read_bytes() == data


def test_removing_a_layer_leaves_a_payload_with_the_same_bytes(shared):
    layer = as_layer(shared, b"same")
    assert shared.put(b"same") == layer
    shared.put_prefetch_record(layer, b"{}")
    shared.path(layer)
    for _ in range(2):
        shared.remove_layer(layer)
    assert (shared.has(layer), payload(shared, layer)) == (False, b"same")
    for read in (shared.path, shared.manifest, shared.prefetch_record):
        with pytest.raises(NotFound, match=layer):
            read(layer)


def test_storing_a_damaged_layer_again_repairs_it(store):
    layer = as_layer(store, b"sound")
    store.path(layer).write_bytes(b"rotte")
    assert store.path(as_layer(store, b"sound")).read_bytes() == b"sound"


def test_a_corrupt_object_is_never_given_out_as_a_file(on_s3, s3, tmp_path):
    layer = as_layer(on_s3, b"sound")
    key = f"{tmp_path.name}/v1/layers/{hex_of(layer)}"
    s3.client.put_object(Bucket=BUCKET, Key=key, Body=b"rotte")
    with pytest.raises(Unavailable, match="corrupt"):
        on_s3.path(layer)


def test_local_copies_are_bounded_and_the_least_used_goes(on_s3, monkeypatch):
    monkeypatch.setattr(s3_module, "MAX_COPIES_BYTES", 250)
    a, b, c = (as_layer(on_s3, bytes([n]) * 100) for n in range(3))
    copies = [on_s3.path(layer) for layer in (a, b, a, c)]
    assert [copy.exists() for copy in copies] == [True, False, True, True]


def test_a_store_that_is_down_is_unavailable_and_not_empty(s3, tmp_path):
    with Link(s3.port) as link:
        store = open_store(
            tmp_path, s3.bucket(tmp_path.name, link.port), StoreLimits(retry_seconds=0.1)
        )
        layer = as_layer(store, b"there")
        link.cut()
        for act in (lambda: store.has(layer), lambda: store.put(b"new")):
            with pytest.raises(Unavailable, match=f"s3://{BUCKET}/"):
                act()


def test_a_bucket_needs_keys_and_never_shows_them():
    with pytest.raises(InvalidRequest, match="needs AWS_SECRET_ACCESS_KEY"):
        parse_location("s3://bucket", {"AWS_ACCESS_KEY_ID": "id"})
    assert repr(parse_location("s3://bucket/a/b/", KEYS)) == "s3://bucket/a/b"


@given(st.text("ab./:?%\n ", max_size=12))
def test_an_address_is_refused_or_means_what_it_says(rest):
    with suppress(InvalidRequest):
        bucket = Bucket.parse(f"s3://{rest}", KEYS)
        assert str(bucket) == f"s3://{rest}".removesuffix("/")
        assert ".." not in bucket.prefix.split("/")


def test_an_unmounted_folder_is_an_outage_and_not_a_lost_layer(tmp_path):
    store = open_store(tmp_path / "local", SharedFolder(str(tmp_path / "shared")))
    layer = "sha256:" + "a" * 64
    assert not store.has(layer)
    (tmp_path / "shared/v1").rename(tmp_path / "elsewhere")
    with pytest.raises(Unavailable, match="Is it mounted"):
        store.has(layer)
