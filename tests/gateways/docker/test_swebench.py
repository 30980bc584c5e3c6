"""SWE-bench's evaluation harness, unchanged and offline, on a task of our own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster import until
from tests.gateways.docker.programs import docker_gateway
from tests.parity.sources import KEPT

pytestmark = pytest.mark.slow

IMAGE = "swebench/sweb.eval.x86_64.calc_1776_calc-1:latest"
DOCKERFILE = r"""
FROM python
WORKDIR /testbed
RUN printf 'def add(a, b):\n    return a - b\n' >calc.py && git init -q && git add . && \
    git -c user.name=a -c user.email=a@example.com commit -qm start
"""
EVAL_SCRIPT = """#!/bin/bash
set -uxo pipefail
cd /testbed
cat >test_calc.py <<'END'
from calc import add
def test_sum(): assert add(2, 3) == 5
def test_zero(): assert add(2, 0) == 2
END
: '>>>>> Start Test Output'
python -m pytest -rA test_calc.py
: '>>>>> End Test Output'
"""
PATCH = """diff --git a/calc.py b/calc.py
--- a/calc.py
+++ b/calc.py
@@ -1,2 +1,2 @@
 def add(a, b):
-    return a - b
+    return {}
"""
ANSWERS = {"right": "a + b", "wrong": "a * b", "endless": "__import__('time').sleep(1000)"}
TASK = {
    "image": IMAGE,
    "repo": "calc/calc",
    "version": "1",
    "FAIL_TO_PASS": ["test_calc.py::test_sum"],
    "PASS_TO_PASS": ["test_calc.py::test_zero"],
    "log_parser": "parse_log_pytest",
    "eval_type": "pass_and_fail",
    "eval_script": EVAL_SCRIPT,
}


@pytest.fixture(scope="module")
def python():
    """That of an environment with the harness, which is too large for the tests' own."""
    venv, pins = KEPT / "swebench", Path(__file__).with_name("swebench.txt")
    if not venv.exists():
        subprocess.run(["uv", "venv", "--quiet", "--python", sys.executable, venv], check=True)
    subprocess.run(["uv", "pip", "sync", "--quiet", "--python", venv, pins], check=True)
    return venv / "bin/python"


def test_it_tells_a_right_patch_from_a_wrong_one_and_a_timeout(python, cluster, client, tmp_path):
    tasks = [TASK | {"instance_id": name} for name in ANSWERS]
    patches = [
        {"instance_id": name, "model_name_or_path": "model", "model_patch": PATCH.format(answer)}
        for name, answer in ANSWERS.items()
    ]
    (tmp_path / "tasks.json").write_text(json.dumps(tasks))
    (tmp_path / "patches.json").write_text(json.dumps(patches))
    (context := tmp_path / "image").mkdir()
    (context / "Dockerfile").write_text(DOCKERFILE)
    with docker_gateway(cluster, tmp_path, "--job=swebench") as docker:
        docker("build", "--tag", IMAGE, context)
        command = [python, "-m", "swebench.harness.run_evaluation", "--run_id=r", "--timeout=15"]
        command += ["--dataset_name=tasks.json", "--predictions_path=patches.json"]
        env = os.environ | docker.env | {"HF_HUB_OFFLINE": "1"}
        subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=240)
        assert docker("ps", "--all", "--quiet").stdout == ""

    report = json.loads((tmp_path / "model.r.json").read_text())
    verdicts = [report[f"{each}_ids"] for each in ("resolved", "unresolved", "error")]
    assert verdicts == [["right"], ["wrong"], ["endless"]]
    logs = tmp_path / "logs/run_evaluation/r/model"
    assert "Timeout error: 15 seconds" in (logs / "endless/test_output.txt").read_text()
    between = (logs / "right/test_output.txt").read_text().split(">>>>>")[1]
    assert "PASSED test_calc.py::test_sum" in between

    query = """
        SELECT s.labels['dsec.docker.name'] AS name, s.id, exit_code
        FROM steps JOIN sandboxes s ON s.id = sandbox_id
        WHERE s.job = 'swebench' AND command = '/bin/bash /eval.sh' AND exit_code IS NOT NULL
    """
    until(lambda: len(client.sql(query)) == len(ANSWERS))
    rows = {row["name"].split(".")[2]: row for row in client.sql(query)}
    assert rows["endless"]["exit_code"] in (137, 143)  # by the harness's stop, or its `kill`
    assert "git apply --verbose" in str(cluster.dsec("history", rows["right"]["id"]).stdout)
