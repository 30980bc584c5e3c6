"""A whole home on a small disk: the log keeps its space, whatever sandboxes and clients write."""

import gzip
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import dsec
from dsec_nodes.agent.disk_space import EVICTED
from tests.cluster import until
from tests.faults.storage import MIB, hog_disk, small_home, write_and_read_back

MIN_FREE_MB = 256


@pytest.fixture(scope="module")
def cluster():
    with small_home() as cluster:
        yield cluster


def free_mb(cluster):
    return shutil.disk_usage(cluster.nodes).free // MIB


@pytest.fixture
def neighbour(cluster, client):
    """A sandbox that works on afterwards, in a cluster that creates and stops others."""
    before = free_mb(cluster)
    with client.create("busybox", lifetime=600) as neighbour:
        yield neighbour
        until(lambda: free_mb(cluster) >= MIN_FREE_MB)
        neighbour.renew(lifetime=700)
        assert client.get(neighbour.id).run("echo on").text == "on\n"
    for sandbox in client.list():
        client.get(sandbox.id).stop()
    client.collect_layers(unused_for=0)
    until(lambda: free_mb(cluster) > before - 32)
    with client.create("busybox") as fresh:
        assert fresh.run(write_and_read_back(15)).exit_code == 0
    assert "restarting nats" not in (cluster.nodes.parent / "logs/supervisor.log").read_text()


def test_one_sandbox_writes_twice_the_disk_while_another_renews(client, neighbour):
    hog = client.create("busybox")
    with ThreadPoolExecutor() as threads:
        writing = threads.submit(hog_disk, hog, 1500)
        until(lambda: neighbour.renew(lifetime=600) and writing.done())
    assert "No space left" in writing.result().text


def test_sandboxes_that_are_each_within_their_guarantee_are_evicted(client, neighbour):
    ids = []
    for sandbox in [client.create("busybox") for _ in range(20)]:  # 20 times 36 MiB is too much
        with suppress(dsec.SandboxLost):
            assert hog_disk(sandbox, 36).exit_code == 0
        neighbour.run("true")
        ids.append(sandbox.id)
    lost = [event for each in ids for event in client.history(each).events if event.kind == "lost"]
    assert lost
    assert all(EVICTED in str(event) for event in lost)


def test_snapshots_stop_short_of_the_logs_space(cluster, client, neighbour):
    sandbox = client.create("busybox")
    sandbox.run("dd if=/dev/urandom of=/data bs=1M count=48")
    names = []

    def snapshot_until_refused():
        for number in range(20):
            sandbox.run(f"touch /{number}")
            names.append(sandbox.snapshot(f"big:{number}").name)

    with pytest.raises(dsec.Unavailable, match="to spare") as raised:
        snapshot_until_refused()
    assert (raised.value.reason, free_mb(cluster) > MIN_FREE_MB) == ("store_full", True)
    assert len(names) > 2
    for name in names:
        client.remove_image(name)


@pytest.mark.slow
def test_an_import_that_unpacks_to_too_much_is_refused(client, neighbour, tmp_path):
    member, megabyte = tarfile.TarInfo("large"), gzip.compress(b"x" * MIB)
    member.size = 360 * MIB  # the disk could take it, but only out of the log's reserve
    (source := tmp_path / "large.tgz").write_bytes(
        gzip.compress(member.tobuf()) + megabyte * 360 + gzip.compress(bytes(1024))
    )
    with pytest.raises(dsec.Unavailable, match="kept for the log"):
        client.import_image(source, "large", at="/large")


@pytest.mark.slow
def test_many_sandboxes_that_write_at_once_leave_the_log_working(cluster, client):
    def hog(sandbox):
        with suppress(dsec.SandboxLost, dsec.Unavailable):
            hog_disk(sandbox, 1500)
            sandbox.run("sync")

    hogs = [client.create("busybox") for _ in range(24)]
    with dsec.Client(cluster.url, patience=5) as hasty, ThreadPoolExecutor(len(hogs)) as threads:
        writing = [threads.submit(hog, hasty.get(each.id)) for each in hogs]
        least = free_mb(cluster)
        while not all(each.done() for each in writing):
            least = min(least, free_mb(cluster))
            client.list()
    survivors = client.list()
    for sandbox in hogs:
        sandbox.stop()
    assert (least > 32, len(survivors) > 0) == (True, True)
    assert client.create("busybox").run("true").exit_code == 0
