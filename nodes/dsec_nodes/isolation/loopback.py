"""The steps that bring up a sandbox's loopback interface, with its host name's address."""

import socket
import struct

from dsec_nodes.host import linux
from dsec_nodes.isolation.plan import Plan

HOST_ADDRESS = "127.0.1.1"
"""What a sandbox's host name resolves to. Java looks for an interface that lists this address."""

_INDEX, _PREFIX_LENGTH = 1, 8
_RTM_NEWADDR, _NLM_F_REQUEST, _NLM_F_CREATE, _RT_SCOPE_HOST, _IFA_LOCAL = 20, 1, 0x400, 254, 2


def bring_up(plan: Plan) -> None:
    netlink = plan.result("socket", socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
    plan.call("ioctl", netlink, linux.SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", linux.IFF_UP))
    # An ioctl can add a second address only under another name, such as `lo:1`.
    body = struct.pack("BBxBI", socket.AF_INET, _PREFIX_LENGTH, _RT_SCOPE_HOST, _INDEX)
    body += struct.pack("HH4s", 8, _IFA_LOCAL, socket.inet_aton(HOST_ADDRESS))
    header = struct.pack("IHH8x", 16 + len(body), _RTM_NEWADDR, _NLM_F_REQUEST | _NLM_F_CREATE)
    plan.call("write", netlink, header + body, len(header + body))
    plan.call("close", netlink)
