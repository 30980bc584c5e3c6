"""Three control hosts, over TLS."""

from urllib.request import urlopen

import duckdb
import pytest

from tests.cluster import Cluster, frozen, until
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
            until(lambda: all(node.state == "up" for node in client.status().nodes))
        assert len(holders) > 1


@pytest.mark.slow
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
        (cluster.home / "secrets.json").unlink()
        assert "Copy it from the host" in cluster.dsec("up", "-d", check=False).stderr


@pytest.mark.slow
def test_one_projector_answers_and_another_takes_over(tmp_path):
    def ha_status():
        return deployment.control[0].json("status")["deployment"]

    def answering():
        hosts = {f"{host.address}:4222": host for host in deployment.control}
        return hosts.get(ha_status()["roles"]["projector"])

    def answers(host):
        with host.namespace.visit(), urlopen(host.json("status")["metrics"]["projector"]) as page:
            lines = page.read().decode().splitlines()
        return [line for line in lines if line.startswith("dsec_call") and "sql" in line]

    with Deployment(runs=["control"]) as deployment:
        client = deployment.client
        until(lambda: all(ha_status()["roles"].values()))
        assert all(ha_status()["servers"].values())
        assert {each["leader"] for each in ha_status()["streams"]} <= ha_status()["servers"].keys()
        client.sql_to_parquet("select md5(i::text) from range(400000) t(i)", tmp_path / "many")
        assert duckdb.read_parquet(str(tmp_path / "many")).shape == (400_000, 1)
        first = until(answering)
        assert client.sql("select 1 as one") == [{"one": 1}]
        assert [host for host in deployment.control if answers(host)] == [first]

        with frozen(first.pid("projector")):
            assert client.sql("select 2 as two") == [{"two": 2}]
            assert until(answering) is not first
        last = deployment.control[-1]
        last.down()
        until(lambda: all(f"{last.address}:4222" in s["behind"] for s in ha_status()["streams"]))
        assert "no answer" in deployment.control[0].dsec("status").stdout
        for host in deployment.control:
            assert "eof_received" not in host.log("services") + host.log("supervisor")
        assert "handshake error" not in deployment.control[0].log("nats")
