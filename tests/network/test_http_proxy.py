"""A site whose way out is an HTTP proxy, which knows names that the node does not."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dsec
from dsec_nodes.network import config
from dsec_nodes.network.http_proxy import HttpProxy
from tests.network.test_sandboxes import blocked, fetch, talk
from tests.network.world import MIRROR, OTHER, RESOLVER
from tests.waiting import until

PROXY = f"http://site:p%40ss@{RESOLVER}:3128"


def test_a_sandbox_goes_through_it_by_name_and_within_its_policy(
    world, client, create, network_config
):
    network_config.write_text(f'[network]\nproxy = "{PROXY}"\nallow = ["{MIRROR}"]\n')
    names = ["far.test", "pypi.test:80", "banned.test", "mirror.test", "node.test", "a.localhost"]
    box, before = create([*names, OTHER]), len(world.heard())
    for host in ("far.test", "pypi.test", OTHER, "mirror.test"):
        assert fetch(box, host) == host
    talk(box, "far.test")  # whose server speaks first
    assert fetch(box, "far.test", "--header 'Host: npm.test'") == "reset"
    assert {fetch(box, name) for name in ("npm.test", "node.test", "a.localhost")} == {
        "no such name"
    }
    assert fetch(box, "pypi.test:7") == fetch(box, "banned.test") == "refused"
    asked = {line.split()[1] for line in world.heard()[before:] if line.startswith("connect ")}
    assert asked == {"far.test:80", "far.test:7", "pypi.test:80", f"{OTHER}:80", "banned.test:80"}
    until(lambda: "banned.test:80 (the HTTP proxy answered 403)" in blocked(client, box))


@pytest.mark.parametrize("url", [f"http://{RESOLVER}:3128", f"http://{RESOLVER}:1"])
def test_a_proxy_that_is_down_or_wants_a_password_voids_the_command(create, network_config, url):
    network_config.write_text(f'[network]\nproxy = "{url}"\n')
    with pytest.raises(dsec.Unavailable) as raised:
        fetch(create(["far.test"]), "far.test")
    assert raised.value.reason == "void"


@pytest.mark.parametrize(
    "url",
    ['"socks5://u:secret@a:1"', '"http://u:1#secret@a"', '"http://u:secret@a:x"', '"a:1"', "1"],
)
def test_a_bad_url_names_its_line_and_not_its_password(url):
    with pytest.raises(ValueError, match=r"a URL such as.*line 2") as raised:
        config.parse(f"[network]\nproxy = {url}".encode())
    assert "secret" not in str(raised.value)


@given(st.text("a:%0A\r\n@é"), st.text("a1.:[]/", max_size=8))
def test_no_url_adds_a_header_of_its_own(login, rest):
    with suppress(ValueError):
        assert HttpProxy.parse(f"http://{login}@{rest}").headers.count("\n") <= 1
