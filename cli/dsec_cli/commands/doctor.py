"""The `doctor` command."""

import os
import sys
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dsec._transport.discovery import with_sudo
from dsec_cli import output
from dsec_events.model.errors import Unavailable

if TYPE_CHECKING:
    from dsec_nodes.container import Check

_DEVICES = {"/dev/net/tun": "tun", "/dev/fuse": "fuse"}


def doctor(
    json: output.Json = False,
    fix: Annotated[
        bool,
        typer.Option(
            "--fix", help="First install a private nats-server, if the host's is old or missing."
        ),
    ] = False,
) -> None:
    """Check that this host can run a cluster, and say how to fix it. Exits with 1 if it cannot.

    Example: dsec doctor
    """
    from dsec._transport.discovery import home
    from dsec_cluster import nats_binary
    from dsec_layers.checks import required_programs
    from dsec_nodes.container import Check, checks

    if fix:
        nats_binary.provide(output.say)
    if sys.platform == "linux" and os.geteuid() == 0:
        from dsec_cluster import scope

        scope.enter(home())  # to check the cgroup that a cluster would have
    found = [*checks(), _check_nats(), *starmap(_check_program, required_programs().items())]
    found += starmap(_check_device, _DEVICES.items())
    notes = _notes() if sys.platform == "linux" else {}
    if json:
        output.print_json([*found, *(Check(name, True, note, "") for name, note in notes.items())])
    else:
        output.print_table(
            ["CHECK", "STATE", "DETAIL"],
            [
                (c.name, "ok", c.detail) if c.ok else (c.name, "LACKING", f"{c.detail}: {c.fix}")
                for c in found
            ]
            + [(name, "note", note) for name, note in notes.items()],
        )
    if not all(check.ok for check in found):
        if sys.platform == "linux" and os.geteuid() != 0:
            output.say(f"a cluster runs as root. To check as root, type: {with_sudo('doctor')}")
        raise typer.Exit(1)


def _notes() -> dict[str, str]:
    """Report the optional features, and what is lost without each."""
    from dsec_nodes.host import linux, resources
    from dsec_nodes.isolation import hierarchy

    swap_mb = resources.memory().swap_mb
    return {
        "swap": f"{swap_mb:,} MiB"
        if swap_mb
        else "none, so a pause frees no anonymous memory: dsec up --swap-mb N",
        "cpu.idle": "present" if _has_cpu_idle() else "not found; qos=best_effort needs it",
        "CPU pressure": "present"
        if hierarchy.own_pressure_cgroup()
        else "not reported, so a timeout counts what short-lived processes wait for a CPU: "
        "boot with psi=1, and mount cgroup v2",
        "core scheduling": "present"
        if linux.has_core_scheduling()
        else "absent, so a latency sandbox may share a core with another's thread",
        "private networks": _private_networks(),
        "aborting connections": _aborting_connections(),
        **_machines(),
    }


def _private_networks() -> str:
    """Try to make a bridge and a veth pair, in a namespace that lasts for just that long."""
    from dsec_nodes.network.private import links

    try:
        links.probe()
    except PermissionError:
        return "only root can check for bridge and veth"
    except (OSError, ImportError) as error:
        return f"unavailable ({error}): modprobe -a bridge veth nft_chain_nat nft_nat"
    return "bridge and veth are present"


def _aborting_connections() -> str:
    from dsec_nodes.network.private import connections

    try:
        connections.probe()
    except PermissionError:
        return "only root can check for it"
    except (OSError, ImportError) as error:
        return (
            f"unavailable ({error}), so a service may wait for good on a peer that a grade has "
            "replaced: modprobe tcp_diag, or use a kernel with CONFIG_INET_DIAG_DESTROY"
        )
    return "present"


def _machines() -> dict[str, str]:
    """Report the VM backends, using the home's settings if they are readable."""
    from dsec._transport.discovery import home
    from dsec_cluster import flags
    from dsec_cluster.config import machine_options
    from dsec_cluster.home import Home
    from dsec_events.model.spec import MACHINES
    from dsec_nodes.machine import capabilities
    from dsec_nodes.machine.options import Options

    try:
        options = machine_options(flags.read(Home(home()), {})[0])
    except OSError:
        options = Options()
    missing = capabilities.missing(options)
    return {
        f"{name} backend": missing.get(name)
        or f"by {capabilities.monitor_of(name, options)}; its first start tries whether KVM works"
        for name in MACHINES
    }


def _has_cpu_idle() -> bool:
    """Look for `cpu.idle`. On cgroup v2 it exists only where the parent enables the controller."""
    from dsec_nodes.isolation import hierarchy

    try:
        own = hierarchy.own_cgroups()
    except (OSError, Unavailable):  # which a check has reported
        return False
    folder = Path(own.get("cpu") or own[hierarchy.UNIFIED])
    return any(folder.glob("*/cpu.idle")) or any(
        (each / "cpu.idle").exists() for each in (folder, *folder.parents)
    )


def _check_nats() -> "Check":
    from dsec_cluster import nats_binary
    from dsec_nodes.container import Check

    try:
        return Check("nats-server", True, str(nats_binary.find()), "")
    except Unavailable as error:
        problem, _, fix = str(error).partition(nats_binary.REMEDY)
        return Check("nats-server", False, problem, fix)


def _check_program(name: str, package: str) -> "Check":
    from dsec_layers.checks import find, how_to_install
    from dsec_nodes.container import Check

    path = find(name)
    return Check(name, path is not None, path or "not installed", how_to_install(package))


def _check_device(path: str, module: str) -> "Check":
    from dsec_nodes.container import Check

    present = os.path.exists(path)
    return Check(module, present, path if present else f"no {path}", f"modprobe {module}")
