"""What SQL says that real sandboxes used, against their cgroups as the test itself reads them."""

import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import pytest

import dsec
from dsec_events.api import wire
from dsec_nodes.agent import meters
from dsec_nodes.isolation import node_limits
from tests.cluster import Cluster, until

BURN = "awk 'BEGIN { for (i = 0; i < 1000000; i++) n += i }'"
HEAP = "awk 'BEGIN { for (i = 0; i < 64 * 256; i++) heap[i] = sprintf(\"%%4000d\", i); %s }'"
FILL = "head -c 64m /dev/zero >/dev/shm/heap"
MIB = 1 << 20


def cgroups_of(cluster):
    record = cluster.home / "nodes/local/containers/cgroups.json"
    return list(json.loads(record.read_text())["folders"].values())


class Counters:
    """One cgroup's, on v1 or v2. A thread adds up its memory, far more often than a node does."""

    def __init__(self, cluster, name):
        self._folders = cgroups_of(cluster)
        self._name = name
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self.samples = []
        """Of the time, the memory and the CPU time."""

    @classmethod
    def of(cls, cluster, client, box):
        [row] = client.sql("select serial from sandboxes where id = ?", [box.id])
        return cls(cluster, f"sandbox-{row['serial']}-1")

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def _watch(self):
        while not self._done.wait(0.01):
            with suppress(OSError):  # the sandbox has ended
                self.samples.append((time.time(), self.memory_mb(), self.cpu_seconds()))

    def _read(self, *files):
        for path in (Path(folder, self._name, file) for file in files for folder in self._folders):
            with suppress(FileNotFoundError):
                return path.read_text().split()
        raise FileNotFoundError(f"{self._name} has none of {files}")

    def continue_processes(self):
        with suppress(OSError):  # they have ended
            for members in Path(self._folders[0], self._name).rglob("cgroup.procs"):
                for pid in members.read_text().split():
                    os.kill(int(pid), signal.SIGCONT)

    def cpu_seconds(self):
        words = self._read("cpuacct.usage", "cpu.stat")
        return int(words[1]) / 1e6 if words[0] == "usage_usec" else int(words[0]) / 1e9

    def memory_mb(self):
        return int(self._read("memory.usage_in_bytes", "memory.current")[0]) / MIB

    def peak_memory_mb(self):
        return int(self._read("memory.max_usage_in_bytes", "memory.peak")[0]) / MIB

    def memory_mb_seconds(self, since=0, until=float("inf")):
        steps = zip(self.samples, self.samples[1:], strict=False)
        return sum(mb * (end - at) for (at, mb, _), (end, *_) in steps if since <= at < until)

    def let_pass(self, seconds):
        """The time is what is measured."""
        end = time.time() + seconds
        until(lambda: self.samples and self.samples[-1][0] >= end, seconds + 30)


def usage_of(client, box):
    query = """select u.*, epoch(u.until) as read_at, s.state, s.peak_memory_mb
        from usage u join sandboxes s using (serial) where sandbox_id = ?"""
    [row] = client.sql(query, [box.id])
    return row


def test_a_burn_a_heap_and_a_pause_are_counted_as_the_kernel_counts_them(cluster, client):
    client.sql("select 1")  # a first query is slow, and the watch could not begin until after it
    with client.create("busybox", cpus=0.5, memory_mb=256) as box:
        with Counters.of(cluster, client, box) as kernel:
            box.run(BURN)
            box.run(HEAP % 'system("sleep 1.5")')
            box.run(FILL)
            asked_to_pause = time.time()
            box.pause()
            paused = time.time()
            kernel.let_pass(1)
            asked_to_resume = time.time()
            box.resume()
            resumed = time.time()
            kernel.let_pass(0.5)
        cpu_seconds, peak_mb = kernel.cpu_seconds(), kernel.peak_memory_mb()
    row = usage_of(client, box)

    assert cpu_seconds > 0.05
    assert row["used_cpu_seconds"] == pytest.approx(cpu_seconds, abs=0.01)
    assert 64 < row["peak_memory_mb"] == pytest.approx(peak_mb, abs=0.5)
    assert asked_to_resume - paused <= row["paused_seconds"] <= resumed - asked_to_pause
    while_paused = kernel.memory_mb_seconds(asked_to_pause, resumed)
    while_running = kernel.memory_mb_seconds() - while_paused
    assert row["used_memory_mb_seconds"] == pytest.approx(while_running, rel=0.25)
    assert row["paused_memory_mb_seconds"] == pytest.approx(while_paused, rel=0.25, abs=16)
    awake = row["seconds"] - row["paused_seconds"]
    assert (row["asked_cpu_seconds"], row["asked_memory_mb_seconds"]) == pytest.approx(
        (0.5 * awake, 256 * awake)
    )


