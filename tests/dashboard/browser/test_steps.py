"""A sandbox's timeline: whole outputs, pages, messages and diffs."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.browser.conftest import enter, open_step, step


def numbers(last):
    return "".join(f"{number}\n" for number in range(1, last + 1))


def text_of(locator):
    expect(locator).to_be_visible()
    return locator.text_content()


@pytest.mark.slow
def test_an_opened_step_has_all_of_its_command_and_output(page, link, client):
    command = "\n".join(f"true line {number} {'x' * 30}" for number in range(17))
    with client.create("busybox") as sandbox:
        sandbox.run("seq 17000; seq 1400 >&2")  # about 90,000 and 6,000 characters
        sandbox.run(command)
        sandbox.write("/tmp/written", "what was written\n")
        sandbox.run("seq 60000")
        sandbox.run("seq 1000", max_output=100)
    page.goto(f"{link}#/sandbox?id={sandbox.id}")
    page.get_by_role("button", name="Open all").click()
    assert text_of(step(page, 1).get_by_label("stdout")) == numbers(17000)
    assert text_of(step(page, 1).get_by_label("stderr")) == numbers(1400)
    assert text_of(step(page, 2).get_by_label("command")) == command
    assert text_of(step(page, 3).get_by_label("content")) == "what was written\n"
    expect(step(page, 5)).to_contain_text(f"[{len(numbers(1000)) - 100:,} bytes are missing here")
    expect(page.locator(".advice")).to_contain_text("savepoints=True")

    first = text_of(step(page, 4).get_by_label("stdout"))
    step(page, 4).get_by_role("button", name="Next").click()
    expect(step(page, 4)).to_contain_text("part 2 of 2")
    assert first + text_of(step(page, 4).get_by_label("stdout")) == numbers(60000)


def test_colours_are_drawn(page, link, client):
    output = (
        "\x1b[1;31mred\x1b[22m thin\x1b[0m plain "
        "\x1b[38;5;208mcube\x1b[38;2;255;255;255mwhite\x1b[m"
        "\x1b]8;;http://example.invalid\x07 link\x1b]8;;\x07\x1b[K\r\n"
    )
    with client.create("busybox") as sandbox:
        sandbox.run("cat", stdin=output)
    page.goto(f"{link}#/sandbox?id={sandbox.id}&step=1")
    shown = page.get_by_label("stdout")
    assert text_of(shown) == "red thin plain cubewhite link\n"
    looks = shown.locator("span span").evaluate_all(
        """(spans) => spans.map((span) => {
            const { color, fontWeight } = getComputedStyle(span);
            const [lightness, , hue] = color.match(/[-.e\\d]+/g).map(Number);
            return [span.textContent, fontWeight, lightness, Math.round(hue)];
        })"""
    )
    red, thin, cube, white = looks
    assert (red[:2], thin[:2]) == (["red", "700"], [" thin", "400"])
    assert red[3] == thin[3] == pytest.approx(20, abs=5)  # hues in OKLCH
    assert cube[3] == pytest.approx(55, abs=5)  # orange
    assert white[2] == pytest.approx(0.6)  # darkened, as the page is white too


@pytest.mark.slow
def test_every_step_of_a_long_rollout_is_on_a_page_and_has_a_link(page, link, client):
    with client.create("busybox") as sandbox:
        for turn in range(62):
            sandbox.note({"role": "assistant", "content": f"Turn {turn}."})
            sandbox.run(f"head -c 50000 /dev/zero | tr '\\0' x; echo ' end of {turn}'")
    sandbox.note({"role": "assistant", "content": "Too late."})
    page.goto(f"{link}#/sandbox?id={sandbox.id}")
    expect(page.locator("a.step")).to_have_text([str(number) for number in range(1, 101)])
    expect(step(page, 3).locator("summary")).to_have_text("assistantTurn 1.")
    expect(page.locator(".spent")).to_contain_text("running commands")
    expect(page.locator(".event b").last).to_have_text("started")

    page.get_by_role("link", name="Next").click()
    expect(page.locator("a.step")).to_have_text([str(number) for number in range(101, 125)])
    expect(page.locator(".event b")).to_have_text(["stop requested", "stopped"])
    expect(page.locator(".block").last).to_have_text("Too late.")
    expect(open_step(page, 123).locator("pre")).to_contain_text('"content": "Turn 61."')

    enter(page, "Go to a step", "80")
    page.reload()
    expect(step(page, 80).get_by_label("stdout")).to_contain_text("end of 39")
    expect(step(page, 80).locator("summary")).to_be_in_viewport()


@pytest.mark.slow
def test_a_running_command_shows_its_output_so_far_unless_it_may_hold_a_secret(page, link, client):
    secret = "sk-0a1B2c3D4e5F6g7H8i9J0k1L"
    with (
        client.create("busybox") as sandbox,
        client.create("busybox") as other,
    ):
        process = sandbox.start("seq 400000; echo waiting >&2; read line; echo $line")
        lossless = sandbox.start("echo mine; sleep 600", lossless=True)
        next(other.start("echo $MY_API_KEY; sleep 600", env={"MY_API_KEY": secret}).stream())
        page.goto(f"{link}#/sandbox?id={sandbox.id}&step=1")
        expect(step(page, 1).locator(".badge")).to_have_text("running")
        expect(page.get_by_label("stderr")).to_have_text("waiting")
        assert text_of(page.get_by_label("stdout")).endswith("399999\n400000\n")
        expect(open_step(page, 2)).to_contain_text("lossless=True")
        assert next(lossless.stream()) == b"mine\n"
        process.write("done\n")
        expect(step(page, 1)).to_contain_text("part 1 of")

        page.goto(f"{link}#/sandbox?id={other.id}&step=1")
        expect(step(page, 1)).to_contain_text("The sandbox has secrets")
        assert secret not in page.content()


def test_each_step_has_its_diff(page, link, client):
    with client.create("busybox", savepoints=True, workdir="/tmp") as sandbox:
        sandbox.run("echo one >a; echo gone >b")
        sandbox.run("cat a")
        sandbox.run("echo two >a; rm b; head -c 9 /dev/zero >c; ln -s a b2; touch a.pyc")
        sandbox.run("for n in $(seq 100 159); do echo >many-$n; done")
        sandbox.diff(4)  # waits until it is saved
    page.goto(f"{link}#/sandbox?id={sandbox.id}&step=3")
    expect(page.locator("summary .chip")).to_have_text(["2 files", "5 files", "60 files"])
    expect(page.locator(".label .badge")).to_have_text(["modified", "deleted", "added", "added"])
    expect(page.locator("del")).to_have_text(["-one", "-gone"])
    expect(page.locator("ins")).to_have_text(["+two"])
    expect(page.locator(".label").last).to_contain_text("/tmp/c9 bytes, not shown as text")
    expect(page.locator(".label").nth(2)).to_contain_text("/tmp/b2a symbolic link")
    page.get_by_text("1 file in caches").click()
    expect(page.locator(".label").last).to_contain_text("/tmp/a.pyc")

    paths = open_step(page, 4).locator(".label .id")
    expect(paths).to_have_count(50)
    page.get_by_role("button", name="Next").click()
    expect(paths).to_have_text([f"/tmp/many-{number}" for number in range(150, 160)])

    everything = page.locator("details", has_text="All changes to files")
    everything.click()
    expect(everything.locator(".text").first).to_have_text(
        "added/tmp/a4 bytes, -rw-r--r--@@ -0,0 +1 @@ +two"
    )


@pytest.mark.slow
def test_a_step_whose_files_were_not_kept_says_why(page, link, client):
    with client.create("busybox", savepoints=True) as sandbox:
        sandbox.run("fallocate -l 600M /huge; cat /huge >/dev/null")
        sandbox.run("rm /huge")
        page.goto(f"{link}#/sandbox?id={sandbox.id}&step=1")
        expect(step(page, 1).locator(".badge")).to_have_text("files not kept")
        expect(page.get_by_role("alert")).to_contain_text("at most 512 MiB")
