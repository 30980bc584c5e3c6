"""Private networks and host names, as a spec has them."""

import re
from collections.abc import Mapping
from ipaddress import IPv4Address, IPv4Network, ip_address
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

MAX_NETWORKS = 8
"""How many networks one sandbox can be on."""
MAX_DECLARED = 2048
"""How many networks a project can declare."""
MAX_ALIASES = 32
MAX_HOSTNAME = 64

_DNS_NAME = re.compile(r"([A-Za-z0-9_-]{1,63}\.)*[A-Za-z0-9_-]{1,63}")
_MAX_DNS_NAME = 253
_RESERVED = {
    IPv4Network("0.0.0.0/8"): "are not routable",
    IPv4Network("127.0.0.0/8"): "are the sandbox's loopback",
    IPv4Network("169.254.42.0/24"): "lead to the cluster's bus",
    IPv4Network("192.0.0.0/24"): "lead to the egress proxy",
    IPv4Network("224.0.0.0/3"): "are for multicast, or reserved",
}

NetworkName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]{1,128}\Z")]
Text = Annotated[str, Meta(max_length=_MAX_DNS_NAME)]
Aliases = Annotated[tuple[Text, ...], Meta(max_length=MAX_ALIASES)]
Names = Annotated[tuple[Text, ...], Meta(max_length=MAX_ALIASES + 2)]


class Attachment(
    Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, gc=False
):
    """How a sandbox joins one private network."""

    aliases: Aliases = ()
    """Further names by which the other members find it. Several members may share one."""
    address: Text | None = None
    subnet: Text | None = None


class DeclaredNetwork(Struct, frozen=True, gc=False):
    """A network that keeps its subnet and its labels while it has no members."""

    key: str
    subnet: str
    created_at: float
    labels: dict[str, str]


Attachments = Annotated[dict[NetworkName, Attachment], Meta(max_length=MAX_NETWORKS)]
Addresses = Annotated[dict[NetworkName, Text], Meta(max_length=MAX_NETWORKS)]
ExtraHosts = Annotated[
    dict[Text, Annotated[tuple[Text, ...], Meta(min_length=1, max_length=8)]], Meta(max_length=128)
]


def with_subnets(
    networks: Mapping[str, Attachment], declared: Mapping[str, DeclaredNetwork]
) -> dict[str, Attachment]:
    """Fill in the subnets of the networks that are declared, which a node does not know."""
    return {
        name: replace(each, subnet=declared[name].subnet) if name in declared else each
        for name, each in networks.items()
    }


def is_dns_name(text: str) -> bool:
    return len(text) <= _MAX_DNS_NAME and _DNS_NAME.fullmatch(text) is not None


def validate_networks(networks: Mapping[str, Attachment], count: int) -> None:
    """Raise `ValueError` unless `count` sandboxes could each join these networks."""
    for name, attachment in networks.items():
        try:
            _validate_attachment(attachment, count)
        except ValueError as error:
            raise ValueError(f"network {name}: {error}") from None


def _validate_attachment(attachment: Attachment, count: int) -> None:
    for alias in attachment.aliases:
        _validate_name("the alias", alias)
    if ":" in f"{attachment.address}{attachment.subnet}":
        raise ValueError("private networks have no IPv6")
    if attachment.subnet is not None:
        subnet = IPv4Network(attachment.subnet)
        if not 8 <= subnet.prefixlen <= 30:
            raise ValueError(f"a subnet's size is from /8 to /30, and {subnet} is not")
        _validate_range(subnet)
    if attachment.address is not None:
        address = IPv4Address(attachment.address)
        _validate_range(IPv4Network(address))
        if attachment.subnet is not None:
            check_in_subnet(address, subnet)
        if count > 1:
            raise ValueError(f"{count} sandboxes cannot share the address {address}")


def _validate_range(addresses: IPv4Network) -> None:
    for reserved, reason in _RESERVED.items():
        if addresses.overlaps(reserved):
            raise ValueError(f"{addresses} overlaps {reserved}, whose addresses {reason}")


def check_in_subnet(address: IPv4Address, subnet: IPv4Network) -> None:
    if not subnet.network_address < address < subnet.broadcast_address:
        raise ValueError(f"{address} is not a host's address in the subnet {subnet}")


def validate_hostname(hostname: str) -> None:
    _validate_name("the host name", hostname)
    if len(hostname) > MAX_HOSTNAME:
        raise ValueError(f"a host name has at most {MAX_HOSTNAME} characters, not {len(hostname)}")


def validate_extra_hosts(hosts: Mapping[str, tuple[str, ...]]) -> None:
    for name, addresses in hosts.items():
        _validate_name("in `extra_hosts`, the name", name)
        for address in addresses:
            if address == "host-gateway":
                raise ValueError(
                    f"`extra_hosts` cannot map {name} to host-gateway: no sandbox reaches its "
                    "host. Run that service in a sandbox, on the same private network"
                )
            try:
                ip_address(address.replace("%", "?"))  # an IPv6 zone could hold any text
            except ValueError:
                raise ValueError(
                    f"`extra_hosts` maps {name} to {address!r}, which is not an IP address"
                ) from None


def _validate_name(what: str, name: str) -> None:
    if not is_dns_name(name):
        raise ValueError(
            f"{what} {name!r} must be up to 63 letters, digits, `-` or `_`, or several such parts "
            "with dots between"
        )
