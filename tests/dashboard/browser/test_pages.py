"""What all pages share, and the page for SQL."""

import re

import pytest
from playwright.sync_api import expect

from tests.cluster import Cluster
from tests.dashboard.browser.conftest import enter, open_step
from tests.dashboard.conftest import dashboard

HOSTILE = """<img src=x onerror=alert(1)></td><script>alert(2)</script>"'&?#%/"""


def query(page, text):
    page.get_by_label("Query").fill(text)
    page.keyboard.press("Control+Enter")


@pytest.mark.slow
def test_the_keyboard_leads_from_the_overview_to_a_commands_output(page, link, client):
    with client.create("busybox", job="dashboard-walk") as sandbox:
        sandbox.run("echo $((6 * 7)); exit 3")
        page.goto(link)
        expect(page.get_by_role("status")).to_have_text("Live")
        expect(page.locator(".chart")).to_have_count(3)
        page.locator(".chart").first.press("ArrowLeft")
        expect(page.locator(".chart .cursor")).to_have_count(1)

        page.get_by_role("link", name="Nodes", exact=True).press("Enter")
        expect(page.locator("tbody")).to_contain_text(client.status().nodes[0].name)
        page.get_by_role("link", name="Jobs", exact=True).press("Enter")
        page.get_by_role("link", name="dashboard-walk").press("Enter")
        expect(page.locator(".tile", has_text="Running").locator("strong")).to_have_text("1")
        page.get_by_role("link", name=sandbox.id).focus()
        with client.create("busybox", job="dashboard-walk") as newer:
            expect(page.locator("tbody a")).to_have_text([newer.id, sandbox.id])
        page.keyboard.press("Enter")
        expect(page.locator(".spent")).to_contain_text("%")
        page.locator("summary", has_text="exit 3").press("Enter")
        expect(page.locator("pre")).to_have_text("42")

    # The page follows by itself, and leaves the reader's place alone.
    expect(page.locator(".heading .badge")).to_have_text("stopped")
    expect(page.locator("pre")).to_be_visible()
    expect(page.locator("summary")).to_be_focused()


def test_a_query_gives_exact_cells_or_says_what_is_wrong(page, link):
    page.goto(f"{link}#/sql")
    query(page, "select 9007199254740993 as big, null as nothing, [1, 2] as list")
    expect(page.locator("td")).to_have_text(["9007199254740993", "NULL", "[1,2]"])
    query(page, "select 'nan'::double, ['-inf'::float], 12345678901234567890.10::decimal(22, 2);")
    expect(page.locator("td")).to_have_text(["nan", "[-inf]", "12345678901234567890.10"])
    query(page, "select 0.1::float, (1, 'a'), null")
    expect(page.locator("td")).to_have_text(["0.1", '[1,"a"]', "NULL"])
    query(page, "select nonsense from sandboxes")
    expect(page.get_by_role("alert")).to_contain_text('"nonsense" not found')
    query(page, "from range(1500)")
    expect(page.get_by_text("the first 1,000 of 1,500 rows")).to_be_visible()

    query(page, "select count(*) from range(1_000_000_000_000_000)")
    page.get_by_role("button", name="Cancel").click()
    query(page, "select id from sandboxes where false")
    expect(page.get_by_text("No rows")).to_be_visible(timeout=20_000)  # before the other's limit


@pytest.mark.slow
def test_a_query_is_kept_in_the_address_and_its_ids_are_links(page, link, client):
    with client.create("busybox") as sandbox:
        sandbox.run("echo linked")
    text = f"""select sandbox_id, step, sandbox_id as renamed, id, '50% &+#' as odd
        from commands where sandbox_id = '{sandbox.id}'"""
    page.goto(f"{link}#/sql")
    query(page, text)
    expect(page.locator("td a")).to_have_text([sandbox.id, "1", sandbox.id])
    page.reload()
    expect(page.get_by_label("Query")).to_have_value(text)
    page.get_by_role("link", name="1", exact=True).click()
    expect(page.get_by_label("stdout")).to_have_text("linked")
    page.go_back()
    expect(page.locator("td").last).to_have_text("50% &+#")

    page.get_by_label("Query").fill("select unfinished")
    expect(page).to_have_url(re.compile("unfinished"))