def test_a_functions_calls_are_added_up(cluster, client):
    def busy_cell():
        for name in os.listdir(cgroups_of(cluster)[0]):
            with suppress(OSError):
                if "cell" in name and (cell := Counters(cluster, name)).memory_mb() > 64:
                    return cell
        return None

    command = f"{FILL}; kill -STOP $$; {BURN}; sleep 0.4"  # it waits until it has been found
    cpu_seconds = least = most = 0
    with client.create("busybox", backend="function") as box, ThreadPoolExecutor() as threads:
        for _ in range(2):
            began, call = time.time(), threads.submit(box.run, command)
            with until(busy_cell) as kernel:
                while wait([call], timeout=0.02).not_done:
                    kernel.continue_processes()
                assert call.result().exit_code == 0
            cpu_seconds += max(cpu for *_, cpu in kernel.samples)
            least += kernel.memory_mb_seconds()
            most += (max(mb for _, mb, _ in kernel.samples) + 2) * (time.time() - began)
            until(lambda: not busy_cell())
    row = usage_of(client, box)
    assert row["used_cpu_seconds"] == pytest.approx(cpu_seconds, abs=0.01)
    assert 0.8 * least <= row["used_memory_mb_seconds"] <= most


def test_totals_by_job_and_label_add_up_to_what_a_parent_sees(cluster, client):
    name = f"p{wire.new_id()}"
    with dsec.Client(client.create_project(name)) as team:
        with dsec.Client(team.create_project("ci")) as ci:
            for job, task in ("a", "x"), ("a", "y"), ("b", "y"):
                with ci.create("busybox", job=job, labels={"task": task}) as box:
                    box.run("true")
            page = (Path(__file__).parents[2] / "docs/usage.md").read_text()
            queries = [block.partition("```")[0] for block in page.split("```sql")[1:]]
            [whole], by_job, by_task, *_ = map(ci.sql, queries)
        assert team.sql("select * from usage") == []
        team.remove_project("ci")
    assert {row["job"]: row["sandboxes"] for row in by_job} == {"a": 2, "b": 1}
    assert {row["task"]: row["sandboxes"] for row in by_task} == {"x": 1, "y": 2}
    seen = cluster.json("project", "quota", name)
    client.remove_project(name)
    assert 0 < seen["cpu_seconds"] == pytest.approx(whole["used_cpu_seconds"], abs=1e-5)
    assert 0 < seen["memory_mb_seconds"] == pytest.approx(whole["used_memory_mb_seconds"], abs=1e-3)


def test_a_node_shows_what_the_host_has_and_holds(client):
    with client.create("busybox"):
        [node] = client.sql("select * from nodes")
    assert (node["name"], node["state"], node["sandboxes"] > 0) == ("local", "up", True)
    assert (node["cpus"], node["memory_mb"]) == (node_limits.cores(), node_limits.memory().total_mb)


@pytest.mark.slow
def test_a_live_sandbox_is_read_and_its_meter_outlives_the_agent():
    def read_after(moment):
        row = usage_of(client, box)
        return row["used_cpu_seconds"] is not None and row["read_at"] > moment and row

    with Cluster() as cluster, dsec.Client(cluster.url) as client:
        client.sql("select 1")
        box = client.create("busybox")
        with Counters.of(cluster, client, box) as kernel:
            box.run(f"{BURN}; {FILL}; sleep 5; rm /dev/shm/heap")
            live = until(lambda: read_after(0), 3 * meters.ROUND_SECONDS)
            expected = kernel.memory_mb_seconds(until=live["read_at"])
            assert live["state"] == "running"
            assert live["used_cpu_seconds"] == pytest.approx(kernel.cpu_seconds(), abs=0.01)
            assert live["used_memory_mb_seconds"] == pytest.approx(expected, rel=0.1)
            assert client.get_project().cpu_seconds == pytest.approx(live["used_cpu_seconds"])

            cluster.kill("node")
            box.run(BURN)
            again = until(lambda: read_after(live["read_at"]), 3 * meters.ROUND_SECONDS)
        expected = kernel.memory_mb_seconds(until=again["read_at"])
        assert again["used_cpu_seconds"] == pytest.approx(kernel.cpu_seconds(), abs=0.01)
        assert again["used_memory_mb_seconds"] == pytest.approx(expected, rel=0.1)
        assert client.sql("select * from image_loads") == []


@pytest.mark.slow
def test_capacity_shows_what_a_nodes_sandboxes_asked_for_and_used():
    with Cluster() as cluster, dsec.Client(cluster.url) as client:
        client.create("busybox", cpus=2, memory_mb=2048).pause()
        box = client.create("busybox", cpus=0.25, memory_mb=256)
        box.run(FILL)
        box.start("while :; do :; done")
        with Counters.of(cluster, client, box) as kernel:
            query = 'select *, epoch("at") as ended from capacity where ended - seconds > ?'
            since = time.time() + 1
            [row] = until(lambda: client.sql(query, [since]), 90)
    within = [each for each in kernel.samples if 0 <= row["ended"] - each[0] <= row["seconds"]]
    assert (row["sandboxes"], row["paused"]) == (2, 1)
    assert (row["asked_cpus"], row["asked_memory_mb"]) == (0.25, 256)
    assert row["used_cpus"] == pytest.approx(
        (within[-1][2] - within[0][2]) / row["seconds"], rel=0.05
    )
    assert row["used_memory_mb"] == pytest.approx(within[-1][1], abs=8)  # the inits are in it too
