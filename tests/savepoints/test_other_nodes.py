"""Savepoints in a shared store, which outlast their node."""

import pytest

import dsec
from tests.cluster import Cluster
from tests.hosts import Deployment
from tests.s3_server import BUCKET
from tests.savepoints.test_savepoints import changed


def test_a_fork_starts_on_another_node_after_the_first_is_gone():
    with Deployment(servers=1) as deployment:
        client = deployment.client
        with client.create("busybox", savepoints=True) as box:
            box.shell().run("cd /tmp; echo kept >file")
            box.run("rm /tmp/file")
        deployment.add_node("second")
        client.drain_node(box.info().node)
        with box.fork(1, at=1)[0] as fork:
            assert fork.info().node == "second"
            assert fork.shell().run("cat file").text == "kept\n"


@pytest.mark.slow
def test_they_work_with_a_store_on_s3(s3):
    cluster = Cluster("--store", f"s3://{BUCKET}/savepoints")
    cluster.env |= s3.environ()
    with cluster, dsec.Client(cluster.url) as client:
        with client.create("busybox", savepoints=True) as box:
            box.run("echo one >/file; echo more >>/etc/passwd")
            box.run("rm /file")
            box.rewind(1)
        assert changed(box) == {"/file": "added", "/etc/passwd": "modified"}
        with box.fork(1, at=3)[0] as fork:
            assert fork.read("/file") == b"one\n"
