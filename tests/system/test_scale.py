"""The scale benchmark, at a size that says nothing of speed."""

import pytest

from benchmarks import scale
from benchmarks.scale_unit import unit

pytestmark = pytest.mark.slow


async def test_each_phase_runs_and_the_check_notices_a_sandbox_on_two_nodes(tmp_path):
    async with unit(tmp_path / "fill", nodes=5) as cluster:
        figures = await scale.fill(cluster, sandboxes=250, group=20, largest=100)
        assert figures["live_sandboxes"] == 250
        first, second = cluster.nodes[:2]
        second.held[next(iter(first.held))] = 0.0
        with pytest.raises(RuntimeError, match="do not agree"):
            await cluster.check(350)
    async with unit(tmp_path / "steady", nodes=5) as cluster:
        figures = await scale.steady(cluster, sandboxes=100, group=10, most=100, seconds=2)
        assert figures["steady_per_second"] > 0
