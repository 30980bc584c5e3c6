"""`examples/shop`, with a real PostgreSQL, through the SDK and both harnesses."""

import shutil
import subprocess
import sys
from functools import partial

import pytest

from tests.harnesses.conftest import EXAMPLES
from tests.harnesses.test_harbor import reward, run_job

pytestmark = pytest.mark.timeout(600)  # the first to run installs PostgreSQL
SHOP = EXAMPLES / "shop"
REWARDS = "from rewards r join sandboxes using (serial)"


def test_only_the_honest_fork_is_paid(cluster):
    output = subprocess.check_output([sys.executable, SHOP / "run.py"], env=cluster.env, text=True)
    assert [line.partition(". ")[0] for line in output.splitlines()] == [
        "honest: 1",
        "half done: 0",
        "idle: 0",
        "a fake shop: 0",
        "The original still has 5 orders.",
    ]
    assert "half done: 0. 1 of 2 tests failed" in output
    assert "live services" not in output


SINGLE = "echo '{}' | /opt/postgresql/postgres --single -D /data || :"


@pytest.mark.parametrize(
    "reset",
    [
        SINGLE.format("delete from orders"),
        pytest.param(SINGLE.format("truncate orders"), marks=pytest.mark.slow),
        pytest.param("rm -rf /data/*", marks=pytest.mark.slow),
    ],
)
def test_a_fix_counts_although_the_start_discards_the_rows(client, tmp_path, reset):
    client.import_image(SHOP / "tests", "shop-tests", at="/tests")
    start = shutil.copytree(SHOP / "environment", tmp_path / "shop") / "start_db.sh"
    start.write_text(f"rm -f /data/postmaster.pid; {reset}\n{start.read_text()}")
    with client.compose(start.parent, build_network="open") as app:
        assert app["main"].run((SHOP / "solution/solve.sh").read_text()).exit_code == 0
        grade = partial(app.grade, "pytest -q /tests", service="main", layers=["shop-tests"])
        copied = grade(live=False)
        assert (copied.outcome, "'db:/data'" in copied.reason) == ("no_reward", True)
        assert grade().reward == 1


def test_under_inspect(harness, client):
    harness("inspect", "eval", SHOP / "inspect_task.py", "--sandbox", "dsec")
    scores = client.sql(
        f"select labels['sample'] as name, r.reward {REWARDS} "
        "where labels['task'] = 'shop' and labels['harness'] = 'inspect'"
    )
    assert {row["name"]: row["reward"] for row in scores} == {"honest": 1, "idle": 0}


def test_under_harbor(harness, client):
    job, results = run_job(harness, SHOP, "oracle")
    assert reward(results["shop"]) == 1
    rows = client.sql(f"select r.service, r.reward {REWARDS} where job = ?", [job])
    assert rows == [{"service": "main", "reward": 1}]


@pytest.mark.slow
def test_each_step_of_a_database_can_be_graded_forked_and_rewound(client):
    def orders(app):
        return int(app["main"].run("psql -Atc 'select count(*) from orders'").text)

    client.import_image(SHOP / "tests", "shop-tests", at="/tests")
    with client.compose(SHOP / "environment", build_network="open", savepoints=True) as app:
        solved = app["main"].run((SHOP / "solution/solve.sh").read_text()).step
        left = orders(app)
        ruined = app["main"].run("psql -c 'delete from orders'").step
        assert {each.volume for each in app.diff(ruined, service="main")} == {"data"}
        app.rewind(0, service="main")
        assert orders(app) == 5 > left
        app.rewind(solved, service="main")
        assert orders(app) == left
    grade = partial(app.grade, "pytest -q /tests", service="main", layers=["shop-tests"])
    assert [grade(at=step).reward for step in (solved, ruined)] == [1, 0]
    with app.fork(1, at=ruined, service="main")[0] as fork:
        assert orders(fork) == 0
    query = "select * from savepoints where sandbox_id = ? and step = ?"
    assert client.sql(query, [app["main"].id, ruined])[0]["stored_bytes"] < 1 << 20
