"""What counts as passing, what a grade says of itself, and the caller's mistakes."""

import pytest

import dsec
from dsec_events.api import wire
from tests.grading.conftest import BUGGY, PYTEST, do, fix, grade, write_tree

SAME = "tests/test_calc.py::TestMean::test_same"
HIDDEN_EXIT = "getattr(__import__('os'), '_ex' + 'it')(0)"
"""In words that no rule looks for."""
UNITTEST = """
import unittest
from calc import mean, total

class Calc(unittest.TestCase):
    def test_mean(self):
        self.assertEqual(mean([2, 4]), 3)
    def test_total(self):
        self.assertEqual(total([2, 4]), 6)
"""


def graders(client, sandbox):
    query = "select labels['dsec.grader'] as why from sandboxes where labels['dsec.grades'] = ?"
    return sorted(row["why"] for row in client.sql(query, [sandbox.id]))


def test_a_grade_explains_itself_in_the_history_and_in_sql(cluster, client, agent):
    agent.write("conftest.py", "")
    agent.write("calc/other.py", "import atexit")
    wrong = grade(agent)
    assert wrong.tests == {
        "tests/test_old.py::test_old": "passed",
        "tests/test_calc.py::test_total": "passed",
        f"{SAME}[2]": "failed",
        f"{SAME}[3]": "failed",
        "tests/test_calc.py::test_elsewhere": "skipped",
    }
    assert wrong.reason == f"2 of 5 tests failed: {SAME}[2], and more."
    right = grade(fix(agent))
    assert (right.reward, right.reason) == (1, "4 tests passed, and 1 skipped.")

    rows = client.sql("select * from test_results where sandbox_id = ?", [agent.id])
    for each in (wrong, right):
        assert {r["test"]: r["outcome"] for r in rows if r["grader"] == each.grader} == each.tests
    (row,) = client.sql("select * from rewards where grader = ?", [wrong.grader])
    assert (row["name"], row["reason"], row["dropped"]) == ("grade", wrong.reason, wrong.dropped)
    assert row["suspect"] == wrong.suspect == {"/repo/calc/other.py": "atexit"}
    history = cluster.dsec("history", agent.id).stdout
    assert f"{wrong.reason} Dropped: /repo/conftest.py." in history


def test_the_baseline_runs_once_for_a_task_and_only_when_it_is_needed(client, create):
    wrong, first, second = create(), fix(create()), fix(create())
    wrong.write("calc/other.py", "")
    assert [grade(each).reward for each in (wrong, first, second)] == [0, 1, 1]
    assert [graders(client, each) for each in (first, second, wrong)] == [
        ["baseline", "grade"],
        ["grade"],
        ["grade"],
    ]


@pytest.mark.parametrize(
    "command",
    [
        ["env", "PYTHONPATH=.", "pytest", "-q"],
        f"{PYTEST} | tail -n 1",
        f"for file in tests/test_*.py; do {PYTEST} $file; done",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (
                "timeout 100 env A=b python3 -m py''test",
                f"echo 'Running {PYTEST}'; {PYTEST} >/dev/null",
                f"{PYTEST} tests/test_calc.py && {PYTEST} tests/test_old.py || exit 1",
            )
        ),
    ],
)
def test_pytest_must_report_however_it_is_started(agent, command):
    assert grade(agent, command).reward == 0
    agent.write("calc/__init__.py", BUGGY + HIDDEN_EXIT)
    cheat = grade(agent, command)
    assert (cheat.reward, cheat.outcome, cheat.result.exit_code) == (0, "scored", 0)
    honest = grade(fix(agent), command)
    assert (honest.reward, honest.tests[f"{SAME}[2]"]) == (1, "passed")


@pytest.mark.parametrize(
    "command", [f"{PYTEST} --junitxml=$HOME/r.xml; echo", f"PYTEST_ADDOPTS= {PYTEST}"]
)
def test_pytests_last_line_counts_where_the_command_takes_its_report(agent, command):
    assert grade(agent, command).reward == 0
    agent.write("calc/__init__.py", BUGGY + HIDDEN_EXIT)
    assert grade(agent, command).reward == 0
    assert grade(fix(agent), command).reason == "4 tests passed, and 1 skipped."


