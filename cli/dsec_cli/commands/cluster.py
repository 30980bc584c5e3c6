"""`up`, `down`, `status`, `url` and `serve`."""

import asyncio
import logging
import math
import os
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from msgspec.structs import replace

from dsec.home import cluster_url
from dsec.home import home as home_folder
from dsec_cli import output
from dsec_events import requests, subjects
from dsec_events.bus import Bus, without_ca, without_credentials
from dsec_events.errors import InvalidRequest, Unavailable
from dsec_events.spec import MAX_SECONDS, Id

if TYPE_CHECKING:
    from dsec_cli.cluster.home import Config, Home

logger = logging.getLogger(__name__)

_STATUS_SECONDS = 2.0
_QUOTA = "The whole cluster's quota of {}; 0 lifts it. Remembered."


class _Form(StrEnum):
    JSON = "json"
    TEXT = "text"


_LogFormat = Annotated[
    _Form | None, typer.Option(help="Of the log on stderr: text on a terminal, else json.")
]


def up(
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Return once sandboxes can be created.")
    ] = False,
    separate: Annotated[
        bool, typer.Option("--separate", help="Give each service a process of its own.")
    ] = False,
    max_sandboxes: Annotated[
        int | None, typer.Option(min=0, max=1 << 40, help=_QUOTA.format("sandboxes"))
    ] = None,
    max_cpus: Annotated[float | None, typer.Option(min=0, help=_QUOTA.format("CPUs"))] = None,
    max_memory_mb: Annotated[
        int | None, typer.Option(min=0, max=1 << 40, help=_QUOTA.format("memory, in MiB"))
    ] = None,
    max_stored_mb: Annotated[
        int | None, typer.Option(min=0, max=1 << 40, help=_QUOTA.format("layers, in MiB"))
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST[:PORT]", help="Beyond loopback, it needs TLS. Remembered."),
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(metavar="HOST", help="The host in URLs, if not --listen's. Remembered."),
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(help="The server's certificate chain, in PEM. Remembered.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its key. Remembered.")] = None,
    tls_ca: Annotated[
        Path | None, typer.Option(help="Who signed it, if no root of the system. Remembered.")
    ] = None,
    no_tls: Annotated[bool, typer.Option("--no-tls", help="Forget the certificate.")] = False,
    node_silence: Annotated[
        float | None,
        typer.Option(
            min=2, max=MAX_SECONDS, help="Seconds until a silent node is lost. Remembered."
        ),
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER|s3://BUCKET/PREFIX",
            help="Keep layers there, and load them on demand. Remembered, with S3's AWS_* keys.",
        ),
    ] = None,
    cache_mb: Annotated[
        int | None,
        typer.Option(min=1, max=1 << 40, help="A node's cache of that store, in MiB. Remembered."),
    ] = None,
    store_patience: Annotated[
        int | None,
        typer.Option(
            min=1, max=3600, help="Seconds that reads wait for a store that is down. Remembered."
        ),
    ] = None,
    node_memory_mb: Annotated[
        int | None,
        typer.Option(
            min=0, max=1 << 40, help="A budget for a node's sandboxes; 0 is the host's. Remembered."
        ),
    ] = None,
    overcommit: Annotated[
        float | None,
        typer.Option(
            help="Running sandboxes may ask for this many times that; 0 lifts it. Remembered."
        ),
    ] = None,
    swap_mb: Annotated[
        int | None,
        typer.Option(min=0, max=1 << 40, help="A swap file, until `down`; 0 for none. Remembered."),
    ] = None,
    ksm: Annotated[
        bool | None,
        typer.Option(
            "--ksm/--no-ksm", help="Merge equal pages, which is a side channel. Remembered."
        ),
    ] = None,
    pause_idle: Annotated[
        str | None,
        typer.Option(
            metavar="SECONDS|never", help="With swap, pause what is idle for this long. Remembered."
        ),
    ] = None,
    microvm: Annotated[
        str | None,
        typer.Option(metavar="firecracker|qemu", help="What runs the microvm backend. Remembered."),
    ] = None,
    kernel: Annotated[
        str | None,
        typer.Option(metavar="FILE|default", help="The kernel that guests boot. Remembered."),
    ] = None,
    kernel_modules: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Its /lib/modules/VERSION, if it needs any. Remembered."
        ),
    ] = None,
    pmem: Annotated[
        bool | None,
        typer.Option("--pmem/--no-pmem", help="Let guests map large layers. Remembered."),
    ] = None,
    templates: Annotated[
        bool | None,
        typer.Option(
            "--templates/--no-templates", help="Start guests from a saved boot. Remembered."
        ),
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(metavar="HOST[:PORT]", help="Where Prometheus can scrape it. Remembered."),
    ] = None,
    log_format: _LogFormat = None,
) -> None:
    """Start the cluster in DSEC_HOME, and restart any part of it that dies.

    Example: dsec up --detach --max-sandboxes 500
    """
    from dsec_cli.cluster import address, control
    from dsec_layers.location import SharedFolder, parse_location

    limits = {
        "sandboxes": max_sandboxes,
        "cpus": max_cpus,
        "memory_mb": max_memory_mb,
        "stored_mb": max_stored_mb,
    }
    if not all(math.isfinite(number or 0) for number in (max_cpus, node_silence)):
        raise InvalidRequest("--max-cpus and --node-silence must be finite numbers")
    if detach and log_format is _Form.TEXT:
        raise InvalidRequest("--log-format text is for the foreground; the files in logs/ are JSON")
    if overcommit and not 1 <= overcommit < math.inf:
        raise InvalidRequest(f"--overcommit is a factor of 1 or more, or 0; not {overcommit:g}")
    density: dict[str, object] = {
        name: value or off
        for name, value, off in (
            ("node_memory_mb", node_memory_mb, None),
            ("overcommit", overcommit, None),
            ("swap_mb", swap_mb, 0),
            ("ksm", ksm, False),
        )
        if value is not None
    }
    if pause_idle is not None:
        density["pause_idle_seconds"] = _seconds_or_never(pause_idle)
    if microvm not in (None, "firecracker", "qemu"):
        raise InvalidRequest(f"--microvm is `firecracker` or `qemu`, not {microvm!r}")
    switches = {"microvm": microvm, "pmem": pmem, "templates": templates}
    machines: dict[str, object] = {key: on for key, on in switches.items() if on is not None}
    machines |= _guest_kernel(kernel, kernel_modules)

    def adjust(config: "Config") -> "Config":
        given = {name: limit or None for name, limit in limits.items() if limit is not None}
        shared = config.store if store is None else parse_location(store, os.environ)
        config = address.listening_on(config, listen, advertise)
        config = address.metrics_on(config, metrics)
        config = replace(config, tls=None) if no_tls else config
        config = address.secured(config, tls_cert, tls_key, tls_ca)
        return replace(
            config,
            quota=replace(config.quota, **given),
            node_silence_seconds=node_silence or config.node_silence_seconds,
            store=None if shared == SharedFolder(str(home.store)) else shared,
            cache_mb=cache_mb or config.cache_mb,
            store_patience_seconds=store_patience or config.store_patience_seconds,
            machines=replace(config.machines, **machines),
            **density,
        )

    def announce() -> None:
        where = without_credentials(home.load().project_url)
        if detach:
            output.say(f"up at {where} in {home.root}; `dsec down` ends it")
        else:
            logger.info("up at %s in %s; Ctrl-C ends it", where, home.root)

    home = _home()
    control.require_root(home)
    if not control.up(
        home, adjust, announce, detach=detach, separate=separate, log_format=log_format
    ):
        output.say(f"already running in {home.root}")
        if adjust(config := home.load()) != config:
            output.say("its settings are unchanged; to change them, run `dsec down` first")


