"""Finds the network that a client names: a predefined one, or one that the project has declared."""

import hashlib
from dataclasses import dataclass

from aiohttp import web

import dsec
from dsec_gateways.docker import ownership
from dsec_gateways.docker.events import Events
from dsec_gateways.docker.state import CLIENT

PREDEFINED = {"bridge": "bridge", "host": "host", "none": "null"}
"""Each with its driver. They are no private networks: `bridge` stands for open egress alone."""
INTERNAL = "dsec.docker.internal"
"""The label of a network that gives its containers no egress."""


@dataclass(frozen=True)
class Network:
    info: dsec.NetworkInfo

    @property
    def name(self) -> str:
        return ownership.shown_name(self.info)

    @property
    def id(self) -> str:
        return hashlib.sha256(f"{self.name} {self.info.id}".encode()).hexdigest()

    @property
    def is_predefined(self) -> bool:
        return self.name in PREDEFINED

    @property
    def is_unused(self) -> bool:
        return not self.is_predefined and not self.info.members

    @property
    def has_egress(self) -> bool:
        return self.name != "none" and INTERNAL not in self.info.labels

    @property
    def driver(self) -> str:
        return PREDEFINED.get(self.name, "bridge")

    @property
    def labels(self) -> dict[str, str]:
        return ownership.shown_labels(self.info)

    def emit(self, events: Events, action: str, **attributes: str) -> None:
        events.emit("network", action, self.id, name=self.name, type=self.driver, **attributes)


async def all_networks(app: web.Application) -> list[Network]:
    declared = [each for each in await app[CLIENT].list_networks() if each.id]
    infos = {ownership.shown_name(it): it for it in declared if ownership.is_visible(app, it)}
    infos |= {name: dsec.NetworkInfo(name=name) for name in PREDEFINED}
    return [Network(infos[name]) for name in sorted(infos)]


async def find_network(app: web.Application, reference: str) -> Network:
    """By name, id or the start of an id."""
    if (name := "bridge" if reference == "default" else reference) in PREDEFINED:
        return Network(dsec.NetworkInfo(name=name))
    if (info := await ownership.find(app, app[CLIENT].get_network, name)) and info.id:
        return Network(info)
    found = [each for each in await all_networks(app) if each.id.startswith(reference)]
    if len(found) > 1:
        raise dsec.InvalidRequest(f"network {reference} is ambiguous ({len(found)} ids match)")
    if not found:
        raise dsec.NotFound(f"network {reference} not found")
    return found[0]
