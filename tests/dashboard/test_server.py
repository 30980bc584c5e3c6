"""Whom the server answers, and how little it asks of the cluster."""

import asyncio
import json
import time
from contextlib import aclosing, closing
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

import duckdb
import pytest

from dsec import queries
from dsec.rows import rows_of
from dsec_cli.dashboard import source
from dsec_cli.dashboard.panels import listing, overview
from dsec_cli.dashboard.panels.view import View
from dsec_cli.dashboard.source import ResultCache, Source
from dsec_events.api.control_calls import Table
from dsec_events.model.errors import Unavailable


def fetch(link, path="", body=None, **headers):
    """`path` lies below the link, unless it begins with a slash."""
    address = urlsplit(link)
    with closing(HTTPConnection(address.netloc, timeout=60)) as connection:
        target = path if path.startswith("/") else address.path + path
        connection.request("POST" if body else "GET", target, body, headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


@pytest.mark.parametrize(
    ("path", "body"),
    [("", None), ("app.js", None), ("api/status", None), ("api/sql", '{"query": "select 1"}')],
)
def test_only_the_page_with_the_token_is_served(link, cluster, path, body):
    served = fetch(link, path, body, Origin=f"http://{urlsplit(link).netloc}")
    assert served.status == 200
    assert served.getheader("Content-Security-Policy").startswith("default-src 'none'; ")
    assert urlsplit(cluster.url).password not in served.text + str(served.headers)

    token = urlsplit(link).path.strip("/")
    for refused in (
        fetch(link, f"/{path}", body),
        fetch(link, f"/{token[:-1]}/{path}", body),
        fetch(link, f"/%C3%A9/{path}", body),
        fetch(link, path, body, Host="dashboard.invalid"),
        fetch(link, path, body, Host="127.0.0.1.dashboard.invalid"),
        fetch(link, path, body, Origin="http://127.0.0.1:1"),
        fetch(link, path, body, Origin="null"),
    ):
        assert refused.status == 403
        assert token not in refused.text + str(refused.headers)


def test_a_forwarded_port_is_served_and_no_file_but_the_pages(link):
    assert fetch(link, Host="localhost:9").status == 200
    assert fetch(link, "../server.py").status == 404
    assert fetch(link, "%2e%2e/server.py").status == 404


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("api/jobs?window=0", None, "window"),
        ("api/sandboxes?state=true", None, "state"),
        ("api/sandbox", None, "names no sandbox"),
        ("api/sandboxes?sort=1;drop", None, "sort"),
        ("api/sandboxes?reward=0%20or%20true", None, "cannot filter by the reward"),
        ("api/step?serial=999999999&step=3", None, "no step 3"),
        ("api/nothing", None, "no panel 'nothing'"),
        ("api/sql", '{"query": "drop view sandboxes"}', "SELECT"),
        ("api/sql", '{"sql": "select 1"}', "sql"),
    ],
)
def test_bad_input_is_named(link, path, body, cause):
    assert cause in json.loads(fetch(link, path, body).text)["error"]["message"]


@pytest.mark.slow
def test_a_taken_port_or_a_wrong_password_fails_at_once(link, cluster):
    taken = cluster.dsec("dashboard", "--port", urlsplit(link).port, check=False)
    assert (taken.returncode, taken.stdout) == (1, "")
    assert "already in use. Try another --port" in taken.stderr
    url = cluster.url.replace(urlsplit(cluster.url).password, "wrong")
    wrong = cluster.dsec("dashboard", check=False, env={"DSEC_URL": url})
    assert (wrong.returncode, wrong.stdout) == (1, "")
    assert "credentials are wrong" in wrong.stderr


async def test_new_sandboxes_do_not_shift_the_later_pages(cluster, client, monkeypatch):
    monkeypatch.setattr(listing, "PAGE_ROWS", 2)
    job = "dashboard-pages"
    ids = [each.id for each in client.create_many(3, "busybox", job=job)]
    async with aclosing(Source(lambda: cluster.url)) as line:
        first = await listing.sandboxes(line, View(job=job))
        client.create("busybox", job=job)
        client.job(job).stop()
        last = await listing.sandboxes(line, View(job=job, page=2, newest=first["newest"]))
    assert [row["id"] for row in first["rows"] + last["rows"]] == ids[::-1]
    assert first["count"] == last["count"] == 3


async def test_a_cluster_that_is_away_is_reported_and_not_waited_for(nats_server):
    async with aclosing(Source(lambda: nats_server.url)) as line:
        bus = await (await line.connect()).bus()
        nats_server.kill()
        while bus.connected:
            await asyncio.sleep(0.01)
        with pytest.raises(Unavailable, match="the connection to the cluster is down"):
            await overview.status(line, View())


async def test_a_chart_sums_nodes_whose_intervals_do_not_line_up():
    database = duckdb.connect()
    database.execute(
        """CREATE TABLE capacity AS SELECT
            make_timestamp(((? - n * seconds) * 1e6)::BIGINT) AS "at", seconds, node,
            cpus AS asked_cpus, cpus AS used_cpus, 0 AS asked_memory_mb, 0 AS used_memory_mb
        FROM range(50) AS _(n),
            (VALUES ('a', 30.7, 1), ('b', 31.9, 2)) AS t(node, seconds, cpus)""",
        [time.time()],
    )

    async def sql(query, *parameters):
        found = database.sql(query, params=parameters)
        return rows_of(Table(found.columns, [*map(str, found.types)], found.fetchall()))

    for node, cpus in ((None, 3), ("b", 2)):
        chart = await overview.capacity(SimpleNamespace(sql=sql), View(node=node))
        assert chart["used_cpus"] == pytest.approx([cpus] * overview.POINTS, abs=1e-3)


async def test_queries_take_one_turn_and_few_wait(cluster, monkeypatch):
    running, most, select = 0, 0, queries.select

    async def counted(*arguments, **options):
        nonlocal running, most
        running += 1
        most = max(most, running)
        try:
            return await select(*arguments, **options)
        finally:
            running -= 1

    monkeypatch.setattr(queries, "select", counted)
    async with aclosing(Source(lambda: cluster.url)) as line:
        asked = (line.sql("select ? as n", n) for n in range(source.MAX_WAITING + 2))
        *answers, refused = await asyncio.gather(*asked, return_exceptions=True)
    assert answers == [[{"n": n}] for n in range(source.MAX_WAITING + 1)]
    assert isinstance(refused, Unavailable)
    assert most == 1


async def test_tabs_share_an_answer_and_a_slow_one_lasts_longer():
    now, asked = 0.0, 0
    answers = ResultCache(lambda: now)

    async def ask():
        nonlocal now, asked
        now, asked = now + 2, asked + 1
        if asked == 2:
            raise Unavailable("away")
        return asked

    assert await asyncio.gather(*(answers.get("jobs", ask) for _ in range(9))) == [1] * 9
    now += 2 * source.TTL_FACTOR - 1
    assert await answers.get("jobs", ask) == 1
    now += 1
    with pytest.raises(Unavailable):
        await answers.get("jobs", ask)
    assert await answers.get("jobs", ask) == 3
