import functools
import multiprocessing
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from dsec_events.fold.verdicts import SetAside
from tests.simulation.bugs import BUGS
from tests.simulation.cluster import LAYOUTS
from tests.simulation.faults import KINDS
from tests.simulation.run import run

QUICK_SEEDS = 150
SEEDS = 300
WORKERS = 2

NEVER_SET_ASIDE = {SetAside.NO_LAYER, SetAside.IN_USE, SetAside.NOT_ITS_OWN}
"""Nobody collects layers here, and no node lies."""
RARELY_SET_ASIDE = {SetAside.OLD_ATTEMPT, SetAside.OVER_QUOTA, SetAside.NODE_LOST}
ENDS = (
    *("stopped", "idle_timeout", "lifetime", "retention", "rejected", "start_timeout", "failed"),
    *("project_removed", "group_failed", "lost", "drained"),
)
TO_REACH = {
    *(f"fault: {kind}" for kind in KINDS),
    *(f"fault: message {fate}" for fate in ("lost", "repeated", "delayed")),
    *(f"layout: {layout}" for layout in LAYOUTS),
    *(f"set aside: {why}" for why in set(SetAside) - NEVER_SET_ASIDE - RARELY_SET_ASIDE),
    *(f"end: {reason}" for reason in ENDS),
    *(f"event: {kind}" for kind in ("refused", "paused", "resumed", "lease_lapsed", "node_lost")),
    *("fault: reader behind", "restart from a checkpoint", "sandbox outlives its agent"),
    "composition started",
}


@pytest.fixture(scope="module")
def pool():
    pool = ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn"))
    yield pool
    pool.shutdown(cancel_futures=True)


def check(outcomes, to_reach):
    outcomes = list(outcomes)
    if failures := [outcome.failure for outcome in outcomes if outcome.failure]:
        pytest.fail(f"{len(failures)} seeds failed.\n" + "\n".join(failures[:3]), pytrace=False)
    reached = sum((outcome.reached for outcome in outcomes), Counter())
    assert to_reach - reached.keys() == set()


def test_the_invariants_hold_through_every_kind_of_fault(pool):
    check(pool.map(run, range(QUICK_SEEDS), chunksize=10), TO_REACH)


@pytest.mark.slow
def test_they_hold_for_thousands_of_seeds(pool):
    outcomes = pool.map(run, range(QUICK_SEEDS, 11 * SEEDS), chunksize=10)
    check(outcomes, TO_REACH | {f"set aside: {why}" for why in RARELY_SET_ASIDE})


@pytest.mark.slow
def test_they_hold_in_longer_runs(pool):
    check(pool.map(functools.partial(run, length=4), range(SEEDS)), TO_REACH)


def first_to_break(invariant, bug):
    outcomes = (run(seed, bug=bug) for seed in range(SEEDS))
    return next((outcome for outcome in outcomes if outcome.invariant == invariant), None)


@pytest.fixture(scope="module")
def hunts(pool):
    return {bug: pool.submit(first_to_break, broken, bug) for bug, (broken, _) in BUGS.items()}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught_by_the_invariant_that_it_breaks(hunts, bug):
    assert hunts[bug].result() is not None


def replay(arguments, hash_seed):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": hash_seed},
        capture_output=True,
        text=True,
    )


def test_a_seed_gives_the_same_log_in_any_process(pool):
    outcomes = pool.map(run, reversed(range(12)))
    lines = replay(["-m", "tests.simulation", "0", "--count", "12"], "1").stdout.splitlines()
    digests = [outcome.log_sha256 for outcome in outcomes][::-1]
    assert [line.split()[-1] for line in lines] == digests
    assert len(set(digests)) == len(digests)


def test_a_failure_names_the_command_that_shows_it_again(hunts):
    failure = hunts["group_counts_as_one"].result().failure
    _python, *arguments = failure.rpartition("To see it again: ")[2].split()
    again = replay(arguments, "2")
    assert again.returncode == 1
    assert again.stdout.endswith(f"{failure}\n")
    assert "accepted Admitted(" in again.stdout