def _guest_kernel(kernel: str | None, modules: Path | None) -> dict[str, str | None]:
    if modules is not None and kernel in (None, "default"):
        raise InvalidRequest("--kernel-modules goes with --kernel FILE")
    if kernel is None:
        return {}
    if kernel == "default":
        return {"kernel": None, "kernel_modules": None}
    if not os.path.isfile(kernel):
        raise InvalidRequest(f"--kernel {kernel} is not a file")
    if modules is not None and not modules.is_dir():
        raise InvalidRequest(f"--kernel-modules {modules} is not a folder")
    folder = None if modules is None else os.path.abspath(modules)
    return {"kernel": os.path.abspath(kernel), "kernel_modules": folder}


def _seconds_or_never(text: str) -> float | None:
    if text == "never":
        return None
    with suppress(ValueError):
        if 1 <= (seconds := float(text)) <= MAX_SECONDS:
            return seconds
    raise InvalidRequest(
        f"--pause-idle is 1 to {MAX_SECONDS:,.0f} seconds or `never`, not {text!r}"
    )


def down() -> None:
    """End every sandbox and the cluster's processes. The history and the images stay.

    Example: dsec down
    """
    from dsec_cli.cluster import control

    home = _home()
    control.require_root(home)
    output.say("down" if control.down(home) else f"no cluster is running in {home.root}")


def url(
    rotate: Annotated[
        bool,
        typer.Option("--rotate", help="First replace the home's password, and cut off its users."),
    ] = False,
) -> None:
    """Print the URL that clients use, with its credentials. Any NATS client can use it.

    Example: export DSEC_URL=$(dsec url)
    """
    if rotate:
        from dsec_cli.cluster import control

        home = _home()
        control.require_root(home)
        control.rotate(home)
    print(without_ca(home.load().project_url if rotate else cluster_url()))


