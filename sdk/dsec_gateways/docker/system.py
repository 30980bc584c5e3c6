"""What the engine says about itself."""

from aiohttp import web

API_VERSION = "1.45"

routes = web.RouteTableDef()


@routes.get("/_ping")
async def ping(_: web.Request) -> web.Response:
    headers = {"Api-Version": API_VERSION, "Builder-Version": "1", "Ostype": "linux"}
    return web.Response(text="OK", headers=headers)
