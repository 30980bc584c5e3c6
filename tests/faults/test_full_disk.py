"""A node with a small disk, which a sandbox or something else fills."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import dsec
from dsec_events.spec import MACHINES
from tests.cluster import ALL_BACKENDS, Cluster, frozen, until
from tests.contract.conftest import BACKENDS
from tests.faults.storage import MIB, disk_full, hog_disk, small_node_disk, write_and_read_back
from tests.nodes.container.shell import init_pid


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def cluster():
    with small_node_disk(*ALL_BACKENDS) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def machine_cluster():
    """A machine's template takes room too."""
    with small_node_disk(*ALL_BACKENDS, size_mb=1000) as cluster:
        yield cluster


@pytest.fixture
def node(request, backend):
    return request.getfixturevalue("machine_cluster" if backend in MACHINES else "cluster")


@pytest.fixture
def create(node, backend):
    with dsec.Client(node.url) as client, ExitStack() as stack:
        options = {"backend": backend, "memory_mb": 128 if backend in MACHINES else 1024}
        yield lambda: stack.enter_context(client.create("busybox", **options))
    until(lambda: free_mb(node) > 450)


def free_mb(cluster):
    return shutil.disk_usage(cluster.nodes).free // MIB


def test_a_sandbox_that_fills_the_nodes_disk_pays_and_its_neighbours_do_not(create):
    hog, neighbour = create(), create()
    result = hog_disk(hog)
    assert (result.exit_code, "No space left" in result.text) == (1, True)
    assert hog.run("sync").exit_code == 0
    for innocent in (neighbour, create()):
        assert innocent.run(write_and_read_back(15)).exit_code == 0
    assert neighbour.grade(write_and_read_back(15)).reward == 1
    assert hog.grade("false", paths=["/etc"]).reward == 0
    assert hog.run(f"rm /hog && {write_and_read_back(15)}").exit_code == 0


@pytest.mark.parametrize("backend", ["container"])
def test_sandboxes_that_fill_the_disk_at_once_all_get_results(node, create):
    *hogs, neighbour = (create() for _ in range(4))
    node.kill("node")  # the next agent has to find their disks
    with ThreadPoolExecutor() as threads:
        assert all(result.exit_code != 0 for result in threads.map(hog_disk, hogs))
    for hog in hogs:
        hog.run("sync")
    assert neighbour.run(write_and_read_back(15)).exit_code == 0
    assert {hog.run("rm /hog; sync").outcome for hog in hogs} <= {"exited", "signalled"}


@pytest.mark.parametrize("backend", ["container"])
def test_deleted_files_give_their_space_back(node, create):
    again = "for n in $(seq 12); do dd if=/dev/zero of=/$n bs=1M count=50 conv=fsync && rm /$n"
    assert create().run(f"set -e; {again}; done; ! ls /[0-9]*").exit_code == 0
    assert free_mb(node) > 450


def test_deleted_files_keep_their_space_until_the_sandbox_is_limited(cluster):
    """To give it back makes each deletion wait for the host."""
    with dsec.Client(cluster.url) as client, client.create("busybox", disk_mb=72) as box:
        [file] = cluster.nodes.glob("*/containers/disks/*@*")
        churn = "dd if=/dev/zero of=/a bs=1M count=40 oflag=direct && rm /a"
        keep = "dd if=/dev/urandom of=/kept bs=1M count=3 oflag=direct && md5sum /kept >/sum"
        assert box.run(f"{keep} && {churn}").exit_code == 0
        assert file.stat().st_blocks * 512 > 40 * MIB
        with client.create("busybox") as hog:
            hog_disk(hog)
            until(lambda: file.stat().st_blocks * 512 < 8 * MIB)
            assert box.run(churn).exit_code == 0
            assert file.stat().st_blocks * 512 < 8 * MIB
        reread = "[ $(dd if=/kept bs=1M iflag=direct | md5sum | cut -c-32) = $(cut -c-32 /sum) ]"
        assert box.run(reread).exit_code == 0
    until(lambda: free_mb(cluster) > 450)


@pytest.mark.parametrize("backend", ["container"])
def test_a_sandbox_that_writes_to_space_it_reserved_earlier_is_killed(node, create):
    hogs = [create() for _ in range(4)]
    [folder] = node.nodes.glob("*/containers")
    names = [socket.name for socket in (folder / "containers").iterdir()]
    roots = [Path(f"/proc/{init_pid(folder, name)}/root") for name in names]
    for hog in hogs:
        hog.start("until [ -e /dev/shm/go ]; do sleep .01; done; fallocate -l 70M /a && mv /a /hog")
    with frozen(node.pid("node")):  # so that each reserves as if it were alone
        for root in roots:
            (root / "dev/shm/go").touch()
        until(lambda: all((root / "hog").exists() for root in roots))
    write = "dd if=/dev/zero of=/hog bs=1M seek=$n count=1 conv=notrunc oflag=direct"
    for hog in hogs:
        result = hog.run(f"for n in $(seq 0 69); do {write}; sleep .02; done")
        assert (result.outcome, result.exit_code) == ("signalled", 137)
    assert create().run(write_and_read_back(15)).exit_code == 0


def test_a_disk_that_something_else_fills_gives_errors_and_never_results(node, create):
    victim, bystander = create(), create()
    for box in (victim, bystander):
        box.run("sync")
    writer = victim.start(f"read go; {write_and_read_back(60)}; true")
    with disk_full(node, leaving=16 * MIB):
        writer.close_stdin()
        with pytest.raises(dsec.Unavailable, match="failed under the sandbox"):
            writer.wait()
    node.kill("node")
    for act in (
        lambda: victim.run("true"),
        lambda: victim.read("/etc/passwd"),
        lambda: victim.snapshot("never"),
        lambda: victim.grade("false"),
    ):
        with pytest.raises(dsec.Unavailable, match="failed under the sandbox"):
            act()
    for box in (bystander, create()):
        assert box.run(write_and_read_back(15)).exit_code == 0


def test_a_sandbox_that_took_all_it_could_is_graded_on_a_disk_with_the_store_and_the_log():
    with (
        small_node_disk(size_mb=600, folders=("nodes", "store", "bus")) as cluster,
        dsec.Client(cluster.url) as client,
    ):
        hog = client.create("busybox", workdir="/work")
        assert "No space" in hog.run("dd if=/dev/urandom of=hog bs=1M count=900; sync").text
        assert hog.grade("[ ! -s hog ]").reward == 0
        assert free_mb(cluster) > 256 + 64
        assert client.create("busybox").grade(write_and_read_back(15)).reward == 1


def test_any_failed_write_to_a_containers_disk_gives_errors_from_then_on():
    """The home's file system has to know the flag for immutable files, as ext4 does."""
    with Cluster() as cluster, dsec.Client(cluster.url) as client:
        victim = client.create("busybox")
        [file] = cluster.home.glob("nodes/*/containers/disks/*")
        neighbour = client.create("busybox")
        subprocess.run(["chattr", "+i", file], check=True)
        try:
            with pytest.raises(dsec.Unavailable, match="I/O error"):
                victim.run("dd if=/dev/zero of=/probe bs=4k count=1 oflag=direct")
        finally:
            subprocess.run(["chattr", "-i", file], check=True)
        with pytest.raises(dsec.Unavailable, match="I/O error"):
            victim.run("true")
        assert neighbour.run(write_and_read_back(1)).exit_code == 0
