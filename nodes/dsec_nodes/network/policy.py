"""Decides whether a sandbox may resolve a name or hold a connection."""

import socket
import struct
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from typing import Literal, Self

from dsec_events.model.network import (
    BUS_ENDPOINT,
    BUS_SERVICE,
    Network,
    Rule,
    forbidden_by,
    is_host_name,
    is_open,
    parse,
)
from dsec_nodes.network.config import NetworkConfig
from dsec_nodes.network.http_proxy import PLACEHOLDERS

_SPECIAL = tuple(map(IPv4Network, ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3")))
_PRIVATE = tuple(
    map(
        IPv4Network,
        (
            "10.0.0.0/8",
            "172.16.0.0/12",
            "192.168.0.0/16",
            "100.64.0.0/10",  # shared address space, used by clouds and VPNs
            "192.0.0.0/24",  # protocol assignments, where a cloud may serve metadata
            "198.18.0.0/15",  # for benchmarks, and used as one more private range
            "168.63.129.16/32",  # Azure's host services
        ),
    )
)
_ALLOW = "network.allow in dsec.toml on each node"

DenialReason = Literal["policy", "excluded"]
"""Why a connection is denied: by the policy or a `deny` rule, or for lack of an `allow` rule."""

# From linux/rtnetlink.h: a header, a route, and the route's destination.
_ROUTE_QUERY = struct.Struct("=IHH8x BB10x HH4s")
_ROUTE_ANSWER = struct.Struct("=4xH10x 7xB")
_RTM_NEWROUTE, _RTM_GETROUTE, _NLM_F_REQUEST, _RTA_DST, _RTN_UNICAST = 24, 26, 1, 1, 1


@dataclass(frozen=True, slots=True)
class Policy:
    """A sandbox's policy, combined with the operator's network config. What is forbidden wins."""

    is_open: bool
    allowed: tuple[Rule, ...]
    forbidden: tuple[Rule, ...]
    exceptions: tuple[Rule, ...]
    """The operator's `allow` rules."""
    private_services: tuple[Rule, ...]
    """The rules of its services that may lead to a private address, as the operator wrote them."""
    unknown: tuple[str, ...]
    """The services that the policy names and the config lacks. They allow nothing."""
    reaches_bus: bool
    control_hosts: frozenset[IPv4Address]
    has_proxy: bool

    @classmethod
    def of(cls, network: Network, config: NetworkConfig) -> Self:
        allowed, services = parse(() if isinstance(network, str) else network)
        forbidden = [*config.deny, *forbidden_by(network)]
        for name, wanted in services.items():
            (allowed if wanted else forbidden).extend(config.services.get(name, ()))
        unknown = tuple(name for name in services if name not in (*config.services, BUS_SERVICE))
        bus = services.get(BUS_SERVICE, False)
        private = tuple(
            rule
            for name, wanted in services.items()
            for rule in config.services.get(name, ())
            if wanted and _may_be_private(rule)
        )
        return cls(
            is_open=is_open(network),
            allowed=tuple(allowed),
            forbidden=tuple(forbidden),
            exceptions=config.allow,
            private_services=private,
            unknown=unknown,
            reaches_bus=bus,
            control_hosts=config.control_hosts,
            has_proxy=config.proxy is not None,
        )

    def resolves(self, name: str) -> bool:
        if not is_host_name(name):
            return False
        if _covered((rule for rule in self.forbidden if rule.port is None), name):
            return False
        return self.is_open or _covered(self.allowed, name)

    def excludes(self, address: IPv4Address, port: int | None, names: Collection[str]) -> bool:
        """Whether the address needs an `allow` rule and has none. `names` resolved to it."""
        if _covered(self.exceptions, address, port):
            return False
        if self.has_proxy and names and address in PLACEHOLDERS:
            return False
        hosts: tuple[IPv4Address | str, ...] = (address, *names)
        if (_is_private(address) or address in self.control_hosts) and not any(
            _covered(self.private_services, host, port) for host in hosts
        ):
            return True
        return any(address in block for block in _SPECIAL) or _is_own(address)

    def proxied_as(self, address: IPv4Address, port: int, looked_up: Sequence[str]) -> str | None:
        """The host to ask the HTTP proxy for, or `None` if an allowed connection is direct."""
        is_near = _is_private(address) or _covered(self.exceptions, address, port)
        if is_near and address not in PLACEHOLDERS:
            return None
        names = (name for name in looked_up[::-1] if not self.denial(address, port, [name], ()))
        return next(names, str(address))

    def denial(
        self, address: IPv4Address, port: int, looked_up: Collection[str], claimed: Collection[str]
    ) -> DenialReason | None:
        """Return why a connection is denied, or `None` if it is allowed.

        `looked_up` has the names that resolved to the address, and `claimed` the names that the
        client sent to it, as SNI or as an HTTP host.
        """
        hosts: tuple[IPv4Address | str, ...] = (address, *claimed)
        if any(_covered(self.forbidden, host, port) for host in hosts):
            return "policy"
        if (address, port) == BUS_ENDPOINT:
            return None if self.reaches_bus else "policy"
        names = [name for name in looked_up if not _covered(self.forbidden, name, port)]
        if looked_up and not names:
            return "policy"
        permitted = (
            self.is_open
            or _covered(self.allowed, address, port)
            or (
                any(_covered(self.allowed, name, port) for name in names)
                and all(_covered(self.allowed, name, port) for name in claimed)
            )
        )
        if not permitted:
            return "policy"
        return "excluded" if self.excludes(address, port, names) else None


def advice(address: IPv4Address, port: int | None = None) -> str:
    """Return the hint for a denied excluded address: how to allow it, if it may be a mirror."""
    if not _is_private(address):
        return ""
    target = address if port is None else f"{address}:{port}"
    return f". To allow this private address the operator adds {target} to {_ALLOW}"


def _is_private(address: IPv4Address) -> bool:
    return any(address in block for block in _PRIVATE)


def _may_be_private(rule: Rule) -> bool:
    """Whether a rule may lead to a private address.

    A wildcard may not, as strangers may own names under it. Nor may a block such as 0.0.0.0/0.
    """
    if isinstance(rule.target, str):
        return not rule.target.startswith("*.")
    return any(rule.target.subnet_of(block) for block in _PRIVATE)


def _covered(rules: Iterable[Rule], host: str | IPv4Address, port: int | None = None) -> bool:
    return any(rule.covers(host, port) for rule in rules)


def _is_own(address: IPv4Address) -> bool:
    """Whether the address is the node's. The kernel is asked each time, as that can change."""
    header = (_ROUTE_QUERY.size, _RTM_GETROUTE, _NLM_F_REQUEST)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(_ROUTE_QUERY.pack(*header, socket.AF_INET, 32, 8, _RTA_DST, address.packed))
        answer, route = _ROUTE_ANSWER.unpack_from(kernel.recv(4096))
    return bool(answer == _RTM_NEWROUTE and route != _RTN_UNICAST)  # an error means no route