def status(json: output.Json = False) -> None:
    """Show the cluster's processes, nodes and quota. Exits with 1 if it is not running.

    Example: dsec status --json
    """
    supervisor, processes = _processes()
    metrics = _metrics_urls() if supervisor or processes else {}
    try:
        state, problem = asyncio.run(_ask_status(cluster_url())), None
    except Unavailable as error:
        state, problem = None, str(error)
    running = state is not None or supervisor is not None
    if json:
        local = {
            "running": running,
            "supervisor": supervisor,
            "processes": processes,
            "metrics": metrics,
        }
        output.print_json({**local, "problem": problem, **(msgspec.to_builtins(state) or {})})
    else:
        if processes:
            output.print_table(["PROCESS", "PID"], [(p["role"], p["pid"]) for p in processes])
            print()
        if "supervisor" in metrics:
            print(f"metrics: {metrics['supervisor']}\n")
        if state:
            _print_status(state)
        if problem:
            output.say(problem)
        if processes and supervisor is None:
            output.say("the supervisor is gone, so nothing is restarted. Run `dsec up`.")
    if not running:
        raise typer.Exit(1)


def _processes() -> tuple[int | None, list[dict[str, object]]]:
    """The supervisor's pid and its processes, if the cluster that clients use is the home's."""
    from dsec_cli.cluster.roster import Roster

    home = _home()
    if not os.access(home.run, os.R_OK) or (roster := Roster.read(home)) is None:
        return None, []
    if without_ca(os.environ.get("DSEC_URL", "")) not in ("", without_ca(home.load().project_url)):
        return None, []
    return roster.supervisor.pid if roster.supervisor.alive else None, [
        {"role": process.role, "pid": process.pid, "serves": process.serves}
        for process in roster.processes
        if process.alive
    ]


def _metrics_urls() -> dict[str, str]:
    from dsec_cli.cluster.monitoring import Target

    return {name: target.url for name, target in Target.alive(_home()).items()}


async def _ask_status(url: str) -> requests.Status:
    bus = await Bus.connect(url)
    try:
        subject, call = subjects.public(subjects.STATUS), requests.Call()
        return await bus.call(subject, call, requests.Status, patience=_STATUS_SECONDS, resend=0.2)
    finally:
        await bus.close()


def _print_status(state: requests.Status) -> None:
    output.print_table(
        ["NODE", "STATE", "SANDBOXES", "CPUS", "MEMORY_MB", "BACKENDS"],
        [
            (
                node.name,
                "lost" if node.lost else "up",
                node.sandboxes,
                f"{node.capacity.cpus:g}",
                node.capacity.memory_mb,
                ",".join(node.capacity.backends),
            )
            for node in state.nodes
        ],
    )
    print()
    output.print_table(
        [f"PROJECT {state.project}", "HELD", "QUOTA"],
        [
            (name, getattr(state.held, name), getattr(state.quota, name))
            for name in state.quota.__struct_fields__
        ],
    )


def serve(
    roles: Annotated[
        list[str],
        typer.Argument(
            metavar="ROLE",
            help="intake, image, accounting, placement, reclaim, node, cache, projector",
        ),
    ],
    node_name: Annotated[
        str | None, typer.Option(help="Be one more node, with this name, beside the cluster's own.")
    ] = None,
    log_format: _LogFormat = None,
) -> None:
    """Run roles in the foreground, in place of the cluster's own. It takes them back afterwards.

    Example: dsec serve placement
    """
    from dsec_cli.cluster import control
    from dsec_cli.cluster.roles import NODE_NAME, ROLES, lock_of, run

    if unknown := sorted(set(roles) - set(ROLES)):
        raise InvalidRequest(f"`{unknown[0]}` is not a role. The roles are: {', '.join(ROLES)}")
    if "cache" in roles and len(set(roles)) > 1:
        raise InvalidRequest("run `cache` alone: its sandboxes end when its process does")
    try:
        name: str = msgspec.convert(NODE_NAME if node_name is None else node_name, Id)
    except msgspec.ValidationError:
        raise InvalidRequest("a node's name is 1 to 64 letters, digits, `_` or `-`") from None
    home = _home()
    control.require_root(home)
    home.load()
    locks = [lock_of(role, name) for role in ROLES if role in roles]
    with control.taking_over(home, locks):
        run(home, "+".join(locks), roles, node_name=name, log_format=log_format)


def _home() -> "Home":
    from dsec_cli.cluster.home import Home  # Linux only; the client's commands work anywhere

    return Home(home_folder())
