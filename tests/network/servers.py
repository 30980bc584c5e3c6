"""Serves HTTP, TLS, an echo, an HTTP proxy and DNS in its namespace, until its input ends."""

import itertools
import json
import socket
import ssl
import sys
import threading
from contextlib import suppress

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

CDN, OTHER, NODE = "198.51.100.1", "198.51.100.2", "10.77.0.1"
NAMES = {
    "pypi.test": [CDN],
    "files.pypi.test": [CDN],
    "npm.test": [CDN],
    "other.test": [OTHER],
    "node.test": [NODE],
    "mirror.test": ["10.78.0.1"],
    "loopback.test": ["127.0.0.1"],
    "link-local.test": ["169.254.77.1"],
    "rebinding.test": [OTHER, NODE],  # in turns
}
ZONES = {"10.77.0.2": NAMES, "10.77.0.3": {"pypi.test": [OTHER]}}
MEGABYTE = bytes(1 << 20)

heard = []


def http(connection):
    """Answers with the host that was asked for, or for `/N` with N MiB."""
    with connection.makefile("rb") as stream:
        while request := stream.readline():
            lines = iter(lambda: stream.readline().strip().decode(), "")
            headers = dict(line.lower().split(": ", 1) for line in lines)
            heard.append(f"http {headers.get('host')}")
            path = request.split()[1][1:]
            body = [MEGABYTE] * int(path) if path else [f"{headers.get('host')}\n".encode()]
            head = f"HTTP/1.1 200 OK\r\nContent-Length: {sum(map(len, body))}\r\n\r\n".encode()
            for part in (head, *body):
                connection.sendall(part)
            if headers.get("connection") == "close":
                break


def tls(connection):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("certificate.pem", "key.pem")
    with context.wrap_socket(connection, server_side=True) as secured:
        http(secured)


def echo(connection):
    """Speaks first, and last."""
    connection.sendall(b"hello\n")
    while chunk := connection.recv(1 << 16):
        connection.sendall(chunk)
    connection.sendall(b"bye\n")


def proxy(connection):
    """Takes CONNECT from `site:p@ss`, and plays the server at that port itself."""
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := connection.recv(1)):
        head += byte
    if b"Proxy-Authorization: Basic c2l0ZTpwQHNz\r\n" not in head:
        return connection.sendall(b"HTTP/1.1 407 Who\r\n\r\n")
    heard.append(f"connect {(target := head.split()[1].decode())}")
    if target.startswith("banned."):
        return connection.sendall(b"HTTP/1.1 403 No\r\n\r\n")
    connection.sendall(b"HTTP/1.0 200 Connection established\r\n\r\n")
    return HANDLERS[int(target.rpartition(":")[2])](connection)


HANDLERS = {80: http, 443: tls, 7: echo, 3128: proxy}


def serve(handler, connection):
    with connection, suppress(OSError, ValueError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        handler(connection)


def accept(listener, handler):
    while True:
        start(serve, handler, listener.accept()[0])


def resolve(server, zone):
    turns = {}
    while True:
        query, client = server.recvfrom(2048)
        response = dns.message.make_response(dns.message.from_wire(query), True)
        [question] = response.question
        name = question.name.to_text(omit_final_dot=True).lower()
        heard.append(f"dns {name}")
        if name not in zone:
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif question.rdtype == dns.rdatatype.A:
            address = next(turns.setdefault(name, itertools.cycle(zone[name])))
            response.answer.append(dns.rrset.from_text(question.name, 0, "IN", "A", address))
        server.sendto(response.to_wire(), client)


def start(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


if __name__ == "__main__":
    for port, handler in HANDLERS.items():
        start(accept, socket.create_server(("", port), backlog=1024), handler)
    print("ready", flush=True)
    for request in sys.stdin:
        if request == "dns\n":
            for address, zone in ZONES.items():
                server = socket.socket(type=socket.SOCK_DGRAM)
                server.bind((address, 53))
                start(resolve, server, zone)
        elif request.startswith("publish "):
            NAMES[request.split()[1]] = [CDN]
        print(json.dumps(heard), flush=True)
