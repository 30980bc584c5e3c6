"""The few rtnetlink requests that sandboxes' networks need, under the kernel's names.

They are packed here because `ip -batch` and pyroute2 each take 2 ms for a few requests, and a new
member has to be added to each of its peers.
"""

import fcntl
import os
import socket
import struct
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from typing import NamedTuple

_HEADER = struct.Struct("IHHII")
_LINK = struct.Struct("4xiII")
_ROUTE = struct.Struct("BB2xBBBB4x")
_ATTRIBUTE = struct.Struct("HH")
_REPLY_BYTES = 32 << 10

_SIOCGSKNS = 0x894C
_NLMSG_ERROR, _NLMSG_DONE, _NLA_TYPE_MASK, _NLM_F_DUMP = 2, 3, 0x3FFF, 0x300
_RTM_NEWLINK, _RTM_DELLINK, _RTM_GETLINK, _RTM_NEWADDR = 16, 17, 18, 20
_RTM_NEWROUTE, _RTM_DELROUTE, _RTM_NEWNEIGH, _RTM_DELNEIGH = 24, 25, 28, 29
_NLM_F_REQUEST, _NLM_F_REPLACE, _NLM_F_EXCL, NLM_F_CREATE = 1, 0x100, 0x200, 0x400
_NEW, _REPLACE = NLM_F_CREATE | _NLM_F_EXCL, NLM_F_CREATE | _NLM_F_REPLACE
_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_MASTER, _IFLA_OPERSTATE, _IFLA_LINKINFO = 1, 3, 10, 16, 18
_IFLA_MTU, _IFLA_AF_SPEC, _IFLA_INET6_ADDR_GEN_MODE, _IN6_ADDR_GEN_MODE_NONE = 4, 26, 8, 1
_IFLA_NET_NS_FD, _IFLA_NUM_TX_QUEUES, _IFLA_NUM_RX_QUEUES = 28, 31, 32
_IFLA_INFO_KIND, _IFLA_INFO_DATA, _VETH_INFO_PEER, _IFLA_BR_MCAST_SNOOPING = 1, 2, 1, 23
_IFF_UP, _IF_OPER_UP = 1, 6
_IFA_LOCAL, _IFA_BROADCAST = 2, 4
_RTA_DST, _RTA_OIF, _RT_TABLE_MAIN, _RT_TABLE_LOCAL = 1, 4, 254, 255
_RTPROT_BOOT, _RTPROT_STATIC, _RT_SCOPE_LINK = 3, 4, 253
_RTN_UNICAST, _RTN_UNREACHABLE = 1, 7
_NDA_DST, _NDA_LLADDR, _NUD_PERMANENT = 1, 2, 0x80


class Request(NamedTuple):
    kind: int
    flags: int
    body: bytes


class Netlink:
    """A socket for the network namespace that the calling thread is in. It blocks."""

    def __init__(self, protocol: int = socket.NETLINK_ROUTE) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            self._socket.close()

    def send(self, *requests: Request) -> bytes:
        """Send a batch, and return the last data in reply. Raises the first error as `OSError`."""
        return [b"", *self._exchange(requests)][-1][_HEADER.size :]

    def dump(self, kind: int, body: bytes) -> Iterator[bytes]:
        """Yield each object that a request lists."""
        for reply in self._exchange([Request(kind, _NLM_F_DUMP, body)]):
            at = 0
            while at < len(reply):
                size, found = _HEADER.unpack_from(reply, at)[:2]
                if found != _NLMSG_DONE:
                    yield reply[at + _HEADER.size : at + size]
                at += size + -size % 4

    @contextmanager
    def namespace(self) -> Iterator[int]:
        """Open the network namespace that it acts on."""
        with open(fcntl.ioctl(self._socket, _SIOCGSKNS), "rb") as namespace:
            yield namespace.fileno()

    def _exchange(self, requests: Iterable[Request]) -> list[bytes]:
        batch = b"".join(
            _HEADER.pack(_HEADER.size + len(body), kind, flags | _NLM_F_REQUEST, 0, 0) + body
            for kind, flags, body in requests
        )
        replies = []
        with self._lock:
            self._socket.send(batch)
            with suppress(BlockingIOError):  # the kernel has queued all replies by now
                while True:
                    replies.append(self._socket.recv(_REPLY_BYTES, socket.MSG_DONTWAIT))
        for reply in replies:
            if _HEADER.unpack_from(reply)[1] == _NLMSG_ERROR:
                error, _, kind = struct.unpack_from("iIH", reply, _HEADER.size)
                raise OSError(-error, f"{os.strerror(-error)} in netlink request {kind}")
        return replies

    def is_operating(self, index: int) -> bool:
        """Whether the kernel has noticed that a link has a carrier."""
        link = self.send(Request(_RTM_GETLINK, 0, _LINK.pack(index, 0, 0)))
        return value_of(_IFLA_OPERSTATE, link[_LINK.size :])[0] == _IF_OPER_UP


def add_bridge(index: int, name: str) -> Request:
    """Add a bridge that passes multicast to all of its ports."""
    info = _link_info("bridge", attribute(_IFLA_BR_MCAST_SNOOPING, b"\0"))
    body = _LINK.pack(index, _IFF_UP, _IFF_UP) + attribute(_IFLA_IFNAME, name) + info
    return Request(_RTM_NEWLINK, _NEW, body)


