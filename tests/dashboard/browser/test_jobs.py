"""A job's rollouts: their list, rewards, forks and comparisons."""

import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

import dsec
from tests.dashboard.browser.conftest import enter, step

JOB = "dashboard-job"
TESTS = """
    echo 'TAP version 13'; echo 1..2; echo 'ok 1 - exists'; [ "$(cat answer)" = 42 ] && is=ok
    echo "${is:-not ok} 2 - is right"; echo "it says $(cat answer)" >&2; [ "$is" ]"""


@pytest.fixture(scope="module")
def job(cluster):
    """A rollout, three forks of it and a fork of one of those; and 60 of another task."""
    with dsec.Client(cluster.url) as client:
        root = client.create("busybox", job=JOB, labels={"task": "sum"}, workdir="/tmp")
        root.run("echo 0 >answer")
        right, wrong, refused = root.fork(3)
        for fork, answer in ((right, 42), (wrong, 41)):
            fork.run("cat answer")
            fork.note({"role": "assistant", "content": f"It is {answer}."})
            fork.run(f"echo {answer} >answer")
            fork.run("cat answer")
            assert fork.grade(TESTS).reward == (answer == 42)
        refused.run("seq 100000 >answer")
        assert refused.grade(TESTS, max_bytes=1000).outcome == "files_refused"
        (late,) = wrong.fork(1)
        small = {"cpus": 0.01, "memory_mb": 16, "labels": {"task": "sort"}}
        low, high, *_ = client.create_many(60, "busybox", job=JOB, **small)
        low.record_reward(0.004)
        high.record_reward(0.996)
        client.job(JOB).stop()
    named = {"root": root, "right": right, "wrong": wrong, "refused": refused, "late": late}
    named |= {"low": low, "high": high}
    return SimpleNamespace(**{name: each.id for name, each in named.items()})


def listed(page):
    return page.locator("tr:not(.under) a.id")


@pytest.mark.slow
def test_rollouts_are_filtered_and_sorted_and_have_their_graders_under_them(page, link, job):
    page.goto(f"{link}#/sandboxes?job={JOB}")
    expect(page.locator(".tile", has_text="Requested")).to_have_text(
        re.compile(r"Requested65and \d graders")
    )
    expect(page.get_by_role("heading", name="65 found")).to_be_visible()
    assert page.locator(".scroll").evaluate("(box) => box.scrollWidth <= box.clientWidth")

    page.get_by_role("link", name="Reward", exact=True).click()
    expect(page.locator(".score")).to_have_text(["0", "0", "0.004", "0.996", "1"])
    page.get_by_role("link", name="Reward", exact=True).click()
    expect(listed(page).first).to_have_text(job.right)
    for reward, ids in {
        "0": [job.refused, job.wrong],
        ">0.5": [job.right, job.high],
        "fallback": [job.refused],
    }.items():
        enter(page, "Reward", reward)
        expect(listed(page)).to_have_text(ids)
    enter(page, "Label", "task=sum")
    enter(page, "Reward", "none")
    expect(listed(page)).to_have_text([job.late, job.root])

    enter(page, "Reward", "1")
    expect(listed(page)).to_have_text([job.right])
    page.locator(".under").get_by_role("link", name="grader").click()
    expect(page.locator(".facts")).to_contain_text(f"Grader of{job.right}")


@pytest.mark.slow
def test_back_returns_to_the_same_place_in_the_list(page, link, job):
    page.goto(f"{link}#/sandboxes?job={JOB}")
    page.get_by_role("link", name="Next").click()
    expect(listed(page)).to_have_count(15)
    listed(page).last.scroll_into_view_if_needed()
    assert (place := page.evaluate("scrollY")) > 0
    listed(page).last.click()
    expect(page.get_by_role("heading", name="Timeline")).to_be_visible()
    assert page.evaluate("scrollY") == 0
    page.go_back()
    expect(listed(page)).to_have_count(15)
    assert page.evaluate("scrollY") == place


