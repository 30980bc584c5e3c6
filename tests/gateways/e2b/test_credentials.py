import asyncio
import json
import re
import struct

import e2b
import pytest
from aiohttp import web

from dsec_gateways.e2b import api
from dsec_gateways.server import Token, listen, serving
from tests.gateways.e2b.conftest import headers_of, http

STREAM = {"Content-Type": "application/connect+json"}
UNARY = {"Content-Type": "application/json"}


def envelope(message):
    return struct.pack(">BI", 0, len(message)) + message


def code_of(answer):
    """The code of an error, be it of REST, of a unary call or at the end of a stream."""
    return (json.loads(answer[5:])["error"] if answer[0] == 2 else json.loads(answer))["code"]


def test_no_route_answers_without_its_credential_or_to_another_sandboxs(create, sandbox):
    api.add_to(app := web.Application(), None, None, Token())
    routes = [(it.method, it.resource.canonical) for it in app.router.routes()]
    assert len(routes) > 50
    stranger = headers_of(create(allow_internet_access=False))
    stranger |= {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-API-Key": stranger["X-Access-Token"]}
    for method, pattern in routes:
        path = re.sub(r"\{\w+\}", sandbox.sandbox_id, pattern.replace("{hash}", "ab"))
        kind = STREAM if re.search("/(Start|Connect|StreamInput|WatchDir)$", path) else UNARY
        for headers in ({"Origin": "https://example.org"}, stranger):
            _, answer = http(method, path, b"{}", headers | kind)
            assert code_of(answer) in (401, "unauthenticated"), path
    assert http("OPTIONS", "/v2/sandboxes", None, {"Origin": "https://example.org"})[0] == 403
    with pytest.raises(e2b.AuthenticationException):
        e2b.Sandbox.list(api_key="e2b_" + "0" * 40).next_items()
    assert sandbox.is_running()


def test_a_malformed_call_gets_connects_kind_of_error(sandbox):
    def code(method, body, headers):
        return code_of(
            http("POST", f"/process.Process/{method}", body, headers_of(sandbox) | headers)[1]
        )

    start = envelope(b'{"process": {"cmd": "true"}}')
    for body in (b"", start[:-1], envelope(b"{}"), b"\0\xff\xff\xff\xff"):
        assert code("Start", body, STREAM) == "invalid_argument"
    assert code("Start", start, STREAM | {"Connect-Timeout-Ms": "-1"}) == "invalid_argument"
    assert code("Start", start, {"Content-Type": "application/connect+proto"}) == "unimplemented"
    assert code("List", b"[", UNARY) == "invalid_argument"
    assert code("List", b"{}", UNARY | {"Authorization": "Basic /w=="}) == "unauthenticated"
    assert code("Absent", b"{}", UNARY) == 501


async def test_the_log_has_no_key_of_a_request_that_is_not_http(caplog):
    async with serving(web.Application(), listener := listen("127.0.0.1", 0)):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(b"GET / HTTP/1.1\r\nHost: a\r\nX-API-Key: e2b_secret\x01\r\n\r\n")
        assert b" 400 " in await reader.readline()
        writer.close()
    assert "e2b_secret" not in caplog.text
