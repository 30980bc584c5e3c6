"""Notes between the steps, and the ids that models give their tool calls."""

import json
import os
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dsec
import dsec_replay
from dsec_events.api import subjects
from dsec_events.api.notes import MAX_NOTE_BYTES, MAX_NOTE_DEPTH, check_note
from dsec_events.masking.masks import Mask
from dsec_events.masking.notes import mask_note
from dsec_events.transport.bus import Bus

MESSAGE = {"role": "assistant", "content": "é \0 \U0001f600", "n": [1 << 62, 0.5, None, True]}
SECRET = 'pass"word\n0123456789'
TOOL_CALLS = [
    "functions.bash:0",
    "call_abc|fc_123",
    "../../a b/*.>'; DROP TABLE steps; --$(id) é",
    "x" * 500,
]


def notes(client, sandbox):
    query = "select step, id, note from notes where sandbox_id = ? order by note_number"
    return [tuple(row.values()) for row in client.sql(query, [sandbox.id])]


async def on_the_bus(cluster, subject, **call):
    bus = await Bus.connect(cluster.url)
    try:
        await bus.call(subjects.public(subject), call, dict, patience=30)
    finally:
        await bus.close()


def nested(depth):
    return json.loads("[" * depth + "0" + "]" * depth)


def test_notes_keep_their_order_count_once_and_wake_nothing(client, box):
    box.note(MESSAGE, id="first")
    box.run("true")
    box.pause()
    box.note("text", id="second")
    box.note(MESSAGE, id="first")
    with pytest.raises(dsec.Conflict, match="other arguments"):
        box.note("other", id="first")
    assert box.info().state == "paused"
    assert "resumed" not in [each.kind for each in client.history(box.id).events]
    assert [each.action.kind for each in box.steps()] == ["note", "run", "note"]
    assert notes(client, box) == [(1, "first", MESSAGE), (3, "second", "text")]
    assert box.run("echo awake").text == "awake\n"


def test_a_functions_sandbox_takes_notes(client):
    with client.create("busybox", backend="function") as box:
        box.note(None, id="a")
        assert box.run("true").step == 2
        assert notes(client, box) == [(1, "a", None)]


def test_a_note_at_the_limits_is_kept_and_one_past_them_is_refused(client):
    refused = {
        "1,048,576 bytes": "x" * (MAX_NOTE_BYTES - 1),
        "64 levels": nested(MAX_NOTE_DEPTH + 1),
        "cannot hold nan": {"a": [float("nan")]},
        "no bytes": [b"raw"],
        "cannot be written as JSON": "\ud800",
    }
    kept = ["x" * (MAX_NOTE_BYTES - 2), nested(MAX_NOTE_DEPTH), 10**30]
    with client.create("busybox") as box:
        for words, data in refused.items():
            with pytest.raises(dsec.InvalidRequest, match=words):
                box.note(data)
        for data in kept:
            box.note(data)
    assert [each.action.data for each in box.steps()] == kept
    assert len(notes(client, box)) == len(kept)


def test_a_note_after_the_end_is_kept_once(cluster, client):
    with client.create("busybox") as box:
        box.note("in time", id="a")
    for _ in range(2):
        box.note("in time", id="a")
        box.note(MESSAGE, id="functions.submit:1")
    cluster.dsec("note", box.id, "-", "--id", "c", input='{"from": "stdin"}')
    for id in ("a", "c"):
        with pytest.raises(dsec.Conflict):
            box.note("other", id=id)
    with pytest.raises(dsec.QuotaExceeded, match="before the stop"):
        box.note("x" * (MAX_NOTE_BYTES - 2))
    assert notes(client, box) == [
        (1, "a", "in time"),
        (None, "functions.submit:1", MESSAGE),
        (None, "c", {"from": "stdin"}),
    ]
    shown = cluster.dsec("history", box.id).stdout
    assert '"in time"' in shown
    assert '{"from": "stdin"}' in shown
    assert "cannot read the note" in cluster.dsec("note", box.id, "{", check=False).stderr


