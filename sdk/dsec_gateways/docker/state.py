"""What handlers find in `request.app`."""

from aiohttp import web

from dsec import AsyncClient

CLIENT = web.AppKey("client", AsyncClient)
JOB: web.AppKey[str | None] = web.AppKey("job")
