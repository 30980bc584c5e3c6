"""A network's bridge and its members' links, in the kernel. All of this blocks.

Members do not use ARP: each has a permanent entry for each peer. The kernel's limit on other
entries, 1,024 by default, is for the whole host, so a few hundred members or a scan would reach it.
"""

import os
import socket
import time
from collections.abc import Container
from contextlib import ExitStack, closing, suppress
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from pathlib import Path
from typing import Self

from dsec_events.model.errors import Unavailable
from dsec_nodes.host.private_network import NAME_SERVER, RESOLVER
from dsec_nodes.network import namespaces, netlink
from dsec_nodes.network import nftables as nft
from dsec_nodes.network.netlink import Netlink
from dsec_nodes.network.private import connections

CARRIER_SECONDS = 10.0

_BRIDGE_INDEX = 100
"""Ports count on from it. The kernel takes up to a second over a veth with equal indexes."""
_TABLE, _CONNECTIONS = "names", "connections"
_GROUP_ADDRESSES = (IPv4Network("224.0.0.0/4"), IPv4Network("255.255.255.255/32"))
# A new namespace inherits the host's IPv4 settings.
_LINK_SETTINGS = (
    "ipv4/conf/{}/forwarding",
    "ipv4/conf/{}/accept_source_route",
    "ipv4/neigh/{}/mcast_solicit",
)


class Bridge:
    """A bridge, alone in a network namespace that lasts while any process has it open."""

    def __init__(self, namespace: int) -> None:
        """Keep a copy of `namespace`, which the thread must be in."""
        with ExitStack() as on_failure:
            self._netlink = on_failure.enter_context(closing(Netlink()))
            self.namespace = os.dup(namespace)
            on_failure.pop_all()

    @classmethod
    def create(cls) -> Self:
        with namespaces.inside_new() as namespace, closing(Netlink()) as requests:
            _set_if_present("ipv6/conf/default/disable_ipv6", 1)
            _set_if_present("bridge/bridge-nf-call-iptables", 0)
            requests.send(netlink.add_bridge(_BRIDGE_INDEX, "bridge"))
            return cls(namespace)

    @classmethod
    def open(cls, namespace: int) -> Self:
        with namespaces.inside(namespace):
            return cls(namespace)

    def close(self) -> None:
        self._netlink.close()
        os.close(self.namespace)

    def add_port(self, port: int, member: int, device: str, address: IPv4Address) -> None:
        """Add a veth pair, whose other end is `device` in the namespace `member`."""
        add = netlink.add_veth(port, _BRIDGE_INDEX, device, _mac(address), member)
        try:
            self._netlink.send(add)
        except FileExistsError:  # the kernel has not yet freed the last holder of this address
            self.delete_port(port)
            self._netlink.send(add)

    def delete_port(self, port: int) -> None:
        with suppress(OSError):  # it has gone with its member's namespace
            self._netlink.send(netlink.delete_link(port))

    def set_attached(self, port: int, is_attached: bool) -> None:
        """A port that is not attached passes no frames. Its member's link stays as it is."""
        self._netlink.send(netlink.set_bridge(port, _BRIDGE_INDEX if is_attached else 0))

    def wait_for_port(self, port: int) -> None:
        """Wait until a port passes frames, which a kernel thread sees to once both ends are up."""
        deadline = time.monotonic() + CARRIER_SECONDS
        while not self._netlink.is_operating(port):
            if time.monotonic() > deadline:
                raise Unavailable(f"its link did not come up in {CARRIER_SECONDS:g} s")
            time.sleep(0.001)


class Link:
    """A member's end of its veth pair. Make it while the thread is in the member's namespace."""

    def __init__(self, device: str, interface: IPv4Interface) -> None:
        self._device = device
        self._interface = interface
        self._index = socket.if_nametoindex(device)
        self._netlink = Netlink()

    def close(self) -> None:
        self._netlink.close()

    def bring_up(self, *, is_first: bool) -> None:
        """Configure a new link, from the member's namespace. It has no peers yet."""
        for setting in _LINK_SETTINGS:
            _set(setting.format(self._device), 0)
        _set_if_present(f"ipv6/conf/{self._device}/disable_ipv6", 1)
        self._netlink.send(
            netlink.bring_up(self._index),
            netlink.add_address(self._index, self._interface),
            netlink.add_route(self._interface.network, None),
            *(netlink.add_route(each, self._index) for each in _GROUP_ADDRESSES if is_first),
        )

    def add_peer(self, address: IPv4Address) -> None:
        self._netlink.send(
            netlink.add_neighbour(self._index, address, _mac(address)),
            netlink.add_route(IPv4Network(address), self._index),
        )

    def remove_peer(self, address: IPv4Address) -> None:
        self._netlink.send(
            netlink.delete_route(IPv4Network(address), self._index),
            netlink.delete_neighbour(self._index, address),
        )

    def abort_connections(self, peers: Container[object]) -> None:
        with self._netlink.namespace() as namespace:
            connections.abort(namespace, lambda each: each.peer in peers)


def divert_queries() -> None:
    """Send this namespace's DNS queries to the init. It leaves port 53 free for the workload."""
    resolver, divert = nft.daddr(RESOLVER), nft.dnat(None, NAME_SERVER[1])
    rules = [
        (resolver, nft.UDP, nft.dport(53), divert),
        (resolver, nft.TCP, nft.dport(53), nft.count(_CONNECTIONS), divert),
    ]
    before_the_proxys = nft.DSTNAT - 1
    chain = nft.Chain("divert", "nat", nft.OUTPUT, before_the_proxys, rules)
    nft.install(_TABLE, chain, counters=[_CONNECTIONS])


def diverted_connections() -> int:
    """How many TCP connections `divert_queries` has sent to this namespace's init."""
    return nft.packets_counted(_TABLE, _CONNECTIONS)


def delete_all(namespace: int) -> None:
    """Leave a network namespace nothing but its loopback."""
    with namespaces.inside(namespace), closing(Netlink()) as requests:
        for index, name in socket.if_nameindex():
            if name != "lo":
                with suppress(OSError):  # a fallback tunnel, which every namespace has
                    requests.send(netlink.delete_link(index))


def probe() -> None:
    """Raise `OSError` unless this kernel can make a bridge, a veth pair and a NAT rule."""
    with closing(Bridge.create()) as bridge, namespaces.inside_new() as member:
        bridge.add_port(_BRIDGE_INDEX + 2, member, "eth0", IPv4Address("10.0.0.2"))
        divert_queries()


def port_of(interface: IPv4Interface, *, is_guest: bool = False) -> int:
    """The index of an address's port. A guest has its own, beside that of the one it replaces."""
    first = _BRIDGE_INDEX + is_guest * interface.network.num_addresses
    return first + int(interface.ip) - int(interface.network.network_address)


def _mac(address: IPv4Address) -> bytes:
    return b"\x02\x42" + address.packed


def _set(setting: str, value: int) -> None:
    Path("/proc/sys/net", setting).write_text(str(value))


def _set_if_present(setting: str, value: int) -> None:
    with suppress(FileNotFoundError):
        _set(setting, value)
