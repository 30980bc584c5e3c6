"""The subnets of private networks, and their members' addresses and names."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Interface, IPv4Network

from msgspec.structs import replace

from dsec_events.model.errors import InvalidRequest
from dsec_events.model.private_networks import Attachment, check_in_subnet
from dsec_events.model.spec import Spec

MAX_MEMBERS = 250
"""How many sandboxes one network holds."""
_PREFIX_LENGTH = 24
_FIRST_DEFAULT, _LAST_DEFAULT = IPv4Address("172.18.0.0"), IPv4Address("172.30.255.0")
UNDECLARED = IPv4Network("172.18.0.0/16")
"""The first default subnets. A declared network leaves them to those that a node chooses for."""

Wanted = Mapping[str, Mapping[str, Attachment]]
"""For each sandbox, by its name, the networks that it asks for."""


@dataclass(slots=True)
class Subnet:
    """One network's range of addresses, and the sandbox that holds each of those in use."""

    range: IPv4Network
    holders: dict[IPv4Address, str] = field(default_factory=dict)


def names_on(network: str, id: str, spec: Spec) -> list[str]:
    """The names by which the other members of a network find the sandbox `id`."""
    service = [spec.member.service] if spec.member else []
    aliases = spec.networks[network].aliases if spec.networks else ()
    return [*dict.fromkeys([id, spec.hostname or id, *service, *aliases])]


def assign(wanted: Wanted, existing: Mapping[str, Subnet]) -> dict[str, dict[str, IPv4Interface]]:
    """Return each sandbox's address on each of its networks, or raise `InvalidRequest`.

    `existing` has the networks that they could join, and is not changed. The result does not depend
    on the order of the sandboxes, so every copy of a composition gets the same addresses.
    """
    joins = [(name, who, each) for who in sorted(wanted) for name, each in wanted[who].items()]
    ranges = _ranges(joins, {name: subnet.range for name, subnet in existing.items()})
    for who, networks in wanted.items():
        check_apart(who, {name: ranges[name] for name in networks})
    subnets = {
        name: Subnet(ranges[name], dict(existing[name].holders) if name in existing else {})
        for name in {name for name, _, _ in joins}
    }
    found = {}
    for name, who, attachment in sorted(joins, key=lambda join: join[2].address is None):
        try:
            address = _take(subnets[name], who, attachment.address)
        except ValueError as error:
            raise InvalidRequest(f"{who} cannot join the network {name}: {error}") from None
        found[who, name] = IPv4Interface((address, ranges[name].prefixlen))
    return {who: {name: found[who, name] for name in wanted[who]} for who in wanted}


def check_apart(who: str, ranges: Mapping[str, IPv4Network]) -> None:
    for one, other in itertools.combinations(ranges, 2):
        if ranges[one].overlaps(ranges[other]):
            raise InvalidRequest(
                f"{who} cannot be on both {one} ({ranges[one]}) and {other} ({ranges[other]}), "
                "as their subnets overlap"
            )


def with_addresses(wanted: Wanted) -> dict[str, dict[str, Attachment]]:
    """Fill in every subnet and address of a composition, whose members start in any order."""
    return {
        who: {
            name: replace(wanted[who][name], address=str(each.ip), subnet=str(each.network))
            for name, each in interfaces.items()
        }
        for who, interfaces in assign(wanted, {}).items()
    }


def _ranges(
    joins: list[tuple[str, str, Attachment]], ranges: dict[str, IPv4Network]
) -> dict[str, IPv4Network]:
    """Add a range for each new network: the one given, that of a fixed address, or a free one."""
    for name, who, attachment in joins:
        if attachment.subnet is not None:
            asked = IPv4Network(attachment.subnet)
            if ranges.setdefault(name, asked) != asked:
                raise InvalidRequest(
                    f"{who} asks for the subnet {asked}, but the network {name} has {ranges[name]}"
                )
    for name, _, attachment in joins:
        if attachment.address is not None:
            ranges.setdefault(name, IPv4Interface((attachment.address, _PREFIX_LENGTH)).network)
    for name in sorted({name for name, _, _ in joins} - ranges.keys()):
        ranges[name] = free_range(name, ranges.values())
    return ranges


def free_range(name: str, used: Iterable[IPv4Network]) -> IPv4Network:
    size, start = 1 << (32 - _PREFIX_LENGTH), int(_FIRST_DEFAULT)
    spans = sorted((int(each.network_address), int(each.broadcast_address)) for each in used)
    for first, last in spans:
        if first < start + size and last >= start:
            start = (last // size + 1) * size
    if start > int(_LAST_DEFAULT):
        raise InvalidRequest(f"no default subnet is free for the network {name}; give it one")
    return IPv4Network((start, _PREFIX_LENGTH))


def _take(subnet: Subnet, who: str, fixed: str | None) -> IPv4Address:
    if len(subnet.holders) >= MAX_MEMBERS:
        raise ValueError(f"it has its {MAX_MEMBERS} members")
    if fixed is not None:
        address = IPv4Address(fixed)
        check_in_subnet(address, subnet.range)
        if address in subnet.holders:
            raise ValueError(f"{subnet.holders[address]} has the address {address}")
    else:
        address = subnet.range.network_address + 2  # Docker keeps the first for a gateway
        while address in subnet.holders:
            address += 1
        if address >= subnet.range.broadcast_address:
            raise ValueError(f"its subnet {subnet.range} has no free address")
    subnet.holders[address] = who
    return address
