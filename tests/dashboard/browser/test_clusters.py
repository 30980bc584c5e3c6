"""The dashboard with a project's credential, and with several nodes."""

import shlex
import shutil

import pytest
from playwright.sync_api import expect

import dsec
from tests.dashboard.browser.conftest import FLAGS, open_step, watched_page
from tests.dashboard.conftest import dashboard
from tests.hosts import Deployment


def test_a_project_debugs_its_own_rollouts_and_sees_no_others(page, cluster, client):
    with client.create("busybox", job="not-theirs", savepoints=True) as foreign:
        foreign.run("echo private | tee /tmp/file")
    serial = client.history(foreign.id).serial
    url = client.create_project("dashboard-team")
    try:
        with dsec.Client(url) as team, dashboard(cluster, DSEC_URL=url) as link:
            sandbox = team.create("busybox", job="theirs", savepoints=True)
            sandbox.run("seq 20000; echo new >/tmp/file")
            next(sandbox.start("echo so far; sleep 600").stream())
            page.goto(link)
            expect(page.get_by_text("Not shown to this project")).to_be_visible()
            expect(page.locator("tbody a")).to_have_text(["theirs"])
            page.goto(f"{link}#/sandbox?id={sandbox.id}&step=1")
            expect(page.get_by_label("stdout")).to_contain_text("20000")
            expect(page.locator("ins")).to_have_text("+new")
            expect(open_step(page, 2).get_by_label("stdout")).to_have_text("so far")

            view = {"id": foreign.id, "other": sandbox.id, "serial": serial, "step": 1}
            for panel in ("sandbox", "steps", "step", "part", "comparison", "forks", "diff"):
                reply = page.request.get(f"{link}api/{panel}", params=view).json()
                nothing = ({"rows": [], "count": 0}, {"files": [], "next": None})
                assert reply.get("data") in nothing or reply["error"]["code"] == "not_found"
            page.close()
    finally:
        client.remove_project("dashboard-team")


@pytest.mark.slow
def test_a_rollout_and_its_fork_are_followed_across_nodes(browser, tmp_path):
    with Deployment(servers=1, runs=["control"]) as deployment:
        client, control = deployment.client, deployment.control[0]
        first = deployment.add_node("w1")
        parent = client.create("busybox", savepoints=True)
        parent.run("echo first >/tmp/file")
        deployment.add_node("w2")
        control.dsec("node", "drain", "w1")
        (fork,) = parent.fork(1, at=1)
        fork.run("echo second >/tmp/file")
        next(fork.start("echo so far; sleep 600").stream())

        # The dashboard listens on its host's loopback, so the browser has to be there too.
        program = tmp_path / "chromium"
        command = shlex.join([*control.namespace.enter, shutil.which("chromium")])
        program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        program.chmod(0o755)
        with (
            dashboard(control) as link,
            browser.browser_type.launch(executable_path=program, args=FLAGS) as there,
            watched_page(there) as page,
        ):
            page.goto(f"{link}#/nodes")
            expect(page.locator("tbody .badge")).to_have_text(["draining", "up"])
            page.locator("tr", has_text="w2").get_by_role("link", name="1", exact=True).click()
            expect(page.locator("tr:not(.under) a.id")).to_have_text([fork.id])
            page.get_by_role("link", name=fork.id).click()
            expect(open_step(page, 1).locator("del, ins")).to_have_text(["-first", "+second"])
            expect(open_step(page, 2).get_by_label("stdout")).to_have_text("so far")

            first.down()
            page.locator(".tree").get_by_role("link", name=parent.id).click()
            expect(page.locator(".facts")).to_contain_text("Nodew1")
            expect(open_step(page, 1).locator("ins")).to_have_text("+first")
