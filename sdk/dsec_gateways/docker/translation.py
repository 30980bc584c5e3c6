"""Translates a container's config into the arguments of `create`. No I/O."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import islice
from typing import Any

from dsec import InvalidRequest
from dsec.api_keys import with_embedded_keys, without_keys
from dsec.compose import syntax
from dsec.compose.mounts import mebibytes, tmpfs_options
from dsec_gateways.docker.config import NANOSECONDS, Config, Health, HostConfig, RestartPolicy

GATEWAY = {"dsec.gateway": "docker"}
NAME = "dsec.docker.name"
"""The label that has the name with which a container was created."""
COLOCATE = "dsec.colocate"
MAX_LABELS, MAX_LABEL_NAME, MAX_LABEL_VALUE = 56, 256, 1024
"""A container's labels are also its sandbox's as far as they fit, with room left for a fork's."""
MAX_LOG_BYTES = 64 << 20

_DEFAULT_CPU_PERIOD = 100_000
_MIN_HEALTH_SECONDS = 0.001
_MIN_MEMORY_BYTES, _MIN_MEMORY_MB = 6 << 20, 8


def options(name: str, given: Config, config: Config) -> dict[str, Any]:
    """`config` is the request, `given`, merged with its image's settings."""
    host = config.host_config
    if not config.argv:
        raise InvalidRequest("no command specified")
    if config.working_dir and not config.working_dir.startswith("/"):
        raise InvalidRequest(
            f"the working directory '{config.working_dir}' is invalid, it needs to be an absolute "
            "path"
        )
    if any(each.startswith("=") or not each for each in given.env):
        raise InvalidRequest("invalid environment variable: it has no name")
    env = with_embedded_keys(config.argv, given.variables)
    optional = {
        "user": config.user,
        "workdir": config.working_dir,
        "tty": config.tty,
        "tty_size": config.tty and all(host.console_size) and host.console_size,
        "stdin_open": config.open_stdin,
        "healthcheck": _healthcheck(config.healthcheck),
        "restart": _restart(host.restart_policy, host.auto_remove),
        "read_only": host.readonly_rootfs,
        "tmpfs": _tmpfs(host),
        "extra_hosts": _extra_hosts(host.extra_hosts),
        **_limits(host),
    }
    return {
        "manual_start": True,
        "max_log_bytes": MAX_LOG_BYTES,
        "command": config.argv,
        "env": env,
        "hostname": config.hostname,
        "labels": _labels(name, config, env),
        "idle_timeout": None,
        "retention": None,
        **{key: value for key, value in optional.items() if value},
    }


def _labels(name: str, config: Config, env: dict[str, str]) -> dict[str, str]:
    fitting = (
        (key, value)
        for key, value in without_keys(config.labels, env).items()
        if 0 < len(key) <= MAX_LABEL_NAME and len(value) <= MAX_LABEL_VALUE
        if not key.startswith("dsec.") and "\0" not in key
    )
    return {**dict(islice(fitting, MAX_LABELS)), **GATEWAY, NAME: name, **colocation(config.labels)}


def colocation(labels: Mapping[str, str]) -> dict[str, str]:
    """Keep a Compose project on one node, as its next container may tie any two of its parts."""
    project = labels.get("com.docker.compose.project")
    return {COLOCATE: project[:MAX_LABEL_VALUE]} if project else {}


def _limits(host: HostConfig) -> dict[str, Any]:
    if 0 < host.memory < _MIN_MEMORY_BYTES:
        raise InvalidRequest("Minimum memory limit allowed is 6MB")
    if host.nano_cpus and host.cpu_quota > 0:
        raise InvalidRequest("Conflicting options: Nano CPUs and CPU Quota cannot both be set")
    quota = max(host.cpu_quota, 0) / (host.cpu_period or _DEFAULT_CPU_PERIOD)
    return {
        "cpus": host.nano_cpus / NANOSECONDS or quota,
        "memory_mb": host.memory > 0 and max(mebibytes(host.memory) or 0, _MIN_MEMORY_MB),
        "pids": max(host.pids_limit, 0),
        "shm_mb": mebibytes(host.shm_size),
        "disk_mb": _disk_mb(host.storage_opt.get("size")),
        "ulimits": {each.name: [each.soft, each.hard] for each in host.ulimits},
    }


def _disk_mb(size: str | None) -> int | None:
    try:
        return mebibytes(syntax.size(size))
    except ValueError as error:
        raise InvalidRequest(f"HostConfig.StorageOpt: {error}") from None


def _healthcheck(health: Health | None) -> dict[str, Any] | None:
    if health is None or health.test[:1] in ([], ["NONE"]):
        return None
    names = ("interval", "timeout", "start_period", "start_interval")
    times = {name: getattr(health, name) / NANOSECONDS for name in names}
    if any(0 < seconds < _MIN_HEALTH_SECONDS for seconds in times.values()):
        raise InvalidRequest("a time in Healthcheck cannot be less than 1ms")
    return {"test": health.test, "retries": health.retries, **times}


def _restart(policy: RestartPolicy, auto_remove: bool) -> str | None:
    name, count = policy.name or "no", policy.maximum_retry_count
    if name not in ("no", "always", "unless-stopped", "on-failure"):
        raise InvalidRequest(f"invalid restart policy: unknown policy '{name}'")
    if count < 0 or (count and name in ("always", "unless-stopped")):
        raise InvalidRequest(f"invalid restart policy: '{name}' cannot have a retry count {count}")
    if name == "no":
        return None
    if auto_remove:
        raise InvalidRequest("can't create 'AutoRemove' container with restart policy")
    return f"{name}:{count}" if count else name


def _extra_hosts(entries: list[str]) -> dict[str, list[str]]:
    hosts = defaultdict(list)
    for entry in entries:
        name, _, address = entry.partition(":")
        hosts[name].append(address.strip("[]"))
    return dict(hosts)


def _tmpfs(host: HostConfig) -> dict[str, dict[str, Any]]:
    words = {target: text.split(",") for target, text in host.tmpfs.items()}
    for mount in host.mounts:
        if mount.type == "tmpfs":
            words[mount.target] = listed = ["ro"] * mount.read_only
            if given := mount.tmpfs_options:
                listed += ["=".join(each) for each in given.options]
                listed += [f"size={given.size_bytes}"] * bool(given.size_bytes)
                listed += [f"mode={given.mode:o}"] * bool(given.mode)
    return {target: _tmpfs_options(target, each) for target, each in words.items()}


def _tmpfs_options(target: str, words: list[str]) -> dict[str, Any]:
    try:
        return dict(tmpfs_options(",".join(words)))
    except ValueError as error:
        raise InvalidRequest(f"dsec cannot honour HostConfig.Tmpfs at {target}: {error}") from None