@pytest.mark.slow
def test_quick_clicks_between_tabs_leave_the_page_following(page, link, client):
    page.goto(link)
    page.evaluate(
        """async () => {
            for (let turn = 0; turn < 20; turn++) {
                document.querySelectorAll("header nav a")[(turn * 3) % 5].click();
                if (turn % 3) await new Promise((resolve) => setTimeout(resolve, turn % 20));
            }
        }"""
    )
    page.get_by_role("link", name="Sandboxes", exact=True).click()
    expect(page.get_by_role("heading", name="found")).to_be_visible()
    with client.create("busybox") as sandbox:
        expect(page.get_by_role("link", name=sandbox.id)).to_be_visible()
    page.wait_for_event("request", lambda request: request.url.endswith("/status"))


@pytest.mark.slow
def test_each_example_runs(page, link):
    page.goto(f"{link}#/sql")
    examples = page.locator(".actions button:not(.primary)")
    expect(examples).to_have_count(4)
    for example in examples.all():
        with page.expect_response("**/api/sql") as answer:
            example.click()
        assert "data" in answer.value.json()
        expect(page.get_by_role("button", name="Run", exact=True)).to_be_visible()


def test_users_text_stays_text_and_fits_a_narrow_window(page, link, client):
    def shows(selector, text=HOSTILE):
        expect(page.locator(selector).first).to_contain_text(text)
        assert page.locator("main img, main script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    labels = {HOSTILE: HOSTILE, "task": HOSTILE}
    with client.create("busybox", job=HOSTILE, labels=labels, savepoints=True) as sandbox:
        script = 'echo "$1" >"/tmp/<img src=x>"; echo "$1$2"'
        sandbox.run(["sh", "-c", script, "-", HOSTILE, f"\x1b[31m{HOSTILE}\x1b[2J\x07\u202e"])
        sandbox.note({"role": HOSTILE, "content": HOSTILE})
        sandbox.record_reward(0, metadata={"why": "<script>alert(3)</script>"})
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(f"{link}#/jobs")
        page.get_by_role("link", name=HOSTILE).click()
        shows("h1")
        shows("td .chip")
        page.get_by_role("link", name="Rewards by task").click()
        shows("td.long")
        page.get_by_role("link", name=sandbox.id).click()
        shows(".facts")
        shows(".grade pre", "<script>alert(3)</script>")
        shows(".block")
        open_step(page, 1)
        shows(".command", "<script>alert(2)</script>")
        shows(".terminal", HOSTILE * 2 + r"\u0007\u202e")
        shows(".diff")
        shows(".label .id", "<img src=x>")

    page.goto(f"{link}#/sql")
    name = HOSTILE.replace('"', '""')
    query(page, f"""select job as "{name}" from sandboxes where id = '{sandbox.id}'""")
    shows("th")
    shows("td")
    query(page, f'select "{name}"')
    shows(".problem", "<img src=x")


@pytest.mark.slow
def test_a_wrong_address_says_so(page, link):
    page.goto(f"{link}#/sandbox?id=never-was")
    expect(page.get_by_role("alert")).to_have_text("no sandbox has had the id never-was")
    for address, message in {
        "sandboxes?job=mistyped": "no sandbox has had the job mistyped. The page Jobs lists them.",
        "sandbox?id=a b": "no sandbox has had the id a b",
        "tasks?job=other": "no sandbox has had the job other.",
        "sandboxes?reward=high": "cannot filter by the reward 'high'",
        "compare": "this address names no sandbox",
    }.items():
        page.goto(f"{link}#/{address}")
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(page.locator(".tile")).to_have_count(0)
    page.goto(f"{link}#/sandboxes")
    enter(page, "Go to an id", "task=x")
    expect(page.get_by_text("No sandbox matches")).to_be_visible()
    expect(page.get_by_label("Label", exact=True)).to_have_value("task=x")
    page.goto(f"{link}#/constructor")
    expect(page.get_by_text("No such page")).to_be_visible()


@pytest.mark.slow
def test_the_page_outlasts_the_cluster_and_its_password(page):
    with Cluster() as cluster, dashboard(cluster) as link:
        page.goto(link)
        expect(page.get_by_text("No sandboxes in this window")).to_be_visible()
        cluster.down()
        expect(page.get_by_role("status")).to_have_text("Reconnecting")
        expect(page.locator(".outage")).to_contain_text(
            re.compile("no cluster runs|no answer|is down")
        )
        cluster.up()
        cluster.dsec("url", "--rotate")
        cluster.dsec("create", "busybox", "--job", "afterwards")
        expect(page.get_by_role("link", name="afterwards")).to_be_visible()
        expect(page.get_by_role("alert")).to_have_count(0)
        page.close()
