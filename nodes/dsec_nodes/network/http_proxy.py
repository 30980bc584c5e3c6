"""Tunnels connections through a site's HTTP proxy, with CONNECT.

At such a site a node often cannot resolve outside names. A sandbox then gets a *placeholder*: an
address that is never routed, and stands for the name until the proxy resolves it.
"""

import asyncio
import base64
import hashlib
import re
import socket
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network
from typing import Self
from urllib.parse import unquote_to_bytes, urlsplit

from dsec_events.model.network import is_host_name

PLACEHOLDERS = IPv4Network("240.0.0.0/5")
REACH_SECONDS = 15
MAX_ANSWER_BYTES = 16 << 10
_LOCAL_DOMAINS = ("localhost", "localdomain", "local", "internal", "arpa")
_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})\b")
_NEEDS_PASSWORD = (401, 407)  # Tinyproxy answers a wrong one with the first


@dataclass(frozen=True, slots=True)
class HttpProxy:
    host: str | IPv4Address
    port: int
    headers: str = field(default="", repr=False)

    @classmethod
    def parse(cls, url: object) -> Self:
        """Read `http://[USER:PASSWORD@]HOST[:PORT]`. An error never repeats the password."""
        try:
            parts = urlsplit(url if isinstance(url, str) else "")
            name, port = parts.hostname or "", parts.port or 80
            host = name if is_host_name(name) else IPv4Address(name)
            is_valid = parts.scheme == "http" and parts.path + parts.query + parts.fragment in (
                "",
                "/",
            )
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ValueError("it is a URL such as http://proxy.example.org:3128")
        if parts.username is None:
            return cls(host, port)
        login = base64.b64encode(unquote_to_bytes(f"{parts.username}:{parts.password or ''}"))
        return cls(host, port, f"Proxy-Authorization: Basic {login.decode()}\r\n")

    async def tunnel(self, link: socket.socket, host: str, port: int) -> int:
        """Ask for a tunnel on a socket that is connected to the proxy, and return the HTTP status.

        Raises `OSError` for a fault of the proxy itself, which says nothing about the server.
        """
        loop = asyncio.get_running_loop()
        request = f"CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}:{port}\r\n{self.headers}\r\n"
        await loop.sock_sendall(link, request.encode())
        answer = bytearray()
        while not answer.endswith((b"\n\r\n", b"\n\n")):  # by the byte: the server's may follow
            if len(answer) >= MAX_ANSWER_BYTES or not (byte := await loop.sock_recv(link, 1)):
                raise OSError("it did not answer in HTTP")
            answer += byte
        if not (found := _STATUS.match(answer)):
            raise OSError("it did not answer in HTTP")
        if int(found[1]) in _NEEDS_PASSWORD:
            raise OSError("it wants a user and a password that it knows")
        return int(found[1])


def placeholders(name: str) -> list[IPv4Address]:
    """A name's placeholder. One that could mean the proxy's own host or its cloud's has none."""
    if "." not in name or name.rpartition(".")[2] in _LOCAL_DOMAINS:
        return []
    number = int.from_bytes(hashlib.sha256(name.encode()).digest()[:4])
    return [PLACEHOLDERS[number % PLACEHOLDERS.num_addresses]]
