import os

import aiohttp

from tests.gateways.e2b.conftest import headers_of, http

# It echoes a POST, and the short messages of a WebSocket.
SERVER = r"""
import base64, hashlib, http.server

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = b""
        while "Transfer-Encoding" in self.headers and (size := int(self.rfile.readline(), 16)):
            body += self.rfile.read(size + 2)[:-2]
        body += self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.wfile.write(f"HTTP/1.0 201 OK\r\n\r\n{self.path}\n{self.headers}".encode() + body)

    def do_GET(self):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        self.send_header("Sec-WebSocket-Accept", accept)
        self.end_headers()
        while head := self.rfile.read(6):
            data = bytes(b ^ head[2 + i % 4] for i, b in enumerate(self.rfile.read(head[1] & 127)))
            self.wfile.write(bytes([head[0], len(data)]) + data)

server = http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler)
print("listening", flush=True)
server.serve_forever()
"""


async def test_http_and_websocket_reach_a_port_by_its_host_or_by_headers(create):
    sandbox, url = create("python", allow_internet_access=False), os.environ["E2B_SANDBOX_URL"]
    next(iter(sandbox.commands.run(SERVER, shell=["python3", "-c"], background=True)))
    host, large = {"Host": sandbox.get_host(8000)}, os.urandom(1 << 20)
    status, answer = http("POST", "/files?a=%2F", large, host)
    assert (status, answer.split()[0], answer.endswith(large)) == (201, b"/files?a=%2F", True)
    by_headers = headers_of(sandbox) | {"E2b-Sandbox-Port": "8000"}
    by_headers["X-Token"] = f"Bearer {os.environ['E2B_API_KEY']}"
    status, answer = http("POST", "/", iter([b"in ", b"chunks"]), by_headers)
    assert (status, answer.endswith(b"in chunks"), b"Token" in answer) == (201, True, False)
    async with aiohttp.ClientSession() as session, session.ws_connect(url, headers=host) as socket:
        for text in ("one", "two"):
            await socket.send_str(text)
            assert await socket.receive_str() == text
    status, answer = http("GET", "/", None, {"Host": sandbox.get_host(8001)})
    assert (status, b"port is not open" in answer) == (502, True)


def test_a_port_needs_its_own_sandboxs_secret(create, sandbox):
    def status(host, **headers):
        return http("GET", "/", None, {"Host": host, **headers})[0]

    private = create(allow_internet_access=False, network={"allow_public_traffic": False})
    token, closed, refused = {"E2b-Traffic-Access-Token": private.traffic_access_token}, 502, 403
    assert (status(sandbox.get_host(1)), status(private.get_host(1))) == (closed, refused)
    assert status(private.get_host(1), **token) == closed
    assert (
        status(private.get_host(1).replace(private.sandbox_id, sandbox.sandbox_id), **token)
        == refused
    )
    assert status("a", **{"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "1"}) == refused
