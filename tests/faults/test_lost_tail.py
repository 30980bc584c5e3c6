"""The end of the log is cut off while the cluster is away, as by a disk that lied."""

import os
import signal

import pytest

import dsec
from dsec_cluster.home import Home
from dsec_cluster.pidfile import PidFile
from tests.cluster import Cluster
from tests.waiting import until


def kill_everything(cluster):
    roster = PidFile.read(Home(cluster.home))
    for process in (roster.supervisor, *roster.processes):
        os.kill(process.pid, signal.SIGKILL)
        until(lambda process=process: not process.alive)


def stop_in_order(cluster):
    """Then the server's index knows of the messages that are cut off."""
    cluster.dsec("down", "--keep-sandboxes")


@pytest.mark.parametrize(
    "end", [stop_in_order, pytest.param(kill_everything, marks=pytest.mark.slow)]
)
def test_only_the_tail_is_lost_and_up_says_so(end):
    with Cluster() as cluster:
        with dsec.Client(cluster.url) as client:
            client.create("busybox", id="kept").write("/note", "still here")
            client.create("busybox", id="starting").run("echo starting")
            client.create("busybox", id="gone").run("echo gone")
            assert len(client.sql("from commands")) == 2
        end(cluster)
        (block,) = cluster.home.glob("bus/jetstream/*/streams/EVENTS/msgs/*.blk")
        os.truncate(
            block, block.read_bytes().index(b'"placed","project":"default","id":"starting"')
        )

        assert "the log has lost its last messages" in cluster.up().stderr
        with dsec.Client(cluster.url) as client:
            for sandbox in client.create_many(2, "busybox", id="new", start_timeout=30):
                assert sandbox.run(f"echo {sandbox.id}").text == f"{sandbox.id}\n"
            assert client.get("kept").read("/note") == b"still here"
            with pytest.raises(dsec.SandboxLost, match="log"):
                client.get("starting").run("true")
            with pytest.raises(dsec.NotFound):
                client.get("gone")
            new = client.sql("select text from commands where sandbox_id like 'new-%' order by all")
            assert new == [{"text": "new-0\n"}, {"text": "new-1\n"}]
        end(cluster)
        assert "lost" not in cluster.up().stderr


@pytest.mark.slow
def test_up_says_if_the_last_steps_are_lost():
    with Cluster() as cluster:
        with dsec.Client(cluster.url) as client:
            sandbox = client.create("busybox", id="kept")
            sandbox.run("echo first")
            sandbox.run("echo second")
            assert len(client.sql("from commands")) == 2
        stop_in_order(cluster)
        (block,) = cluster.home.glob("bus/jetstream/*/streams/TRAJECTORIES/msgs/*.blk")
        os.truncate(block, block.read_bytes().index(b"echo second"))

        assert "the log has lost its last steps" in cluster.up().stderr
        with dsec.Client(cluster.url) as client:
            assert client.sql("select text from commands") == [{"text": "first\n"}]
