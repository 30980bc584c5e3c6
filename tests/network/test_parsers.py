"""All that the network reads: users' rules, the operator's file, and a workload's bytes."""

import asyncio
import codecs
import ssl
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network

import dns.message
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsec_events.model.network import MAX_RULES, Rule, is_host_name, parse_rule, validate
from dsec_nodes.network import config, resolver
from dsec_nodes.network.host_sniffer import MAX_BLANKS, MAX_HEAD_BYTES, UNREADABLE, HostSniffer
from dsec_nodes.network.policy import Policy

HOSTS = st.from_regex(r"([a-z0-9-]{1,9}\.){0,3}[a-z]{2,6}x", fullmatch=True)
PORTS = st.none() | st.integers(1, 65535)
NETWORK_CONFIG = (
    '# ü\n[network]\nallow = ["10.0.0.1:80"]\n[network.services]\npypi = [\n"pypi.test",\n]\n'
)


def damaged(data):
    """`data`, with a few stretches replaced."""

    def apply(changes):
        result = bytearray(data)
        for at, length, other in changes:
            result[at : at + length] = other
        return bytes(result)

    change = st.tuples(st.integers(0, len(data)), st.integers(0, 3), st.binary(max_size=3))
    return st.lists(change, max_size=4).map(apply)


@given(HOSTS | st.ip_addresses(v=4), PORTS)
def test_a_rule_covers_what_it_names(host, port):
    rule = parse_rule(f"{host}:{port}".upper() if port else str(host))
    assert rule.covers(host, port or 1)
    assert rule.covers(host, (port or 1) % 65535 + 1) == (port is None)
    assert not rule.covers(f"a{host}")


@given(HOSTS)
def test_a_wildcard_covers_only_names_below_its_suffix(host):
    rule = parse_rule(f"*.{host}")
    others = (f"a.b.{host}", host, f"a{host}", f"a.{host}.evil")
    assert [rule.covers(other) for other in others] == [True, False, False, False]


@given(st.text() | st.text("a1*.:/@ \n"))
def test_any_text_is_a_valid_rule_or_a_named_fault(text):
    try:
        target = parse_rule(text).target
    except ValueError as error:
        assert repr(text[:300]) in str(error)  # noqa: PT017
    else:
        assert isinstance(target, IPv4Network) or is_host_name(target.removeprefix("*."))


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        ("all", '"none", "open"'),
        (("open",), "whole policy"),
        (("",), "expected HOST"),
        (("*:443",), "expected HOST"),
        (("!*",), "expected HOST"),
        (("a.*.org",), "expected HOST"),
        (("a.org/simple",), "expected HOST"),
        (("a.org\n",), "expected HOST"),
        (("a.org:0",), "1 to 65535"),
        (("a.org:65536",), "1 to 65535"),
        (("bücher.test",), "xn--"),
        (("[::1]:80",), "no IPv6"),
        (("10.0.0.1/8",), "host bits"),
        (("2130706433",), "4 octets"),
        (("@",), "service name"),
        ({"a b": True}, "service name"),
        (("a",) * (MAX_RULES + 1), "at most"),
    ],
)
def test_a_bad_policy_says_why(network, cause):
    with pytest.raises(ValueError, match=cause):
        validate(network)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_config_reads_the_same_from_any_editor(encoding, newline):
    assert config.parse(
        NETWORK_CONFIG.replace("\n", newline).encode(encoding)
    ) == config.NetworkConfig(
        services={"pypi": (Rule("pypi.test"),)}, allow=(Rule(IPv4Network("10.0.0.1"), 80),)
    )


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"\nallow = [,]", "line 2"),
        (b"\n\n# \xfc", "UTF-8.*line 3"),
        (codecs.BOM_UTF8 + b"[network] # alow\r\nalow = []", "alow.*mean 'allow'.*line 2"),
        (b"\nversion = 2", "version 1.*line 2"),
        (b'network.dns = [\n"one"]', "'one'.*line 2"),
        (b'[network]\nallow = "10.0.0.1"', "list of strings.*line 2"),
        (b'[network.services]\na = [\n"ok",\n"http://a"]', "not a URL.*line 4"),
        (b'[network.services]\ndeny = ["10.0.0.1"]', "move it above.*line 2"),
    ],
)
def test_a_faulty_config_names_its_line(content, fault):
    with pytest.raises(ValueError, match=fault):
        config.parse(content)


@given(damaged(NETWORK_CONFIG.encode()))
def test_a_damaged_config_is_read_or_refused(content):
    with suppress(ValueError):
        assert isinstance(config.parse(content), config.NetworkConfig)


def test_a_config_that_was_never_valid_allows_nothing(tmp_path):
    (path := tmp_path / "dsec.toml").write_text("deny = [")
    file = config.NetworkConfigFile(path)
    for _ in range(2):
        assert not file.refresh()
        assert str(path) in file.fault
        assert file.config.deny[0].covers(IPv4Address("198.51.100.1"), 80)
    path.unlink()
    assert (file.refresh(), file.fault, file.config) == (True, None, config.NetworkConfig())


