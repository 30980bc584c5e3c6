"""The harnesses are in an environment of their own, and run there as their users would run them."""

import subprocess
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parents[2] / ".tools/harnesses/bin"
OFFLINE = {
    "HARBOR_TELEMETRY": "0",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


@pytest.fixture
def harness(cluster, tmp_path):
    """Run one of their programs in `tmp_path`, against the shared cluster."""
    assert PROGRAMS.exists(), "the harnesses are not installed; use `./run test`"
    env = cluster.env | OFFLINE | {"DSEC_URL": cluster.url, "HOME": str(tmp_path)}

    def run(program, *arguments, check=True):
        command = [PROGRAMS / program, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert not check or done.returncode == 0, f"{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
        return done

    return run
