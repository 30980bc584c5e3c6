"""Whether a sandbox may look up a name, or hold a connection."""

import socket
import struct
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from typing import Self

from dsec_events.network import BUS_ENDPOINT, BUS_SERVICE, Network, Rule, is_host_name, parse
from dsec_nodes.network.charter import Charter

_SPECIAL = tuple(map(IPv4Network, ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3")))

# From linux/rtnetlink.h: a header, a route, and the route's destination.
_ROUTE_QUERY = struct.Struct("=IHH8x BB10x HH4s")
_ROUTE_ANSWER = struct.Struct("=4xH10x 7xB")
_RTM_NEWROUTE, _RTM_GETROUTE, _NLM_F_REQUEST, _RTA_DST, _RTN_UNICAST = 24, 26, 1, 1, 1


@dataclass(frozen=True, slots=True)
class Policy:
    """A user's policy under the operator's charter. What is forbidden wins."""

    is_open: bool
    allowed: tuple[Rule, ...]
    forbidden: tuple[Rule, ...]
    exceptions: tuple[Rule, ...]
    unknown: tuple[str, ...]
    """The services that it names and the charter lacks. They stand for nothing."""
    reaches_bus: bool

    @classmethod
    def of(cls, network: Network, charter: Charter) -> Self:
        allowed, services = parse(() if isinstance(network, str) else network)
        forbidden = list(charter.deny)
        for name, wanted in services.items():
            (allowed if wanted else forbidden).extend(charter.services.get(name, ()))
        unknown = tuple(name for name in services if name not in (*charter.services, BUS_SERVICE))
        bus = services.get(BUS_SERVICE, False)
        return cls(network == "open", tuple(allowed), tuple(forbidden), charter.allow, unknown, bus)

    def resolves(self, name: str) -> bool:
        if not is_host_name(name):
            return False
        if _covered((rule for rule in self.forbidden if rule.port is None), name):
            return False
        return self.is_open or _covered(self.allowed, name)

    def excludes(self, address: IPv4Address, port: int | None = None) -> bool:
        """Whether only the operator could allow it, and has not."""
        if _covered(self.exceptions, address, port):
            return False
        return any(address in block for block in _SPECIAL) or _is_own(address)

    def connects(
        self, address: IPv4Address, port: int, looked_up: Collection[str], claimed: Collection[str]
    ) -> bool:
        """`looked_up` are the names that led to the address, and `claimed` those asked of it."""
        hosts: tuple[IPv4Address | str, ...] = (address, *claimed)
        if any(_covered(self.forbidden, host, port) for host in hosts):
            return False
        if (address, port) == BUS_ENDPOINT:
            return self.reaches_bus
        names = [name for name in looked_up if not _covered(self.forbidden, name, port)]
        if looked_up and not names:
            return False
        permitted = (
            self.is_open
            or _covered(self.allowed, address, port)
            or (
                any(_covered(self.allowed, name, port) for name in names)
                and all(_covered(self.allowed, name, port) for name in claimed)
            )
        )
        return permitted and not self.excludes(address, port)


def _covered(rules: Iterable[Rule], host: str | IPv4Address, port: int | None = None) -> bool:
    return any(rule.covers(host, port) for rule in rules)


def _is_own(address: IPv4Address) -> bool:
    """The kernel is asked each time, as a node can gain an address at any moment."""
    header = (_ROUTE_QUERY.size, _RTM_GETROUTE, _NLM_F_REQUEST)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(_ROUTE_QUERY.pack(*header, socket.AF_INET, 32, 8, _RTA_DST, address.packed))
        answer, route = _ROUTE_ANSWER.unpack_from(kernel.recv(4096))
    return bool(answer == _RTM_NEWROUTE and route != _RTN_UNICAST)  # an error means no route
