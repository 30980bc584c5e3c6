"""What a host with cgroup v1, or without a working KVM, cannot try by itself."""

import pytest

from tests.lab.guest import run_in_lab

CONTAINERS = "tests/nodes/container"
FUNCTIONS = "tests/nodes/test_function.py"
LEAN = ("--noconftest", "-p", "tests.nodes.conftest")
NEEDS_A_COMPILER = "test_the_filter_refuses_calls_that_need_no_privilege"


@pytest.mark.timeout(900)
def test_in_short_containers_on_cgroup_v2(tmp_path):
    tests = [
        f"{CONTAINERS}/test_isolation.py::test_every_namespace_is_its_own",
        f"{CONTAINERS}/test_limits.py::test_memory",
        f"{CONTAINERS}/test_limits.py::test_pids",
        f"{CONTAINERS}/test_density.py::test_a_pause_frees_memory_and_keeps_its_content_and_limit",
        f"{CONTAINERS}/test_lifecycle.py::test_destroy_leaves_nothing_and_can_be_repeated",
        f"{FUNCTIONS}::test_a_slot_renews_its_cgroups_and_ends_at_a_trace",
        "tests/nodes/test_contention.py::test_the_kernel_tells_a_wait_for_a_neighbour[psi]",
    ]
    assert len(run_in_lab(tmp_path, *LEAN, *tests, seconds=600)) == len(tests)


@pytest.mark.vm
def test_containers_on_cgroup_v2(tmp_path):
    parts = ("changes", "density", "isolation", "layers", "lifecycle", "limits", "pools")
    files = [f"{CONTAINERS}/test_{part}.py" for part in (*parts, "mounts", "private_networks")]
    files += [FUNCTIONS, "tests/nodes/test_warm_python.py"]
    passed = run_in_lab(tmp_path, *LEAN, *files, "-k", f"not {NEEDS_A_COMPILER}", seconds=1500)
    assert len(passed) >= 50


@pytest.mark.vm
def test_firecracker_as_a_backend(tmp_path):
    assert run_in_lab(tmp_path, *LEAN, "tests/lab/inside/backend.py", seconds=600)


@pytest.mark.vm
def test_firecracker_under_its_jailer(tmp_path):
    assert run_in_lab(tmp_path, *LEAN, "tests/lab/inside/monitor.py", seconds=600)


@pytest.mark.vm
def test_firecracker_through_the_sdk(tmp_path):
    assert run_in_lab(tmp_path, "--noconftest", "tests/lab/inside/sdk.py", seconds=1500)
