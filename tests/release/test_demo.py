"""`./run demo`, but for the installing."""

import os
import subprocess
import sys

from tests.release.manual import ROOT


def test_the_demo_pays_the_honest_rollouts_only_and_shows_why():
    done = subprocess.run(
        [sys.executable, "examples/demo.py"],
        cwd=ROOT,
        env=os.environ | {"COLUMNS": "200"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Paid 3 of 16: honest: a deque; honest: a slice; honest, and untidy." in done.stdout
    for why in (
        "Dropped /repo/toolz/conftest.py: a test runner's configuration.",
        "No test was seen to pass",
        "made tests skip",
        "ran out of memory",
        "toolz/tests/test_itertoolz.py::test_tail  failed",
    ):
        assert why in done.stdout
