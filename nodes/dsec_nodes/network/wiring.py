"""What the node puts in a sandbox's network namespace. It changes nothing in its own.

The default route leads to a TUN device that only the node reads, so a connection's first packet
waits there for a verdict. The node sends that packet again, marked, and the kernel then either
refuses the connection or hands it to the node's listener. No later packet passes the device.

A machine's namespace is one step outside its guest, whose packets come in by `TAP` and are
forwarded to the same device. That guest's kernel is not trusted, so it may send any frame.
"""

import fcntl
import os
import socket
import struct
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from ipaddress import IPv4Address
from pathlib import Path
from typing import NamedTuple

from dsec_events.errors import Unavailable
from dsec_nodes.backend import Instance
from dsec_nodes.container import linux
from dsec_nodes.machine.housing import GATEWAY
from dsec_nodes.machine.vmm import TAP

PROGRAM_SECONDS = 30
MTU = 65_520
BACKLOG = 256

_DEVICE = "eth0"
_TUNSETIFF, _TUNSETPERSIST, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x400454CB, 0x1, 0x1000
_SO_ORIGINAL_DST = 80
_SYN, _ACK = 0x02, 0x10
_PROTOCOLS = {1: "icmp", 6: "tcp", 17: "udp"}

# Every sandbox has the same address, from a block that is never routed (RFC 7335).
_ADDRESS = "192.0.0.2"
_LINKS = f"""
    link set {_DEVICE} mtu {MTU} addrgenmode none
    link set {_DEVICE} up
    route replace default dev {_DEVICE}
"""


class Verdict(IntEnum):
    """A packet's mark. The sandbox lacks the capability to set one."""

    ADMIT = 1
    REFUSE = 2


def _ruleset(host: str, relay_port: int, dns_port: int) -> str:
    """The first packet is not tracked, so that its marked copy can still be redirected."""
    return f"""
        flush ruleset
        table ip dsec {{
            chain hold {{
                type filter hook output priority raw
                meta mark {Verdict.REFUSE} meta l4proto tcp reject with tcp reset
                meta mark {Verdict.REFUSE} reject
                meta mark 0 oifname "{_DEVICE}" tcp flags & (syn | ack) == syn notrack
            }}
            chain divert {{
                type nat hook output priority -100
                meta mark {Verdict.ADMIT} meta l4proto tcp dnat to {host}:{relay_port}
                ip daddr 127.0.0.11 udp dport 53 redirect to :{dns_port}
                oifname "{_DEVICE}" udp dport 53 redirect to :{dns_port}
            }}
        }}
    """


def _guest_ruleset(dns_port: int) -> str:
    """A guest reaches the node's listeners only where a rule has sent it there."""
    return f"""
        table ip guest {{
            chain hold {{
                type filter hook prerouting priority raw
                iifname "{TAP}" ip saddr != {_ADDRESS} drop
                iifname "{TAP}" tcp flags & (syn | ack) == syn notrack
            }}
            chain divert {{
                type nat hook prerouting priority -100
                iifname "{TAP}" udp dport 53 dnat to {GATEWAY}:{dns_port}
            }}
            chain screen {{
                type filter hook input priority filter
                iifname != "{TAP}" accept
                ct status dnat accept
                meta l4proto tcp reject with tcp reset
                reject
            }}
        }}
    """


class Endpoint(NamedTuple):
    address: IPv4Address
    port: int


class Packet(NamedTuple):
    data: bytes
    protocol: str
    source_port: int
    to: Endpoint

    @property
    def opens_connection(self) -> bool:
        return self.protocol == "tcp" and _payload(self.data)[13] & (_SYN | _ACK) == _SYN


def _payload(packet: bytes) -> bytes:
    start = (packet[0] & 0x0F) * 4
    return packet[start : start + 20].ljust(20, b"\0")


class Wiring:
    def __init__(self, instance: Instance) -> None:
        """Blocks. It takes over what an earlier agent left."""
        with ExitStack() as stack, _inside(instance):
            self.device = stack.enter_context(open("/dev/net/tun", "r+b", buffering=0))
            request = struct.pack("16sH22x", _DEVICE.encode(), _IFF_TUN | _IFF_NO_PI)
            fcntl.ioctl(self.device, _TUNSETIFF, request)
            # Without an agent, new connections then wait for the next one.
            fcntl.ioctl(self.device, _TUNSETPERSIST, 1)
            has_guest = any(name == TAP for _, name in socket.if_nameindex())
            host = GATEWAY if has_guest else "127.0.0.1"
            self.listener = stack.enter_context(socket.create_server((host, 0), backlog=BACKLOG))
            self.dns = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            self.dns.bind((host, 0))
            self._sender = stack.enter_context(
                socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_RAW)
            )
            os.set_blocking(self.device.fileno(), False)
            for each in (self.listener, self.dns, self._sender):
                each.setblocking(False)
            relay_port, dns_port = self.listener.getsockname()[1], self.dns.getsockname()[1]
            rules, links = _ruleset(host, relay_port, dns_port), _LINKS
            if has_guest:
                rules += _guest_ruleset(dns_port)
                Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
                with suppress(FileNotFoundError):  # the host has no IPv6
                    Path(f"/proc/sys/net/ipv6/conf/{TAP}/disable_ipv6").write_text("1")
            else:
                links += f"address replace {_ADDRESS}/32 dev {_DEVICE}"
            _run("nftables", ["nft", "-f", "-"], rules)
            _run("iproute2", ["ip", "-batch", "-"], links)
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    def receive(self) -> Packet | None:
        data = self.device.read(MTU)
        if not data or data[0] >> 4 != 4:
            return None
        protocol = _PROTOCOLS.get(data[9], f"protocol {data[9]}")
        source, port = struct.unpack_from("!HH", _payload(data))
        return Packet(data, protocol, source, Endpoint(IPv4Address(data[16:20]), port))

    def answer(self, packet: Packet, verdict: Verdict) -> None:
        self._sender.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, verdict)
        # The kernel reports a refusal as an error. After any other, the sandbox sends again.
        with suppress(OSError):
            self._sender.sendto(packet.data, (str(packet.to.address), 0))


def destination(accepted: socket.socket) -> Endpoint:
    """Where a connection was going before it was handed to the listener."""
    port, address = struct.unpack(
        "!2xH4s8x", accepted.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
    )
    return Endpoint(IPv4Address(address), port)


@contextmanager
def _inside(instance: Instance) -> Iterator[None]:
    """Move this thread alone. Sockets and programs stay in the namespace that they began in."""
    with open("/proc/thread-self/ns/net", "rb") as home, instance.network_namespace() as theirs:
        if os.path.sameopenfile(home.fileno(), theirs):
            raise Unavailable("the sandbox has no network namespace of its own")
        linux.syscall("setns", theirs, linux.CLONE_NEWNET)
        try:
            yield
        finally:
            linux.syscall("setns", home.fileno(), linux.CLONE_NEWNET)


def _run(package: str, argv: list[str], script: str) -> None:
    try:
        subprocess.run(
            argv,
            input=script,
            env={"PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"},
            capture_output=True,
            text=True,
            timeout=PROGRAM_SECONDS,
            check=True,
        )
    except FileNotFoundError:
        raise Unavailable(f"a sandbox's network needs `{argv[0]}`: install {package}") from None
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        cause = str(error.stderr or error).strip()
        raise Unavailable(f"`{argv[0]}` could not set up the sandbox's network: {cause}") from None
