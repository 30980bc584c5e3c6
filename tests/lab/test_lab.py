"""What a host with cgroup v1, or without a working KVM, cannot try by itself."""

import pytest

from tests.lab.guest import run_in_lab

CONTAINERS = "tests/nodes/container"
LEAN = ("--noconftest", "-p", "tests.nodes.conftest")
NEEDS_A_COMPILER = "test_the_filter_refuses_calls_that_need_no_privilege"


@pytest.mark.vm
def test_containers_on_cgroup_v2(tmp_path):
    parts = ("changes", "density", "isolation", "layers", "lifecycle", "limits", "spares")
    files = [f"{CONTAINERS}/test_{part}.py" for part in parts]
    passed = run_in_lab(tmp_path, *LEAN, *files, "-k", f"not {NEEDS_A_COMPILER}", seconds=1500)
    assert len(passed) >= 50


@pytest.mark.vm
def test_firecracker_under_its_jailer(tmp_path):
    assert run_in_lab(tmp_path, *LEAN, "tests/lab/inside/monitor.py", seconds=600)


@pytest.mark.vm
def test_firecracker_through_the_sdk(tmp_path):
    assert run_in_lab(tmp_path, "--noconftest", "tests/lab/inside/sdk.py", seconds=1500)