async def test_no_note_holds_a_secret(cluster, client):
    message = {SECRET: [f"is {SECRET}"], "arguments": json.dumps({"command": SECRET})}
    with client.create("busybox", secrets={"KEY": SECRET}) as box:
        box.note(message, id="a")
    box.note(message, id="a")
    with pytest.raises(dsec.SandboxEnded, match="`secrets`"):
        client.get(box.id).note(message)
    with pytest.raises(dsec.InvalidRequest, match="`masked`"):
        await on_the_bus(cluster, subjects.NOTE, id=box.id, data=message)
    client.get(box.id).note(message, secrets={"KEY": SECRET})
    box.note(message)
    masked = {"[secret KEY]": ["is [secret KEY]"], "arguments": '{"command": "[secret KEY]"}'}
    assert [note for _, _, note in notes(client, box)] == [masked] * 3

    with client.create("busybox") as box:
        box.run("true", env={"MODEL_API_KEY": "passed-0123456"})
    with pytest.raises(dsec.SandboxEnded, match="`secrets`"):
        client.get(box.id).note("passed-0123456")


async def test_a_late_note_is_refused_if_the_only_secrets_are_in_layers(cluster, client):
    with client.create("busybox", secrets={"KEY": SECRET}) as parent:
        parent.run('echo "$KEY" >/key')
        [fork] = parent.fork(1)
    fork.stop()
    with pytest.raises(dsec.SandboxEnded, match="`secrets`"):
        fork.note(SECRET)
    with pytest.raises(dsec.InvalidRequest, match="`masked`"):
        await on_the_bus(cluster, subjects.NOTE, id=fork.id, data=SECRET)
    fork.note(SECRET, secrets={"KEY": SECRET})
    assert [note for _, _, note in notes(client, fork)] == ["[secret KEY]"]


async def test_no_reward_holds_a_secret_and_none_is_lost(cluster, client, caplog):
    metadata = {"why": f"it printed {SECRET}", "sub_scores": {SECRET: 0.5, "q1": True}}

    def reward(box, grader, **options):
        box.record_reward(1, grader=grader, metadata=metadata, **options)

    with client.create("busybox", secrets={"KEY": SECRET}) as box:
        box.pause()
        reward(client.get(box.id), "live")
        assert box.info().state == "paused"
    with client.create("busybox") as keyed:
        keyed.run("true", env={"API_KEY": SECRET})
    reward(box, "its-creator")
    reward(client.get(box.id), "given", secrets={"KEY": SECRET})
    assert "withheld" not in caplog.text
    reward(client.get(box.id), "unknown")
    reward(keyed, "commands-key")
    assert caplog.text.count("withheld") == 2
    await on_the_bus(cluster, subjects.REWARD, id=box.id, grader="bus", reward=1, metadata=metadata)

    masked = {"why": "it printed [secret KEY]", "sub_scores": {"[secret KEY]": 0.5, "q1": True}}
    withheld = {"why": "[withheld]", "sub_scores": {"[withheld 1]": 0.5, "q1": True}}
    query = "select grader, metadata from rewards where sandbox_id in (?, ?) and reward = 1"
    assert dict(row.values() for row in client.sql(query, [box.id, keyed.id])) == {
        **dict.fromkeys(["live", "its-creator", "given"], masked),
        **dict.fromkeys(["unknown", "commands-key", "bus"], withheld),
    }


@given(
    st.recursive(
        st.none() | st.integers() | st.text() | st.text().map(lambda text: text + SECRET),
        lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.just(SECRET), inner),
        max_leaves=10,
    )
)
def test_masking_changes_nothing_but_the_secret(data):
    check_note(masked := mask_note(Mask({"KEY": SECRET}), data))
    assert json.dumps(masked) == json.dumps(data).replace(json.dumps(SECRET)[1:-1], "[secret KEY]")


