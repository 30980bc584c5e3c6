"""`examples/tree_search.py`."""

import os
import re
import subprocess
import sys

import pytest

from tests.release.manual import ROOT


@pytest.mark.slow
def test_the_search_finds_both_fixes_and_leaves_its_tree_in_the_log(cluster, client):
    done = subprocess.run(
        [sys.executable, ROOT / "examples/tree_search.py", "tree"],
        env=os.environ | {"DSEC_URL": cluster.url},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    nodes = re.findall(r"([*-]) .* (\d+) of 193 tests pass", done.stdout)
    assert done.stdout.startswith("At the start, 187 of 193")
    assert nodes == [("-", "187"), ("*", "190"), ("-", "191"), ("*", "192")]  # one is skipped
    assert "Reward 1 at step 5" in done.stdout
    assert "+        return tuple(seq)[-n:]\n" in done.stdout
    query = """
        select forked_at_step, note ->> 'content' as thought
        from sandboxes s join rewards r using (serial) join notes n using (serial)
        where job = 'tree' and r.reward = 1 and n.step = call_step - 1"""
    assert client.sql(query) == [{"forked_at_step": 5, "thought": "Take the last n."}]
    assert {each.state for each in client.list(job="tree")} <= {"ended"}
