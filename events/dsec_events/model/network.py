"""What a sandbox may reach: a policy as users write it, and the rules in it."""

import re
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from typing import Literal, TypeAlias

Network: TypeAlias = Literal["none", "open"] | tuple[str, ...] | dict[str, bool]
"""Nothing; everything outside; a list of hosts, addresses and ports; or services by name."""

EVERYTHING = "*"
"""In a list, it allows what `"open"` does. A rule that starts with `!` takes from that."""
MAX_RULES = 256
MAX_NAME = 253

BUS_SERVICE = "dsec"
"""The one service that every node has: the cluster's own bus."""
BUS_ENDPOINT = (IPv4Address("169.254.42.22"), 4222)
"""Where a sandbox finds the bus. The node forwards it to one of the real servers."""
BUS_FILE = "run/bus"
"""Holds the servers' URL, without credentials. Relative to the operator's network file."""
CONTROL_HOSTS_FILE = "run/control-hosts"
"""Holds the servers' IPv4 addresses, one a line. Relative to the same file."""

_SERVICE = re.compile(r"[A-Za-z0-9_-]{1,64}")
_HOST = re.compile(r"([a-z0-9_-]{1,63}\.)*[a-z_][a-z0-9_-]{0,62}")
_PORT = re.compile(r"[1-9][0-9]{0,4}")
_NUMERIC = re.compile(r"[0-9./]+")


@dataclass(frozen=True, slots=True)
class Rule:
    target: str | IPv4Network
    """A host name in lower case, `*.` and such a name, or a block of addresses."""
    port: int | None = None

    def covers(self, host: str | IPv4Address, port: int | None = None) -> bool:
        """Whether the rule allows this host and port. Without a `port`, any port will do."""
        if port is not None and self.port not in (None, port):
            return False
        if isinstance(self.target, IPv4Network):
            return isinstance(host, IPv4Address) and host in self.target
        if self.target.startswith("*."):
            return isinstance(host, str) and host.endswith(self.target[1:])
        return host == self.target


def is_host_name(text: str) -> bool:
    """Whether this is a valid host name, in lower case and without a final dot."""
    return len(text) <= MAX_NAME and _HOST.fullmatch(text) is not None


def check_service(name: str) -> None:
    if not _SERVICE.fullmatch(name):
        raise ValueError(f"the service name {name[:80]!r} must match {_SERVICE.pattern}")


def parse_rule(text: str) -> Rule:
    """Read `HOST`, `*.SUFFIX`, `ADDRESS` or `ADDRESS/BITS`, each with an optional `:PORT`."""
    try:
        return _parse_rule(text)
    except ValueError as error:
        raise ValueError(f"bad network rule {text[:300]!r}: {error}") from None


def _parse_rule(text: str) -> Rule:
    if "://" in text:
        raise ValueError("give the host alone, such as example.org:443, and not a URL")
    if text.count(":") > 1:
        raise ValueError("a rule has one port at most, and sandboxes have no IPv6")
    if not text.isascii():
        raise ValueError("write an international name in its xn-- form")
    if text in ("none", "open"):
        raise ValueError("it is a whole policy, so give it alone and not in a list")
    host, colon, digits = text.lower().partition(":")
    if colon and not (_PORT.fullmatch(digits) and int(digits) <= 65535):
        raise ValueError("a port is a number from 1 to 65535")
    port = int(digits) if colon else None
    if _NUMERIC.fullmatch(host):
        return Rule(IPv4Network(host), port)
    host = host.removesuffix(".")
    if not is_host_name(host.removeprefix("*.")):
        raise ValueError("expected HOST, *.SUFFIX, ADDRESS or ADDRESS/BITS, and perhaps :PORT")
    return Rule(host, port)


def parse(network: tuple[str, ...] | dict[str, bool]) -> tuple[list[Rule], dict[str, bool]]:
    """A policy's own rules, and the services that it allows or forbids."""
    if len(network) > MAX_RULES:
        raise ValueError(f"a network has at most {MAX_RULES} rules, not {len(network)}")
    if isinstance(network, dict):
        rules, services = [], network
    else:
        words = ["0.0.0.0/0" if text == EVERYTHING else text for text in network]
        rules = [parse_rule(text) for text in words if not text.startswith(("@", "!"))]
        services = {text[1:]: True for text in network if text.startswith("@")}
    for name in services:
        check_service(name)
    return rules, services


def is_open(network: Network) -> bool:
    return network == "open" or (isinstance(network, tuple | list) and EVERYTHING in network)


def forbidden_by(network: Network) -> list[Rule]:
    """The rules of a list that start with `!`."""
    words = () if isinstance(network, str | dict) else network
    return [parse_rule(text[1:]) for text in words if text.startswith("!")]


def validate(network: Network) -> None:
    """Raise `ValueError` for a malformed policy. Which services exist, only a node knows."""
    if not isinstance(network, str):
        parse(network)
        forbidden_by(network)
    elif network not in ("none", "open"):
        raise ValueError(f'network is "none", "open", a list or a dict, not {network[:80]!r}')
