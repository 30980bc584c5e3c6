"""Real sandboxes on layers that are loaded on demand, while parts of the platform fail."""

import hashlib
import itertools
import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dsec
from dsec_cluster.pidfile import Process
from dsec_nodes.cache.fd_holder import FdHolder
from tests.cluster import Cluster, until
from tests.s3_server import BUCKET, Link

MIB = 1 << 20
_seeds = itertools.count()


@pytest.fixture(scope="module")
def link(s3):
    with Link(s3.port) as link:
        yield link


@pytest.fixture(scope="module")
def cluster(s3, link):
    cluster = Cluster("--store", f"s3://{BUCKET}/on-demand", "--cache-mb=4", "--store-patience=2")
    cluster.env |= s3.environ(link.port)
    with cluster:
        yield cluster


class Data:
    """A layer that no node has read, with the file /data/big."""

    def __init__(self, client, folder):
        seed = next(_seeds)
        self.name, content = f"data-{seed}", random.Random(seed).randbytes(12 * MIB)
        (folder / self.name).mkdir()
        (folder / self.name / "big").write_bytes(content)
        client.import_image(folder / self.name, self.name, at="/data")
        [self.layer] = client.inspect_image(self.name).layers
        self.md5 = hashlib.md5(content).hexdigest()

    def is_read_by(self, sandbox):
        return sandbox.run("md5sum /data/big").text.split()[0] == self.md5


@pytest.fixture
def data(client, tmp_path):
    return Data(client, tmp_path)


def mounts(cluster):
    return [
        line for line in Path("/proc/mounts").read_text().splitlines() if str(cluster.home) in line
    ]


def test_little_is_fetched_at_first_and_all_fits_through_a_small_cache(cluster, client, link, data):
    client.create("busybox").stop()
    link.received = 0
    with client.create("busybox", layers=[data.name]) as sandbox:
        assert sandbox.run("head -c 10 /data/big | wc -c").text == "10\n"
        assert link.received < 6 * MIB
        assert data.is_read_by(sandbox)
        sandbox.write("/payload", bytes(range(256)) * 8192)
        assert sandbox.read("/payload") == bytes(range(256)) * 8192
    cluster.kill("cache")  # so that the files hold still
    chunks = cluster.home.glob("nodes/local/cache/chunks-v1/*")
    assert 3 * MIB < sum(chunk.stat().st_size for chunk in chunks) <= 4 * MIB


def test_a_layers_load_is_recorded_for_its_project(client, link, data):
    def loaded():
        query = """select project, sum(fetched_bytes) as fetched, sum(misses) as misses,
            sum(wait_seconds) as waited from image_loads where layer = ?
            group by project having fetched >= ?"""
        return client.sql(query, [data.layer, 12 * MIB])

    link.received = 0
    with client.create("busybox", layers=[data.name]) as sandbox:
        assert data.is_read_by(sandbox)
    [row] = until(loaded)
    assert (row["project"], row["misses"] > 0, row["waited"] > 0) == ("default", True, True)
    assert row["fetched"] <= link.received


def test_reads_go_on_through_a_restart_of_the_agent(cluster, client, data):
    with client.create("busybox", layers=[data.name]) as sandbox:
        cluster.kill("node")
        assert data.is_read_by(sandbox)


def test_a_store_that_is_down_is_never_the_workloads_failure(client, link, data):
    with client.create("busybox", layers=[data.name]) as sandbox:
        sandbox.run("md5sum /bin/busybox")
        link.cut()
        try:
            for timeout in (1.5, 60):  # ended while it waits for the store; then given EIO
                with pytest.raises(dsec.Unavailable, match=f"layer {data.layer} .* s3://"):
                    sandbox.run("md5sum /data/big; true", timeout=timeout)
        finally:
            link.mend()
        assert data.is_read_by(sandbox)


def test_a_built_in_image_with_a_damaged_seek_table_is_made_again(s3, cluster, client):
    client.create("busybox").stop()
    [layer] = client.inspect_image("busybox").layers
    cluster.down()  # so that the node opens the layer anew
    key = f"on-demand/v1/layers/{layer[7:]}"
    s3.client.delete_object(Bucket=BUCKET, Key=key)
    s3.client.put_object(Bucket=BUCKET, Key=f"{key}.zst", Body=b"rot")
    cluster.up()
    with pytest.raises(dsec.Unavailable, match=f"{layer} is corrupt .* seek table"):
        client.create("busybox")
    with client.create("busybox") as sandbox:
        assert sandbox.run("md5sum /bin/busybox").exit_code == 0


