"""envd's `/files`: downloads and uploads, by a sandbox's token or by a signed URL."""

import posixpath
import re
from collections.abc import AsyncIterator

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError
from msgspec import field

from dsec.tar_members import decompressed
from dsec_gateways.e2b.accounts import ROOT
from dsec_gateways.e2b.credentials import file_signature, has_expired, matches
from dsec_gateways.e2b.entries import METADATA, text
from dsec_gateways.e2b.errors import Code, Failure, unsupported
from dsec_gateways.e2b.messages import Message, query
from dsec_gateways.e2b.routes import ACCESS_TOKEN, Call, Routes, authorized_sandbox
from dsec_gateways.e2b.state import CREDENTIALS, SANDBOXES
from dsec_gateways.responses import streamed
from dsec_gateways.server import json_response

_READ_BYTES = 256 << 10
_METADATA_HEADER = "x-metadata-"
_FILENAME = re.compile(r'; *filename=(?:"((?:[^"\\]|\\.)*)"|([^";\s]+))')
_DOWNLOAD_HEADERS = {
    "Content-Type": "application/octet-stream",
    "X-Content-Type-Options": "nosniff",  # a browser must not run it as a page of the gateway's
}

routes = Routes()


class Transfer(Message, frozen=True):
    path: str = ""
    username: str = ""
    signature: str | None = None
    expires: int | None = field(default=None, name="signature_expiration")


@routes.plain("GET", "/files")
async def download(request: web.Request) -> web.StreamResponse:
    call, asked = await _authorize(request, "read")
    path = await call.resolve(asked.path)
    chunks = call.sandbox.handle.read_chunks(path, user=ROOT)
    return await streamed(request, chunks, _DOWNLOAD_HEADERS)


@routes.plain("POST", "/files")
async def upload(request: web.Request) -> web.Response:
    call, asked = await _authorize(request, "write")
    encoding = request.headers.get("Content-Encoding", "identity")
    is_form = request.content_type == "multipart/form-data"
    if encoding != "identity" and (encoding != "gzip" or is_form):
        raise unsupported(f"the Content-Encoding {encoding[:40]} for {request.content_type[:40]}")
    if is_form:
        return json_response(await _write_form(call, asked.path))
    if request.content_type != "application/octet-stream" or not asked.path:
        raise Failure(Code.INVALID, "send multipart/form-data, or an octet stream and a `path`")
    chunks: AsyncIterator[bytes] = request.content.iter_chunked(_READ_BYTES)
    chunks = decompressed(chunks) if encoding == "gzip" else chunks
    return json_response([await _write(call, await call.resolve(asked.path), chunks)])


def filename_in(disposition: str) -> str:
    """Read a form part's path. aiohttp's own parser drops a leading slash."""
    if not (found := _FILENAME.search(disposition)) or not any(found.groups()):
        raise Failure(Code.INVALID, "the file has neither a filename nor a `path`")
    return found[2] or re.sub(r'\\([\\"])', r"\1", found[1]).replace("%22", '"')


async def _authorize(request: web.Request, verb: str) -> tuple[Call, Transfer]:
    asked = query(request, Transfer)
    if asked.signature is None or ACCESS_TOKEN in request.headers:
        return Call(request, await authorized_sandbox(request), asked.username or None), asked
    # A signed URL names no sandbox, so each one's token is tried.
    sandboxes, credentials = request.app[SANDBOXES], request.app[CREDENTIALS]
    for known in await sandboxes.known():
        token = credentials.access_token(known.id)
        expected = file_signature(token, asked.path, verb, asked.username, asked.expires)
        if matches(asked.signature, expected):
            if has_expired(asked.expires):
                raise Failure(Code.UNAUTHENTICATED, "signature is already expired")
            return Call(request, await sandboxes.running(known.id), asked.username or None), asked
    raise Failure(Code.UNAUTHENTICATED, "invalid signature")


async def _write_form(call: Call, given_path: str) -> list[object]:
    written: dict[str, object] = {}
    try:
        async for part in await call.request.multipart():
            if isinstance(part, BodyPartReader) and part.name == "file":
                name = given_path or filename_in(part.headers["Content-Disposition"])
                if (path := await call.resolve(name)) in written:
                    raise Failure(Code.INVALID, f"the request has two files for {path}")
                written[path] = await _write(call, path, _content(part))
    except (ValueError, AssertionError, HttpProcessingError) as error:  # all three are aiohttp's
        raise Failure(Code.INVALID, f"the form is malformed: {error}") from None
    return list(written.values())


async def _content(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        yield await part.read_chunk(_READ_BYTES)


async def _write(call: Call, path: str, chunks: AsyncIterator[bytes]) -> object:
    headers = {name.lower(): text(value) for name, value in call.request.headers.items()}
    metadata = {
        name.removeprefix(_METADATA_HEADER): value
        for name, value in headers.items()
        if name.startswith(_METADATA_HEADER)
    }
    attributes = {METADATA + name: value for name, value in metadata.items()}
    owner = (await call.account()).owner
    await call.sandbox.handle.write(path, chunks, user=ROOT, owner=owner, attributes=attributes)
    described = {"name": text(posixpath.basename(path)), "path": text(path), "type": "file"}
    return {**described, "metadata": metadata} if metadata else described
