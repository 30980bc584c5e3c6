import os

import pytest

from dsec_layers import integrity
from dsec_layers.store import FolderStore, digest_of

CONTENT = b"layer" * 1000
LAYER = digest_of(CONTENT)


@pytest.fixture
def store(tmp_path):
    store = FolderStore(tmp_path / "store")
    (tmp_path / "image").write_bytes(CONTENT)
    store.put_layer(LAYER, tmp_path / "image")
    return store


@pytest.fixture
def hashed(monkeypatch):
    files, digest_of_file = [], integrity.digest_of_file
    monkeypatch.setattr(integrity, "digest_of_file", lambda p: files.append(p) or digest_of_file(p))
    return files


def test_a_layer_is_hashed_again_only_once_it_has_changed(store, hashed, tmp_path):
    verifier = integrity.Verifier(store)
    assert verifier.is_intact(LAYER)
    os.link(store.path(LAYER), tmp_path / "in another store")
    assert (verifier.is_intact(LAYER), verifier.is_intact(LAYER), len(hashed)) == (True, True, 1)
    os.truncate(store.path(LAYER), 10)
    assert (verifier.is_intact(LAYER), verifier.is_intact(LAYER), len(hashed)) == (False, False, 2)


def test_an_old_check_is_made_again(store, hashed, monkeypatch):
    verifier = integrity.Verifier(store)
    verifier.check(LAYER)
    monkeypatch.setattr(integrity, "RECHECK_SECONDS", -1)
    assert (verifier.is_intact(LAYER), len(hashed)) == (True, 2)
