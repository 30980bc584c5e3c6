"""verl's reward code, unchanged, against the gateway."""

import importlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from tests.cluster import Cluster
from tests.gateways.gateway import gateway
from tests.waiting import until

pytestmark = pytest.mark.slow

VERL = "verl==0.9.1"
CASES = {"inputs": ["6 7\n", "2 2\n"], "outputs": ["42\n", "4\n"]}
RIGHT = "a, b = map(int, input().split())\nprint(a * b)"


@pytest.fixture(scope="module")
def score(tmp_path_factory):
    """The reward's package is imported alone, as verl's own `__init__` needs PyTorch."""
    folder = tmp_path_factory.mktemp("verl")
    install = ["uv", "pip", "install", "--python", sys.executable, "--no-deps", "--target", folder]
    subprocess.run([*install, VERL], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "verl/utils/reward_score")
        patch.setenv("no_proxy", "127.0.0.1")
        reward, at_once = importlib.import_module("sandbox_fusion"), threading.Semaphore(64)

        def score(url, code, cases=CASES, timeout=10):
            completion = f"```python\n{code}\n```"
            value, details = reward.compute_score(
                url, at_once, 1024, completion, cases, timeout=timeout
            )
            return value, {each["status"] for each in details}

        yield score


@pytest.fixture(scope="module")
def own_cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def url(own_cluster):
    with gateway(own_cluster) as process:
        yield process.url


def test_each_solution_gets_its_reward(score, url):
    assert score(url, RIGHT) == (1, {"success"})
    assert score(url, RIGHT.replace("*", "+")) == (0.5, {"success", "wrong_answer"})
    assert score(url, "1 / 0") == (0, {"runtime_error"})
    assert score(url, "a = b'a' * (2 << 30)") == (0, {"runtime_error"})
    assert score(url, "while True: pass", timeout=1) == (0, {"timeout"})
    calls = {"fn_name": "times", "inputs": ["6\n7"], "outputs": ["42"]}
    assert score(url, "def times(a, b): return a * b", calls) == (1, {"success"})


def test_64_busy_cases_at_once_do_not_time_out(score, url):
    busy = f"import time\nwhile time.process_time() < 0.3: pass\n{RIGHT}"
    many = {name: each * 16 for name, each in CASES.items()}
    with ThreadPoolExecutor() as threads:
        scores = list(threads.map(lambda _: score(url, busy, many, timeout=1), range(2)))
    assert scores == [(1, {"success"})] * 2


def test_a_wait_for_quota_that_outlasts_verls_patience_costs_no_reward(score, own_cluster):
    with dsec.Client(own_cluster.url) as root:
        small = root.create_project("small", sandboxes=1)
    with dsec.Client(small) as client, gateway(own_cluster, env={"DSEC_URL": small}) as process:
        client.create("busybox", lifetime=15)  # verl waits 12 s for a case with a timeout of 1 s
        assert score(process.url, RIGHT, timeout=1) == (1, {"success"})


def test_a_node_that_dies_under_a_case_costs_no_reward(score, url, own_cluster, caplog):
    with dsec.Client(own_cluster.url) as client, ThreadPoolExecutor() as threads:
        scored = threads.submit(score, url, f"import time\ntime.sleep(4)\n{RIGHT}")
        until(lambda: client.sql("select 1 from commands where outcome is null"))
        own_cluster.kill("node")
        assert scored.result() == (1, {"success"})
    assert "(504)" in caplog.text
