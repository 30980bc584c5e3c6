"""The body of a container's create request, and how its image's settings fill it in."""

from typing import Any

from msgspec import field
from msgspec.structs import replace

import dsec
from dsec_gateways.docker.parsing import Message

NANOSECONDS = 1_000_000_000


class Health(Message):
    """Times are in nanoseconds, and 0 is the default."""

    test: list[str] = []
    interval: int = 0
    timeout: int = 0
    start_period: int = 0
    start_interval: int = 0
    retries: int = 0


class RestartPolicy(Message):
    name: str = ""
    maximum_retry_count: int = 0


class PortBinding(Message):
    host_ip: str = ""
    host_port: str = ""


class Ulimit(Message):
    name: str
    soft: int = 0
    hard: int = 0


class TmpfsOptions(Message):
    size_bytes: int = 0
    mode: int = 0
    options: list[list[str]] = []


class Mount(Message):
    type: str = ""
    source: str = ""
    target: str = ""
    read_only: bool = False
    bind_options: dict[str, Any] = {}
    volume_options: dict[str, Any] = {}
    tmpfs_options: TmpfsOptions | None = None


class Endpoint(Message):
    aliases: list[str] = []
    links: list[str] = []
    ipam_config: dict[str, Any] = field(name="IPAMConfig", default={})
    others: dict[str, Any] = {}


class NetworkingConfig(Message):
    endpoints_config: dict[str, Endpoint] = {}


class HostConfig(Message):
    """The fields that are honoured. `host_config.py` says what becomes of the `others`."""

    auto_remove: bool = False
    restart_policy: RestartPolicy = field(default_factory=RestartPolicy)
    memory: int = 0
    nano_cpus: int = 0
    cpu_quota: int = 0
    cpu_period: int = 0
    pids_limit: int = 0
    shm_size: int = 0
    storage_opt: dict[str, str] = {}
    ulimits: list[Ulimit] = []
    readonly_rootfs: bool = False
    tmpfs: dict[str, str] = {}
    binds: list[str] = []
    mounts: list[Mount] = []
    volumes_from: list[str] = []
    network_mode: str = ""
    links: list[str] = []
    extra_hosts: list[str] = []
    port_bindings: dict[str, list[PortBinding]] = {}
    publish_all_ports: bool = False
    console_size: list[int] = []
    cap_add: list[str] = []
    cap_drop: list[str] = []
    security_opt: list[str] = []
    others: dict[str, Any] = {}


class Config(Message):
    image: str = ""
    cmd: list[str] | str = []
    entrypoint: list[str] | str | None = None
    """In a container's config, both are lists."""
    env: list[str] = []
    user: str = ""
    working_dir: str = ""
    hostname: str = ""
    domainname: str = ""
    mac_address: str = ""
    labels: dict[str, str] = {}
    tty: bool = False
    open_stdin: bool = False
    stdin_once: bool = False
    attach_stdin: bool = False
    attach_stdout: bool = False
    attach_stderr: bool = False
    network_disabled: bool = False
    exposed_ports: dict[str, Any] = {}
    volumes: dict[str, Any] = {}
    healthcheck: Health | None = None
    stop_signal: str = ""
    stop_timeout: int | None = None
    host_config: HostConfig = field(default_factory=HostConfig)
    networking_config: NetworkingConfig = field(default_factory=NetworkingConfig)

    @property
    def argv(self) -> list[str]:
        return [*_words(self.entrypoint), *_words(self.cmd)]

    @property
    def variables(self) -> dict[str, str]:
        return dict(each.split("=", 1) for each in self.env if "=" in each)


def merged(given: Config, image: dsec.ImageInfo) -> Config:
    """Fill in what the request leaves out. Its own entrypoint drops the image's command."""
    own = _words(given.entrypoint)
    entrypoint = list(image.entrypoint) if given.entrypoint is None else own
    named = {each.partition("=")[0] for each in given.env}
    inherited = [f"{name}={value}" for name, value in image.env.items() if name not in named]
    return replace(
        given,
        cmd=_words(given.cmd) or ([] if own else list(image.cmd)),
        entrypoint=[] if entrypoint == [""] else entrypoint,
        env=[*given.env, *inherited],
        user=given.user or image.user or "",
        working_dir=given.working_dir or image.workdir or "",
        labels=image.labels | given.labels,
        exposed_ports={port: {} for port in (*image.exposed_ports, *given.exposed_ports)},
        volumes={path: {} for path in (*image.volumes, *given.volumes)},
        healthcheck=_merged_health(given.healthcheck, image.healthcheck),
        stop_signal=given.stop_signal or image.stop_signal or "",
    )


def _merged_health(given: Health | None, image: dsec.Healthcheck | None) -> Health | None:
    if image is None:
        return given
    given = given or Health()
    times = {
        name: getattr(given, name) or round((getattr(image, name) or 0) * NANOSECONDS)
        for name in ("interval", "timeout", "start_period", "start_interval")
    }
    retries = given.retries or image.retries or 0
    return Health(test=given.test or list(image.test), retries=retries, **times)


def _words(command: list[str] | str | None) -> list[str]:
    return [command] if isinstance(command, str) else command or []
