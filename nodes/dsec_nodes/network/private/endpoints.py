"""A private network, and the endpoint by which each sandbox is on it. Their methods block."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Interface
from typing import NamedTuple

from msgspec import Struct

from dsec_events.model.addresses import Subnet
from dsec_nodes.backend import Instance, NetworkFiles, NetworkMember
from dsec_nodes.network import namespaces
from dsec_nodes.network.private import links, names
from dsec_nodes.network.private.links import Bridge, Link


class Scope(NamedTuple):
    """Where a network's name has one meaning."""

    project: str
    composition: str | None


class Joined(Struct, frozen=True, gc=False):
    """What a restarted agent needs of a network that a sandbox joined after its start."""

    number: int
    names: tuple[str, ...]
    init_fds: NetworkFiles


class PrivateNetwork:
    """It has a `bridge` and a `table` once it is open. Hold `lock` while it changes."""

    bridge: Bridge
    table: int

    def __init__(self, name: str, subnet: Subnet) -> None:
        self.name = name
        self.subnet = subnet
        self.lock = asyncio.Lock()
        self.is_open = False
        self.endpoints: set[Endpoint] = set()
        self.connected: dict[Endpoint, Link] = {}

    def open(self, held: NetworkFiles | None = None) -> None:
        """Create it in the kernel, or take over the one that a member has `held`."""
        with ExitStack() as on_failure:
            self.bridge = Bridge.open(held.namespace) if held else Bridge.create()
            on_failure.enter_context(closing(self.bridge))
            self.table = os.dup(held.names) if held else names.create_table()
            on_failure.pop_all()
        self.is_open = True

    def close(self) -> None:
        if self.is_open:
            self.bridge.close()
            os.close(self.table)

    def connect(self, endpoint: "Endpoint") -> None:
        assert endpoint.link is not None
        for peer, link in self.connected.items():
            if peer.interface != endpoint.interface:
                endpoint.link.add_peer(peer.interface.ip)
                link.add_peer(endpoint.interface.ip)
        self.connected[endpoint] = endpoint.link
        self.publish()

    def disconnect(self, endpoint: "Endpoint") -> None:
        """Undo as much of `connect` as has happened."""
        self.connected.pop(endpoint, None)
        self.publish()
        if endpoint.is_guest:  # at once, as another is about to have its MAC address again
            self.bridge.delete_port(endpoint.port)
        if all(each.interface != endpoint.interface for each in self.connected):
            for link in self.connected.values():
                with suppress(ProcessLookupError, FileNotFoundError):  # no such route or neighbour
                    link.remove_peer(endpoint.interface.ip)
        if endpoint.is_guest:
            self.abort_connections(endpoint)

    def detach(self, endpoint: "Endpoint") -> None:
        """Stop a member's traffic, so that another can have its address. Its names stay."""
        self.bridge.set_attached(endpoint.port, False)
        endpoint.is_attached = False

    def attach(self, endpoint: "Endpoint") -> None:
        self.bridge.set_attached(endpoint.port, True)
        endpoint.is_attached = True

    def abort_connections(self, endpoint: "Endpoint") -> None:
        """End both sides of the connections between a detached member and the attached ones.

        A peer that only reads, as a database does in a transaction, would otherwise wait for ever.
        """
        peers = {
            each.interface.ip: link for each, link in self.connected.items() if each.is_attached
        }
        for link in peers.values():
            link.abort_connections({endpoint.interface.ip})
        if link_of_own := self.connected.get(endpoint):
            link_of_own.abort_connections(peers)

    def publish(self) -> None:
        records = dict.fromkeys(record for each in self.connected for record in each.records)
        names.publish(self.table, b"".join(records))


@dataclass(slots=True, eq=False)
class Endpoint:
    """One sandbox on one network."""

    network: PrivateNetwork
    number: int
    """That of its device, and of its place among the init's networks."""
    interface: IPv4Interface
    records: tuple[bytes, ...]
    is_guest: bool
    """If so, it has the address of a member that is detached."""
    link: Link | None = None
    is_attached: bool = True

    @property
    def device(self) -> str:
        return f"eth{self.number}"

    @property
    def port(self) -> int:
        return links.port_of(self.interface, is_guest=self.is_guest)


@dataclass(slots=True, eq=False)
class Endpoints:
    """One sandbox's place on all of its networks."""

    scope: Scope
    all: list[Endpoint] = field(default_factory=list)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while it joins or leaves a network."""

    @property
    def connected(self) -> bool:
        return all(each in each.network.connected for each in self.all)

    def addresses(self) -> dict[str, str]:
        return {each.network.name: str(each.interface.ip) for each in self.all}

    def interfaces(self) -> dict[str, str]:
        """Its address and prefix length on each network, which a restarted agent needs."""
        return {each.network.name: str(each.interface) for each in self.all}

    def files(self) -> tuple[NetworkFiles, ...]:
        networks = (each.network for each in self.all)
        return tuple(NetworkFiles(each.table, each.bridge.namespace) for each in networks)

    def add_links(self, instance: Instance) -> None:
        """Give a sandbox these interfaces and its DNS server. It has no peers yet."""
        with instance.network_namespace() as namespace, namespaces.inside(namespace):
            for each in self.all:
                each.network.bridge.add_port(each.port, namespace, each.device, each.interface.ip)
                each.link = Link(each.device, each.interface)
                each.link.bring_up(is_first=each.number == 0)
            links.divert_queries()
        for each in self.all:
            each.network.bridge.wait_for_port(each.port)

    def reopen(self, instance: Instance, joined: Mapping[str, Joined]) -> None:
        """Open the networks and links of a sandbox that an earlier agent connected."""
        assert isinstance(instance, NetworkMember)
        for each in self.all:
            if not each.network.is_open:
                later = joined.get(each.network.name)
                with instance.network_files(later.init_fds if later else each.number) as held:
                    each.network.open(held)
        with instance.network_namespace() as namespace, namespaces.inside(namespace):
            for each in self.all:
                each.link = each.network.connected[each] = Link(each.device, each.interface)
