"""The options for a sandbox's main process, under the names that Docker has for them."""

from typing import Annotated, Any

import typer

from dsec_cli.commands.options import pairs
from dsec_events.model.errors import InvalidRequest


def _option(name: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=help, metavar=metavar, rich_help_panel="Main process")


OPTIONS: dict[str, Any] = {
    "main": Annotated[str | None, _option("--main", "A command line to start with it.", "COMMAND")],
    "entrypoint": Annotated[
        bool | None, _option("--entrypoint", "Start the image's ENTRYPOINT and CMD.")
    ],
    "health_test": Annotated[
        str | None, _option("--health-cmd", "Wait until this passes. Or NONE.", "COMMAND")
    ],
    "health_interval": Annotated[str | None, _option("--health-interval", "Default: 30s.", "TIME")],
    "health_timeout": Annotated[str | None, _option("--health-timeout", "Default: 30s.", "TIME")],
    "health_start_period": Annotated[
        str | None, _option("--health-start-period", "No failure counts for this long.", "TIME")
    ],
    "health_retries": Annotated[int | None, _option("--health-retries", "Default: 3.")],
    "restart": Annotated[
        str | None, _option("--restart", "no, always, unless-stopped or on-failure[:N].", "POLICY")
    ],
    "stop_signal": Annotated[
        str | None, _option("--stop-signal", "Send this before a stop.", "SIGNAL")
    ],
    "stop_timeout": Annotated[
        float | None, _option("--stop-timeout", "Seconds from that signal to the kill.")
    ],
    "tty": Annotated[bool | None, _option("--main-tty", "Give it a terminal.")],
    "stdin_open": Annotated[bool | None, _option("--main-stdin", "Keep its stdin open.")],
    "max_log_bytes": Annotated[
        int | None, _option("--max-log-bytes", "Keep this much of each of its streams.")
    ],
    "manual_start": Annotated[
        bool | None, _option("--manual-start", "Leave its start to `dsec main start`.")
    ],
}
Ulimits = Annotated[
    list[str] | None,
    typer.Option("--ulimit", metavar="NAME=SOFT[:HARD]", help="A limit of every command. Repeats."),
]


def ulimits(items: list[str]) -> dict[str, tuple[int, int]]:
    limits = {}
    for name, text in pairs("--ulimit", items).items():
        soft, _, hard = text.partition(":")
        try:
            limits[name] = int(soft), int(hard or soft)
        except ValueError:
            raise InvalidRequest(f"--ulimit takes NAME=SOFT[:HARD], not `{name}={text}`") from None
    return limits


def gathered(given: dict[str, Any]) -> dict[str, Any]:
    """Turn `--main` and the `--health` options into the arguments of `create`."""
    spec: dict[str, Any] = {}
    for name, value in given.items():
        if name.startswith("health_"):
            spec.setdefault("healthcheck", {})[name.removeprefix("health_")] = value
        else:
            spec["command" if name == "main" else name] = value
    return spec
