"""`timeout` and `cpu_timeout` give the same outcome however busy the neighbours are."""

import pytest

from tests.neighbours import CORES, SPIN, busy_neighbour, compute

ON_ONE_CORE = f"taskset {1 << CORES[0]:x}"


@pytest.fixture(params=["run", "shell", "start", "call"])
def run(request, client):
    """Each way to run a command that works on this host without a machine."""
    if request.param == "call":
        yield lambda command, **options: client.call("busybox", command, **options)
        return
    with client.create("busybox") as box:
        yield {
            "run": box.run,
            "shell": box.shell().run,
            "start": lambda command, **options: box.start(command, **options).wait(),
        }[request.param]


def test_a_wait_for_the_cpu_is_not_counted(client, run):
    with busy_neighbour(client):
        result = run(compute(0.04), timeout=0.15)
    assert result.outcome == "exited"
    assert result.duration > 0.15 > result.duration - result.uncounted_seconds


@pytest.mark.parametrize("cpus", [1, 2])
def test_the_waits_of_short_lived_children_are_not_counted(client, cpus):
    command = "for i in $(seq 40); do /bin/sh -c 'exec /bin/true'; done"
    with client.create("busybox", cpus=cpus) as box:
        timeout = 4 * box.run(command, cpu_timeout=60).cpu_seconds
        with busy_neighbour(client):
            result = box.run(command, timeout=timeout)
    assert (result.outcome, result.exit_code) == ("exited", 0)
    assert result.uncounted_seconds > timeout / 8


def test_a_sleep_and_a_loop_still_time_out_beside_a_busy_neighbour(client):
    with client.create("busybox") as box, busy_neighbour(client):
        assert box.run("sleep 9", timeout=0.2).outcome == "timed_out"
        loop = box.run(SPIN, timeout=0.1, cpu_timeout=60)
    assert loop.outcome == "timed_out"
    assert loop.cpu_seconds > 0.05


def test_a_sleep_beside_a_loop_that_waits_for_the_cpu_still_times_out(client, run):
    with busy_neighbour(client):
        assert run(f"({SPIN}) & sleep 3.5", timeout=0.4).outcome == "timed_out"


@pytest.mark.parametrize(
    ("cpus", "command"),
    [
        pytest.param(
            2, f"{ON_ONE_CORE} sh -c 'for i in $(seq 9); do ({SPIN}) & done; wait'", id="pinned"
        ),
        pytest.param(1, f"({SPIN}) & renice -n 19 -p $$ && {SPIN}", id="nice"),
        pytest.param(
            1, f"taskset ffff sh -c 'for i in 1 2 3 4; do ({SPIN}) & done; wait'", id="wide"
        ),
        pytest.param(0.1, SPIN, id="throttled"),
    ],
)
def test_a_workload_cannot_stop_its_own_clock(client, cpus, command):
    """However loaded the host is, it gets no more CPU time than its timeout and quota allow."""
    with client.create("busybox", cpus=cpus) as box:
        result = box.run(command, timeout=0.4, cpu_timeout=60)
    assert result.outcome == "timed_out"
    assert result.cpu_seconds < (0.4 + 0.3) * min(cpus, 1)


def test_a_wait_behind_the_sandbox_s_own_background_process_counts(client):
    with client.create("busybox") as box:
        rival = box.start(f"{ON_ONE_CORE} sh -c '{SPIN}'", cpu_timeout=60)
        command = f"{ON_ONE_CORE} sh -c 'renice -n 19 -p $$ && {compute(0.2)}'"
        assert box.run(command, timeout=0.4).outcome == "timed_out"
        assert rival.poll() is None


def test_cpu_timeout_ends_a_loop_and_not_a_sleep(run):
    loop = run(SPIN, cpu_timeout=0.1)
    assert (loop.outcome, loop.exit_code) == ("timed_out", 137)
    assert loop.cpu_seconds >= 0.1
    sleep = run("sleep 0.3", cpu_timeout=0.1)
    assert (sleep.outcome, sleep.exit_code) == ("exited", 0)
    assert sleep.cpu_seconds < 0.1


def test_cpu_timeout_counts_children_that_nobody_waits_for(box, slowness):
    child = f"(setsid sh -c '{compute(0.02)}' &)"
    result = box.run(f"while :; do {child}; sleep 0.03; done", cpu_timeout=0.2 * slowness)
    assert result.outcome == "timed_out"


def test_cpu_timeout_counts_only_its_own_command(box, slowness):
    shell, limit = box.shell(), 0.1 * slowness
    assert shell.run(f"v=kept; ({SPIN}) &", cpu_timeout=60).exit_code == 0
    for run in (box.run, shell.run):
        assert run(f"sleep {3 * limit}", cpu_timeout=limit).outcome == "exited"
    assert shell.run(SPIN, cpu_timeout=limit).outcome == "timed_out"
    assert shell.run("echo $v", cpu_timeout=limit).text == "kept\n"


def test_a_command_that_ends_past_its_limit_has_timed_out(box):
    """It is over before the node first looks."""
    assert box.run("true", cpu_timeout=1e-6).outcome == "timed_out"
    # A wait for a CPU is not counted, and on a busy node it can cover so short a command.
    assert any(box.run("sleep 0.01", timeout=0.002).outcome == "timed_out" for _ in range(5))


def test_the_limits_are_in_sql(client):
    with client.create("busybox") as box, busy_neighbour(client):
        result = box.run(compute(0.03), timeout=5, cpu_timeout=4)
    query = "select timeout, cpu_timeout, cpu_seconds, uncounted_seconds from commands"
    [row] = client.sql(f"{query} where sandbox_id = ?", [box.id])
    assert [*row.values()] == [5, 4, result.cpu_seconds, result.uncounted_seconds]
    assert result.uncounted_seconds > 0


@pytest.mark.vm
def test_a_machine_s_wait_for_the_host_s_cpu_is_not_counted(client):
    command = "i=0; while [ $i -lt 10000 ]; do i=$((i+1)); done"
    with client.create("busybox", backend="microvm") as box:
        alone = box.run(command, timeout=600, cpu_timeout=600)
        limit = 3 * (alone.duration - alone.uncounted_seconds)
        with busy_neighbour(client, "microvm"):
            result = box.run(command, timeout=limit, cpu_timeout=limit)
            assert box.run("sleep 900", timeout=1).outcome == "timed_out"
    assert result.outcome == "exited"
    assert result.uncounted_seconds > limit / 40
