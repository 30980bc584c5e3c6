"""The NATS server: where it listens, and which account may say what."""

import asyncio
import json
import random
import shutil
import socket

from dsec_cli.cluster.home import HOST, PLATFORM, Config, Home, write_private
from dsec_events import subjects, wire
from dsec_events.errors import Unavailable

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


def free_port(preferred: int | None) -> int:
    for port in filter(None, [preferred, *random.sample(_PORTS, _PORTS_TRIED)]):
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as the server does
            try:
                probe.bind((HOST, port))
            except OSError as error:
                cause = error
            else:
                return port
    raise Unavailable(f"found no free port on {HOST} in {_PORTS_TRIED} tries: {cause}")


def configure(home: Home, config: Config) -> list[str]:
    """Write the server's configuration. Returns its command line, to be run in the home."""
    project = subjects.DEFAULT_PROJECT
    account = f"project-{project}"
    families = [f"{family}.>" for family in subjects.FAMILIES]
    events = subjects.republished(project)
    exports = [
        {
            "service": subjects.served(calls, project),
            "accounts": [account],
            "response_threshold": _LATEST_REPLY,
        }
        for calls in families
    ]
    imports = [
        {
            "service": {"account": PLATFORM, "subject": subjects.served(calls, project)},
            "to": subjects.public(calls),
        }
        for calls in families
    ]
    settings = {
        "host": HOST,
        "port": config.port,
        "max_payload": wire.MAX_MESSAGE_BYTES,
        "max_pending": 32 * wire.MAX_MESSAGE_BYTES,
        # Relative, as the server's parser does not know all of JSON's escapes.
        "jetstream": {"store_dir": home.bus.name},
        "accounts": {
            PLATFORM: {
                "jetstream": "enabled",
                "users": [{"user": PLATFORM, "password": config.platform_password}],
                "exports": [*exports, {"stream": events, "accounts": [account]}],
            },
            account: {
                "users": [{"user": project, "password": config.project_password}],
                "imports": [
                    *imports,
                    {
                        "stream": {"account": PLATFORM, "subject": events},
                        "to": subjects.public_events(),
                    },
                ],
            },
        },
    }
    path = home.run / "nats.conf"
    write_private(path, json.dumps(settings, indent=2).encode())
    return ["env", _COLLECTOR, program(), "--config", str(path)]


async def listening(config: Config) -> None:
    """Return once the server's port is open. The caller sets the time limit."""
    while True:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, config.port)) == 0:
                return
        await asyncio.sleep(0.02)
