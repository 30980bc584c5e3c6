"""The calls about networks. Each one that a client makes is a declared private network."""

import asyncio
from contextlib import suppress
from typing import Any

from aiohttp import web
from msgspec import field

import dsec
from dsec_gateways.docker import attachments, ownership
from dsec_gateways.docker.config import Endpoint
from dsec_gateways.docker.container import Container
from dsec_gateways.docker.containers import CONTAINERS
from dsec_gateways.docker.events import EVENTS
from dsec_gateways.docker.network_names import (
    INTERNAL,
    PREDEFINED,
    Network,
    all_networks,
    find_network,
)
from dsec_gateways.docker.parsing import Filters, Message, body, is_found_in, rfc3339
from dsec_gateways.docker.runtime import RUNTIME
from dsec_gateways.docker.state import CLIENT
from dsec_gateways.server import json_response

_FILTERS = ("dangling", "driver", "id", "label", "name", "scope", "type")
_IGNORED_OPTIONS = ("com.docker.network.bridge.name", "com.docker.network.driver.mtu")

routes = web.RouteTableDef()


class _Pool(Message):
    subnet: str = ""
    ip_range: str = field(name="IPRange", default="")
    auxiliary_addresses: dict[str, str] = {}


class _Ipam(Message):
    driver: str = ""
    config: list[_Pool] = []


class _Create(Message):
    name: str = ""
    driver: str = ""
    scope: str = ""
    internal: bool = False
    ingress: bool = False
    config_only: bool = False
    enable_ipv4: bool = field(name="EnableIPv4", default=True)
    enable_ipv6: bool = field(name="EnableIPv6", default=False)
    ipam: _Ipam = field(name="IPAM", default_factory=_Ipam)
    options: dict[str, str] = {}
    labels: dict[str, str] = {}


class _Connection(Message):
    container: str = ""
    endpoint_config: Endpoint = field(default_factory=Endpoint)


@routes.post("/networks/create")
async def create(request: web.Request) -> web.Response:
    app, given = request.app, await body(request, _Create)
    if given.name in (*PREDEFINED, "default"):
        raise dsec.Unauthorized(f"{given.name} is a pre-defined network and cannot be created")
    _check(given)
    subnet = next((each.subnet for each in given.ipam.config), None) or None
    name, labels = (
        ownership.stored_name(app, given.name),
        ownership.stored_labels(app, given.labels),
    )
    labels |= {INTERNAL: "true"} if given.internal else {}
    if not await ownership.find(app, app[CLIENT].get_network, given.name):
        with suppress(dsec.Conflict):
            network = Network(await app[CLIENT].create_network(name, subnet=subnet, labels=labels))
            network.emit(app[EVENTS], "create")
            return json_response({"Id": network.id, "Warning": ""}, 201)
    raise dsec.Conflict(f"network with name {given.name} already exists")


@routes.get("/networks")
@routes.get("/networks/")
async def list_networks(request: web.Request) -> web.Response:
    filters = Filters.of(request, _FILTERS)
    networks = await all_networks(request.app)
    return json_response([_document(each, []) for each in networks if _matches(filters, each)])


@routes.get("/networks/{id}")
async def inspect(request: web.Request) -> web.Response:
    network = await find_network(request.app, request.match_info["id"])
    members = await _members(request.app, network)
    return json_response(_document(network, [each for each in members if each.is_running]))


@routes.delete("/networks/{id}")
async def remove(request: web.Request) -> web.Response:
    app = request.app
    network = await find_network(app, request.match_info["id"])
    if network.is_predefined:
        raise dsec.Unauthorized(f"{network.name} is a pre-defined network and cannot be removed")
    members = await _members(app, network) if network.info.members else []
    stopped = [each for each in members if not each.is_running and each.id in network.info.members]
    if len(stopped) < len(network.info.members):
        raise dsec.Unauthorized(
            f"error while removing network: network {network.name} id {network.id} has active "
            "endpoints"
        )
    await asyncio.gather(*(attachments.disconnect(app, each, network) for each in stopped))
    await app[CLIENT].remove_network(network.info.name)
    network.emit(app[EVENTS], "destroy")
    return web.Response(status=204)


