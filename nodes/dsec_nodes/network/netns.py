"""Sets up a sandbox's network namespace so that all of its traffic goes to the egress proxy.

The default route leads to a TUN device that only the proxy reads, so a connection's first packet
waits there for a decision. The proxy sends that packet again with a mark, and the kernel then
either refuses the connection or redirects it to the proxy's listener. Later packets bypass the
device. Nothing changes in the host's own namespace.

A machine's namespace lies outside its guest, whose packets arrive on `TAP` and are forwarded to the
same TUN device. The guest's kernel is not trusted, so it may send any frame.
"""

import fcntl
import os
import socket
import struct
from contextlib import ExitStack, closing
from ipaddress import IPv4Interface
from pathlib import Path

from dsec_nodes.backend import Instance
from dsec_nodes.host.private_network import NAME_SERVER, RESOLVER
from dsec_nodes.host.vm_network import GATEWAY, GUEST_ADDRESS, TAP
from dsec_nodes.network import namespaces, netlink
from dsec_nodes.network import nftables as nft
from dsec_nodes.network.sockets import MTU, PacketMark, Sockets

BACKLOG = 256

_TABLE, _ACCEPTED = "dsec", "accepted"
_QUERY = (nft.UDP, nft.dport(53))
_DEVICE = "eth0"
_MEMBER_DEVICE = "egress"
"""Its name in a sandbox whose private networks have the usual names."""
_ADDRESS = IPv4Interface(GUEST_ADDRESS)
"""A container has the address that a guest would."""
_HAS_IPV6 = os.path.exists("/proc/sys/net/ipv6")
_TUNSETIFF, _TUNSETPERSIST, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x400454CB, 0x1, 0x1000


def _set_up_link(device: str, *, addressed: bool) -> None:
    index = socket.if_nametoindex(device)
    requests = [netlink.generate_no_ipv6_address(index)] if _HAS_IPV6 else []
    requests += [netlink.set_mtu(index, MTU), netlink.bring_up(index)]
    requests.append(netlink.add_default_route(index))
    if addressed:
        requests.append(netlink.add_address(index, _ADDRESS))
    with closing(netlink.Netlink()) as link:
        link.send(*requests)


def _install_rules(device: str, host: str, relay_port: int, dns_port: int) -> None:
    """A first packet is untracked, so that its marked copy can be redirected."""
    not_ours = [nft.sport(port, equal=False) for port in (relay_port, NAME_SERVER[1])]
    hold = [
        (nft.SYN_ACK, *not_ours, nft.count(_ACCEPTED)),
        (nft.mark(PacketMark.REFUSE), nft.TCP, nft.RESET),
        (nft.mark(PacketMark.REFUSE), nft.REJECT),
        (nft.mark(0), nft.oifname(device), nft.SYN, nft.NOTRACK),
    ]
    divert = [
        (nft.mark(PacketMark.ADMIT), nft.TCP, nft.dnat(host, relay_port)),
        (nft.daddr(RESOLVER), *_QUERY, nft.redirect(dns_port)),
        (nft.oifname(device), *_QUERY, nft.redirect(dns_port)),
    ]
    nft.install(
        _TABLE,
        nft.Chain("hold", "filter", nft.OUTPUT, nft.RAW, hold),
        nft.Chain("divert", "nat", nft.OUTPUT, nft.DSTNAT, divert),
        counters=[_ACCEPTED],
    )


def _install_guest_rules(dns_port: int) -> None:
    """Extra rules for a VM, which may reach the proxy's listeners only through a redirect."""
    hold = [
        (nft.iifname(TAP), nft.saddr(GUEST_ADDRESS, equal=False), nft.DROP),
        (nft.iifname(TAP), nft.SYN, nft.NOTRACK),
    ]
    divert = [(nft.iifname(TAP), *_QUERY, nft.dnat(GATEWAY, dns_port))]
    screen = [
        (nft.iifname(TAP, equal=False), nft.ACCEPT),
        (nft.CT_STATUS_DNAT, nft.ACCEPT),
        (nft.TCP, nft.RESET),
        (nft.REJECT,),
    ]
    nft.install(
        "guest",
        nft.Chain("hold", "filter", nft.PREROUTING, nft.RAW, hold),
        nft.Chain("divert", "nat", nft.PREROUTING, nft.DSTNAT, divert),
        nft.Chain("screen", "filter", nft.INPUT, nft.FILTER, screen),
    )


class NetnsSetup(Sockets):
    def __init__(self, instance: Instance, *, is_member: bool = False) -> None:
        """Create the device, sockets and rules, or take over those of a proxy that has ended.

        It blocks. The device of a member of private networks has no address, so a program that asks
        the kernel for its own gets the one that its peers can reach.
        """
        name = _MEMBER_DEVICE if is_member else _DEVICE
        with (
            ExitStack() as stack,
            instance.network_namespace() as namespace,
            namespaces.inside(namespace),
        ):
            device = stack.enter_context(open("/dev/net/tun", "r+b", buffering=0))
            request = struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI)
            fcntl.ioctl(device, _TUNSETIFF, request)
            # Without a proxy, new connections then wait for the next one.
            fcntl.ioctl(device, _TUNSETPERSIST, 1)
            has_guest = any(link == TAP for _, link in socket.if_nameindex())
            host = GATEWAY if has_guest else "127.0.0.1"
            listener = stack.enter_context(socket.create_server((host, 0), backlog=BACKLOG))
            dns = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            dns.bind((host, 0))
            sender = stack.enter_context(
                socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_RAW)
            )
            relay_port, dns_port = listener.getsockname()[1], dns.getsockname()[1]
            _install_rules(name, host, relay_port, dns_port)
            if has_guest:
                _install_guest_rules(dns_port)
                Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
                if _HAS_IPV6:
                    Path(f"/proc/sys/net/ipv6/conf/{TAP}/disable_ipv6").write_text("1")
            _set_up_link(name, addressed=not (has_guest or is_member))
            stack.pop_all()
        super().__init__(device, listener, dns, sender)


def accepts() -> int:
    """How many connections the workload has accepted, in the namespace that this thread is in."""
    return nft.packets_counted(_TABLE, _ACCEPTED)
