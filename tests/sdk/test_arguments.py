"""Values that JSON, UTF-8 or Python's stack cannot hold are refused, or arrive as they are."""

import io
import math
import os
import subprocess
import tarfile
from dataclasses import make_dataclass

import pytest

import dsec
from dsec.images.build.context import Context
from dsec.tarstream import tar_chunks

SURROGATE = "a\ud800"
DEPTH = 1500


@pytest.fixture(scope="module")
def box(cluster):
    with dsec.Client(cluster.url) as client, client.create("busybox") as sandbox:
        yield sandbox


def accepted(calls):
    """The names of the calls that do anything but raise `InvalidRequest`."""
    found = {}
    for name, call in calls.items():
        try:
            found[name] = call()
        except dsec.InvalidRequest:
            continue
        except Exception as error:
            found[name] = error
    return found


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_nan_and_minus_infinity_are_not_taken_for_no_limit(cluster, client, box, bad, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM busybox\nRUN true\n")
    calls = {
        "lifetime": lambda: client.create("busybox", lifetime=bad),
        "idle_timeout": lambda: client.create_many(2, "busybox", idle_timeout=bad),
        "retention": lambda: box.fork(1, retention=bad),
        "run": lambda: box.run("true", timeout=bad),
        "start": lambda: box.start("true", cpu_timeout=bad),
        "wait": lambda: box.start("true").wait(bad),
        "read": lambda: box.read("/etc/hostname", max_bytes=bad),
        "renew": lambda: box.renew(bad),
        "call": lambda: client.call("busybox", "true", timeout=bad),
        "call with an id": lambda: client.call("busybox", "true", timeout=bad, id="nan"),
        "grade": lambda: box.grade("true", cpu_timeout=bad),
        "grader": lambda: box.grade("true", lifetime=bad),
        "submit": lambda: client.rollouts("nan").submit("r", "true", timeout=bad),
        "build": lambda: client.build_image(tmp_path, "nan", timeout=bad),
        "quota": lambda: client.create_project("nan", cpus=bad),
        "drain": lambda: client.drain_node("nowhere", timeout=bad),
        "lease": lambda: client.job("nan").renew(bad),
        "patience": lambda: dsec.Client(cluster.url, patience=bad),
        "sql": lambda: client.sql("select ?", [bad]),
    }
    assert accepted(calls) == {}


def test_infinity_is_no_limit(client):
    with client.create("busybox", lifetime=math.inf) as sandbox:
        assert sandbox.info().deadline is None
        assert sandbox.run("true", timeout=math.inf).exit_code == 0


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_rewards_metadata_takes_only_finite_numbers(client, bad):
    scores = make_dataclass("Scores", ["loss"])
    with client.create("busybox") as sandbox:
        for value in (bad, [{"b": (1, bad)}], {bad}, scores(bad)):
            with pytest.raises(dsec.InvalidRequest, match=f"`metadata` cannot hold {bad}"):
                sandbox.record_reward(1, metadata={"a": value})
        sandbox.record_reward(1, metadata={"a": [scores(0.5), None]})
    [row] = client.sql("select metadata from rewards where sandbox_id = ?", [sandbox.id])
    assert row["metadata"] == {"a": [{"loss": 0.5}, None]}


def test_bytes_do_not_become_base64(client, box):
    calls = {
        "sql": lambda: client.sql("select ?", [b"abc"]),
        "parquet": lambda: client.sql_to_parquet("select ?", io.BytesIO(), [b"abc"]),
        "env": lambda: box.run("true", env={"A": b"abc"}),
        "name": lambda: box.run("true", env={b"abc": "A"}),
        "secret": lambda: client.create("busybox", secrets={"A": b"abc"}),
        "label": lambda: client.create("busybox", labels={"a": b"abc"}),
        "job": lambda: client.list(job=b"abc"),
    }
    assert accepted(calls) == {}
    advised = client.sql("select decode(unhex(?)) a, isinf(?::DOUBLE) b", [b"abc".hex(), "inf"])
    assert advised == [{"a": "abc", "b": True}]


def test_sql_parameters_are_values_in_an_order(client):
    assert client.sql("select ? a, ? b", iter([1, 2])) == [{"a": 1, "b": 2}]
    for parameters in ({"a": 1}, {1}, "a", b"a"):
        with pytest.raises(dsec.InvalidRequest, match="Give a list"):
            client.sql("select ?", parameters)


def test_a_lone_surrogate_is_an_invalid_request(client, box):
    calls = {
        "command": lambda: box.run(SURROGATE),
        "stdin": lambda: box.run("cat", stdin=SURROGATE),
        "content": lambda: box.write("/a", SURROGATE),
        "path": lambda: box.read(SURROGATE),
        "feed": lambda: box.start("true").write(SURROGATE),
        "files": lambda: client.call("busybox", "true", files={"a": SURROGATE}),
        "call with an id": lambda: client.call("busybox", SURROGATE, id="surrogate"),
        "id of a call": lambda: client.call("busybox", "true", id=SURROGATE),
        "id of a fork": lambda: box.fork(1, id=SURROGATE),
        "grade": lambda: box.grade(SURROGATE),
        "metadata": lambda: box.record_reward(1, metadata={"a": SURROGATE}),
        "input": lambda: client.rollouts("surrogate").submit("r", "true", input=SURROGATE),
        "job": lambda: client.rollouts(SURROGATE).list(),
        "label": lambda: client.create("busybox", labels={"a": SURROGATE}),
        "sql": lambda: client.sql("select ?", [SURROGATE]),
    }
    assert accepted(calls) == {}


@pytest.fixture
def deep(tmp_path):
    """A folder with one file, far down. pytest could not delete it."""
    bottom = tmp_path.joinpath("deep", *"d" * DEPTH)
    subprocess.run(["mkdir", "-p", bottom], check=True)
    (bottom / "f").write_text("found")
    yield tmp_path / "deep"
    subprocess.run(["rm", "-rf", *tmp_path.iterdir()], check=True)


@pytest.mark.slow
async def test_a_folder_is_walked_to_any_depth(deep):
    with tarfile.open(fileobj=io.BytesIO(b"".join(tar_chunks(deep)))) as archive:
        assert archive.getnames()[DEPTH:] == ["d/" * DEPTH + "f"]
    members = await Context(deep, None).members("/d")
    assert [each.header.size for each in members[DEPTH:]] == [len("found")]


@pytest.mark.slow
def test_a_deep_folder_is_copied_imported_and_built(client, box, deep):
    file = "d/" * DEPTH + "f"
    box.upload(deep, "/up")
    box.download("/up", deep.with_name("back"))
    assert (deep.with_name("back") / file).read_text() == "found"
    client.import_image(deep, "deep-layer", at="/layer")
    (deep / "Dockerfile").write_text("FROM busybox\nCOPY d /built/d\n")
    client.build_image(deep, "deep-build")
    with client.create("deep-build", layers=["deep-layer"]) as sandbox:
        for top in ("/layer", "/built"):
            assert sandbox.read(os.path.join(top, file)) == b"found"
    for name in ("deep-layer", "deep-build"):
        client.remove_image(name)