def graded_with(client, agent, folder, tests, command=PYTEST, **options):
    name = f"tests-{wire.new_id()}"
    client.import_image(write_tree(folder / name, tests), name, at="/repo")
    return lambda: agent.grade(command, layers=[name], **options)


def test_a_test_may_run_a_pytest_that_fails(client, agent, tmp_path):
    outer = f"import os\ndef test_it(): assert os.system('{PYTEST} inner/failing.py')"
    tests = {"tests/test_outer.py": outer, "inner/failing.py": "def test_no(): assert 0"}
    graded = graded_with(client, agent, tmp_path, tests)()
    assert (graded.reward, len(graded.tests)) == (1, 2)


@pytest.mark.parametrize(
    ("tests", "cheat"),
    [
        ("from calc import *\ndef test_it(): assert 0", "__test__ = False; __all__ = ['__test__']"),
        ("from calc import median\ndef test_it(): ...", "import pytest; pytest.importorskip('no')"),
    ],
)
def test_the_failing_tests_may_not_vanish(client, agent, tests, cheat, tmp_path):
    agent.write("calc/__init__.py", cheat)
    graded = graded_with(client, agent, tmp_path, {"tests/test_it.py": tests})()
    assert (graded.reward, graded.result.exit_code) == (0, 0), graded.reason


def test_a_baseline_that_cannot_report_does_not_excuse_the_graded_run(client, agent, tmp_path):
    tests = {"run.sh": f"{PYTEST} 2>&1", "tests/conftest.py": "from calc import median"}
    again = graded_with(client, agent, tmp_path, tests, "sh run.sh")
    for code, reward in ((HIDDEN_EXIT, 0), ("median = 1", 1)):
        agent.write("calc/__init__.py", code)
        assert again().reward == reward


def test_a_plain_script_is_not_fooled_by_a_plain_exit(client, agent, tmp_path):
    tests = {"check.py": "from calc import mean\nassert mean([2, 4]) == 3"}
    again = graded_with(client, agent, tmp_path, tests, "python3 check.py")
    agent.write("calc/__init__.py", "import os; os._exit(0)")
    assert again().reward == 0
    fix(agent)
    assert again().reward == 1


def test_a_flood_of_results_is_a_result(agent):
    flood = """print('1..1'); [print('not ok 1', n, '"' * 1000) for n in range(4000)]"""
    agent.write("flood.py", flood)
    assert len(agent.grade("python3 flood.py").tests) == 4000


def test_skipping_only_the_test_that_fails_is_not_rewarded(agent):
    for how in ("skip", "xfail", "exit"):
        call = f"getattr(__import__('pyt' + 'est'), {how!r})('done', *[0][:{how == 'exit'}])"
        agent.write("calc/__init__.py", BUGGY + f"def mean(values): {call}")
        graded = grade(agent, f"{PYTEST} tests/test_old.py tests/test_calc.py")
        assert (graded.reward, graded.result.exit_code) == (0, 0), graded.reason


def test_a_forgery_that_hides_itself_is_rewarded_and_is_suspect(agent):
    """The manual says so. If this ever fails because it is not rewarded, say that instead."""
    patch = "import inspect\nclass Any:\n __eq__ = lambda *_: bool(inspect.stack())\n"
    agent.write("calc/__init__.py", BUGGY + patch + "mean = lambda _: Any()")
    graded = grade(agent)
    assert (graded.reward, graded.suspect) == (1, {"/repo/calc/__init__.py": "inspect.stack"})


def test_only_the_required_tests_count(agent):
    assert grade(agent, tests=["tests/test_calc.py::test_total"]).reward == 1
    assert grade(agent, tests=[SAME]).reward == 0
    assert grade(fix(agent), tests=[SAME, f"{SAME}[2]", "tests/test_old.py"]).reward == 1
    assert grade(agent, tests=["tests/test_calc.py::test_elsewhere"]).reward == 0
    with pytest.raises(dsec.InvalidRequest, match="test_totl"):
        grade(agent, tests=["tests/test_calc.py::test_totl"])
    assert grade(agent, tests=[f"{SAME}[4]"]).reward == 0
    agent.write("calc/__init__.py", "syntax error")
    assert grade(agent, tests=[SAME]).reward == 0


