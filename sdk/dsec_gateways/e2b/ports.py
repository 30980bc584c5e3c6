"""Relays HTTP and WebSocket to a port in a sandbox.

A request names the port by its host, which is what the SDKs' `get_host` gives, or by headers. Each
has a connection of its own, and the server's answer is passed on as it is.
"""

import asyncio
import re
from contextlib import suppress

from aiohttp import web

import dsec
from dsec_gateways.e2b.credentials import matches
from dsec_gateways.e2b.errors import Code, Failure
from dsec_gateways.e2b.routes import ACCESS_TOKEN, SANDBOX_ID
from dsec_gateways.e2b.sandboxes import Sandbox
from dsec_gateways.e2b.state import CREDENTIALS, SANDBOXES
from dsec_gateways.server import break_off

ENVD_PORT = "49983"
PORT, TRAFFIC_TOKEN = "E2b-Sandbox-Port", "E2b-Traffic-Access-Token"

_READ_BYTES = 256 << 10
_HOST = re.compile(r"(?P<port>[0-9]{1,5})-(?P<id>[a-z0-9-]{1,57})\.(?P<key>[0-9a-f]{40})\..+")
_NOT_PASSED_ON = {"host", "connection", "proxy-connection", "expect", "transfer-encoding"}


def domain(request: web.Request, sandbox_id: str) -> str:
    """The SDKs put `PORT-ID.` before this. Names below `localhost` need no DNS in most clients."""
    port = request.host.rpartition(":")[2]
    key = request.app[CREDENTIALS].host_key(sandbox_id)
    return f"{key}.localhost:{port}" if port.isdecimal() else f"{key}.localhost"


def is_for_a_port(request: web.Request) -> bool:
    return bool(_HOST.fullmatch(request.host)) or request.headers.get(PORT, ENVD_PORT) != ENVD_PORT


async def relay(request: web.Request) -> web.StreamResponse:
    sandbox, port = await _authorize(request)
    try:
        async with await sandbox.handle.connect(port) as connection:
            await connection.write(_head(request, sandbox, port))
            sending = asyncio.create_task(_send(request, connection))
            try:
                await _receive(request, connection)
            finally:
                sending.cancel()
    except dsec.NotFound as error:
        raise Failure(Code.GONE, f"The sandbox is running but port is not open: {error}") from None
    return web.Response()  # nothing is sent, as the connection is closed


async def _authorize(request: web.Request) -> tuple[Sandbox, int]:
    credentials, headers = request.app[CREDENTIALS], request.headers
    host = _HOST.fullmatch(request.host)
    id, port = (host["id"], host["port"]) if host else (headers.get(SANDBOX_ID, ""), headers[PORT])
    has_token = matches(headers.get(TRAFFIC_TOKEN), credentials.traffic_token(id))
    has_token |= matches(headers.get(ACCESS_TOKEN), credentials.access_token(id))
    if not (has_token or (host and matches(host["key"], credentials.host_key(id)))):
        raise Failure(Code.FORBIDDEN, f"use the host of `get_host`, or send {TRAFFIC_TOKEN}")
    if not has_token:
        record = (await request.app[SANDBOXES].get(id)).record
        if record.network.allow_public_traffic is False:
            raise Failure(Code.FORBIDDEN, f"this sandbox's ports need {TRAFFIC_TOKEN}")
    if not re.fullmatch("[0-9]{1,5}", port):
        raise Failure(Code.INVALID, f"{PORT} is not a port")
    return await request.app[SANDBOXES].running(id), int(port)


def _head(request: web.Request, sandbox: Sandbox, port: int) -> bytes:
    mask = sandbox.record.network.mask_request_host
    lines = [
        f"{request.method} {request.rel_url.raw_path_qs} HTTP/1.1",
        f"Host: {mask.replace('${PORT}', str(port)) if mask else request.host}",
        f"Connection: {'Upgrade' if _is_upgrade(request) else 'close'}",
        *(["Transfer-Encoding: chunked"] if _is_chunked(request) else []),
    ]
    credentials = request.app[CREDENTIALS]
    ours = credentials.api_key, credentials.access_token(sandbox.id)  # not for the workload
    for name, value in request.headers.items():
        is_for_us = name.lower() in _NOT_PASSED_ON or name.lower().startswith("e2b-")
        if not (is_for_us or any(secret in value for secret in ours)):
            lines.append(f"{name}: {value}")
    return "\r\n".join([*lines, "", ""]).encode(errors="surrogateescape")


def _is_upgrade(request: web.Request) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


def _is_chunked(request: web.Request) -> bool:
    return "Transfer-Encoding" in request.headers


async def _send(request: web.Request, connection: dsec.AsyncPortConnection) -> None:
    """Send the body and, after an upgrade, all that follows it."""
    with suppress(dsec.Error):  # reading fails too
        async for data in request.content.iter_chunked(_READ_BYTES):
            await connection.write(
                b"%x\r\n%b\r\n" % (len(data), data) if _is_chunked(request) else data
            )
        if _is_chunked(request):
            await connection.write(b"0\r\n\r\n")
        if _is_upgrade(request):
            rest = _Upgraded(request)
            while await connection.write(data := await rest.read(_READ_BYTES), close=not data):
                pass


async def _receive(request: web.Request, connection: dsec.AsyncPortConnection) -> None:
    if not (data := await connection.read()):
        raise Failure(Code.GONE, "the server in the sandbox closed the connection with no answer")
    try:
        while data:
            await request.writer.write(data)
            data = await connection.read()
        if request.transport:
            request.transport.close()
    except (dsec.Error, ConnectionError):
        pass
    finally:
        break_off(request)  # unless it is closing. An answer may have no length but its end


class _Upgraded(asyncio.StreamReader):
    """What a client sends after an upgrade. aiohttp hands that to a parser."""

    def __init__(self, request: web.Request) -> None:
        super().__init__()
        if request.transport:
            self.set_transport(request.transport)
        request.protocol.set_parser(self)  # type: ignore[arg-type]

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:  # type: ignore[override]
        super().feed_data(data)
        return False, b""
