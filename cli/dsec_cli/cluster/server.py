"""The NATS server: where it listens, and which account may say what."""

import asyncio
import json
import os
import random
import shutil
import socket
from collections.abc import Mapping

from dsec_cli.cluster.home import PLATFORM, Config, Home, write_private
from dsec_events import subjects, wire
from dsec_events.errors import Unavailable
from dsec_events.network import BUS_FILE
from dsec_events.projects import Roll, scoped, user_of

MAX_CONNECTIONS = 1024
"""Of one project."""
MAX_SUBSCRIPTIONS = 64
"""Of one connection."""

_CONFIG = "nats.conf"
_HANDSHAKE_SECONDS = 10

# Below the ports that the kernel gives to outgoing connections, so that none of those takes ours
# while the server restarts.
_PORTS = range(10_000, 32_768)
_PORTS_TRIED = 200
_LATEST_REPLY = "65m"  # a create may wait for an hour before it is answered
# The server's heap is small and turns over quickly, so by default it would collect all the time.
_COLLECTOR = "GOGC=400"


def program() -> str:
    if path := shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin"):
        return path
    raise Unavailable("nats-server is not installed; run `apt-get install nats-server`")


def free_port(config: Config) -> int:
    with listen(config.host, config.port, fixed=config.fixed_port, flag="--listen") as probe:
        return int(probe.getsockname()[1])


def listen(host: str, port: int | None, *, fixed: bool, flag: str) -> socket.socket:
    """Listen on `port` or, if that is taken and not `fixed`, on another."""
    others = [] if fixed else random.sample(_PORTS, _PORTS_TRIED)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for each in filter(None, [port, *others]):
        try:
            return socket.create_server((host, each), family=family)  # with SO_REUSEADDR, as nats
        except OSError as error:
            cause = error
    where = f"port {port}" if fixed else "any port"
    raise Unavailable(f"cannot listen on {where} of {host}: {cause}. See `{flag}`.")


def command(home: Home) -> list[str]:
    """The server's command line, to be run in the home."""
    return ["env", _COLLECTOR, program(), "--config", str(home.run / _CONFIG)]


def probe_user(project: str) -> str:
    return user_of(project, "~probe")  # which is no credential's name


def configure(home: Home, config: Config, roll: Roll, probes: Mapping[str, str]) -> None:
    """Write the server's configuration. `probes` has passwords for the gate, by project."""
    users = {project: dict(hashes) for project, hashes in roll.projects.items()}
    users[subjects.DEFAULT_PROJECT][subjects.DEFAULT_PROJECT] = config.project_password
    for project, password in probes.items():
        users[project][probe_user(project)] = password
    platform = {
        "jetstream": "enabled",
        "users": [{"user": PLATFORM, "password": config.platform_password}],
        # Only this file can import them, and it gives each project its own subjects alone.
        "exports": [
            {"service": subjects.served(">"), "response_threshold": _LATEST_REPLY},
            {"service": scoped(">"), "response_threshold": _LATEST_REPLY},
            {"stream": subjects.republished("*")},
        ],
    }
    # Paths are relative, as the server's parser does not know all of JSON's escapes.
    settings: dict[str, object] = {
        "host": config.host,
        "port": config.port,
        "max_payload": wire.MAX_MESSAGE_BYTES,
        "max_pending": 32 * wire.MAX_MESSAGE_BYTES,
        "jetstream": {"store_dir": home.bus.name},
        "accounts": {PLATFORM: platform}
        | dict(_account(name, each) for name, each in users.items()),
    }
    if config.tls:
        settings["tls"] = {
            "cert_file": _link(home, "tls.cert", config.tls.cert),
            "key_file": _link(home, "tls.key", config.tls.key),
            "timeout": _HANDSHAKE_SECONDS,
        }
    write_private(home.run / _CONFIG, json.dumps(settings, indent=2).encode())
    write_private(home.root / BUS_FILE, f"{config.advertise or config.host}:{config.port}".encode())


def _account(name: str, passwords: Mapping[str, str]) -> tuple[str, dict[str, object]]:
    """That of a job's credential hears no events, and its calls go to be checked."""
    project, _, credential = name.partition(".")
    route = scoped if credential else subjects.served
    calls = [
        {
            "service": {"account": PLATFORM, "subject": route(f"{family}.>", name)},
            "to": subjects.public(f"{family}.>"),
        }
        for family in subjects.FAMILIES
    ]
    events = {
        "stream": {"account": PLATFORM, "subject": subjects.republished(project)},
        "to": subjects.public_events(),
    }
    account: dict[str, object] = {
        "users": [{"user": user, "password": password} for user, password in passwords.items()],
        "imports": calls if credential else [*calls, events],
    }
    if project != subjects.DEFAULT_PROJECT:  # the operator's own
        limits = {"max_connections": MAX_CONNECTIONS, "max_subscriptions": MAX_SUBSCRIPTIONS}
        account["limits"] = limits
    return (f"job-{project}={credential}" if credential else f"project-{project}"), account


def _link(home: Home, name: str, target: str) -> str:
    link = home.run / name
    if not (link.is_symlink() and os.readlink(link) == target):
        link.unlink(missing_ok=True)
        link.symlink_to(target)
    return str(link.relative_to(home.root))


async def listening(config: Config) -> None:
    """Return once the server's port is open. The caller sets the time limit."""
    while True:
        try:
            _, writer = await asyncio.open_connection(config.host, config.port)
        except OSError:
            await asyncio.sleep(0.02)
        else:
            return writer.close()
