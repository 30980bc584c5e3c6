"""All that the gateway reads of E2B's clients, and of a sandbox's account files."""

import struct
from contextlib import suppress
from ipaddress import IPv4Network
from unittest.mock import Mock
from urllib.parse import quote, urlencode

import pytest
from aiohttp import StreamReader
from hypothesis import given
from hypothesis import strategies as st

from dsec.images.build.dockerfile import Dockerfile as Parsed
from dsec_events.model.network import forbidden_by
from dsec_gateways.e2b import connect
from dsec_gateways.e2b.accounts import Accounts
from dsec_gateways.e2b.errors import Failure
from dsec_gateways.e2b.listing import metadata_filter
from dsec_gateways.e2b.network import Network, policy_of
from dsec_gateways.e2b.processes import Selector
from dsec_gateways.e2b.recipes import BUILD_ARGS, Dockerfile, Recipe, Step
from dsec_gateways.e2b.templates import Settings
from dsec_gateways.e2b.transfers import filename_in

TEXT = st.text("ab \"'\\$`{}#<=;%&+\n\r\tü/")
BLOCKS = st.builds(
    lambda start, bits: IPv4Network((f"203.0.113.{start}", bits), strict=False),
    st.integers(0, 255),
    st.integers(24, 32),
)


@given(st.lists(st.integers(0, 1 << 32), max_size=4), st.binary(max_size=8))
async def test_a_stream_gives_its_whole_messages_and_refuses_the_rest(pids, rest):
    content, found = StreamReader(Mock(), 1 << 16), []
    for message in (b'{"pid": %d}' % pid for pid in pids):
        content.feed_data(struct.pack(">BI", 0, len(message)) + message)
    content.feed_data(rest)
    content.feed_eof()
    with suppress(Failure):
        async for message in connect.messages(content, Selector):
            found.append(message.pid)
    assert [pid for pid in found if pid is not None] == pids


@given(st.dictionaries(TEXT, TEXT, max_size=4))
def test_a_metadata_filter_survives_the_sdks_encoding(metadata):
    assert metadata_filter(urlencode({quote(k): quote(v) for k, v in metadata.items()})) == metadata


@given(st.text("ab \"'\\;=/ü", min_size=1))
def test_a_filename_survives_a_forms_encoding(path):
    encoded = path.replace("\\", "\\\\").replace('"', "%22")
    assert filename_in(f'form-data; name="file"; filename="{encoded}"') == path


@given(st.lists(BLOCKS, max_size=3), st.lists(BLOCKS, max_size=3), st.integers(0, 255))
def test_an_allowed_address_wins_over_a_denied_one(allowed, denied, last):
    policy = policy_of(Network(tuple(map(str, allowed)), tuple(map(str, denied))))
    address = IPv4Network(f"203.0.113.{last}").network_address
    is_denied = any(address in it for it in denied) and not any(address in it for it in allowed)
    assert any(rule.covers(address) for rule in forbidden_by(policy)) == is_denied


@given(st.text("a01:/\n٣").map(str.encode) | st.binary())
def test_any_account_files_give_root_and_absolute_paths(content):
    assert Accounts(content, content).find("root").resolve("~/a").startswith("/")


@given(TEXT, TEXT)
def test_a_steps_text_stays_text_in_the_dockerfile(command, path):
    steps = (Step("RUN", (command,)), Step("WORKDIR", (f"/{path}",)))
    text = Dockerfile(Recipe(steps=steps), "base", Settings(), is_prepared=True).text
    parsed = Parsed("Dockerfile", text.encode(), BUILD_ARGS, "amd64", None)
    [stage] = parsed.stages
    run, workdir, _ = (step for step in stage.steps if step.name not in ("USER", "ARG"))
    assert (run.args[-1], parsed.expand(workdir.args[0], BUILD_ARGS)) == (command, f"/{path}")


@pytest.mark.parametrize(
    "step",
    [
        Step("USER", ("a\nRUN b",)),
        Step("ENV", ("a b", "c")),
        Step("ENV", ("a",)),
        Step("COPY", ("a", "b")),
        Step("COPY", ("a", "b", "", "7 --from=c"), "ab"),
        Step("VOLUME", ("/a",)),
    ],
)
def test_a_malformed_step_is_refused(step):
    with pytest.raises(Failure, match="valid"):
        Dockerfile(Recipe(steps=(step,)), "base", Settings(), is_prepared=True)