def hello(name):
    outgoing = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


def in_records(record, size):
    pieces = [record[at : at + size] for at in range(5, len(record), size)]
    return b"".join(record[:3] + len(piece).to_bytes(2) + piece for piece in pieces)


def sniffed(data, size):
    sniffer = HostSniffer("10.0.0.1")
    for at in range(0, len(data), size):
        sniffer.feed(data[at : at + size])
    return sniffer.names


GET = b"GET / HTTP/1.1\r\nHost: %s\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(GET) + GET
CHUNKED = b"PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n"
UPGRADE = b"GET / HTTP/1.1\r\nHost: a\r\nUpgrade: x\r\nConnection: upgrade\r\n\r\n"
STREAMS = [
    (hello("A.test") + b"\x17\x03\x03", {"a.test"}),
    (in_records(hello("a.test"), 7), {"a.test"}),
    (GET % b"A.:80" + b"\r\n" + GET % b"b", {"a", "b"}),
    (POST + GET % b"b", {"a", "b"}),
    (CHUNKED + GET % b"b", {"a", "b"}),
    (UPGRADE + GET % b"b", {"a", "b"}),
    (UPGRADE + b"\x81\x00", {"a"}),
    (b"G3T / HTTP/1.1\nHost: a\n\n", {"a"}),
    (b"GET http://b/ HTTP/1.1\r\nHost: a\r\n\r\n", {"a", "b"}),
    (b"CONNECT b:443 HTTP/1.1\r\nHost: b\r\n\r\n" + hello("c"), {"b", "c"}),
    (GET % b"10.0.0.1:80", set()),
    (b"GET / HTTP/1.0\r\n\r\n", set()),
    (b"SSH-2.0-client\r\n", set()),
    (GET % b"b@a", {UNREADABLE}),
    (GET % b"a\r\nHost: b", {UNREADABLE}),
    (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", {UNREADABLE}),
]


@given(st.integers(1, 600))
def test_host_names_are_found_however_the_bytes_are_split(size):
    assert [sniffed(data, size) for data, _ in STREAMS] == [hosts for _, hosts in STREAMS]


@pytest.mark.parametrize(
    "data", [b"GET /" + b"a" * MAX_HEAD_BYTES, GET % b"a" * 2000], ids=["endless", "flood"]
)
def test_what_is_too_much_to_read_is_not_let_through(data):
    assert UNREADABLE in sniffed(data, len(data))


@given(st.integers(200, 20_000), st.sampled_from([b" ", b"\t", b"\r\n "]))
def test_a_long_run_of_blanks_passes_only_in_a_body(size, blank):
    """h11 takes quadratic time to reject a line that has one, so it must not see that line."""
    blanks = blank * 20 * MAX_BLANKS
    put = b"PUT / HTTP/1.1\r\nHost: a\r\n"
    chunked = put + b"Transfer-Encoding: chunked\r\n\r\n"
    for sound in (
        put + b"Content-Length: %d\r\n\r\n%s" % (len(blanks), blanks),
        chunked + b"%x\r\n%s\r\n0\r\n\r\n" % (len(blanks), blanks),
    ):
        assert sniffed(sound + blanks + GET % b"b", size) == {"a", "b"}
    for start in (put + b"X:", chunked + b"0\r\nX:", chunked + b"1;"):
        assert UNREADABLE in sniffed(start + blanks, size)


@given(st.one_of([damaged(data) for data, _ in STREAMS]), st.integers(1, 600))
def test_damaged_streams_give_only_valid_names(data, size):
    assert all(name == UNREADABLE or is_host_name(name) for name in sniffed(data, size))


@given(damaged(dns.message.make_query("a.test", "A", id=1).to_wire()) | st.binary())
def test_only_a_permitted_name_is_looked_up_whatever_is_sent(query):
    asked = []

    async def look_up(name):
        asked.append(name)
        return [IPv4Address("10.0.0.1")]

    response = asyncio.run(resolver.answer(query, "a.test".__eq__, look_up))
    assert asked in ([], ["a.test"])
    assert response is None or bool(dns.message.from_wire(response).answer) == bool(asked)


def test_a_list_can_allow_everything_but_some_hosts():
    policy = Policy.of(("*", "!203.0.113.0/25", "!bad.example"), config.NetworkConfig())
    denials = [policy.denial(IPv4Address(f"203.0.113.{n}"), 443, (), ()) for n in (127, 128)]
    assert denials == ["policy", None]
    assert (policy.resolves("good.example"), policy.resolves("bad.example")) == (True, False)
    assert policy.denial(IPv4Address("10.0.0.1"), 443, (), ()) == "excluded"
    assert not Policy.of(("!bad.example",), config.NetworkConfig()).resolves("good.example")