def add_veth(index: int, bridge: int, peer_name: str, peer_mac: bytes, namespace: int) -> Request:
    """Add a port to a bridge. Its other end is in `namespace`, and is down."""
    queues = attribute(_IFLA_NUM_TX_QUEUES, 1) + attribute(_IFLA_NUM_RX_QUEUES, 1)
    peer = _LINK.pack(0, 0, 0) + queues + attribute(_IFLA_IFNAME, peer_name)
    peer += attribute(_IFLA_ADDRESS, peer_mac) + attribute(_IFLA_NET_NS_FD, namespace)
    body = _LINK.pack(index, _IFF_UP, _IFF_UP) + queues + attribute(_IFLA_MASTER, bridge)
    body += _link_info("veth", attribute(_VETH_INFO_PEER, peer))
    return Request(_RTM_NEWLINK, _NEW, body)


def delete_link(index: int) -> Request:
    return Request(_RTM_DELLINK, 0, _LINK.pack(index, 0, 0))


def set_bridge(index: int, bridge: int) -> Request:
    """Make a link a port of that bridge, or with 0 of none."""
    return Request(_RTM_NEWLINK, 0, _LINK.pack(index, 0, 0) + attribute(_IFLA_MASTER, bridge))


def bring_up(index: int) -> Request:
    return Request(_RTM_NEWLINK, 0, _LINK.pack(index, _IFF_UP, _IFF_UP))


def set_mtu(index: int, mtu: int) -> Request:
    return Request(_RTM_NEWLINK, 0, _LINK.pack(index, 0, 0) + attribute(_IFLA_MTU, mtu))


def generate_no_ipv6_address(index: int) -> Request:
    mode = attribute(_IFLA_INET6_ADDR_GEN_MODE, bytes([_IN6_ADDR_GEN_MODE_NONE]))
    options = attribute(_IFLA_AF_SPEC, attribute(socket.AF_INET6, mode))
    return Request(_RTM_NEWLINK, 0, _LINK.pack(index, 0, 0) + options)


def add_address(index: int, interface: IPv4Interface) -> Request:
    body = struct.pack("BB2xi", socket.AF_INET, interface.network.prefixlen, index)
    body += attribute(_IFA_LOCAL, interface.ip.packed)
    if interface.network.num_addresses > 1:
        body += attribute(_IFA_BROADCAST, interface.network.broadcast_address.packed)
    return Request(_RTM_NEWADDR, _REPLACE, body)


def add_default_route(index: int) -> Request:
    fields = (socket.AF_INET, 0, _RT_TABLE_MAIN, _RTPROT_BOOT, _RT_SCOPE_LINK, _RTN_UNICAST)
    return Request(_RTM_NEWROUTE, _REPLACE, _ROUTE.pack(*fields) + attribute(_RTA_OIF, index))


def add_route(to: IPv4Network, index: int | None) -> Request:
    """Route to a link, or with `None` nowhere.

    The route is in the table `local`, which goes before the one that `ip route` shows.
    """
    return Request(_RTM_NEWROUTE, _REPLACE, _route(to, index))


def delete_route(to: IPv4Network, index: int) -> Request:
    return Request(_RTM_DELROUTE, 0, _route(to, index))


def add_neighbour(index: int, address: IPv4Address, mac: bytes) -> Request:
    body = _neighbour(index, address) + attribute(_NDA_LLADDR, mac)
    return Request(_RTM_NEWNEIGH, _REPLACE, body)


def delete_neighbour(index: int, address: IPv4Address) -> Request:
    return Request(_RTM_DELNEIGH, 0, _neighbour(index, address))


def _route(to: IPv4Network, index: int | None) -> bytes:
    scope, kind = (0, _RTN_UNREACHABLE) if index is None else (_RT_SCOPE_LINK, _RTN_UNICAST)
    fields = (socket.AF_INET, to.prefixlen, _RT_TABLE_LOCAL, _RTPROT_STATIC, scope, kind)
    body = _ROUTE.pack(*fields) + attribute(_RTA_DST, to.network_address.packed)
    return body if index is None else body + attribute(_RTA_OIF, index)


def _neighbour(index: int, address: IPv4Address) -> bytes:
    body = struct.pack("B3xiH2x", socket.AF_INET, index, _NUD_PERMANENT)
    return body + attribute(_NDA_DST, address.packed)


def _link_info(kind: str, data: bytes) -> bytes:
    info = attribute(_IFLA_INFO_KIND, kind) + attribute(_IFLA_INFO_DATA, data)
    return attribute(_IFLA_LINKINFO, info)


def attribute(kind: int, value: bytes | str | int) -> bytes:
    if isinstance(value, int):
        value = struct.pack("I", value)
    elif isinstance(value, str):
        value = value.encode() + b"\0"
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def value_of(kind: int, attributes: bytes) -> bytes:
    at = 0
    while (found := _ATTRIBUTE.unpack_from(attributes, at))[1] & _NLA_TYPE_MASK != kind:
        at += found[0] + -found[0] % 4
    return attributes[at + _ATTRIBUTE.size : at + found[0]]
