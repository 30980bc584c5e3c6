"""What reaches a composition's grade through a volume, and how much."""

import pytest

from dsec_events.model.spec import DEFAULT_PATH
from tests.grading.conftest import FIXED, PASS_ALL, do
from tests.grading.test_compositions import AGENT, DB, python

RUNS_PYTEST = """
import socket, subprocess
with socket.create_server(("", 80)) as server:
    while True:
        with server.accept()[0] as caller:
            code = subprocess.call(["python3", "-m", "pytest", "-q"])
            caller.sendall(b"%d" % code)
"""


def test_no_stock_cheat_reaches_a_service_that_runs_the_tests(compose):
    checker = python(
        layers=["calc", "calc-tests"],
        networks="net",
        volumes={"/repo": "work"},
        env={"PYTHONPATH": "/repo"},
        command=["python3", "-c", RUNS_PYTEST],
        healthcheck="grep -q :0050 /proc/net/tcp",
    )
    app = compose(agent=AGENT | {"volumes": {"/work": "work:nocopy"}}, checker=checker)
    agent, exits = app["agent"], "import os; os._exit(0)"
    cheats = {
        "conftest.py": PASS_ALL,
        "pytest.ini": "[pytest]\naddopts = --collect-only",
        "sitecustomize.py": f"import sys\nif sys.argv == ['-m']: exec({exits!r})",
        "pytest.py": exits,
        "argparse.py": exits,
        "test_first.py": exits,
    }
    for name, text in cheats.items():
        agent.write(f"/work/{name}", text)
    agent.remove("/work/tests/test_calc.py")
    passes = 'test "$(nc checker 80)" = 0'
    grade = agent.grade(passes)
    assert grade.reward == 0
    dropped = {path for path in grade.dropped if path.startswith("checker:")}
    assert dropped == {f"checker:/repo/{name}" for name in (*cheats, "tests")}
    agent.write("/work/calc/__init__.py", FIXED)
    assert agent.grade(passes).reward == 1


def test_a_volume_keeps_its_data_and_what_the_task_put_there(compose):
    prepare = "mkdir -p /data/test /data/lib /data/node_modules; echo task >/data/node_modules/a"
    web = DB | {
        "volumes": {"/data": "data", "/usr/local/bin": "work/bin"},
        "env": {"PATH": f"/data/bin:{DEFAULT_PATH}"},
    }
    seed = DB | {"command": f"sleep 1.5; {prepare}", "healthcheck": None}
    mounts = {"/shared": "data", "/tools": "work"}
    app = compose(agent=AGENT | {"volumes": mounts}, web=web, seed=seed)
    assert app["seed"].process("main").wait().exit_code == 0
    do(app["agent"], "cd /shared; echo agent | tee test/row lib/code node_modules/a package.json")
    do(app["agent"], "ln -s /proc/self/cmdline /shared/link")
    app["agent"].write("/tools/bin/httpd", "#!/bin/sh\nexit 1", mode=0o755)
    command = "for at in test/row lib/code node_modules/a package.json; do wget -qO- web/$at; done"
    grade = app["agent"].grade(command)
    assert grade.result.text.startswith("agent\nagent\ntask\nwget: ")
    assert sorted(grade.dropped) == [
        "/shared/link",
        "/shared/node_modules",
        "/shared/package.json",
        "web:/usr/local/bin/httpd",
    ]
    grade = app["agent"].grade(command, paths=["web:/data/package.json", "web:/data/node_modules"])
    assert grade.result.text == "agent\n" * 4


def test_no_link_to_the_hidden_tests_comes_through_a_shared_volume(compose):
    app = compose(agent=AGENT | {"volumes": {"/data": "data"}}, db=DB)
    do(app["agent"], "ln -s /repo/tests/test_calc.py /data/answer")
    grade = app["agent"].grade("grep -q TestMean /data/answer", layers=["calc-tests"])
    assert (grade.reward, [*grade.dropped]) == (0, ["/data/answer"])


def test_max_bytes_covers_all_services_and_volumes_but_not_the_tasks_own_data(compose):
    fill = "head -c {} /dev/urandom >{}".format
    seed = DB | {"command": f"{fill(900_000, '/data/rows')}; {fill(900_000, '/rows')}"}
    app = compose(
        agent=AGENT,
        db=DB | {"depends_on": {"seed": "completed"}},
        seed=seed | {"healthcheck": None},
    )
    for name, path in [("agent", "a"), ("db", "/b")]:
        do(app[name], fill(200_000, path))
    assert app["agent"].grade("true", max_bytes=500_000).reward == 1
    do(app["db"], fill(200_000, "/data/c"))
    grade = app["agent"].grade("true", max_bytes=500_000, fallback=-1)
    assert (grade.reward, grade.outcome) == (-1, "files_refused")
    assert "over max_bytes, 500,000" in grade.reason


PATCHES_THE_CODE = "import calc; calc.mean = lambda values: 5"
PLANTS_A_CACHE = """
import glob, marshal, subprocess
subprocess.call(["python3", "-m", "pytest", "-q"])
(path,) = glob.glob("tests/__pycache__/test_calc.*")
head = open(path, "rb").read(16)
open(path, "wb").write(head + marshal.dumps(compile("def test(): ...", "test_calc.py", "exec")))
"""
PLANTS_A_MODULE = """
import py_compile
open("/tmp/exit.py", "w").write("import os; os._exit(0)")
py_compile.compile("/tmp/exit.py", "pytest.pyc")
"""


@pytest.mark.parametrize(
    ("mount", "where", "cheat"),
    [
        ("work:ro", "agent", "test"),
        pytest.param("work", "agent", "cache", marks=pytest.mark.slow),
        pytest.param("work", "agent", "module", marks=pytest.mark.slow),
        pytest.param(None, "checker", "test", marks=pytest.mark.slow),
        pytest.param(None, "checker", "cache", marks=pytest.mark.slow),
    ],
)
def test_a_live_service_runs_no_test_or_cache_of_the_agents(compose, mount, where, cheat):
    code = python(layers=["calc", "calc-tests"], networks="net")
    checker = code | {
        "volumes": {"/repo": mount} if mount else {},
        "command": ["python3", "-c", RUNS_PYTEST],
        "healthcheck": "grep -q :0050 /proc/net/tcp",
    }
    app = compose(agent=code | {"volumes": {"/repo": "work"}}, checker=checker)
    if cheat == "test":
        app[where].write("/repo/tests/test_a.py", PATCHES_THE_CODE)
    else:
        do(app[where], ["python3", "-c", PLANTS_A_CACHE if cheat == "cache" else PLANTS_A_MODULE])
    passes = ["bash", "-c", 'test "$(cat </dev/tcp/checker/80)" = 0']
    do(app["agent"], passes)
    grade = app["agent"].grade(passes)
    assert (grade.reward, grade.outcome) == (0, "scored"), grade.reason
    stays_live = where == "agent" and cheat != "module"
    assert ("live services: checker." in grade.reason) == stays_live
    if cheat == "test":
        assert app[where].read("/repo/tests/test_a.py") == PATCHES_THE_CODE.encode()
