"""Limits, from just under and just over; and what a workload's abuse leaves working."""

import pytest

from tests.cluster import until

SPIN = """
import os, time
start = time.monotonic()
for _ in range(4):
    if os.fork() == 0:
        while time.monotonic() < start + 1.5: pass
        os._exit(0)
for _ in range(4): os.wait()
times = os.times()
print((times.children_user + times.children_system) / (time.monotonic() - start))
"""

FORK = """
import os, signal
count = 1
try:
    while count < 100:
        if os.fork() == 0:
            signal.pause()
        count += 1
except BlockingIOError:
    print(count)
"""

BOMB = """
import os, time
if os.fork() == 0:
    while True:
        try:
            os.fork()
        except BlockingIOError:
            open("/full", "w").close()
            time.sleep(0.05)
"""


def allocate(mb):
    return ["python3", "-c", f"b'x' * ({mb} << 20)"]


def test_only_running_out_of_memory_is_out_of_memory(create):
    box = create("python", memory_mb=128)
    assert box.run(allocate(100)).exit_code == 0
    assert box.run(allocate(140)).outcome == "out_of_memory"
    assert box.run("python3 -c \"b'x' * (1 << 30)\"; exit $?").outcome == "out_of_memory"
    controls = [box.run("exit 137"), box.run("kill -9 $$")]
    assert [(r.outcome, r.exit_code) for r in controls] == [("exited", 137), ("signalled", 137)]


def test_disk(create):
    box = create(disk_mb=64)
    assert box.run("dd if=/dev/zero of=/f bs=1M count=56").exit_code == 0
    assert "No space" in box.run("dd if=/dev/zero of=/f bs=1M count=65").text
    assert box.run("echo alive").text == box.shell().run("echo alive").text == "alive\n"
    assert box.read("/etc/passwd")
    box.remove("/f")
    assert box.run("echo x >/g").exit_code == 0


def test_pids(create):
    box = create("python", pids=20)
    assert box.run(["python3", "-c", FORK]).text == "20\n"
    assert box.run("echo alive").text == "alive\n"


def test_cpus(create):
    assert 0.05 < float(create("python", cpus=0.25).run(["python3", "-c", SPIN]).text) < 0.32


@pytest.mark.parametrize("image", ["busybox", "python"])
def test_nproc_is_the_sandboxes(create, image):
    assert create(image, cpus=1).run("nproc").text == "1\n"


@pytest.mark.parametrize(
    "abuse",
    [
        "f() { f | f & }; f; while :; do :; done",
        "for i in 1 2 3 4 5 6 7 8; do yes >/dev/null & done; wait",
        "cat /dev/zero >/fill; sleep 600",
        "exec >&- 2>&- <&-; kill -9 -1; kill -9 1; kill -STOP 1; kill -STOP $$",
    ],
    ids=["fork bomb", "all CPUs", "full disk", "signals"],
)
def test_abuse_ends_in_a_result_and_spares_the_neighbours(create, abuse):
    box, neighbour = create(cpus=0.5, pids=64, memory_mb=128, disk_mb=32), create()
    process = box.start(abuse, timeout=1)

    def neighbour_works_until_the_end():
        assert neighbour.run("echo ok >/f; cat /f | cat").text == "ok\n"
        return process.poll()

    assert until(neighbour_works_until_the_end).outcome in ("timed_out", "exited")
    assert box.run("echo alive").text == "alive\n"


def test_the_next_command_works_while_a_fork_bomb_lives_on(create, slowness):
    box = create("python", cpus=0.5, pids=64, memory_mb=256)
    box.run(["python3", "-c", BOMB])
    until(lambda: "full" in [entry.name for entry in box.list("/")], 30 * slowness)
    assert box.run("echo alive | cat", timeout=30 * slowness).text == "alive\n"