def fd_holder(cluster):
    """Its pid, if it is running."""
    record = cluster.home / "nodes/local/cache/keeper"
    return FdHolder(record).alive and [*map(int, record.read_text().split()), 0, 0][1]


def test_reads_go_on_through_the_death_of_the_cache_or_its_keeper(cluster, client, link, data):
    with client.create("busybox", layers=[data.name]) as sandbox, ThreadPoolExecutor() as threads:
        os.kill(first := fd_holder(cluster), signal.SIGKILL)
        until(lambda: fd_holder(cluster) not in (first, 0))
        cluster.kill("cache")  # between reads
        link.received, link.bytes_per_second = 0, 8 * MIB
        try:
            reading = threads.submit(data.is_read_by, sandbox)
            until(lambda: link.received > 3 * MIB)
            cluster.kill("cache")  # with reads that it has taken, and that wait for the store
            assert not reading.done()
        finally:
            link.bytes_per_second = float("inf")
        assert reading.result()
    assert len(mounts(cluster)) == 1


def test_sandboxes_are_kept_through_a_down_and_an_up(cluster, client, data):
    with client.create("busybox", layers=[data.name]) as sandbox:
        sandbox.run("echo kept > /note")
        server = cluster.pid("nats")
        cluster.dsec("down", "--keep-sandboxes")
        assert not Path(f"/proc/{server}").exists()
        cluster.up()
        assert sandbox.run("cat /note").text == "kept\n"
        assert data.is_read_by(sandbox)


def test_sandboxes_are_lost_with_both_cache_and_keeper_and_new_ones_work(cluster, client, data):
    sandbox = client.create("busybox", layers=[data.name])
    os.kill(cluster.pid("cache"), signal.SIGSTOP)
    os.kill(fd_holder(cluster), signal.SIGKILL)
    until(lambda: not fd_holder(cluster))
    cluster.kill("cache")
    with pytest.raises((dsec.Unavailable, dsec.SandboxLost), match="layer cache ended"):
        sandbox.run("md5sum /data/big")
    until(lambda: sandbox.info().end_reason)
    with pytest.raises(dsec.SandboxLost, match="layer cache ended"):
        sandbox.run("true")
    with client.create("busybox", layers=[data.name]) as fresh:
        assert data.is_read_by(fresh)
    assert len(mounts(cluster)) == 1


@pytest.mark.slow
def test_a_shared_folder_that_rots(tmp_path):
    with Cluster("--store", tmp_path / "shared") as cluster:
        cluster.down()
        cluster.up()  # the store is remembered
        with dsec.Client(cluster.url) as client:
            late, early, gone = (Data(client, tmp_path) for _ in range(3))
            for data, offset in ((late, 10 * MIB), (early, 0)):
                with (tmp_path / "shared/v1/layers" / data.layer[7:]).open("r+b") as file:
                    file.seek(offset)
                    file.write(b"rot")
            (tmp_path / "shared/v1/layers" / gone.layer[7:]).unlink()
            for data, cause in ((early, "corrupt"), (gone, "has no layer")):
                with pytest.raises(dsec.Unavailable, match=f"{data.layer}.*{cause}"):
                    client.create("busybox", layers=[data.name])

            sandbox, bystander = (client.create("busybox", layers=x) for x in ([late.name], []))
            with pytest.raises(dsec.Unavailable, match=f"{late.layer}.*corrupt"):
                sandbox.run("md5sum /data/big")
            assert bystander.run("true").exit_code == sandbox.run("true").exit_code == 0
            client.import_image(tmp_path / late.name, late.name, at="/data")
            assert late.is_read_by(sandbox)
        cluster.dsec("down", "--keep-sandboxes")
        assert mounts(cluster)
        kept = Process.of("keeper", fd_holder(cluster))
        assert kept.alive
        cluster.down()
        assert not mounts(cluster)
        assert not kept.alive


def test_a_store_that_cannot_be_used_is_not_remembered(s3, tmp_path):
    cluster = Cluster()
    cluster.env |= s3.environ()
    (tmp_path / "file").touch()
    try:
        for store, cause in ((tmp_path / "file", "cannot write"), ("ftp://x", "is not a store")):
            done = cluster.dsec("up", "--detach", "--store", store, check=False)
            assert done.returncode != 0
            assert cause in done.stderr
        assert not (cluster.home / "dsec.toml").exists()
    finally:
        cluster.down()
        shutil.rmtree(cluster.home)
