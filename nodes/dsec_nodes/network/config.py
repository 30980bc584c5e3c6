"""The `[network]` table of `dsec.toml`: services, allow and deny rules, DNS and an HTTP proxy."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from ipaddress import IPv4Address, IPv4Network, ip_address
from pathlib import Path
from typing import Any, TypeVar

from dsec_events.model.network import (
    BUS_FILE,
    BUS_SERVICE,
    CONTROL_HOSTS_FILE,
    Rule,
    check_service,
    parse_rule,
)
from dsec_nodes.host import configfile
from dsec_nodes.host.configfile import SettingError
from dsec_nodes.network.http_proxy import HttpProxy

logger = logging.getLogger(__name__)

T = TypeVar("T")

_KEYS = ("allow", "deny", "dns", "services", "proxy")


@dataclass(frozen=True)
class NetworkConfig:
    services: Mapping[str, tuple[Rule, ...]] = field(default_factory=dict)
    allow: tuple[Rule, ...] = ()
    """Addresses that a policy may reach although they are normally excluded."""
    deny: tuple[Rule, ...] = ()
    """What no policy may reach."""
    dns: tuple[str, ...] = ()
    """The DNS servers. Without any, names are resolved as by any program on the node."""
    proxy: HttpProxy | None = None
    """The way to every address that is not private or in `allow`."""
    control_hosts: frozenset[IPv4Address] = frozenset()
    """The control hosts' addresses, as `dsec up` resolved them. They always count as private."""


_DENY_ALL = NetworkConfig(deny=(Rule(IPv4Network("0.0.0.0/0")),))


class NetworkConfigFile:
    """Reloads the config. While the file is invalid, its last valid content stays in effect.

    If it never had any, nothing is allowed.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.config = _DENY_ALL if path else NetworkConfig()
        self.fault: str | None = None
        self._content: tuple[bytes, bytes] | None = None

    @property
    def never_valid(self) -> bool:
        """Whether the file has been invalid from the start, so that nothing is allowed."""
        return self.config is _DENY_ALL

    def bus_url(self) -> str:
        """Read the current URL of the cluster's servers. Raises `OSError` if it is not known."""
        if self.path is None:
            raise FileNotFoundError(BUS_FILE)
        return (self.path.parent / BUS_FILE).read_text()

    def refresh(self) -> bool:
        """Read the file again, and return whether the config has changed."""
        if self.path is None:
            return False
        before, fault = self.config, self.fault
        try:
            hosts = configfile.read(self.path.parent / CONTROL_HOSTS_FILE)
            if (content := (configfile.read(self.path), hosts)) != self._content:
                self._content = content
                addresses = frozenset(map(IPv4Address, hosts.decode().split()))
                self.config, self.fault = replace(parse(content[0]), control_hosts=addresses), None
        except OSError as error:
            self._content, self.fault = None, f"cannot read {self.path}: {error.strerror}"
        except ValueError as error:
            self.fault = f"{self.path}: {error}"
        if self.fault not in (None, fault):
            logger.error("no sandbox gets a new network until this is fixed: %s", self.fault)
        return self.config != before


def parse(content: bytes) -> NetworkConfig:
    """Parse the file's content. Raises a `ValueError` that names the line."""
    text = configfile.decode(content)
    try:
        return of(configfile.parse(text))
    except SettingError as fault:
        raise ValueError(fault.located(text)) from None


def of(document: Mapping[str, Any]) -> NetworkConfig:
    network = configfile.check_keys(document.get("network", {}), "network", _KEYS)
    if not isinstance(services := network.get("services", {}), dict):
        raise SettingError("network.services", "it is a table: put them under [network.services]")
    for name in services:
        key = f"network.services.{name}"
        _read(key, name, check_service)
        if name == BUS_SERVICE:
            raise SettingError(key, "that service is built in; choose another name")
        # Its value tells `proxy` from a service of that name, which the first release allowed.
        is_setting = isinstance(services[name], str) if name == "proxy" else name in _KEYS
        if is_setting:  # or a `deny` that was added at the end would quietly deny nothing
            raise SettingError(
                key, "that is no name for a service; move it above [network.services]"
            )
    return NetworkConfig(
        services={
            name: _parse_list(services, f"network.services.{name}", parse_rule) for name in services
        },
        allow=_parse_list(network, "network.allow", _parse_allow),
        deny=_parse_list(network, "network.deny", parse_rule),
        dns=_parse_list(network, "network.dns", lambda word: str(ip_address(word))),
        proxy=_parse_proxy(network["proxy"]) if "proxy" in network else None,
    )


def _parse_proxy(url: object) -> HttpProxy:
    try:
        return HttpProxy.parse(url)
    except ValueError as error:
        raise SettingError("network.proxy", error) from None


def _parse_list(table: Mapping[str, object], key: str, reader: Callable[[str], T]) -> tuple[T, ...]:
    words = table.get(key.rpartition(".")[2], [])
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise SettingError(key, "it is a list of strings")
    return tuple(_read(key, word, reader) for word in words)


def _read(key: str, word: str, reader: Callable[[str], T]) -> T:
    try:
        return reader(word)
    except ValueError as error:
        raise SettingError(key, error, word) from None


def _parse_allow(word: str) -> Rule:
    if isinstance((rule := parse_rule(word)).target, str):
        raise ValueError(f"allow takes addresses, and {word!r} is a name")
    return rule
