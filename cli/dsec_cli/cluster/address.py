"""Where the server listens, and the certificate that it shows there."""

import ipaddress
import os
import re
import ssl
from pathlib import Path

from msgspec.structs import replace

from dsec_cli.cluster.home import Config, Tls
from dsec_events.errors import InvalidRequest

_LISTEN = re.compile(
    r"(?:(?P<name>[A-Za-z0-9.-]+)|\[(?P<v6>[0-9A-Fa-f:.]+)\])(?::(?P<port>[0-9]{1,5}))?"
)


def parse(text: str) -> tuple[str, int | None]:
    found = _LISTEN.fullmatch(text)
    port = int(found["port"]) if found and found["port"] else None
    if (
        not found
        or (found["v6"] and not _is_ipv6(found["v6"]))
        or (port is not None and not 0 < port < 65536)
    ):
        raise InvalidRequest(f"`{text}` is not HOST, HOST:PORT or [IPV6]:PORT")
    return found["name"] or found["v6"], port


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def listening_on(config: Config, listen: str | None, advertise: str | None) -> Config:
    if listen is not None:
        host, port = parse(listen)
        config = replace(
            config, host=host, port=port or config.port, fixed_port=bool(port), advertise=None
        )
    if advertise is not None:
        name, port = parse(advertise)
        if port:
            raise InvalidRequest("--advertise takes a host alone; --listen has the port")
        config = replace(config, advertise=name)
    return config


def metrics_on(config: Config, listen: str | None) -> Config:
    if listen is None:
        return config
    host, port = parse(listen)
    return replace(
        config,
        metrics_host=host,
        metrics_port=port or config.metrics_port,
        fixed_metrics_port=bool(port),
    )


def secured(config: Config, cert: Path | None, key: Path | None, ca: Path | None) -> Config:
    if not (cert or key or ca):
        return config
    if not (cert and key):
        raise InvalidRequest("TLS needs both --tls-cert and --tls-key")
    # Not resolved: whatever renews a certificate may do so by moving a symlink.
    authority = os.path.abspath(ca) if ca else None
    return replace(config, tls=Tls(os.path.abspath(cert), os.path.abspath(key), authority))


def check(config: Config) -> None:
    """Refuse settings that would send passwords in the clear, or that no client could use."""
    try:
        address = ipaddress.ip_address(config.host)
        loopback, anywhere = address.is_loopback, address.is_unspecified
    except ValueError:
        loopback, anywhere = config.host == "localhost", False
    if config.tls is None:
        if not loopback or config.advertise:
            raise InvalidRequest(
                f"{config.advertise or config.host} is not a loopback address, so passwords would "
                "cross the network. Give --tls-cert and --tls-key."
            )
        return
    if anywhere and not config.advertise:
        raise InvalidRequest(
            f"no client can connect to {config.host}. Give --advertise, with a name of this host "
            "that the certificate has."
        )
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(config.tls.cert, config.tls.key, password="")
    except OSError as error:
        raise InvalidRequest(
            f"{config.tls.cert} and {config.tls.key} are not a certificate and its unencrypted "
            f"key, in PEM: {error}"
        ) from None
