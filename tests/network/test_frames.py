"""A guest's kernel can send any frame. Here the test holds its end of a real VM's link."""

import fcntl
import select
import socket
import struct
import subprocess
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import pytest

from dsec_events.model.spec import Spec
from dsec_nodes.host.vm_network import GATEWAY, GATEWAY_MAC, MAC, TAP
from dsec_nodes.machine.vm_resources import VmResourceManager
from dsec_nodes.network import namespaces
from dsec_nodes.network.netns import NetnsSetup, PacketMark
from tests.network.world import CDN
from tests.waiting import until

GUEST = "192.0.0.2"
TUNSETIFF, IFF_TAP_NO_PI = 0x400454CA, 0x1002
SYN, RST, ACK = 2, 4, 16


@pytest.fixture
def machine(tmp_path):
    vm_hosts = VmResourceManager(tmp_path)
    vm_host = vm_hosts.create("m", Spec(image="any"), 64)

    @contextmanager
    def network_namespace():
        with vm_host.network_namespace.open() as namespace:
            yield namespace.fileno()

    made = SimpleNamespace(network_namespace=network_namespace)
    with ExitStack() as stack:
        stack.callback(vm_hosts.close)
        stack.callback(vm_hosts.destroy, "m")
        with made.network_namespace() as namespace, namespaces.inside(namespace):
            made.card = stack.enter_context(open("/dev/net/tun", "r+b", buffering=0))
            fcntl.ioctl(made.card, TUNSETIFF, struct.pack("16sH22x", TAP.encode(), IFF_TAP_NO_PI))
            subprocess.run(["ip", "neigh", "add", GUEST, "lladdr", MAC, "dev", TAP], check=True)
        yield made


def checksum(data):
    total = sum(struct.unpack(f"!{len(data) // 2}H", data)) % 0xFFFF
    return struct.pack("!H", 0xFFFF - total)


def send(machine, kind, packet):
    machine.card.write(bytes.fromhex(f"{GATEWAY_MAC}{MAC}{kind}".replace(":", "")) + packet)


def send_syn(machine, source, to, port):
    addresses = socket.inet_aton(source) + socket.inet_aton(to)
    tcp = struct.pack("!HHIIBBH", 40000, port, 1, 0, 5 << 4, SYN, 1000)
    tcp += checksum(addresses + struct.pack("!HH", 6, 20) + tcp) + bytes(2)
    head = struct.pack("!BxHHHBB", 0x45, 40, 1, 0, 64, 6)
    send(machine, "0800", head + checksum(head + addresses) + addresses + tcp)


def ready(source):
    assert select.select([source], [], [], 30)[0], "nothing came"


def reply(machine):
    """The source and the flags of the next TCP segment that comes to the guest."""
    while True:
        ready(machine.card)
        frame = machine.card.read(2000)
        if frame[12:14] == b"\x08\0" and frame[23] == 6:
            return socket.inet_ntoa(frame[26:30]), frame[47]


def test_only_the_guests_own_source_address_is_accepted(machine):
    with closing(NetnsSetup(machine)) as netns:
        for port, source in enumerate(("192.0.0.3", "198.51.100.9", GUEST), 1):
            send_syn(machine, source, CDN, port)
        ready(netns.device)
        assert netns.receive().to.port == 3


@pytest.mark.parametrize(
    ("mark", "flags"), [(PacketMark.ADMIT, SYN | ACK), (PacketMark.REFUSE, RST | ACK)]
)
def test_the_listener_is_reached_only_by_a_marked_packet(machine, mark, flags):
    with closing(NetnsSetup(machine)) as netns:
        send_syn(machine, GUEST, *netns.listener.getsockname())
        assert reply(machine) == (GATEWAY, RST | ACK)
        send_syn(machine, GUEST, CDN, 80)
        ready(netns.device)
        netns.reinject(netns.receive(), mark)
        assert reply(machine) == (CDN, flags)


def test_ipv6_is_dropped(machine):
    def heard():
        addresses = b"".join(socket.inet_pton(socket.AF_INET6, a) for a in ("fe80::2", "ff02::1"))
        udp = struct.pack("!HHH", 1, listener.getsockname()[1], 8)
        udp += checksum(addresses + struct.pack("!HH", 8, 17) + udp)
        send(machine, "86dd", struct.pack("!IHBB", 6 << 28, 8, 17, 64) + addresses + udp)
        try:  # the write has delivered it, or never will
            return listener.recv(1, socket.MSG_DONTWAIT) == b""
        except BlockingIOError:
            return False

    with machine.network_namespace() as namespace, namespaces.inside(namespace):
        listener = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    with listener:
        listener.bind(("::", 0))
        until(heard)  # the kernel sets IPv6 up a moment after the link has a carrier
        with closing(NetnsSetup(machine)):
            assert not heard()
