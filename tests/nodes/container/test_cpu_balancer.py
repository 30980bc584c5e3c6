import os
from contextlib import closing

import pytest

from dsec_nodes.isolation import cpu_balancer
from tests.cluster import until
from tests.neighbours import CORES, SPIN
from tests.nodes.container.shell import output


async def test_of_two_commands_on_one_core_one_moves_to_an_idle_core(
    backend, start_params, monkeypatch
):
    """Other tests keep the cores busy, so their times are made up."""
    crowded, idle = CORES[:2]
    boxes = [await backend.start(start_params(cpus=1)) for _ in range(2)]
    for box in boxes:
        script = f"taskset {1 << crowded:x} sh -c 'sleep 600 & touch /up; {SPIN}' >/dev/null 2>&1"
        await output(box, f"{script} & until [ -e /up ]; do sleep 0.01; done")

    def affinities():
        of_boxes = ({min(os.sched_getaffinity(int(t))) for t in box.threads()} for box in boxes)
        return sorted(map(sorted, of_boxes))

    clock = iter(range(0, 10**9, 100))
    monkeypatch.setattr(
        cpu_balancer, "_ticks", lambda: {crowded: (0, now := next(clock)), idle: (now, now)}
    )
    until(lambda: affinities() == [[crowded], [idle]])  # each with its sleeping child
    assert [await output(box, "nproc") for box in boxes] == ["1", "1"]


@pytest.mark.parametrize(("cpus", "sibling"), [(2, CORES[0]), (1, CORES[1])])
async def test_a_command_keeps_the_cores_that_it_chose(backend, start_params, cpus, sibling):
    boxes = [await backend.start(start_params(cpus=cpus)) for _ in range(2)]
    for box in boxes:
        script = (
            f"taskset {1 << sibling:x} sh -c 'touch /a; exec sleep 600' >/dev/null 2>&1 &"
            f"taskset {1 << CORES[0]:x} sh -c 'touch /b; {SPIN}' >/dev/null 2>&1 &"
        )
        await output(box, f"{script} until [ -e /a -a -e /b ]; do sleep 0.01; done")
    with closing(cpu_balancer.CpuBalancer(backend._cgroups)) as balancer:
        balancer.spread({CORES[1]})
    for box in boxes:
        cores = [min(os.sched_getaffinity(int(thread))) for thread in box.threads()]
        assert sorted(cores) == [CORES[0], sibling]
