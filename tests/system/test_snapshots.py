"""Snapshots that are cut short, and the command line's."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from dsec_replay import timeline
from tests.cluster import Cluster, until

SLOW = [f"/**/*{number}*x" for number in range(250)]
"""Patterns that match nothing, and that make a snapshot take long enough to be met."""


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as own:
        yield own


def copies(cluster):
    return list(cluster.home.glob("**/scratch/*/layer"))


@pytest.fixture
def midway(cluster, client):
    """A sandbox with a process, and its fork, whose files the node has begun to copy."""
    with client.create("busybox") as box, ThreadPoolExecutor() as threads:
        box.run("mkdir /w; cd /w; touch 0; for i in $(seq 5000); do : >$i; done")
        process = box.start("cat")
        forks = threads.submit(box.fork, 1, exclude=SLOW)
        until(lambda: copies(cluster))
        yield box, process, forks


def test_a_crash_of_the_agent_costs_neither_the_fork_nor_its_parent(cluster, client, midway):
    box, process, forks = midway
    cluster.kill("node")
    with forks.result()[0] as fork:
        assert len(fork.list("/w")) == 5001
    process.write("alive")
    process.close_stdin()
    assert process.wait(20).text == "alive"
    assert [step.result.outcome for step in client.history(box.id).steps[2:4]] == [
        "unknown",
        "done",
    ]
    assert not copies(cluster)


def test_a_stop_ends_the_snapshot(cluster, client, midway):
    box, _, forks = midway
    box.stop()
    with pytest.raises(dsec.SandboxEnded):
        forks.result()
    until(lambda: not copies(cluster))
    assert client.history(box.id).steps[-1].result.outcome == "interrupted"


def test_the_command_line_snapshots_forks_and_tells_of_it(cluster, client):
    with client.create("busybox") as box:
        box.run("touch /kept /left")
        assert cluster.dsec("snapshot", box.id, "s:1", "--exclude", "/l*t").stdout == "s:1\n"
        with client.create("s:1") as made:
            assert {"kept", "left"} & {each.name for each in made.list("/")} == {"kept"}
        first, second = cluster.dsec("fork", box.id, 2, "-e", "A=1").stdout.split()
        assert client.get(first).run("echo $A /left*").text == "1 /left\n"
        told = [each.detail for id in (box.id, second) for each in timeline(client.history(id))]
        assert any(line.startswith("changes, except '/l*t' -> done") for line in told)
        assert any(line.startswith(f"a fork of {box.id} at step 3,") for line in told)
