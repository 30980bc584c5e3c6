"""On cgroup v2's files, which are copies. `system/test_pod.py` has real limits."""

import pytest

from dsec_nodes.isolation import hierarchy, node_limits

MIB = 1 << 20


@pytest.fixture
def pod(tmp_path, monkeypatch):
    own = tmp_path / "pod/container"
    own.mkdir(parents=True)
    for cgroup in (own, own.parent):
        (cgroup / "cgroup.procs").touch()
        (cgroup / "memory.max").write_text("max\n")
        (cgroup / "cpu.max").write_text("max 100000\n")
    monkeypatch.setattr(hierarchy, "_own_folders", lambda: {hierarchy.UNIFIED: str(own)})
    for name in ("cpu_quota", "_memory_limits"):
        monkeypatch.setattr(node_limits, name, getattr(node_limits, name).__wrapped__)
    return own.parent


def test_a_limit_above_the_nodes_own_cgroup_counts_and_its_page_cache_is_free(pod):
    assert node_limits.memory().total_mb > 500
    assert node_limits.cores() == node_limits.CORES
    (pod / "cpu.max").write_text("25000 50000\n")
    (pod / "memory.max").write_text(f"{500 * MIB}\n")
    (pod / "memory.current").write_text(f"{490 * MIB}\n")
    stat = f"anon 1\nactive_file {30 * MIB}\ninactive_file {50 * MIB}\nslab_reclaimable {MIB}\n"
    (pod / "memory.stat").write_text(stat)
    assert node_limits.memory()[:2] == (500, 91)
    assert (node_limits.cpu_quota(), node_limits.cores()) == (0.5, 1)
