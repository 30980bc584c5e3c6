"""Puts containers on their networks. A container has egress if any of its networks has."""

import hashlib
import re
from collections.abc import Mapping
from ipaddress import IPv4Address
from typing import Any

import msgspec
from aiohttp import web

import dsec
from dsec_gateways.docker.config import Config, Endpoint
from dsec_gateways.docker.container import Container, Record
from dsec_gateways.docker.containers import CONTAINERS
from dsec_gateways.docker.events import EVENTS
from dsec_gateways.docker.extensions import Draft, Extension
from dsec_gateways.docker.network_names import PREDEFINED, Network, find_network
from dsec_gateways.docker.runtime import SHORT_ID

_KEY = "networks"
_DNS_NAME = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}", re.ASCII)


class Attached(msgspec.Struct, omit_defaults=True):
    """What a container's record keeps of one of its networks."""

    id: str
    stored_name: str
    has_egress: bool
    aliases: list[str] = []
    subnet: str | None = None
    address: str | None = None
    """The one that it asked for."""


class Attachments(Extension):
    async def prepare(self, app: web.Application, draft: Draft) -> None:
        attached: dict[str, Attached] = {}
        links, postponed = [*draft.config.host_config.links], set[str]()
        try:
            for reference, endpoint in _wanted(draft.config).items():
                network = await find_network(app, reference)
                attached[network.name] = _attached(network, endpoint)
                links += endpoint.links
                if attached[network.name].address in {*network.info.members.values()} - {None}:
                    postponed.add(network.name)
            _check_together(attached)
            linked = {k: v for each in links for k, v in (await _link(app, attached, each)).items()}
        except dsec.NotFound as error:  # at a 404, clients would pull the image
            raise dsec.InvalidRequest(str(error)) from None
        draft.record.extra[_KEY] = msgspec.to_builtins(attached)
        draft.options["network"] = _policy(attached)
        private = {
            each.stored_name: {
                "aliases": _names(draft.id, draft.name, each),
                "address": each.address,
            }
            for name, each in attached.items()
            if name not in PREDEFINED and name not in postponed
        }
        if private:
            draft.options["networks"] = private
        if linked:
            draft.options["extra_hosts"] = linked | draft.options.get("extra_hosts", {})

    async def starting(self, app: web.Application, container: Container) -> None:
        """As in Docker, a fixed address is the container's only while that runs."""
        fixed = {name: each for name, each in of(container.record).items() if each.address}
        for name, attached in fixed.items():
            members = (await find_network(app, name)).info.members
            if container.id not in members:
                for other in await app[CONTAINERS].all():
                    if members.get(other.id) == attached.address and not other.is_running:
                        await _give_up_address(other, name)
                await _join(container, attached)
                await container.refresh()

    def describe(self, container: Container, document: dict[str, Any]) -> None:
        document["NetworkSettings"]["Networks"] = endpoints(container)


def of(record: Record) -> dict[str, Attached]:
    return msgspec.convert(record.extra.get(_KEY, {}), dict[str, Attached])


async def connect(
    app: web.Application, container: Container, network: Network, endpoint: Endpoint
) -> None:
    if endpoint.links:
        raise dsec.InvalidRequest("dsec honours Links only as a container is created")
    async with container.lock:
        if network.name in (before := of(container.record)):
            raise dsec.Unauthorized(
                f"endpoint with name {container.name} already exists in network {network.name}"
            )
        after = before | {network.name: (new := _attached(network, endpoint))}
        _check_together(after)
        if not network.is_predefined:
            await _join(container, new)
        await _save(container, before, after)
    network.emit(app[EVENTS], "connect", container=container.id)


async def disconnect(app: web.Application, container: Container, network: Network) -> None:
    async with container.lock:
        if network.name not in (before := of(container.record)):
            raise web.HTTPInternalServerError(
                text=f"container {container.id} is not connected to network {network.name}"
            )
        if container.id in network.info.members:
            await container.sandbox.leave_network(network.info.name)
        await _save(container, before, {k: v for k, v in before.items() if k != network.name})
    network.emit(app[EVENTS], "disconnect", container=container.id)


def endpoints(container: Container) -> dict[str, dict[str, Any]]:
    """Return an inspect's `Networks`. As in Docker, only a running container shows addresses."""
    addresses = container.info.addresses if container.is_running else {}
    return {
        name: _endpoint(container, each, addresses.get(each.stored_name))
        for name, each in of(container.record).items()
    }