@routes.post("/networks/prune")
async def prune(request: web.Request) -> web.Response:
    filters, deleted = Filters.of(request, ("label", "label!", "until")), []
    for network in await all_networks(request.app):
        is_old = filters.is_older(network.info.created_at or 0)
        is_spare = network.is_unused and ownership.is_own(request.app, network.info)
        if is_spare and is_old and filters.matches_labels(network.labels):
            with suppress(dsec.Conflict, dsec.NotFound):
                await request.app[CLIENT].remove_network(network.info.name)
                network.emit(request.app[EVENTS], "destroy")
                deleted.append(network.name)
    return json_response({"NetworksDeleted": deleted or None})


@routes.post("/networks/{id}/{change:connect|disconnect}")
async def change_member(request: web.Request) -> web.Response:
    app, given = request.app, await body(request, _Connection)
    container = await app[CONTAINERS].find(given.container)
    network = await find_network(app, request.match_info["id"])
    if request.match_info["change"] == "connect":
        change = attachments.connect(app, container, network, given.endpoint_config)
    else:
        change = attachments.disconnect(app, container, network)
    await app[RUNTIME].finish(change)
    return web.Response()


def _check(given: _Create) -> None:
    pools, options = given.ipam.config, sorted(given.options.keys() - _IGNORED_OPTIONS)
    if not given.name:
        raise dsec.InvalidRequest("a network needs a name")
    refusals = {
        "Driver: the only one is bridge": given.driver not in ("", "bridge"),
        "Scope, Ingress or ConfigOnly: there is no swarm": (
            given.scope not in ("", "local") or given.ingress or given.config_only
        ),
        "EnableIPv6: networks have only IPv4": given.enable_ipv6 or not given.enable_ipv4,
        f"Options: {', '.join(options)[:200]}": options,
        "IPAM: it takes one Subnet, and no Driver, IPRange or AuxiliaryAddresses": (
            given.ipam.driver not in ("", "default")
            or len(pools) > 1
            or any(each.ip_range or each.auxiliary_addresses for each in pools)
        ),
    }
    if why := next((why for why, applies in refusals.items() if applies), None):
        raise dsec.InvalidRequest(f"dsec cannot honour a network's {why}")


def _matches(filters: Filters, network: Network) -> bool:
    return (
        filters.matches("name", lambda it: is_found_in(it, network.name))
        and filters.matches("id", lambda it: is_found_in(it, network.id))
        and filters.matches("driver", network.driver.__eq__)
        and filters.matches("scope", "local".__eq__)
        and filters.matches("type", ("builtin" if network.is_predefined else "custom").__eq__)
        and filters.boolean("dangling") in (None, network.is_unused)
        and filters.matches_labels(network.labels)
    )


async def _members(app: web.Application, network: Network) -> list[Container]:
    containers = await app[CONTAINERS].all()
    return [each for each in containers if network.name in attachments.of(each.record)]


def _document(network: Network, members: list[Container]) -> dict[str, Any]:
    info = network.info
    endpoints = {each: attachments.endpoints(each)[network.name] for each in members}
    return {
        "Name": network.name,
        "Id": network.id,
        "Created": rfc3339(info.created_at),
        "Scope": "local",
        "Driver": network.driver,
        "EnableIPv6": False,
        "IPAM": {
            "Driver": "default",
            "Options": None,
            "Config": [{"Subnet": info.subnet}] if info.subnet else [],
        },
        "Internal": INTERNAL in info.labels,
        "Attachable": False,
        "Ingress": False,
        "ConfigFrom": {"Network": ""},
        "ConfigOnly": False,
        "Containers": {
            each.id: {
                "Name": each.name,
                "EndpointID": own["EndpointID"],
                "MacAddress": own["MacAddress"],
                "IPv4Address": own["IPAddress"] and f"{own['IPAddress']}/{own['IPPrefixLen']}",
                "IPv6Address": "",
            }
            for each, own in endpoints.items()
        },
        "Options": {},
        "Labels": network.labels,
    }
