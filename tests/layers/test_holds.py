"""Holds and deferred deletions, in a folder and on S3."""

import time

import pytest

from dsec_events.model.errors import NotFound
from dsec_layers import holds
from dsec_layers.location import open_store
from tests.layers.blobs import as_layer


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    bucket = request.getfixturevalue("s3").bucket(tmp_path.name) if request.param == "s3" else None
    return open_store(tmp_path, bucket)


def due(store):
    return [each.layer for each in holds.deferred(store) if each.is_due(holds.active(store))]


@pytest.mark.slow
def test_daily_backups_put_a_deletion_off_by_a_day_and_not_for_ever(store, monkeypatch):
    layer, began = as_layer(store, b"needed"), time.time()
    first = holds.place(store, "backup")
    assert [hold.name for hold in holds.delete_or_defer(store, layer)] == [first]
    monkeypatch.setattr(time, "time", lambda: began + 3600)
    second = holds.place(store, "backup")
    assert (store.has(layer), due(store)) == (True, [])
    monkeypatch.setattr(time, "time", lambda: began + holds.BACKUP_SECONDS + 1800)
    assert ([hold.name for hold in holds.active(store)], due(store)) == ([second], [layer])


@pytest.mark.slow
def test_a_restore_holds_even_what_was_dropped_before_it_until_it_is_released(store):
    layer, backup = as_layer(store, b"needed"), holds.place(store, "backup")
    holds.delete_or_defer(store, layer)
    restore = holds.place(store, "restore")
    holds.release(store, backup)
    assert due(store) == []
    holds.release(store, restore)
    assert due(store) == [layer]
    with pytest.raises(NotFound, match="no hold"):
        holds.release(store, "../layers")
    assert (holds.delete_or_defer(store, layer), store.has(layer)) == ([], False)