async def _join(container: Container, attached: Attached) -> None:
    names, address = _names(container.id, container.name, attached), attached.address
    await container.sandbox.join_network(attached.stored_name, aliases=names, address=address)


async def _give_up_address(container: Container, network: str) -> None:
    """Only one that asked for its address joins again at its start."""
    async with container.lock:
        attached = of(container.record).get(network)
        if attached and attached.address and not (container.is_running or container.removed):
            await container.sandbox.leave_network(attached.stored_name)


def _endpoint(container: Container, attached: Attached, address: str | None) -> dict[str, Any]:
    id = hashlib.sha256(f"{container.id} {attached.id}".encode()).hexdigest()
    return {
        "IPAMConfig": attached.address and {"IPv4Address": attached.address},
        "Links": None,
        "Aliases": attached.aliases or None,
        "DNSNames": attached.subnet and _names(container.id, container.name, attached),
        "NetworkID": attached.id,
        "EndpointID": id if container.is_running else "",
        "Gateway": "",
        "IPAddress": address or "",
        "IPPrefixLen": int(attached.subnet.partition("/")[2]) if address and attached.subnet else 0,
        "MacAddress": f"02:42:{IPv4Address(address).packed.hex(':')}" if address else "",
    }


def _wanted(config: Config) -> dict[str, Endpoint]:
    mode, given = config.host_config.network_mode, config.networking_config.endpoints_config
    if config.network_disabled:
        return {"none": Endpoint()}
    if mode in ("", "default", "bridge"):
        return given or {"bridge": Endpoint()}
    return {mode: Endpoint()} | given


def _attached(network: Network, endpoint: Endpoint) -> Attached:
    fixed = {key.lower(): value for key, value in endpoint.ipam_config.items() if value}
    others = {key.lower() for key, value in endpoint.others.items() if value}
    address = fixed.pop("ipv4address", None)
    if network.name == "host":
        raise dsec.InvalidRequest("dsec cannot honour the network host: namespaces are not shared")
    if refused := [*fixed, *others & {"macaddress", "driveropts"}]:
        raise dsec.InvalidRequest(f"dsec cannot honour an endpoint's {refused[0]}")
    if network.is_predefined and (address or endpoint.aliases):
        raise dsec.InvalidRequest(
            "network-scoped aliases and addresses are supported only for containers in user "
            "defined networks"
        )
    info = network.info
    return Attached(
        network.id, info.name, network.has_egress, endpoint.aliases, info.subnet, address
    )


def _check_together(attached: Mapping[str, Attached]) -> None:
    if "none" in attached and len(attached) > 1:
        raise dsec.InvalidRequest(
            "container cannot be connected to multiple networks with one of the networks in "
            "private (none) mode"
        )


def _policy(attached: Mapping[str, Attached]) -> str:
    return "open" if any(each.has_egress for each in attached.values()) else "none"


def _names(id: str, name: str, attached: Attached) -> list[str]:
    """Those that DNS cannot carry could not be looked up in Docker either."""
    return [*dict.fromkeys(filter(_DNS_NAME.fullmatch, [name, *attached.aliases, id[:SHORT_ID]]))]


async def _link(
    app: web.Application, networks: Mapping[str, Attached], link: str
) -> dict[str, list[str]]:
    """Return the line for `/etc/hosts` that a link needs, if its alias is no name already."""
    reference, _, alias = link.partition(":")
    other, alias = await app[CONTAINERS].find(reference), alias.rpartition("/")[2]
    for name, attached in networks.items():
        address = other.info.addresses.get(attached.stored_name)
        if address and (theirs := of(other.record).get(name)):
            is_known = not alias or alias in _names(other.id, other.name, theirs)
            return {} if is_known else {alias: [address]}
    raise dsec.InvalidRequest(
        f"dsec cannot honour the link {link}: both containers must be on one user-defined network"
    )


async def _save(
    container: Container, before: Mapping[str, Attached], after: Mapping[str, Attached]
) -> None:
    if _policy(after) != _policy(before):
        await container.sandbox.set_network(_policy(after))
    await container.amend(extra={_KEY: msgspec.to_builtins(after)})
    await container.refresh()
