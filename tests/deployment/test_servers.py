"""Three control hosts, over TLS."""

import pytest

from tests.cluster import Cluster, until
from tests.hosts import Deployment


@pytest.mark.slow
def test_any_one_host_may_go_down_and_come_back():
    with Deployment() as deployment:
        client = deployment.client
        url = client.create_project("team")
        for host in deployment.control:
            (alone,) = (each for each in url.split(",") if f"@{host.address}:" in each)
            with deployment.connect(alone) as team:
                assert team.status().project == "team"

        holders = {deployment.writer("intake")}
        for host in deployment.control:
            boxes = []
            while len({box.info().node for box in boxes}) < 3:
                assert len(boxes) < 100
                boxes += client.create_many(6, "busybox")
            others = [box for box in boxes if box.info().node != host.name]
            host.down()
            assert {box.id for box in client.list()} == {box.id for box in others}
            assert [box.run("echo on").text for box in others] == ["on\n"] * len(others)
            holders.add(deployment.writer("intake"))
            host.up()
            for box in others:
                box.stop()
            until(lambda: not any(node.lost for node in client.status().nodes))
        assert len(holders) > 1


def test_a_log_of_one_server_is_not_given_to_three(tmp_path):
    with Cluster("--store", tmp_path) as cluster:
        cluster.down()
        with (cluster.home / "dsec.toml").open("a") as file:
            file.write("[bus]\nlisten = '127.0.0.1:11'\n")
            file.write("servers = ['127.0.0.1:11', '127.0.0.1:13', '127.0.0.1:15']\n")
        assert "holds a log of one server" in cluster.dsec("up", "-d", check=False).stderr
        assert (
            "has a cluster already" in cluster.dsec("init", "a", "--store", "/", check=False).stderr
        )
