"""`doctor`."""

import os
import re
import shutil
import subprocess
from itertools import starmap
from typing import TYPE_CHECKING

import typer

from dsec_cli import output
from dsec_events.errors import Unavailable

if TYPE_CHECKING:
    from dsec_nodes.container import Check

_OLDEST_SERVER = (2, 9)
_NETWORK_PROGRAMS = {"ip": "iproute2", "nft": "nftables"}
_DEVICES = {"/dev/net/tun": "tun", "/dev/fuse": "fuse"}


def doctor(json: output.Json = False) -> None:
    """Say what this host lacks to run a cluster, and how to get it. Exits with 1 if anything.

    Example: sudo dsec doctor
    """
    from dsec_layers.checks import REQUIRED_PROGRAMS
    from dsec_nodes.container import checks

    programs = REQUIRED_PROGRAMS | _NETWORK_PROGRAMS
    found = [*checks(), _server(), *starmap(_program, programs.items())]
    found += starmap(_device, _DEVICES.items())
    if json:
        output.print_json(found)
    else:
        output.print_table(
            ["CHECK", "STATE", "DETAIL"],
            [
                (c.name, "ok", c.detail) if c.ok else (c.name, "LACKING", f"{c.detail}: {c.fix}")
                for c in found
            ],
        )
    if not all(check.ok for check in found):
        raise typer.Exit(1)


def _server() -> "Check":
    from dsec_cli.cluster import server
    from dsec_nodes.container import Check

    fix = "apt install nats-server ({}.{} or later)".format(*_OLDEST_SERVER)
    try:
        said = subprocess.check_output([server.program(), "--version"], text=True, timeout=10)
    except Unavailable:
        return Check("nats-server", False, "not installed", fix)
    except (OSError, subprocess.SubprocessError) as error:
        return Check("nats-server", False, str(error), fix)
    version = tuple(map(int, re.findall(r"\d+", said)[:2]))
    return Check("nats-server", version >= _OLDEST_SERVER, said.rpartition(":")[2].strip(), fix)


def _program(name: str, package: str) -> "Check":
    from dsec_nodes.container import Check

    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    return Check(name, path is not None, path or "not installed", f"apt install {package}")


def _device(path: str, module: str) -> "Check":
    from dsec_nodes.container import Check

    present = os.path.exists(path)
    return Check(module, present, path if present else f"no {path}", f"modprobe {module}")