def test_a_reward_of_zero_is_explained_and_linked_both_ways(page, link, job):
    page.goto(f"{link}#/sandbox?id={job.wrong}")
    expect(page.locator(".grade summary")).to_contain_text("1 of 2 tests failed")
    expect(page.get_by_label("Failed tests")).to_contain_text("is right")
    expect(page.locator(".grade").get_by_label("stderr")).to_have_text("it says 41")
    expect(page.locator(".grade .badge")).to_have_count(0)
    page.get_by_role("link", name="Grader", exact=True).click()
    expect(page.locator(".timeline").get_by_label("stderr")).to_have_text("it says 41")
    page.locator(".facts").get_by_role("link", name=job.wrong).click()
    expect(page.locator("h1")).to_contain_text(job.wrong)

    page.goto(f"{link}#/sandbox?id={job.refused}")
    expect(page.locator(".grade .badge")).to_have_text("fallback: files refused")


def test_rewards_by_task_lead_to_the_best_and_the_worst_side_by_side(page, link, job):
    page.goto(f"{link}#/tasks?job={JOB}")
    first, second = (page.locator("tbody tr").nth(number).locator("td") for number in (0, 1))
    expect(first).to_have_text(["sum", "0.333", "", "3 of 5", "1", "0", "Best and worst"])
    expect(second).to_have_text(["sort", "0.5", "of 60", "2 of 60", "0", "0", "Best and worst"])
    second.get_by_role("link", name="Best and worst").click()
    expect(page.locator(".side .id")).to_have_text([job.high, job.low])
    expect(page.get_by_text("They do not part")).to_be_visible()


def test_the_tree_of_forks_leads_to_where_two_rollouts_part(page, link, job):
    page.goto(f"{link}#/sandbox?id={job.late}")
    tree = [job.root, job.right, job.wrong, job.late, job.refused]
    expect(page.locator(".tree .id")).to_have_text(tree)
    expect(page.locator(".tree ul ul [aria-current]")).to_contain_text(job.late)

    # Its own history is empty. What it is compared by comes from its parent and grandparent.
    page.locator(".fork", has_text=job.right).get_by_role("link", name="Compare").click()
    expect(page.get_by_role("heading", name="After 2 actions in common")).to_be_visible()
    expect(page.locator(".block")).to_have_text(["It is 41.", "It is 42."])
    commands = ["echo 41 >answer", "echo 42 >answer", "cat answer", "cat answer"]
    expect(page.locator(".command")).to_have_text([f"$ {each}" for each in commands])
    expect(page.locator(".verdict")).to_have_text(["", "The same action, with another result"])
    page.get_by_label("Step 4").first.click()
    expect(page.locator("h1")).to_contain_text(job.wrong)
    expect(step(page, 4).get_by_label("stdout")).to_have_text("41")


@pytest.mark.slow
def test_the_grades_of_a_composition_and_of_a_step_are_explained_too(page, link, client):
    services = {"agent": {"image": "busybox", "workdir": "/tmp"}, "db": {"image": "busybox"}}
    with client.create_composition(services) as app:
        (agent := app["agent"]).run("echo 7 >answer")
        agent.grade(TESTS)
    page.goto(f"{link}#/sandbox?id={agent.id}")
    expect(page.locator(".grade").get_by_label("stderr")).to_have_text("it says 7")

    with client.create("busybox", savepoints=True, workdir="/tmp") as sandbox:
        sandbox.run("seq 100000 >answer")
        sandbox.run("echo 8 >answer")
        sandbox.grade(TESTS, at=1, max_bytes=1000)
        sandbox.grade(TESTS, at=0)
        sandbox.record_reward(0.5, step=1, metadata={"why": "too long"})
        sandbox.grade(TESTS, at=2)
    with sandbox.fork(1, at=1)[0] as fork:
        fork.grade(TESTS, at=fork.run("echo 42 >answer").step)
    page.goto(f"{link}#/sandbox?id={fork.id}")
    expect(page.locator(".tree .chip")).to_have_text(["best 0 at step 0", "best 1 at step 1"])
    page.get_by_role("link", name="Compare").click()
    expect(page.locator("summary .chip", has_text="grade")).to_have_text(["grade 1", "grade 0"])
    page.goto(f"{link}#/sandbox?id={sandbox.id}&step=0")
    names = ["grade after step 2", "grade at the start", "grade after step 1", "judge after step 1"]
    expect(page.locator(".grade .chip")).to_have_text(names)
    page.locator(".grade summary").first.click()
    expect(page.locator(".grade").get_by_label("stderr")).to_have_text("it says 8")
    expect(step(page, 1).locator(".badge")).to_have_text("fallback")
