"""A real Firecracker, as a user meets it: through the SDK, on a cluster from `dsec up`."""

import os
import shutil
import time
from contextlib import ExitStack

import pytest

import dsec
from tests.cluster import Cluster, until
from tests.lab.inside import ASK, COUNTER, firecrackers


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster
        shutil.copytree(cluster.home / "logs", "/results/logs")


def test_create_run_files_pause_resume_fork_and_stop(cluster):
    with dsec.Client(cluster.url) as client, ExitStack() as stack:
        options = {"backend": "microvm", "memory_mb": 64, "protect": ["/bin"]}
        box = stack.enter_context(client.create("busybox", **options))
        assert (box.info().vmm.name, box.info().vmm.accelerator) == ("firecracker", "kvm")
        result = box.run("echo out; echo err >&2; exit 3")
        assert (result.exit_code, result.stdout, result.stderr) == (3, b"out\n", b"err\n")
        assert box.run("touch /new").exit_code == 0 != box.run("touch /bin/new").exit_code
        assert box.run("dd if=/dev/zero of=/dev/null bs=100M count=1").outcome == "out_of_memory"
        data = os.urandom((1 << 20) + 1)
        box.write("/data", data)
        box.run(COUNTER)
        pid, count = box.run(ASK).text.split()
        assert count == "1"

        running = firecrackers()
        cluster.kill("node")
        assert box.run(ASK).text == f"{pid} 2\n"
        assert firecrackers() == running != []

        box.pause()
        until(lambda: not firecrackers(), 120)
        box.resume()
        assert box.run(ASK).text == f"{pid} 3\n"

        family = [box, *map(stack.enter_context, box.fork(2))]
        for each in family:
            assert each.run(ASK).text == f"{pid} 4\n"
            assert each.read("/data") == data
            each.write("/name", each.id.encode())
            before = int(time.time())
            assert before - 2 <= int(each.run("date +%s").text) <= time.time() + 2
        assert [each.read("/name").decode() for each in family] == [each.id for each in family]
        assert len({each.run("head -c 16 /dev/urandom").stdout for each in family}) == 3

        with box.fork(1, memory=False)[0] as afresh:
            assert afresh.read("/data") == data
            assert afresh.run("ls /dev/shm").text == ""
    until(lambda: not firecrackers(), 120)
