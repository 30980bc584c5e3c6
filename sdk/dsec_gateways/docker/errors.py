"""Which HTTP answer each failure gets. Docker's clients read the status and the `message`."""

import logging

from aiohttp import web
from aiohttp.typedefs import Handler

import dsec
from dsec_gateways.server import json_response

_STATUSES = {
    dsec.InvalidRequest: 400,
    dsec.Unauthorized: 403,
    dsec.NotFound: 404,
    dsec.Conflict: 409,
    dsec.SandboxEnded: 409,
    dsec.Unavailable: 503,
}

log = logging.getLogger(__name__)


@web.middleware
async def as_docker_answers(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPError as error:
        if request.match_info.http_exception is not None:
            message = f"page not found: dsec does not serve {request.method} {request.path}"
            return json_response({"message": message}, 404)
        return json_response({"message": error.text}, error.status)
    except Exception as error:
        if not isinstance(error, dsec.Error):
            log.exception("%s %s failed", request.method, request.path)
        status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500)
        return json_response({"message": str(error)}, status)
