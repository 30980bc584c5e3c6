"""Adds the arguments of the SDK's `create` as options to each command that creates sandboxes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from dsec_cli.commands import main_options, network_options, options, volumes

CreateOptions = dict[str, Any]
Command = Callable[..., None]

_OPTIONS: dict[str, Any] = {
    "layers": options.Layers,
    "backend": options.Backend,
    "cpus": options.Cpus,
    "memory_mb": options.Memory,
    "disk_mb": options.Disk,
    "pids": options.Pids,
    "env": options.Env,
    "user": options.User,
    "workdir": options.Workdir,
    "job": options.Job,
    "labels": options.Labels,
    "network": options.Network,
    "networks": network_options.PrivateNetworks,
    "hostname": network_options.Hostname,
    "extra_hosts": network_options.ExtraHosts,
    "volumes": volumes.Volumes,
    "tmpfs": volumes.Tmpfs,
    "shm_mb": volumes.Shm,
    "read_only": volumes.ReadOnly,
    "protect": options.Protect,
    "hide": options.Hide,
    "secrets": options.Secrets,
    "savepoints": options.Savepoints,
    "recover": options.Recover,
    "lifetime": options.Lifetime,
    "qos": options.Qos,
    "retention": options.Retention,
    "idle_timeout": options.IdleTimeout,
    "start_timeout": options.StartTimeout,
    "ulimits": main_options.Ulimits,
    **main_options.OPTIONS,
}
_PARSERS: dict[str, Callable[[list[str]], object]] = {
    "env": functools.partial(options.pairs, "--env"),
    "labels": functools.partial(options.pairs, "--label"),
    "network": options.network,
    "networks": network_options.private_networks,
    "extra_hosts": network_options.extra_hosts,
    "secrets": options.secrets,
    "volumes": volumes.parse_volumes,
    "tmpfs": volumes.parse_tmpfs,
    "ulimits": main_options.ulimits,
}


def with_create_options(*only: str, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Replace a command's `spec` parameter with the options. `spec` gets those that were given."""
    names = [name for name in only or _OPTIONS if name not in without]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            spec = {
                name: _PARSERS[name](value) if name in _PARSERS else value
                for name in names
                if (value := arguments.pop(name)) is not None
            }
            command(**arguments, spec=main_options.gathered(spec))

        signature = inspect.signature(command)
        parameters = [
            parameter
            for own in signature.parameters.values()
            for parameter in (map(_parameter, names) if own.name == "spec" else [own])
        ]
        wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return wrapper

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=_OPTIONS[name])
