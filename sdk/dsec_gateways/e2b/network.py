"""Turns E2B's network settings into a network policy."""

from ipaddress import IPv4Network, ip_network
from typing import Annotated, Any

from msgspec import Meta, field

from dsec_gateways.e2b.errors import Code, Failure, unsupported
from dsec_gateways.e2b.messages import Message

_ALL = IPv4Network("0.0.0.0/0")
_Targets = Annotated[tuple[str, ...], Meta(max_length=256)]


class Network(Message, frozen=True):
    allow_out: _Targets | None = None
    deny_out: _Targets | None = None
    allow_internet_access: bool | None = field(default=None, name="allow_internet_access")
    allow_public_traffic: bool | None = None
    mask_request_host: Annotated[str, Meta(pattern=r"^[!-~]{0,255}\Z")] | None = None
    expose_localhost_ports: bool | None = None
    https_ports: Any = None
    egress_proxy: Any = None
    rules: Any = None


def policy_of(network: Network) -> str | list[str]:
    """In E2B, all is allowed that is not denied, and an allowed address wins over a denied one."""
    refused = {
        "`httpsPorts`": network.https_ports,
        "`egressProxy`": network.egress_proxy,
        "`rules` that transform requests": network.rules,
        "`exposeLocalhostPorts: false`": network.expose_localhost_ports is False,
    }
    if given := [what for what, value in refused.items() if value]:
        raise unsupported(given[0])
    allowed: list[str] = []
    denied = [block for text in network.deny_out or () for block in _blocks(text)]
    is_closed = network.allow_internet_access is False or _ALL in denied
    for text in network.allow_out or ():
        if text[:1] in "@!":
            raise Failure(Code.INVALID, f"`allowOut` takes hosts and addresses, not {text[:80]!r}")
        if ":" not in text and text.strip("0123456789./"):
            allowed.append(text)
            continue
        for block in _blocks(text):
            allowed.append("*" if block == _ALL else str(block))
            denied = [rest for each in denied for rest in _without(each, block)]
    if is_closed:
        return allowed or "none"
    return ["*", *(f"!{block}" for block in denied)] if denied else "open"


def _blocks(text: str) -> list[IPv4Network]:
    """The block that this names, or none if it is of IPv6, which no sandbox has."""
    try:
        block = ip_network(text, strict=False)
    except ValueError:
        raise Failure(Code.INVALID, f"{text[:80]!r} is not an address or a CIDR block") from None
    return [block] if isinstance(block, IPv4Network) else []


def _without(block: IPv4Network, other: IPv4Network) -> list[IPv4Network]:
    if block.subnet_of(other):
        return []
    return list(block.address_exclude(other)) if other.subnet_of(block) else [block]
