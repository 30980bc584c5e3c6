"""How long a sandbox waited for others: from made-up readings, and from real cgroups."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsec_nodes.container import ContainerBackend
from dsec_nodes.guest import InitClient, Program
from dsec_nodes.host.contention import Contention, CpuTimes
from dsec_nodes.isolation import hierarchy
from dsec_nodes.isolation.cpu_balancer import CpuBalancer
from tests.neighbours import CORES, SPIN
from tests.waiting import eventually


def after(*readings, cpus=1):
    """The readings are a second apart."""
    contention = Contention(cpus, 0.0, CpuTimes(), cores=16)
    for second, reading in enumerate(readings, start=1):
        contention.add(second, reading)
    return contention


@pytest.mark.parametrize(
    ("cpus", "reading", "lost"),
    [
        pytest.param(1, CpuTimes(), 0, id="asleep"),
        pytest.param(1, CpuTimes(used=1), 0, id="running"),
        pytest.param(1, CpuTimes(used=0.1, stalled=0.9), 0.9, id="crowded out"),
        pytest.param(2, CpuTimes(used=0.1, stalled=0.45), 0.9, id="on two cores in turn"),
        pytest.param(4, CpuTimes(used=0.8, stalled=0.8), 0.8, id="on four cores at once"),
        pytest.param(0.1, CpuTimes(used=0.05, throttled=0.45, stalled=0.45), 0, id="throttled"),
        pytest.param(0.1, CpuTimes(used=0.05, stalled=0.95), 0.5, id="its quota takes half"),
        pytest.param(1, CpuTimes(used=0.1, thread_waits={"1": 0.9}), 0.9, id="no PSI"),
        pytest.param(
            2, CpuTimes(used=1, thread_waits={"1": 1, "2": 1}), 0, id="no PSI, own threads"
        ),
    ],
)
def test_what_is_lost_in_a_second(cpus, reading, lost):
    assert after(reading, cpus=cpus).lost == pytest.approx(lost)


def test_a_throttle_that_is_reported_late_is_taken_back():
    assert after(CpuTimes(stalled=0.09), CpuTimes(stalled=0.09, throttled=0.09)).lost == 0


def test_a_thread_s_wait_that_is_reported_late_is_still_lost():
    assert after(CpuTimes(thread_waits={"1": 0}), CpuTimes(thread_waits={"1": 2})).lost == 2


def test_what_only_the_spread_explains_is_doubtful():
    contention = after(CpuTimes(stalled=0.4))
    assert (contention.lost, contention.uncertain) == pytest.approx((0.8, 0.4))


@given(st.floats(0.01, 16), st.lists(st.tuples(*[st.floats(0, 2)] * 3), max_size=9))
def test_the_cpu_time_that_it_got_always_counts(cpus, steps):
    totals = [map(sum, zip(*steps[:end], strict=True)) for end in range(1, len(steps) + 1)]
    contention = after(*(CpuTimes(*each) for each in totals), cpus=cpus)
    assert 0 <= contention.lost <= max(len(steps) - contention.used / cpus, 0)


@pytest.fixture(params=["psi", "schedstat"])
async def containers(request, tmp_path, monkeypatch):
    if request.param == "schedstat":
        monkeypatch.setattr(hierarchy, "own_pressure_cgroup", lambda: None)
    monkeypatch.setattr(CpuBalancer, "spread", lambda *_: None)  # the tests crowd one core
    backend = await ContainerBackend.open(tmp_path / "node")
    yield backend
    for instance in (await backend.recover()).values():
        await instance.destroy()
    await backend.close()


async def test_the_kernel_tells_a_wait_for_a_neighbour(containers, start_params):
    boxes = [await containers.start(start_params(qos=qos)) for qos in ("latency", "standard")]
    guests = [await InitClient.attach(await box.connect()) for box in boxes]
    spin = ["/bin/taskset", f"{1 << CORES[0]:x}", "/bin/sh", "-c", f"echo; {SPIN}"]
    for guest in guests:
        await guest.spawn(1, Program(spin, backstop=600, count_cpu=True))
        await guest.poll(1, wait=60)
    began = time.monotonic()
    contention = Contention(1, began, boxes[1].cpu_times())

    def has_run():
        contention.add(time.monotonic(), boxes[1].cpu_times())
        return contention.used > 0.1

    await eventually(has_run)
    assert contention.lost > 5 * contention.used
    times = await guests[1].expire(1, 0)
    assert contention.used <= times.cpu_seconds < times.elapsed
    assert (await guests[1].poll(1, wait=60, until_end=True)).exit.timed_out
    for guest in guests:
        guest.close()
