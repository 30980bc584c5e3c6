"""A cluster in what a privileged pod has: its own /dev, a home on overlayfs, and limits."""

import subprocess
import tempfile

import pytest

import dsec
from dsec_nodes.isolation import hierarchy
from tests.cluster import Cluster

pytestmark = pytest.mark.slow

POD = """
mount -t tmpfs tmpfs /mnt
cp -a /dev/null /dev/zero /dev/urandom /dev/loop-control /dev/fuse /dev/kmsg /dev/net /mnt
mkdir /mnt/shm && mount --move /mnt /dev
mkdir "$1/lower" "$1/upper" "$1/work" "$1/root"
mount -t overlay -o "lowerdir=$1/lower,upperdir=$1/upper,workdir=$1/work" overlay "$1/root"
echo && exec cat
"""


@pytest.fixture(scope="module")
def limited():
    """The files by which a process joins cgroups with half a CPU and 2 GiB."""
    own = hierarchy.own_cgroups()
    if hierarchy.UNIFIED in own:
        pytest.skip("on cgroup v2, the tests' own cgroup cannot both hold them and limit a child")
    cpu, memory = (tempfile.mkdtemp(prefix="pod-", dir=own[name]) for name in ("cpu", "memory"))
    hierarchy.write(f"{cpu}/cpu.cfs_quota_us", 50_000)
    hierarchy.write(f"{memory}/memory.limit_in_bytes", 2 << 30)
    yield f"{cpu}/cgroup.procs {memory}/cgroup.procs"
    hierarchy.remove(cpu)
    hierarchy.remove(memory)


@pytest.fixture(scope="module")
def pod(tmp_path_factory, limited):
    folder, pipe = tmp_path_factory.mktemp("pod"), subprocess.PIPE
    command = ["unshare", "--mount", "sh", "-ec", POD, "-", folder]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as holder:
        assert holder.stdout.readline()
        join = ["sh", "-c", f'echo $$ | tee {limited} >/dev/null; exec "$@"', "-"]
        cluster = Cluster(enter=["nsenter", f"--target={holder.pid}", "--mount", *join])
        cluster.env["DSEC_HOME"] = str(folder / "root/home")
        with cluster, dsec.Client(cluster.dsec("url").stdout.strip()) as client:
            yield client


def test_a_layer_that_deletes_a_file_is_made_and_mounted(pod):
    with pod.create("busybox") as first:
        assert first.run("rm /etc/group && touch /new").exit_code == 0
        (second,) = first.fork(1)
        with second:
            assert second.run("ls /new /etc/group 2>/dev/null").text == "/new\n"


def test_the_node_has_the_pods_size(pod):
    assert [*pod.sql("select cpus, memory_mb from nodes")] == [{"cpus": 1, "memory_mb": 2048}]
    with pytest.raises(dsec.Error, match="memory"):
        pod.create("busybox", memory_mb=4096)
