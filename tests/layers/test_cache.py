import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsec_layers import cache
from dsec_layers.manifest import read_manifest
from dsec_layers.store import FolderStore, digest_of_file
from tests.layers.archives import entry, pack, tar_of


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


class Maker:
    calls = 0

    def __call__(self, store):
        self.calls += 1
        return pack(store, tar_of(entry("file", b"content")))


def get(store, make, recipe="recipe", progress=lambda line: None):
    layer = cache.cached_layer(store, "name", recipe, make, progress)
    assert digest_of_file(store.path(layer)) == read_manifest(store, layer).layer == layer
    return layer


def test_made_once_for_stores_on_any_file_system(store, small_store):
    make = Maker()
    assert get(store, make) == get(small_store, make)
    assert make.calls == 1


def test_made_again_when_changed_damaged_or_old(store, tmp_path, monkeypatch):
    make = Maker()
    get(store, make, "an earlier recipe")
    get(store, make)
    assert make.calls == 2
    [blob] = tmp_path.glob("cache/**/layers/*")
    blob.write_bytes(b"rot")
    get(FolderStore(tmp_path / "second"), make)
    assert make.calls == 3
    monkeypatch.setattr(cache, "MAX_AGE_SECONDS", 0)
    get(store, make)
    assert make.calls == 4


def test_a_second_builder_waits_for_the_first(store):
    make, waiting = Maker(), threading.Event()

    def make_once_the_other_waits(store):
        assert waiting.wait(30)
        return make(store)

    with ThreadPoolExecutor() as pool:
        arguments = (store, make_once_the_other_waits, "recipe", lambda line: waiting.set())
        first, second = pool.submit(get, *arguments), pool.submit(get, *arguments)
    assert first.result() == second.result()
    assert make.calls == 1
