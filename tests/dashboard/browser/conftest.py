"""A real browser that can reach nothing but loopback."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-first-run",
    "--no-proxy-server",
]
HURRY = """{
    const wait = setTimeout;
    setTimeout = (then, ms) => wait(then, ms === 2000 ? 500 : ms);
}"""
"""Pages refresh sooner, so that tests wait less."""


# For one package: while Playwright runs, its event loop keeps asynchronous tests from starting.
@pytest.fixture(scope="package")
def browser():
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@contextmanager
def watched_page(browser):
    """A test fails if its page logs anything, opens a dialog, or asks a second origin."""
    noise, origins = [], set()
    with browser.new_context(viewport={"width": 1280, "height": 720}) as context:
        context.add_init_script(HURRY)
        opened = context.new_page()
        opened.on("console", lambda message: noise.append(message.text))
        opened.on("pageerror", lambda error: noise.append(error.stack))
        opened.on("dialog", lambda dialog: (noise.append(dialog.message), dialog.dismiss()))
        context.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield opened
    assert noise == []
    assert len(origins) == 1


@pytest.fixture
def page(browser):
    with watched_page(browser) as opened:
        yield opened


def enter(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def step(page, number):
    """The row of a step."""
    return page.locator(".row", has=page.get_by_label(f"Step {number}", exact=True))


def open_step(page, number):
    step(page, number).locator("summary").click()
    return step(page, number)
