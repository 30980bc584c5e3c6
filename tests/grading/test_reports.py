"""The readers of what a grader leaves: rewards, JUnit files, runners' output, and its command."""

import math
from xml.sax.saxutils import quoteattr

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsec.grading.commands import GraderCommand
from dsec.grading.reports import parse_reward, read_junit, read_output

NODE = """TAP version 13
ok 1 - reads index.js
not ok 2 - bad
ok 3 - later # SKIP
ok 2 - /repo/exits.test.js
1..4
"""
CARGO = """
running 2 tests
test b ... ignored
test a ... ok

test result: ok. 1 passed; 0 failed; 1 ignored; 0 measured; 0 filtered out; finished in 0.00s
"""
GO = """=== RUN   TestA
--- PASS: TestA (0.00s)
    --- SKIP: TestA/slow (0.00s)
PASS
ok  \texample.org/a\t0.002s
FAIL\texample.org/b [build failed]
"""
UNITTEST = """test_a (t.T.test_a) ... ok
test_b (t.T) ... skipped 'no'
======
FAIL: test_c (t.T.test_c)
------
Ran 5 tests in 0.001s

FAILED (failures=1, skipped=1)
"""
CHILDREN = {"passed": "<system-out/>", "failed": "<error/>", "skipped": "<skipped/>"}


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_every_finite_number_is_read_as_it_was_printed(number):
    assert parse_reward(f" {number}\n".encode()) == number


@given(st.binary(max_size=8) | st.text("019.e+-_ \n", max_size=8).map(str.encode))
def test_anything_else_is_finite_or_nothing(content):
    assert (reward := parse_reward(content)) is None or math.isfinite(reward)


@pytest.mark.parametrize("text", ["", "nan", "inf", "1e999", "1_0", "0x1", "1 1", "0\n1", "\u0661"])
def test_what_python_or_a_loose_reader_would_take_is_refused(text):
    assert parse_reward(text.encode()) is None


@pytest.mark.parametrize(
    ("output", "passed", "tests"),
    [
        (
            NODE,
            2,
            {
                "reads index.js": "passed",
                "bad": "failed",
                "later": "skipped",
                "/repo/exits.test.js": "passed",
            },
        ),
        (CARGO, 1, {"a": "passed", "b": "skipped"}),
        (
            GO,
            1,
            {
                "example.org/a::TestA": "passed",
                "example.org/a::TestA/slow": "skipped",
                "example.org/b": "failed",
            },
        ),
        (UNITTEST, 3, {"t.T.test_a": "passed", "t.T.test_b": "skipped", "t.T.test_c": "failed"}),
    ],
)
def test_a_runner_is_known_by_its_output(output, passed, tests):
    for text in (output, output.replace("\n", "\r\n").replace("ok", "\x1b[32mok\x1b[0m")):
        report = read_output(text)
        assert (report.tests, report.counts["passed"], report.finished) == (tests, passed, True)


@pytest.mark.parametrize(
    "output",
    [CARGO + "\nrunning 3 tests\n", GO + "ok  \texample.org/c\t0.001s\n", NODE.replace("1..4", "")],
)
def test_a_run_that_was_ended_from_within_has_not_finished(output):
    assert not read_output(output).finished


def test_other_output_is_no_report():
    assert read_output("ok 1\nPASS\nok  \texample.org/a\t0.1s\nRan 3 tests\n") is None


@given(st.lists(st.sampled_from((NODE + CARGO + GO + UNITTEST).split(" ")) | st.text(max_size=3)))
def test_no_output_raises(words):
    report = read_output(" ".join(words))
    assert report is None or set(report.tests.values()) <= CHILDREN.keys()


names = st.text(st.characters(min_codepoint=32, max_codepoint=0xD7FF), min_size=1, max_size=8)


@given(st.dictionaries(names, st.sampled_from(sorted(CHILDREN))), st.data())
def test_a_junit_file_is_read_whole_and_a_part_of_one_has_not_finished(tests, data):
    cases = (f"<testcase name={quoteattr(k)}>{CHILDREN[v]}</testcase>" for k, v in tests.items())
    content = f"<testsuites><testsuite>{''.join(cases)}</testsuite></testsuites>".encode()
    assert read_junit([content]).tests == tests
    assert not read_junit([content[: data.draw(st.integers(0, len(content) - 1))]]).finished


@pytest.mark.parametrize(
    "content",
    [
        b'<?xml version="1.0" encoding="nonesuch"?><a/>',
        b'<?xml version="1.0" encoding="shift_jis"?><a/>',
        b'<!DOCTYPE a [<!ENTITY e SYSTEM "file:///etc/passwd">]><a>&e;</a>',
        b'<!DOCTYPE a [<!ENTITY e0 "x">%b]><a>&e30;</a>'
        % b"".join(b'<!ENTITY e%d "&e%d;&e%d;">' % (n + 1, n, n) for n in range(30)),
    ],
    ids=["no encoding", "many bytes", "a file", "entities"],
)
def test_a_hostile_junit_file_is_no_evidence(content):
    assert not read_junit([content]).finished


@pytest.mark.parametrize(
    ("attributes", "id"),
    [
        ('classname="a.test_b.C.D" name="t[x.y]" file="a/test_b.py"', "a/test_b.py::C::D::t[x.y]"),
        ('classname="v1.2.test_b" name="t" file="v1.2/test_b.py"', "v1.2/test_b.py::t"),
        ('classname="a.test_b.C" name="t" file="a/base.py"', "a/test_b.py::C::t"),
        ('classname="" name="a.test_b" file="a/test_b.py"', "a/test_b.py"),
    ],
)
def test_pytests_ids_are_those_of_its_command_line(attributes, id):
    content = f'<testsuite name="pytest"><testcase {attributes}/></testsuite>'
    assert list(read_junit([content.encode()]).tests) == [id]


@pytest.mark.parametrize(
    ("command", "runs"),
    [
        ("cd /repo && A=b .venv/bin/pytest -q; python -mpytest", True),
        (("bash", "-c", "py.test"), True),
        ("pip install pytest; grep pytest tox.ini; pytest --version; ! pytest", False),
    ],
)
def test_runs_of_pytest_are_found_in_a_command(command, runs):
    assert GraderCommand(command, "/").runs_pytest == runs


@given(st.lists(st.sampled_from([*"';&|( \n=", "pytest", "cd ", "-m", "make", "./test.sh"])))
def test_any_command_gets_absolute_paths(parts):
    command = GraderCommand("".join(parts), "/repo")
    paths = [*command.paths(), *command.scripts(), *command.directories]
    assert all(path.startswith("/") for path in paths)
