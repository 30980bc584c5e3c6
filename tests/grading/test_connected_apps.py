"""The usual task: the agent edits a web app that connects once to a real PostgreSQL or Redis."""

import json
from contextlib import ExitStack

import pytest

from tests.grading.conftest import do, write_tree

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]  # the first installs both servers
DOCKERFILE = """FROM python
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
    postgresql python3-psycopg2 redis-server python3-redis \
    && ln -s /usr/lib/postgresql/*/bin /opt/postgresql && install -d -o postgres -m 700 /data \
    && su postgres -c '/opt/postgresql/initdb --no-sync --auth=trust /data' \
    && echo 'host all all all trust' >>/data/pg_hba.conf
WORKDIR /work
"""
APP = """
import socket, psycopg2, redis
from http.server import BaseHTTPRequestHandler, HTTPServer

{start}

class App(BaseHTTPRequestHandler):
    def do_GET(self):
        count()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"bug")

HTTPServer(("", 8000), App).serve_forever()
"""
SQL = """
db = psycopg2.connect(host="db", user="postgres"); db.autocommit = True
db.cursor().execute("{}; create table if not exists visits (id serial)")
count = lambda: db.cursor().execute("insert into visits default values")
""".format
PLAIN_REDIS = """
cache = socket.create_connection(("cache", 6379))
ask = lambda command: (cache.sendall(command + b"\\r\\n"), cache.recv(99)[0])
ask(b"{}")
count = lambda: ask(b"incr visits")
""".format
REDIS_PY = """
cache = redis.Redis("cache"); cache.set("visits", 0)
count = lambda: cache.incr("visits")
"""
CALLS_WORKER = 'with socket.create_connection(("worker", 81)) as worker: assert worker.recv(2)'
WORKER = f"""import psycopg2, socket
{SQL("select")}
server = socket.create_server(("", 81))
while True:
    with server.accept()[0] as client: count(); client.sendall(b"ok")
"""
OTHERS = {
    "db": {
        "user": "postgres",
        "command": "/opt/postgresql/postgres -D /data -c listen_addresses=*",
        "healthcheck": {"test": "pg_isready", "interval": "1s", "retries": 60},
    },
    "cache": {
        "command": "redis-server --protected-mode no",
        "healthcheck": {"test": "redis-cli ping", "interval": "1s", "retries": 60},
    },
    "worker": {
        "command": ["/usr/bin/python3", "-c", WORKER],
        "healthcheck": {"test": "grep -q :0051 /proc/net/tcp", "interval": "1s", "retries": 60},
        "depends_on": {"db": {"condition": "service_healthy"}},
    },
}
GET = """python3 -c 'import urllib.request as r; print(r.urlopen("http://web:8000").read())'"""


@pytest.fixture
def start_app(client, tmp_path):
    with ExitStack() as running:

        def make(start, others):
            web = {
                "command": "/usr/bin/python3 app.py",
                "depends_on": {name: {"condition": "service_healthy"} for name in others},
            }
            services = {name: OTHERS[name] | {"build": "."} for name in others}
            services |= {
                "web": web | {"build": "web"},
                "main": {"build": ".", "command": "sleep infinity"},
            }
            files = {
                "compose.yaml": json.dumps({"services": services}),
                "Dockerfile": DOCKERFILE,
                ".dockerignore": "*",
                "web/Dockerfile": f"{DOCKERFILE}COPY app.py .\n",
                "web/app.py": APP.format(start=start),
            }
            folder = write_tree(tmp_path, files)
            app = running.enter_context(client.compose(folder, build_network="open"))
            do(app["main"], f"until {GET}; do sleep 0.1; done")
            return app

        yield make


@pytest.mark.parametrize(
    ("start", "others", "graded", "failure"),
    [
        pytest.param(SQL("select"), ["db"], "web", "scored", id="postgresql"),
        pytest.param(PLAIN_REDIS("ping"), ["cache"], "web", "scored", id="redis"),
        pytest.param(
            PLAIN_REDIS("setnx visits 0") + SQL("select") + 'ask(b"ping")',
            ["db", "cache"],
            "main",
            "scored",
            id="both",
        ),
        pytest.param(PLAIN_REDIS("setnx visits 0"), ["cache"], "main", "scored", id="setnx"),
        pytest.param(REDIS_PY, ["cache"], "web", "scored", id="reseeded-redis"),
        pytest.param(SQL("select") + CALLS_WORKER, ["db", "worker"], "web", "scored", id="worker"),
        pytest.param(SQL("drop table if exists visits"), ["db"], "web", "no_reward", id="dropped"),
    ],
)
def test_a_right_fix_scores_1_and_a_wrong_one_0(start_app, start, others, graded, failure):
    for fix, verdict in [("right", (1, "scored")), ("wrong", (0, failure))]:
        app = start_app(start, others)
        do(app["web"], f"sed -i s/bug/{fix}/ app.py")
        grade = app[graded].grade(f"{GET} | grep right")
        assert (grade.reward, grade.outcome) == verdict, grade.reason
        app.stop()


def test_an_edited_migration_counts_and_a_worker_still_has_its_database(start_app):
    app = start_app(SQL("select"), ["db", "worker"])
    do(app["web"], "sed -i 's/select/create table if not exists added ()/' app.py")
    check = f"import socket\n{CALLS_WORKER}"
    grade = app["web"].grade(f"psql -h db -U postgres -c 'table added' && python3 -c '{check}'")
    assert grade.reward == 1, grade.reason
