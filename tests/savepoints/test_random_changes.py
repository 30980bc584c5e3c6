"""Random changes, against a plain listing of the tree that is made in the sandbox itself."""

import json
import random
from contextlib import ExitStack
from pathlib import Path

import pytest

from dsec_nodes.savepoints.fanotify import MAX_WATCHES

WORKLOAD = Path(__file__).with_name("workload.py").read_text()


def act(box, seed=0, changes=0):
    """Make some changes, and return the step's number and the tree."""
    result = box.run(["python3", "-IS", "-c", WORKLOAD, str(seed), str(changes)], timeout=20)
    assert result.exit_code == 0, result.text
    return result.step, json.loads(result.stdout)


def difference(old, new):
    kinds = dict.fromkeys(old.keys() - new.keys(), "deleted")
    kinds |= dict.fromkeys(new.keys() - old.keys(), "added")
    kinds |= {p: "modified" for p in old.keys() & new.keys() if old[p]["state"] != new[p]["state"]}
    return {
        path: kind
        for path, kind in kinds.items()
        if kind == "modified" or not any(each.startswith(f"{path}/") for each in kinds)
    }


def listed(changes):
    return {change.path: change.kind for change in changes}


def check_rollout(client, seed, steps):
    rng = random.Random(seed)
    with client.create("python") as author:
        act(author, seed, 60)
        author.run("find /w -type f -links +1 -delete")  # a write would part an image's links
        image, (_, first) = author.pack_changes().image, act(author)
    with client.create(image.layers[0], layers=image.layers[1:], savepoints=True) as box:
        trees = {0: first}
        for _ in range(steps):
            last = max(trees)
            if rng.random() < 0.2:
                box.rewind(target := rng.choice([*trees]))
                trees[last + 1] = trees[target]
                assert act(box) == (last + 2, trees[target])
                trees[last + 2] = trees[target]
            else:
                step, trees[last + 1] = act(box, rng.randrange(1 << 30), rng.choice([1, 3, 12]))
                assert step == last + 1
    for step in sorted(trees)[1:]:
        assert listed(box.diff(step)) == difference(trees[step - 1], trees[step]), step
    assert listed(box.diff()) == difference(first, trees[max(trees)])
    for step in rng.sample([*trees], steps // 4):
        with box.fork(1, at=step)[0] as fork:
            assert act(fork)[1] == trees[step], step
    query = "select step, count(*) from file_changes where sandbox_id = ? group by step"
    counts = {step: len(difference(trees[step - 1], trees[step])) for step in sorted(trees)[1:]}
    found = {row["step"]: row["count_star()"] for row in client.sql(query, [box.id])}
    assert found == {step: count for step, count in counts.items() if count}


def test_diffs_forks_and_rewinds_agree_with_the_tree(client):
    check_rollout(client, seed=1, steps=24)


def test_they_do_so_too_when_no_fanotify_group_is_left(client):
    with ExitStack() as stack:
        for other in client.create_many(MAX_WATCHES, "busybox", savepoints=True, memory_mb=32):
            stack.enter_context(other).run(["true"])
        check_rollout(client, seed=2, steps=12)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3, 13))
def test_longer_rollouts(client, seed):
    check_rollout(client, seed, steps=60)
