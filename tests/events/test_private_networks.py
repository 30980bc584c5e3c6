"""The checks of `networks`, `hostname` and `extra_hosts`, and the choice of addresses."""

import itertools
from ipaddress import IPv4Interface

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsec.creation import parse
from dsec_events.model.addresses import MAX_MEMBERS, assign, with_addresses
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.interning import intern
from dsec_events.model.private_networks import Attachment


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"networks": {"n": {"aliases": ["a b"]}}}, "network n: the alias 'a b'"),
        ({"networks": {"n": {"alias": "a"}}}, "unknown field `alias`"),
        ({"networks": {"n": {"subnet": "10.0.0.1/24"}}}, "host bits"),
        ({"networks": {"n": {"subnet": "10.0.0.0/31"}}}, "from /8 to /30"),
        ({"networks": {"n": {"subnet": "8.0.0.0/7"}}}, "from /8 to /30"),
        ({"networks": {"n": {"subnet": "fd00::/64"}}}, "no IPv6"),
        ({"networks": {"n": {"subnet": "127.1.0.0/16"}}}, "loopback"),
        ({"networks": {"n": {"address": "192.0.0.77"}}}, "egress proxy"),
        ({"networks": {"n": {"address": "10.0.1.2", "subnet": "10.0.0.0/24"}}}, "in the subnet"),
        ({"networks": {"n": {"address": "10.0.0.2"}}, "count": 2}, "cannot share"),
        ({"networks": "n", "backend": "microvm"}, "use a container"),
        ({"networks": [*"abcdefghi"]}, "<= 8"),
        ({"hostname": "a\nb"}, "the host name"),
        ({"hostname": "a." * 32 + "a"}, "at most 64"),
        ({"extra_hosts": {"h": "host-gateway"}}, "no sandbox reaches its host"),
        ({"extra_hosts": {"h": "::1%\n1.2.3.4 other"}}, "not an IP address"),
        ({"extra_hosts": {"a b": "1.2.3.4"}}, "the name 'a b'"),
    ],
)
def test_a_bad_request_says_what_is_wrong(options, words):
    with pytest.raises(InvalidRequest, match=words):
        parse({"image": "i", **options})


def test_the_order_of_networks_is_kept():
    for order in ("ab", "ba"):
        assert [*intern(parse({"image": "i", "networks": [*order]}).spec()).networks] == [*order]


def test_a_full_network_or_subnet_takes_nobody():
    with pytest.raises(InvalidRequest, match=f"its {MAX_MEMBERS} members"):
        assign({str(n): {"n": Attachment()} for n in range(MAX_MEMBERS + 1)}, {})
    with pytest.raises(InvalidRequest, match="no free address"):
        assign({who: {"n": Attachment(subnet="10.0.0.0/30")} for who in "ab"}, {})


@st.composite
def compositions(draw):
    """Valid ones. The subnets and fixed addresses are those that would be chosen by default."""
    subnets = {"n": "172.18.0.0/23", "m": "172.18.3.0/28"}
    wanted = {}
    for host, who in enumerate(draw(st.permutations("abcde")), 2):
        wanted[who] = {name: Attachment() for name in draw(st.sets(st.sampled_from("nmxyz")))}
        for name in sorted(wanted[who].keys() & subnets.keys()):
            address = subnets[name].replace(".0/", f".{host}/").partition("/")[0]
            fixed = draw(st.sampled_from([None, address]))
            wanted[who][name] = Attachment(subnet=subnets[name], address=fixed)
    return wanted


@given(compositions())
def test_a_composition_gets_distinct_addresses_whatever_its_order(wanted):
    filled = with_addresses(wanted)
    assert filled == with_addresses(dict(reversed(wanted.items()))) == with_addresses(filled)
    found = [(name, who, each) for who in filled for name, each in filled[who].items()]
    assert len({each.address for _, _, each in found}) == len(found)
    assert all(wanted[who][name].address in (None, each.address) for name, who, each in found)
    ranges = {(name, IPv4Interface(each.subnet).network) for name, _, each in found}
    assert not any(a.overlaps(b) for (_, a), (_, b) in itertools.combinations(ranges, 2))
