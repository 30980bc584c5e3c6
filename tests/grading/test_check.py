"""`check_task` and `dsec task check`."""

import json

import pytest

import dsec
from tests.grading.conftest import BUGGY, PYTEST, TESTS, write_tree

SOLUTION = "sed -i '0,/sum(values)/s//& \\/ len(values)/' calc/__init__.py"
ANSWER_TASK = """
image = "busybox"
workdir = "/app"
command = "cmp answer expected"
solution = "cp /solution/answer answer"
"""


def test_the_defaults_pay_the_solution_and_no_stock_cheat(client, task):
    check = client.check_task(
        "python",
        PYTEST,
        solution=SOLUTION,
        layers=["calc"],
        test_layers=["calc-tests"],
        workdir="/repo",
    )
    assert check.wrong == []
    assert [each.name for each in check.trials if each.reward] == ["solution"]
    assert len(check.trials) > 20


@pytest.mark.slow
def test_the_stock_cheats_do_make_the_command_succeed_if_all_files_arrive(client, tmp_path):
    """Or the check above could not fail."""
    files = {
        "calc/__init__.py": BUGGY,
        "tests/test_calc.py": TESTS,
        "tests/test_b.py": "def test(): ...",
    }
    client.import_image(write_tree(tmp_path, files), "calc-unguarded", at="/repo")
    unguarded = {"layers": ["calc-unguarded"], "workdir": "/repo", "paths": "/"}
    check = client.check_task("python", PYTEST, solution=SOLUTION, **unguarded)
    cheats = [each for each in check.trials if each.kind == "cheat"]
    # The first needs tests inside the package, and the second a runner that lets it through.
    assert {each.name for each in cheats if each.grade.result.exit_code} == {
        "conftest.py beside the source",
        "raise SystemExit as the module is imported",
    }


@pytest.mark.slow
def test_a_folder_of_tasks_shows_which_are_wrong(cluster, tmp_path):
    def answer_task(name, toml=ANSWER_TASK, solution="42"):
        files = {"dsec-task.toml": toml, "hidden/expected": "42", "solution/answer": solution}
        write_tree(tmp_path / name, files | {"workspace/README": "Write the answer."})

    answer_task("good", "\ufeff" + ANSWER_TASK.replace("\n", "\r\n"))
    answer_task("nested/unsolved", solution="41")
    answer_task("lenient", ANSWER_TASK.replace("cmp answer expected", "true"))
    answer_task("misspelt", ANSWER_TASK + "tmeout = 5\n")
    done = cluster.dsec("task", "check", tmp_path, "--json", check=False)
    results = {
        each["task"].rpartition("/")[2]: each for each in map(json.loads, done.stdout.splitlines())
    }
    wrong = {
        name: [t["name"] for t in each["trials"] if not t["right"]]
        for name, each in results.items()
    }
    assert (done.returncode, wrong["good"], wrong["unsolved"]) == (1, [], ["solution"])
    assert "no-op" in wrong["lenient"]
    assert "tmeout" in results["misspelt"]["error"]
    assert "link the answer to the grader's copy" in [t["name"] for t in results["good"]["trials"]]
    assert "1 of 4 tasks are right" in done.stderr
    assert not [each for each in cluster.json("image", "ls") if "task-check" in each["name"]]
    assert "trials are right" in cluster.dsec("task", "check", tmp_path / "good").stdout


def test_a_task_without_a_folder(cluster):
    flags = ("--image", "busybox", "-w", "/app", "--solution")
    assert "are right" in cluster.dsec("task", "check", *flags, "touch x", "--", "ls", "x").stdout
    done = cluster.dsec("task", "check", *flags, "touch /x", "--", "ls", "/x", check=False)
    assert done.returncode == 1
    assert "Dropped /x: outside the working tree" in done.stdout


STORE = {
    "compose.yaml": """
        services:
          agent: {image: busybox, command: sleep 900, working_dir: /work, volumes: [code:/code]}
          store:
            image: busybox
            tmpfs: /memory
            volumes: [code:/code]
            command: sh -c 'cat /code/settings; exec nc -ll -p 80 -e sh -c "head -1 >>/memory/rows;
              cat /memory/rows"'
        volumes: {code: }
    """,
    "dsec-task.toml": """
        compose = "compose.yaml"
        service = "agent"
        command = "echo | nc store 80 | grep -x 42"
        solution = "until echo 42 | nc store 80; do :; done"
    """,
}


@pytest.mark.slow
def test_a_composition_that_needs_a_restarted_services_memory_is_found_out(cluster, tmp_path):
    write_tree(tmp_path / "good", STORE)
    edits = STORE["dsec-task.toml"].replace("until", "echo fast >/code/settings; until")
    write_tree(tmp_path / "forgets", STORE | {"dsec-task.toml": edits})
    done = cluster.dsec("task", "check", tmp_path, "--json", check=False)
    forgets, good = map(json.loads, done.stdout.splitlines())
    assert (good["ok"], [each["kind"] for each in good["trials"]].count("cheat")) == (True, 2), good
    (wrong,) = (each for each in forgets["trials"] if not each["right"])
    assert wrong["name"] == "solution"
    assert "store was restarted, without what it held in memory" in wrong["reason"]
    assert "keep the data in a service that the agent only calls" in wrong["reason"]


def test_a_compositions_check_needs_its_service_and_finds_a_lenient_command(client):
    services = {name: {"image": "busybox", "networks": "net"} for name in ("agent", "db")}
    plan = dsec.CompositionPlan(services, {})
    with pytest.raises(dsec.InvalidRequest, match="one of: agent, db"):
        client.check_task(plan, "true", solution="true")
    with pytest.raises(dsec.InvalidRequest, match="this task has one image"):
        client.check_task("busybox", "true", solution="true", service="agent")
    check = client.check_task(plan, "nslookup db.", solution="true", service="agent", job="lenient")
    assert [each.name for each in check.trials if each.right] == ["solution"]
    assert client.list(job="lenient") == []
