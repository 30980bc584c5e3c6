"""A response whose body is streamed."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiohttp import web

import dsec
from dsec_gateways.server import break_off

log = logging.getLogger(__name__)


async def streamed(
    request: web.Request, chunks: AsyncGenerator[bytes, None], headers: dict[str, str]
) -> web.StreamResponse:
    """An error before the first chunk is an ordinary answer.

    A later one breaks the connection off, so that no client takes the body for complete.
    """
    response = web.StreamResponse(headers=headers)
    async with aclosing(chunks):
        first = await anext(chunks, b"")
        try:
            await response.prepare(request)
            await response.write(first)
            async for chunk in chunks:
                await response.write(chunk)
        except Exception as error:
            if not isinstance(error, ConnectionError):
                is_bug = not isinstance(error, dsec.Error)
                log.warning("%s broke off: %s", request.path, error, exc_info=is_bug)
            break_off(request)
    return response
