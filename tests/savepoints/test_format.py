"""Deltas, patches and unified diffs, with no sandbox."""

import os
import random
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsec_events.model import shell_states
from dsec_events.model.errors import NotFound
from dsec_layers.manifest import Corrupt
from dsec_layers.savepoints.deltas import Deltas, Draft, MaskedSecret, State
from dsec_layers.savepoints.saved import Saved
from dsec_layers.savepoints.tree import EMPTY, Entry, patch_between, patched
from dsec_layers.savepoints.unified import unified_diff
from dsec_layers.store import FolderStore, digest_of_file

SAMPLE = Path(__file__).parents[1] / "samples" / "savepoint_1"
FILE = stat.S_IFREG | 0o644


def folder(entries):
    return Entry(EMPTY.mode, entries=entries)


def folders(inner):
    return st.dictionaries(st.sampled_from([b"a", b"b", b"c"]), inner).map(folder)


trees = folders(st.recursive(st.builds(Entry, st.just(FILE), st.integers(0, 2)), folders))


@given(trees, trees)
def test_a_patch_turns_one_tree_into_the_other(old, new):
    assert patched(old, patch_between(old, new)) == new
    assert patch_between(new, new) == EMPTY


@given(st.text(st.characters(codec="utf-8", min_codepoint=1)), st.sampled_from([1, 3000]))
def test_a_shells_state_keeps_any_user_and_script(text, times):
    state = shell_states.with_user("cd /\n" + text[:10] * times + " " * 50 * times, text)
    assert shell_states.fits(state)
    assert shell_states.unpacked(shell_states.packed(state)) == state
    assert shell_states.user_of(state) == (text or None)
    assert shell_states.unpacked(f"#zlib {text}") == shell_states.NOT_KEPT


def test_only_the_placeholder_of_a_real_key_stops_a_recovery():
    secrets = (MaskedSecret("KEY", 0, 12),)
    State(shells={"default": "NOTE='[secret plan]'"}, secrets=secrets).require_secrets(None)
    with pytest.raises(NotFound, match="a shell held a key"):
        State(shells={"default": "COPY='[secret KEY]'"}, secrets=secrets).require_secrets(None)


def save(deltas, previous, name, data):
    with deltas.store.scratch() as scratch, Draft.begin(deltas, scratch) as draft:
        file = Entry(FILE, 1, 2, 3, 4, size=len(data), chunks=((0, draft.keep(data)),))
        tree = folder(previous.tree.entries | {name: file})
        state = draft.finish(previous, tree, {"default": "cd /w"}, None)
        draft.store()
    return state


def test_a_long_history_is_few_deltas_deep_also_when_it_is_continued(tmp_path):
    deltas, states = Deltas(FolderStore(tmp_path), 1), [State()]
    for number in range(1, 41):
        previous = deltas.load(states[-1].delta) if number % 7 == 0 else states[-1]
        states.append(save(deltas, previous, b"%d" % (number % 9), b"%d" % number))
    for state in states:
        assert Deltas(deltas.store, 1).load(state.delta).tree == state.tree
    chain, state = [], deltas.load(states[35].delta)
    while state := state.base:
        chain.append(state.number)
    assert chain == [34, 33, 32, 16, 0]


def test_a_state_is_loaded_on_top_of_those_used_last_until_their_chunks_are_forgotten(tmp_path):
    written, states = Deltas(store := FolderStore(tmp_path), 1), [State()]
    for number in range(1, 6):
        states.append(save(written, states[-1], b"%d" % (number % 3), b"%d" % number))
    deltas = Deltas(store, 1)
    earlier, later = deltas.load(states[3].delta), deltas.load(states[5].delta)
    assert later.tree == states[5].tree
    assert later.tree.entries[b"0"] is earlier.tree.entries[b"0"]
    deltas.keep_only_chunks_of(later.tree)
    assert Saved(deltas.load(states[3].delta).tree, deltas.chunk).child(b"1").head(9) == b"1"


def test_large_states_are_not_kept_once_nothing_builds_on_them(tmp_path, monkeypatch):
    monkeypatch.setattr("dsec_layers.savepoints.deltas.MAX_CACHED_NAMES", 3)
    written, states = Deltas(store := FolderStore(tmp_path), 1), [State()]
    for number in range(1, 17):
        states.append(save(written, states[-1], b"file", b"%d" % number))
    deltas = Deltas(store, 1)
    loaded = [deltas.load(each.delta) for each in states[1:]]
    assert deltas.load(states[3].delta) is loaded[2]
    assert deltas.load(states[4].delta) is not loaded[3]


def test_a_draft_that_an_outage_left_behind_hinders_no_later_one(tmp_path):
    deltas = Deltas(store := FolderStore(tmp_path / "store"), 1)
    with store.scratch() as folder:
        with Draft.begin(deltas, folder):
            store.root.rename(tmp_path / "away")
        (tmp_path / "away").rename(store.root)
        with Draft.begin(deltas, folder) as draft:
            assert draft.chunk(draft.keep(b"data")) == b"data"
        store.root.rename(tmp_path / "away")  # nor does an outage fail the folder's removal


def stored_sample(tmp_path):
    store, digest = FolderStore(tmp_path / "store"), digest_of_file(SAMPLE)
    store.put_delta(1, digest, Path(shutil.copy(SAMPLE, tmp_path)))
    return store, digest


def read(store, digest):
    state = (deltas := Deltas(store, 1)).load(digest)
    file = Saved(state.tree, deltas.chunk).child(b"notes")
    return file.head(100), file.uid, file.gid, file.mtime_ns, state.shells


def test_a_delta_of_version_1_opens(tmp_path):
    assert read(*stored_sample(tmp_path)) == (b"some text\n", 1, 2, 3, {"default": "cd /w"})


def test_a_damaged_delta_is_an_error_and_never_other_files(tmp_path):
    store, digest = stored_sample(tmp_path)
    intact, data, rng = read(store, digest), SAMPLE.read_bytes(), random.Random(0)
    [path] = store.root.glob("v1/savepoints/1/*")
    path.chmod(0o644)
    for at in range(len(data)):
        path.write_bytes(data[:at])
        with pytest.raises(Corrupt):
            read(store, digest)
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
        try:
            found = read(store, digest)
        except Corrupt:
            continue
        assert found == intact  # the bit was padding


texts = st.text("ab\n\r", min_size=1, max_size=60).map(str.encode)


@settings(max_examples=40)
@given(st.sampled_from(["plain", 'a "b"\n', "\udcff"]), st.none() | texts, st.none() | texts)
def test_git_applies_a_diff(tmp_path_factory, name, old, new):
    path = tmp_path_factory.mktemp("diff") / name
    if old is not None:
        path.write_bytes(old)
    if diff := unified_diff(f"/{name}", old, new):
        env = os.environ | {"GIT_CEILING_DIRECTORIES": str(path.parent.parent)}
        command = ["git", "apply", "--whitespace=nowarn"]
        subprocess.run(command, input=diff.encode(), cwd=path.parent, env=env, check=True)
    assert (path.read_bytes() if path.exists() else None) == new
