"""A replay of a sandbox with savepoints compares its files."""

import pytest

import dsec
import dsec_replay
from dsec_replay import replay

RANDOM = "head -c 16 /dev/urandom"


@pytest.fixture
def box(create):
    return create(savepoints=True)


def found(result):
    return [(each.step, each.paths) for each in result.differences]


def test_a_difference_that_printed_nothing_has_its_step_and_paths(cluster, client, box, tmp_path):
    box.note("which the replay does not repeat")
    box.run("echo same >/same; seq 9 >/lines")
    box.run(f"{RANDOM} >/binary; mktemp -u >/name; ln -s $(hostname) /link; echo same >/also")
    box.run("sed -i s/5/$(hostname)/ /lines")
    box.run(f"[ $(hostname) != {box.id} ] || {{ rm /same; chmod +x /also; }}")
    box.run("touch /same-again")
    expected = [(3, ["/binary", "/link", "/name"]), (4, ["/lines"]), (5, ["/also", "/same"])]
    assert found(replay(client, box.id, keep_going=True)) == expected
    box.stop()
    dsec_replay.export(client, box.id, file := tmp_path / "file.dsec", layers=False)
    result = replay(client, file, keep_going=True)
    assert (found(result), result.notes) == (expected, [])
    assert (
        f"-+{box.id}\n++{result.sandbox_id}\n" in result.differences[1].diffs["changes to /lines"]
    )
    assert "-/same: deleted\n+/same: unchanged" in result.differences[2].diffs["files"]
    quiet = replay(client, file, ignore=["noise"], ignore_patterns=["^/(binary|link)$"])
    assert found(quiet) == expected[2:]
    assert found(replay(client, box.id, ignore=["files"])) == []
    shown = cluster.dsec("replay", box.id, check=False)
    assert shown.returncode == 1
    assert "+++ replayed changes to /name\n@@ line 1 @@\n-/tmp/tmp." in shown.stdout


def test_times_bytecode_noise_and_a_new_secret_are_no_difference(client, create):
    box = create("python", savepoints=True, secrets={"KEY": "first-value"}, workdir="/w")
    box.run("echo 'x = 1' >m.py; touch -d @$(od -An -N3 -tu4 /dev/urandom | tr -d ' ') m.py")
    compiled = box.run("python3 -c 'import m'; echo $KEY >key; printf '\\0%s' $KEY >binary")
    assert any(each.path.endswith(".pyc") for each in box.diff(compiled.step))
    assert found(replay(client, box.id, secrets={"KEY": "other-value"})) == []
    box.run("echo a >$(mktemp); echo b >$(mktemp); date +%T.%N >now")
    box.run(f"[ $(hostname) != {box.id} ] || date +%T.%N >now")
    longer = {"secrets": {"KEY": "a-much-longer-value"}, "keep_going": True}
    assert found(replay(client, box.id, ignore=["noise"], **longer)) == [(2, ["/w/binary"])]


def test_steps_that_overlap_are_compared_together(client, box):
    slow = box.start("until [ -e /go ]; do sleep 0.01; done; hostname >/late")
    box.run("touch /go")
    slow.wait()
    server = box.start("sleep 600")
    box.run("hostname >/unseen")
    result = replay(client, box.id, keep_going=True)
    assert [paths for _, paths in found(result)] == [["/late"]]
    assert result.notes == ["files were not compared from step 3 on: a step was always under way"]
    server.kill()


def test_a_rewind_goes_to_the_same_step_though_notes_are_not_repeated(client, box):
    box.note("first")
    kept = box.run("echo one >/n").step
    box.run("echo two >/n")
    box.rewind(kept)
    assert box.run("cat /n").text == "one\n"
    assert found(replay(client, box.id)) == []


def test_a_replay_says_that_savepoints_have_expired(client):
    with dsec.Client(client.create_project("expired-replay")) as own:
        with own.create("busybox", savepoints=True) as box:
            box.run("hostname >/name")
        own.collect_layers(unused_for=0)
        result = replay(own, box.id)
    client.remove_project("expired-replay")
    assert result.differences == []
    assert "from step 1 on: the savepoints of" in result.notes[0]


def test_a_jobs_credential_exports_changes_and_lineage(client, tmp_path):
    with dsec.Client(client.issue_credential("own-files", job="own-files")) as own:
        with own.create("busybox", savepoints=True) as first:
            first.run("true")
        with first.fork(1, at=1)[0] as second, second.fork(1, at=0)[0] as third:
            third.run("echo new >/new")
        for name, each in ("job", own), ("project", client):
            dsec_replay.export(each, third.id, tmp_path / name, layers=False)
    job, project = (dsec_replay.Recording.from_file(tmp_path / each) for each in ("job", "project"))
    assert (
        job.changes == project.changes == [{"step": 1, "path": "/new", "kind": "added", "size": 4}]
    )
    assert job.lineage == project.lineage
    assert [each["sandbox_id"] for each in job.lineage] == [second.id, first.id]
