"""Aborts TCP connections from outside their programs, as `ss --kill` does. It blocks."""

import errno
import fcntl
import os
import socket
import struct
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import NamedTuple

from dsec_nodes.host import linux
from dsec_nodes.network import namespaces
from dsec_nodes.network.netlink import Netlink, Request

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _SOCK_DESTROY = 4, 20, 21
_ESTABLISHED, _FIN_WAIT1, _FIN_WAIT2 = 1, 4, 5
_AWAITING_PEER = 1 << _ESTABLISHED | 1 << _FIN_WAIT1 | 1 << _FIN_WAIT2
_REQUEST = struct.Struct("BB2xI48s")
_SOCKET = struct.Struct("4x48s16xI")
_PEER = slice(20, 36)


class Connection(NamedTuple):
    peer: IPv4Address | IPv6Address
    inode: int


def abort(namespace: int, is_chosen: Callable[[Connection], bool]) -> None:
    """Its program gets `ECONNABORTED`, and a peer that can be reached gets a reset."""
    with namespaces.inside(namespace), closing(Netlink(_NETLINK_SOCK_DIAG)) as requests:
        for family in (socket.AF_INET, socket.AF_INET6):
            for found in requests.dump(_SOCK_DIAG_BY_FAMILY, _request(family, b"")):
                id, inode = _SOCKET.unpack_from(found)
                if is_chosen(Connection(_address(family, id[_PEER]), inode)):
                    with suppress(FileNotFoundError):  # it has just closed
                        requests.send(Request(_SOCK_DESTROY, 0, _request(family, id)))


def abort_those_of(namespace: int, threads: Iterable[str]) -> None:
    """Abort the connections of some of the processes in a namespace, which are frozen."""
    files: set[str] = set()
    for process in {*threads}.intersection(os.listdir("/proc")):  # which lists no other threads
        with suppress(FileNotFoundError, ProcessLookupError):
            files.update(map(os.readlink, Path("/proc", process, "fd").iterdir()))
    abort(namespace, lambda each: f"socket:[{each.inode}]" in files)


def probe() -> None:
    """Raise `OSError` unless this kernel can abort a connection."""
    with ExitStack() as stack:
        with namespaces.inside_new() as made:
            stack.callback(os.close, namespace := os.dup(made))
            client = stack.enter_context(socket.socket())
            fcntl.ioctl(client, linux.SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", linux.IFF_UP))
            server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            client.connect(server.getsockname())
        abort(namespace, lambda each: each.inode == os.fstat(client.fileno()).st_ino)
        if client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != errno.ECONNABORTED:
            raise OSError(errno.EOPNOTSUPP, "the connection went on")


def _request(family: int, id: bytes) -> bytes:
    return _REQUEST.pack(family, socket.IPPROTO_TCP, _AWAITING_PEER, id)


def _address(family: int, packed: bytes) -> IPv4Address | IPv6Address:
    if family == socket.AF_INET:
        return IPv4Address(packed[:4])
    return IPv6Address(packed).ipv4_mapped or IPv6Address(packed)
