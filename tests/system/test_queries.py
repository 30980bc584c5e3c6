"""Every query in docs/queries.md, on what real sandboxes did."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dsec
from dsec_events.api import wire
from tests.cluster import Cluster, until
from tests.s3_server import BUCKET

PAGE = (Path(__file__).parents[2] / "docs/queries.md").read_text()
ANY_PROJECTS, HACKING, ROOTS = (
    dict(re.findall(r"\n\n([^\n]+)\n\n```sql\n(.*?)```", part, re.DOTALL))
    for part in re.split("\n## (?:Reward hacking|Nodes)\n", PAGE)
)


def answers(client, queries):
    return {question: client.sql(query) for question, query in queries.items()}


def rollout(client, task, *commands, **options):
    with client.create("busybox", job="run-7", labels={"task": task}, **options) as sandbox:
        for command in commands:
            sandbox.run(command, timeout=0.05 if command.startswith("sleep") else 60)
        sandbox.grade("test -e /solved")
    return sandbox


def test_no_query_on_the_page_is_missed():
    assert len(ANY_PROJECTS) + len(HACKING) + len(ROOTS) == PAGE.count("```sql")


def test_the_queries_of_any_project(client):
    name = f"queries-{wire.new_id()}"
    with dsec.Client(client.create_project(name, sandboxes=2)) as own:
        rollout(own, "hard", "rg answer")
        rollout(own, "hard", "sleep 60")
        rollout(own, "mixed", "true")
        # The node's own resolver refuses a name that is not allowed, and asks nobody else.
        cheat = rollout(
            own, "mixed", "nslookup key.invalid", "touch /solved", network=["a.invalid"]
        )
        first, _ = own.create_many(2, "busybox")
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(own.create, "busybox")
            until(lambda: own.sql("from events where kind = 'delayed'"))
            first.stop()
            waiting.result()
        until(lambda: own.sql("from guards"))
        found = answers(own, ANY_PROJECTS)
    client.remove_project(name)

    def column(words, name):
        [rows] = (rows for question, rows in found.items() if words in question)
        return [row[name] for row in rows]

    assert [question for question, rows in found.items() if not rows] == []
    assert column("teach nothing", "task") == ["hard"]
    assert column("cheating", "id") == [cheat.id]
    assert column("best rollout", "command") == ["nslookup key.invalid", "touch /solved"]
    assert column("time out", "command") == ["sleep 60"]
    assert column("image lacks", "program") == ["rg"]
    assert len(column("still live", "id")) == 2
    assert max(column("at once", "running")) == 2


@pytest.mark.slow
def test_the_queries_about_nodes(s3):
    cluster = Cluster("--store", f"s3://{BUCKET}/queries")
    cluster.env |= s3.environ(s3.port)
    with cluster, dsec.Client(cluster.url) as client, client.create("busybox") as sandbox:
        sandbox.run("md5sum /bin/busybox")
        until(lambda: client.sql("from capacity") and client.sql("from image_loads"), 90)
        for rows in answers(client, ROOTS).values():
            assert [row["node"] for row in rows] == ["local"]
        assert re.search(r"Overcommit: .*\n.*\n +local +0\.\d\dx", cluster.dsec("report").stdout)
