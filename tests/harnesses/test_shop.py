"""`examples/shop`, with a real PostgreSQL, through the SDK and both harnesses."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import pytest

from dsec.grading.composed import trials
from dsec.process import launch
from tests.grading.conftest import do
from tests.harnesses.conftest import EXAMPLES
from tests.harnesses.test_harbor import reward, run_job

pytestmark = pytest.mark.timeout(600)  # the first to run installs PostgreSQL
SHOP = EXAMPLES / "shop"
REWARDS = "from rewards r join sandboxes using (serial)"


@pytest.mark.slow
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
def test_a_fix_counts_although_the_start_discards_the_rows(client, tmp_path, monkeypatch, reset):
    async def after_transactions(decision, copy, original=trials.with_copy):
        """The rollout's database goes on while the copy starts, as autovacuum makes it."""
        command = ["psql", *["-c", "analyze orders"] * 9]
        process = await launch(decision.rollout.nodes["main"], command, {})
        assert (await process.wait()).exit_code == 0
        return await original(decision, copy)

    monkeypatch.setattr(trials, "with_copy", after_transactions)
    client.import_image(SHOP / "tests", "shop-tests", at="/tests")
    start = shutil.copytree(SHOP / "environment", tmp_path / "shop") / "start_db.sh"
    start.write_text(f"rm -f /data/postmaster.pid; {reset}\n{start.read_text()}")
    with client.compose(start.parent, build_network="open") as app:
        assert app["main"].run(SOLVE).exit_code == 0
        grade = partial(app.grade, "pytest -q /tests", service="main", layers=["shop-tests"])
        copied = grade(live=False)
        assert (copied.outcome, "'db:/data'" in copied.reason) == ("no_reward", True)
        assert grade().reward == 1


SOLVE = (SHOP / "solution/solve.sh").read_text()
CALL = "python3 -c \"import urllib.request as r; r.urlopen('http://web:8000/revenue')\""
BREAK = "psql -c 'delete from orders'"
RESEED = "psql -c 'drop table orders' -f /srv/orders.sql"
FIX_IN_CODE = "sed -i 's/from orders/from (select distinct reference, cents from orders) o/' web.py"


@pytest.fixture
def shop(client, tmp_path):
    """Start the shop, whose web service runs `before` at each start."""
    client.import_image(SHOP / "tests", "shop-tests", at="/tests")
    folder = shutil.copytree(SHOP / "environment", tmp_path / "shop")
    with ExitStack() as running:

        def start(before="true"):
            file, command = folder / "docker-compose.yaml", "[/usr/bin/python3, /srv/web.py]"
            own = json.dumps(["sh", "-c", f"{before}; exec /usr/bin/python3 /srv/web.py"])
            file.write_text(file.read_text().replace(command, own))
            app = running.enter_context(client.compose(folder, build_network="open"))
            do(app["main"], f"until {CALL}; do sleep 0.1; done")
            return app

        yield start


def graded(app):
    return app.grade("pytest -q /tests", service="main", layers=["shop-tests"])


def count_orders(app):
    return int(app["main"].run("psql -Atc 'select count(*) from orders'").text)


@pytest.mark.slow
@pytest.mark.parametrize(("script", "reward"), [(SOLVE, 1), ("true", 0), (f"{SOLVE}{BREAK}", 0)])
def test_a_web_service_that_was_called_stays_live_with_its_database(shop, script, reward):
    do((app := shop())["main"], script)
    grade = graded(app)
    assert (grade.reward, grade.outcome) == (reward, "scored"), grade.reason
    assert reward or "live services: db, web." in grade.reason


@pytest.mark.slow
@pytest.mark.parametrize("reseed", [RESEED, "psql -c 'truncate orders'", BREAK])
def test_an_edited_services_start_deletes_none_of_the_agents_rows(shop, reseed):
    app = shop(f"[ -e /seeded ] && {reseed}; touch /seeded")
    do(app["main"], SOLVE)
    do(app["web"], "echo '# looked at' >>/srv/web.py")
    assert (graded(app).reward, count_orders(app)) == (1, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "rows", "left"),
    [
        (RESEED, "true", 5),
        (
            "psql -c 'create table if not exists starts (); insert into starts default values'",
            "psql -c 'delete from orders where id = 3'",
            4,
        ),
    ],
)
def test_an_edit_is_loaded_although_the_start_writes_to_the_database(shop, start, rows, left):
    app = shop(start)
    do(app["main"], rows)
    do(app["web"], f"cd /srv; {FIX_IN_CODE}")
    grade = graded(app)
    assert (grade.reward, count_orders(app)) == (1, left), grade.reason


@pytest.mark.slow
def test_the_tests_see_both_an_edit_and_the_rows_that_its_start_would_delete(shop):
    app = shop(RESEED)
    do(app["main"], "psql -c 'delete from orders where id = 3'")
    do(app["web"], f"cd /srv; {FIX_IN_CODE}")
    command = "psql -Atc 'select count(*) from orders' | grep -x 4 && pytest -q /tests"
    grade = app.grade(command, service="main", layers=["shop-tests"])
    assert grade.reward == 1, grade.reason


@pytest.mark.slow
def test_an_unlogged_table_keeps_its_rows(client):
    client.import_image(SHOP / "tests", "shop-tests", at="/tests")
    with client.compose(SHOP / "environment", build_network="open") as app:
        do(app["main"], f"{SOLVE}psql -c 'alter table orders set unlogged'")
        assert graded(app).reward == 1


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
    client.import_image(SHOP / "tests", "shop-tests", at="/tests")
    with client.compose(SHOP / "environment", build_network="open", savepoints=True) as app:
        solved = app["main"].run(SOLVE).step
        left = count_orders(app)
        ruined = app["main"].run("psql -c 'delete from orders'").step
        assert {each.volume for each in app.diff(ruined, service="main")} == {"data"}
        app.rewind(0, service="main")
        assert count_orders(app) == 5 > left
        app.rewind(solved, service="main")
        assert count_orders(app) == left
    grade = partial(app.grade, "pytest -q /tests", service="main", layers=["shop-tests"])
    assert [grade(at=step).reward for step in (solved, ruined)] == [1, 0]
    with app.fork(1, at=ruined, service="main")[0] as fork:
        assert count_orders(fork) == 0
    query = "select * from savepoints where sandbox_id = ? and step = ?"
    assert client.sql(query, [app["main"].id, ruined])[0]["stored_bytes"] < 1 << 20
