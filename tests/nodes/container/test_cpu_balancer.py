import os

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
