"""`examples/tree_search.py`."""

import os
import re
import subprocess
import sys

from tests.release.manual import ROOT


def test_the_search_finds_both_fixes_and_leaves_its_tree_in_the_log(cluster, client):
    done = subprocess.run(
        [sys.executable, ROOT / "examples/tree_search.py", "tree"],
        env=os.environ | {"DSEC_URL": cluster.url},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    nodes = re.findall(r"([*-]) .* (\d+) of (\d+) tests pass", done.stdout)
    failing = [(mark, int(tests) - int(passed)) for mark, passed, tests in nodes]
    assert failing == [("-", 3), ("*", 1), ("-", 1), ("*", 0)]
    assert "Reward 1 at step 5" in done.stdout
    assert "+        return data[n // 2 - 1]\n" in done.stdout
    query = """
        select forked_at_step, note ->> 'content' as thought
        from sandboxes s join rewards r using (serial) join notes n using (serial)
        where job = 'tree' and r.reward = 1 and n.step = call_step - 1"""
    assert client.sql(query) == [{"forked_at_step": 5, "thought": "Take the lower middle value."}]
    assert {each.state for each in client.list(job="tree")} <= {"ended"}