def test_replay_passes_over_notes(client):
    with client.create("busybox") as box:
        box.note(MESSAGE)
        box.run("echo one", id=TOOL_CALLS[0])
        box.note(MESSAGE)
    replayed = dsec_replay.replay(client, box.id)
    assert (replayed.diverged_at, replayed.unchecked) == (None, [])
    assert [each.id for each in client.history(replayed.sandbox_id).steps] == TOOL_CALLS[:1]


@pytest.mark.parametrize("id", TOOL_CALLS, ids=range(len(TOOL_CALLS)))
def test_a_tool_calls_id_names_any_step_or_grade(cluster, client, id):
    with client.create("busybox") as box:
        for _ in range(2):
            box.run("echo once >>/count", id=id)
        assert (
            cluster.dsec("exec", "--id", f"{id}.c", box.id, "--", "cat", "/count").stdout
            == "once\n"
        )
        box.write("/file", "text", id=f"{id}.w")
        box.remove("/file", id=f"{id}.r")
        box.shell().run("true", id=f"{id}.s")
        box.start("cat", id=f"{id}.p")
        process = box.process(f"{id}.p")
        process.write("fed\n")
        assert next(iter(process.output())).data == b"fed\n"
        process.kill()
        grade = box.grade("true", id=id, report=False)
        assert box.grade("true", id=id, report=False).grader == grade.grader
    query = "select step from steps where sandbox_id = ? and id = ?"
    assert client.sql(query, [box.id, id]) == [{"step": 1}]
    assert client.call("busybox", "echo called", id=id).text == "called\n"
    assert [each.text for each in client.call_many("busybox", "cat", ["a"], id=id)] == ["a"]


def test_an_id_that_looks_like_a_path_is_in_no_files_name(cluster, client, tmp_path):
    ids = [f"{start}id-as-path{end}" for start, end in [("../", ""), ("./a/", ".*.>"), ("..", "/")]]
    with client.create("busybox", savepoints=True, job="ids-as-paths") as box:
        for id in ids:
            box.write("/large", id * 100_000, id=f"{id}w")  # a blob
            box.run("cat /large", id=id, max_output=4 << 20)
            box.start("sleep 60", id=f"{id}p").kill()
            box.rewind(0, id=f"{id}r")
        assert box.run("find / -xdev -name '*id-as-path*'").text == ""
        assert not [name for name in names_below(cluster.home) if "id-as-path" in name]
    dsec_replay.export(client, box.id, file := tmp_path / "one.dsec", layers=False)
    dsec_replay.export_job(client, "ids-as-paths", tmp_path / "job.jsonl")
    assert sorted(names_below(tmp_path)) == ["job.jsonl", "one.dsec"]
    assert "id-as-path" not in str(zipfile.ZipFile(file).namelist())
    assert {*ids} < {
        each["id"] for each in json.loads((tmp_path / "job.jsonl").read_text())["steps"]
    }
    assert dsec_replay.replay(client, file).differences == []


def names_below(folder):
    return [name for _, folders, files in os.walk(folder) for name in folders + files]


@pytest.mark.parametrize("id", ["", "a\nb", "a\0", "x" * 513])
def test_an_id_that_is_no_line_of_text_is_refused(client, id):
    with client.create("busybox") as box, pytest.raises(dsec.InvalidRequest, match="1 to 512"):
        box.run("true", id=id)


def test_a_reward_needs_only_an_id(cluster, client):
    with client.create("busybox") as box:
        pass
    client.record_reward(box.id, 0.5, grader="style", metadata={"why": "terse"})
    cluster.dsec("reward", box.id, "--metadata", '{"why": "slow"}', "--", "-1")
    query = "select name, reward, metadata from rewards where sandbox_id = ? order by reward"
    assert [tuple(row.values()) for row in client.sql(query, [box.id])] == [
        ("judge", -1, {"why": "slow"}),
        ("style", 0.5, {"why": "terse"}),
    ]
    assert 'from style. {"why": "terse"}' in cluster.dsec("history", box.id).stdout
    with pytest.raises(dsec.NotFound, match="never-was"):
        client.record_reward("never-was", 1)
