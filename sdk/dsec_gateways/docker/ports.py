"""Publishes a running container's ports on the gateway's host."""

import re
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address
from typing import Any, NamedTuple

from aiohttp import web

import dsec
from dsec_gateways.docker.config import Config, PortBinding
from dsec_gateways.docker.container import Container
from dsec_gateways.docker.extensions import Draft, Extension
from dsec_gateways.docker.runtime import RUNTIME

LOOPBACK = "127.0.0.1"
MAX_PUBLISHED = 1024
DRAIN_SECONDS = 10.0
"""How long a connection may go on delivering what a container sent before it exited."""

_PORT = re.compile(r"([0-9]{1,5})(?:/(tcp|udp|sctp))?")
_RANGE = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")
_MAX_PORT = 65535


class Publication(NamedTuple):
    port: int
    host: str
    first: int
    last: int
    """The first free port of this range is used. 0 is any."""


class Ports(Extension):
    def __init__(self) -> None:
        self._forwards: dict[str, list[dsec.AsyncForward]] = {}

    async def prepare(self, app: web.Application, draft: Draft) -> None:
        if len([*publications(draft.config)]) > MAX_PUBLISHED:
            raise dsec.InvalidRequest(f"a container may publish {MAX_PUBLISHED:,} ports at most")

    async def starting(self, app: web.Application, container: Container) -> None:
        wanted = [*publications(container.config)]
        for each in wanted:
            await self._publish(container, each)
        if any(not 0 < each.first == each.last for each in wanted):
            chosen = [each.port for each in self._forwards[container.id]]
            await container.amend(extra={"ports": chosen})

    async def adopted(self, app: web.Application, container: Container) -> None:
        chosen = iter(container.record.extra.get("ports", ()))
        for each in publications(container.config) if container.is_running else ():
            port = next(chosen, each.first)
            await self._publish(container, each._replace(first=port, last=port))

    async def exited(self, app: web.Application, container: Container) -> None:
        for forward in self._forwards.pop(container.id, ()):
            app[RUNTIME].spawn(forward.close(DRAIN_SECONDS))

    def describe(self, container: Container, document: dict[str, Any]) -> None:
        if not container.is_running:
            return
        ports: dict[str, Any] = dict.fromkeys(_exposed(container.config))
        for each in self._forwards.get(container.id, ()):
            binding = {"HostIp": each.host, "HostPort": str(each.port)}
            key = f"{each.remote_port}/tcp"
            ports[key] = [*(ports.get(key) or ()), binding]
        document["NetworkSettings"]["Ports"] = ports

    async def _publish(self, container: Container, wanted: Publication) -> None:
        for port in range(wanted.first, wanted.last + 1):
            try:
                forward = await container.sandbox.forward(wanted.port, port, host=wanted.host)
            except dsec.InvalidRequest as error:
                cause = error
            else:
                return self._forwards.setdefault(container.id, []).append(forward)
        why = "port is already allocated" if "in use" in str(cause) else cause
        raise dsec.Error(f"Bind for {wanted.host}:{wanted.last} failed: {why}")


def publications(config: Config) -> Iterator[Publication]:
    """As a forward carries only TCP, other protocols are refused, or left out of "all ports"."""
    host = config.host_config
    bindings = {_with_protocol(port): each for port, each in host.port_bindings.items() if each}
    for port in _exposed(config):
        if host.publish_all_ports and port.endswith("/tcp"):
            bindings.setdefault(port, [PortBinding()])
    if host.network_mode == "none" or config.network_disabled:
        return
    for port, listed in bindings.items():
        number, _, protocol = port.partition("/")
        if protocol != "tcp":
            raise dsec.InvalidRequest(
                f"dsec cannot honour HostConfig.PortBindings: {port}: only TCP can be published"
            )
        for each in listed:
            yield Publication(int(number), _address(each.host_ip), *_range(each.host_port))


def _exposed(config: Config) -> Iterator[str]:
    """The engine takes any text here, such as a range."""
    for port in config.exposed_ports:
        with suppress(dsec.InvalidRequest):
            yield _with_protocol(port)


def _with_protocol(port: str) -> str:
    if not (found := _PORT.fullmatch(port.lower())) or not 0 < int(found[1]) <= _MAX_PORT:
        raise dsec.InvalidRequest(f'invalid port specification: "{port[:50]}"')
    return f"{int(found[1])}/{found[2] or 'tcp'}"


def _range(ports: str) -> tuple[int, int]:
    if found := _RANGE.fullmatch(ports or "0"):
        first, last = int(found[1]), int(found[2] or found[1])
        if first <= last <= _MAX_PORT:
            return first, last
    raise dsec.InvalidRequest(f'invalid port specification: "{ports[:50]}"')


def _address(text: str) -> str:
    try:
        return str(ip_address(text or LOOPBACK))
    except ValueError:
        raise dsec.InvalidRequest(f"invalid IP address: {text[:50]}") from None
