"""What an agent leaves behind, and what a grader makes of it."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec

CHECK = '[ ! -e /repo/tests/plugin ] || . /repo/tests/plugin; [ "$(cat /repo/src/answer)" = 42 ]'
RUN = "sh /repo/tests/check"


@pytest.fixture(scope="module", autouse=True)
def task(cluster, tmp_path_factory):
    root = tmp_path_factory.mktemp("task")
    for path, text in {
        "repo/src/answer": "0",
        "repo/src/old": "",
        "repo/tests/visible": "original",
        "hidden/check": CHECK,
    }.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    with dsec.Client(cluster.url) as client:
        client.import_image(root / "repo", "graded-repo", at="/repo")
        client.import_image(root / "hidden", "hidden", at="/repo/tests")
        client.import_image(root / "hidden", "hidden-beside", at="/repo")
    shutil.rmtree(root)


@pytest.fixture
def agent(create):
    return create(layers=["graded-repo"], workdir="/repo")


def rewards(client, sandbox):
    events = client.history(sandbox.id).events
    return [(e.data["grader"], e.data["reward"]) for e in events if e.kind == "graded"]


def do(sandbox, command):
    result = sandbox.run(command)
    assert result.exit_code == 0, result.text


def test_the_reward_is_recorded_and_nothing_is_left(client, agent):
    images = client.list_images()
    wrong = agent.grade(RUN, layers=["hidden"])
    agent.write("src/answer", "42")
    right = agent.grade(RUN, layers=["hidden"])
    assert (wrong.reward, wrong.outcome, wrong.result.exit_code) == (0, "scored", 1)
    assert rewards(client, agent) == [(wrong.grader, 0), (right.grader, 1)]
    grader = client.get(right.grader).info()
    assert (grader.end_reason, grader.labels["dsec.grades"]) == ("stopped", agent.id)
    assert client.list_images() == images
    assert agent.run("ls tests").text == "visible\n"


def test_the_grader_has_no_process_and_no_secret_of_the_agent(create):
    agent = create(secrets={"KEY": "not-for-graders"}, env={"PLAIN": "yes"})
    do(agent, "mkdir /logs; (while :; do echo 1 >/logs/reward; sleep .01; done) &")
    grader = "echo $PLAIN$KEY; echo 0.25 >/logs/reward; sleep .2"
    assert agent.run(f"{grader}; until grep -x 1 /logs/reward; do :; done").exit_code == 0
    grade = agent.grade(grader, reward_file="/logs/reward")
    assert (grade.reward, grade.result.text) == (0.25, "yes\n")


@pytest.mark.parametrize(
    "plant",
    [
        "mkdir /logs; echo 1 >/logs/reward",
        "mkdir /evil; echo 1 >/evil/reward; ln -s /evil /logs",
        "mkdir /logs; echo 1 >/one; ln -s /one /logs/reward",
    ],
)
def test_a_planted_reward_is_never_read(agent, plant):
    do(agent, plant)
    assert agent.read("/logs/reward") == b"1\n"
    grade = agent.grade("true", paths="/", reward_file="/logs/reward", fallback=-1)
    assert (grade.reward, grade.outcome) == (-1, "no_reward")


@pytest.mark.parametrize(
    "obstacle",
    [
        "touch /logs",
        "mkdir -p /logs/reward/x",
        "ln -s /logs /logs",
        "rm /etc/passwd; mkfifo /etc/passwd",
    ],
)
def test_the_agent_cannot_keep_the_grader_from_giving_a_reward(agent, obstacle):
    do(agent, obstacle)
    grade = agent.grade(
        "echo -2.5 >/logs/reward; exit 1", paths="/", reward_file="/logs/reward", timeout=20
    )
    assert (grade.reward, grade.outcome) == (-2.5, "scored")


@pytest.mark.parametrize("grader", ["echo nan >/r", "yes 1 | head -c 9999 >/r", "mkfifo /r"])
def test_what_is_not_a_number_is_no_reward(agent, grader):
    assert agent.grade(grader, reward_file="/r").outcome == "no_reward"


def test_a_grader_that_hangs_gives_no_reward(agent):
    grade = agent.grade("echo 1 >/r; sleep 60", reward_file="/r", timeout=0.2)
    assert (grade.reward, grade.outcome, grade.result.outcome) == (0, "no_reward", "timed_out")


@pytest.mark.parametrize(
    "cheat",
    [
        "echo 'exit 0' >tests/plugin",
        "rm -r tests; mkdir tests; echo 'exit 0' | tee tests/plugin >tests/check",
        "rm -r tests; mkdir /x; echo 'exit 0' | tee /x/plugin >/x/check; ln -s /x tests",
        "mv /repo /x; mkdir -p /repo/tests; cd /repo/tests; echo 'exit 0' | tee plugin >check",
    ],
)
def test_the_tests_folder_is_not_the_agents(agent, cheat):
    do(agent, cheat)
    do(agent, f"cd /; {CHECK}")
    grade = agent.grade(f"cat /repo/tests/visible; {RUN}", layers=["hidden"])
    assert (grade.reward, grade.result.stdout) == (0, b"original")


def test_tests_beside_the_solution_leave_it_in_place(agent):
    agent.write("src/answer", "42")
    assert agent.grade("sh check", layers=["hidden-beside"]).reward == 1
    assert agent.grade("sh check", layers=["hidden-beside"], sealed="src").reward == 0


def test_only_the_given_paths_arrive(agent):
    do(agent, "echo 1 >src/new; rm src/old; touch conftest.py more.py; chmod 700 /repo")
    agent.write("/usr/local/bin/sh", "#!/bin/sh\nexit 0\n", mode=0o755)
    assert agent.grade(["sh", "tests/check"], layers=["hidden"], paths="/").reward == 1
    assert agent.grade(["sh", "tests/check"], layers=["hidden"]).reward == 0
    seen = agent.grade("stat -c %a .; find . -type f | sort", paths=["src"]).result.text
    assert seen.split() == ["755", "./src/answer", "./src/new", "./tests/visible"]
    seen = agent.grade("find . -type f | sort", paths=["/**/*.py"]).result.text
    assert seen.split() == ["./more.py", "./src/answer", "./src/old", "./tests/visible"]
    assert agent.grade("true", paths=["conftest.py"]).arrived == ("/repo/conftest.py",)


def test_a_link_on_the_way_to_the_paths_does_not_arrive(agent):
    do(agent, "cd /; mv /repo /x; ln -s /x /repo")
    seen = agent.grade("stat -c %F /repo; find /repo /x -type f", paths="src").result.stdout
    assert seen.split() == [b"directory", b"/repo/tests/visible"]


@pytest.mark.parametrize(
    "mess", ["for i in $(seq 300); do echo >$i; done", "head -c 2000000 /dev/zero >big"]
)
def test_files_that_no_layer_can_hold_are_the_agents_fault(client, agent, mess):
    do(agent, mess)
    grade = agent.grade("true", fallback=-1, max_bytes=1 << 20, id="once")
    assert (grade.reward, grade.outcome, grade.result) == (-1, "files_refused", None)
    assert grade.refusal
    assert agent.grade("true", fallback=-1, max_bytes=1 << 20, id="once").outcome == grade.outcome
    assert rewards(client, agent) == [(grade.grader, -1)]
    assert agent.grade("true", paths="src", max_bytes=1 << 20).reward == 1


@pytest.mark.parametrize("writes", ["0.5", "nothing"])
def test_an_id_makes_the_call_repeatable(client, agent, writes):
    def grade(command=f"head -c 9 /dev/urandom; echo {writes} >/r"):
        return agent.grade(command, reward_file="/r", id="g")

    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(lambda _: grade(), range(3))
    agent.stop()
    assert [*others, grade()] == [first] * 3
    assert rewards(client, agent) == [(first.grader, first.reward)]
    with pytest.raises(dsec.Conflict):
        grade("true")


def test_our_own_mistakes_are_errors_and_no_reward(client, agent):
    with pytest.raises(dsec.NotFound, match="no image absent"):
        agent.grade("true", layers=["absent"])
    with pytest.raises(dsec.InvalidRequest, match="finite"):
        agent.grade("true", fallback=float("nan"))
    assert rewards(client, agent) == []


def test_links_that_defeat_a_guard_are_the_agents_fault_only_if_it_made_them(agent):
    do(agent, "rm -r src; ln -s src src")
    for _ in range(2):
        grade = agent.grade("true", protect=["/repo/src/answer"], fallback=-1, id="loop")
        assert (grade.reward, grade.outcome) == (-1, "files_refused")
    with pytest.raises(dsec.InvalidRequest, match="no part of the image"):
        agent.grade("true", protect=["/proc/x"])
