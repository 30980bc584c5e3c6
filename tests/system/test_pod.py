"""A cluster in what a privileged pod has: its own /dev, a home on overlayfs, and limits."""

import subprocess

import pytest

import dsec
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
def pod(tmp_path_factory):
    folder, pipe = tmp_path_factory.mktemp("pod"), subprocess.PIPE
    command = ["unshare", "--mount", "sh", "-ec", POD, "-", folder]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as holder:
        assert holder.stdout.readline()
        cluster = Cluster(enter=["nsenter", f"--target={holder.pid}", "--mount"])
        cluster.env["DSEC_HOME"] = str(folder / "root/home")
        with cluster, dsec.Client(cluster.dsec("url").stdout.strip()) as client:
            yield client


def test_a_layer_that_deletes_a_file_is_made_and_mounted(pod):
    with pod.create("busybox") as first:
        assert first.run("rm /etc/group && touch /new").exit_code == 0
        (second,) = first.fork(1)
        with second:
            assert second.run("ls /new /etc/group 2>/dev/null").text == "/new\n"
