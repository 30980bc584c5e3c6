import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec

REVERSER = """
import socketserver

class Reverse(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.read()[::-1])

server = socketserver.ThreadingTCPServer(("127.0.0.1", 8000), Reverse)
print("listening", flush=True)
server.serve_forever()
"""


def exchange(forward, data):
    with socket.create_connection((forward.host, forward.port), timeout=30) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as reply:
            return reply.read()


def test_connections_reach_a_server_and_each_way_ends_by_itself(debian):
    next(debian.start(["python3", "-c", REVERSER]).stream())
    messages = [random.Random(size).randbytes(size) for size in (0, 1, 70_000, 5 << 20)]
    with debian.forward(8000) as forward, ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda data: exchange(forward, data), messages))
    assert replies == [data[::-1] for data in messages]
    with pytest.raises(ConnectionRefusedError):
        exchange(forward, b"")


def test_a_port_that_nothing_listens_on_hangs_up(box, caplog):
    with box.forward(8000) as forward:
        assert exchange(forward, b"") == b""
        with pytest.raises(dsec.InvalidRequest, match="cannot listen"):
            box.forward(8000, forward.port)
    assert "refused" in caplog.text


def test_a_server_that_hangs_up_first_is_heard(debian):
    debian.write("/www/page", "hello")
    server = debian.start("python3 -u -m http.server -b 127.0.0.1 8000", cwd="/www")
    next(server.stream())
    with (
        debian.forward(8000) as forward,
        socket.create_connection((forward.host, forward.port), timeout=10) as connection,
        connection.makefile("rb") as reply,
    ):
        connection.sendall(b"GET /page HTTP/1.0\r\n\r\n")
        assert reply.read().endswith(b"\r\n\r\nhello")


def test_one_connection_needs_no_local_port_and_says_when_nothing_listens(debian):
    with debian.connect(8000) as connection, pytest.raises(dsec.NotFound, match="refused"):
        connection.read()
    next(debian.start(["python3", "-c", REVERSER], id="server").stream())
    assert [step.id for step in debian.steps(running=True)] == ["server"]
    with debian.connect(8000) as connection:
        assert (connection.write("ab"), connection.write("c", close=True)) == (True, False)
        assert (connection.read(), connection.read()) == (b"cba", b"")