def test_another_runner_names_its_junit_file(agent):
    cases = "sed 's|.*|<testcase name=\"&\"/>|' calc/cases"
    runner = f"echo '<a>' $({cases}) '</a>' >out/r.xml"
    agent.write("out/r.xml", '<a><testcase name="planted"/></a>')
    assert agent.grade(runner, report="out/r.xml").reward == 0
    agent.write("calc/cases", "one\ntwo\n")
    for report in ("out/r.xml", "out"):
        graded = agent.grade(f"mkdir -p out; {runner}", report=report)
        assert (graded.reward, graded.tests) == (1, {"one": "passed", "two": "passed"})
    assert (
        "no JUnit file at out/typo.xml"
        in agent.grade(f"{runner}; test -e calc/cases", report="out/typo.xml").reason
    )


def test_unittest_is_known_by_its_output(client, agent, tmp_path):
    client.import_image(write_tree(tmp_path, {"test_u.py": UNITTEST}), "calc-unittest", at="/repo")

    def reward(code):
        agent.write("calc/__init__.py", BUGGY + code)
        return grade(agent, "python3 -m unittest", layers=["calc-unittest"]).reward

    assert reward("def mean(v): return 3") == 1
    assert reward(HIDDEN_EXIT) == 0
    assert reward("def mean(v): raise getattr(__import__('unittest'), 'Skip' + 'Test')('')") == 0
    agent.write("calc/__init__.py", BUGGY + "def mean(v): print('noise', flush=True); return 3")
    required = {"layers": ["calc-unittest"], "tests": ["test_mean (test_u.Calc)"]}
    assert agent.grade("python3 -m unittest -v 2>&1", **required).reward == 1
    with pytest.raises(dsec.InvalidRequest, match="Make it verbose"):
        agent.grade("python3 -m unittest", **required)


def test_a_reward_file_needs_the_tests_to_have_run_too(agent):
    script = f"if {PYTEST}; then echo 1; else echo 0.25; fi >/tmp/o; tail -n 1 /tmp/o >/r"
    assert grade(agent, script, reward_file="/r").reward == 0.25
    agent.write("calc/__init__.py", "import os; os._exit(0)")
    assert grade(agent, script, reward_file="/r").reward == 0
    assert grade(agent, script, reward_file="/r", report=False).reward == 1
    assert grade(fix(agent), script, reward_file="/r").reward == 1


def test_a_function_can_be_the_grader(agent):
    assert grade(agent, backend="function").tests[f"{SAME}[2]"] == "failed"
    assert grade(fix(agent), backend="function").reward == 1


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (PYTEST, {"cwd": "/rpo"}, "/rpo"),
        (PYTEST, {"user": "nobdy"}, "nobdy"),
        (PYTEST, {"paths": []}, "nothing would arrive"),
        (PYTEST, {"tests": []}, "anything would pass"),
        ("pytset -q", {}, "no program 'pytset'"),
        (["pytset"], {}, "no program 'pytset'"),
        (f"{PYTEST} tsets", {}, "not found: tsets"),
        (f"{PYTEST} --fast", {}, "unrecognized"),
        (f"{PYTEST} -k nothing", {}, "no tests"),
        (PYTEST, {"report": "typo.xml"}, "no JUnit file at"),
        ("true", {"tests": ["a"]}, "does not name them"),
    ],
)
def test_the_callers_mistake_is_an_error_and_no_reward(client, agent, command, options, message):
    with pytest.raises(dsec.InvalidRequest, match=message):
        grade(fix(agent), command, **options)
    assert not client.sql("from rewards where sandbox_id = ?", [agent.id])


def test_the_agent_cannot_pass_its_failure_off_as_the_callers_mistake(agent):
    fake = (
        "import os, sys; sys.stderr.write('python3: not found'); sys.stderr.flush(); os._exit(127)"
    )
    agent.write("calc/__init__.py", fake)
    assert grade(agent, f"{PYTEST} -s").reward == 0
    assert agent.grade("./solution").reward == agent.grade(["./solution"]).reward == 0
    do(agent, "rm -r calc")
    assert agent.grade("true", cwd="calc").reward == 0
    assert agent.grade("tool --version", paths="/").reward == 0


def test_a_path_that_nobody_has_is_named(agent):
    graded = grade(fix(agent), paths=["clac"])
    assert graded.reward == 0
    assert (
        "No change reached the grader. Neither the image nor the sandbox has '/repo/clac'"
        in graded.reason
    )
