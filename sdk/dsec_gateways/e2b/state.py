"""What handlers find in `request.app`."""

from aiohttp import web

from dsec import AsyncClient
from dsec_gateways.e2b.builds import Builds
from dsec_gateways.e2b.credentials import Credentials
from dsec_gateways.e2b.sandboxes import Sandboxes
from dsec_gateways.e2b.templates import Templates
from dsec_gateways.e2b.uploads import Uploads
from dsec_gateways.server import Tasks

CLIENT = web.AppKey("client", AsyncClient)
JOB: web.AppKey[str | None] = web.AppKey("job")
TASKS = web.AppKey("tasks", Tasks)
CREDENTIALS = web.AppKey("credentials", Credentials)
SANDBOXES = web.AppKey("sandboxes", Sandboxes)
TEMPLATES = web.AppKey("templates", Templates)
UPLOADS = web.AppKey("uploads", Uploads)
BUILDS = web.AppKey("builds", Builds)
