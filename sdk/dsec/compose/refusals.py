"""Finds the keys that dsec cannot honour.

A task that ran without part of what it asked for would be scored as if it had had it.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from dsec.compose.model import Build, Model, Mount, Project, Section, Service
from dsec.compose.reading import absolute, is_host_path, is_remote

Refusal = tuple[str, str]
"""A key, and why it is refused."""

CAPABILITIES = frozenset(
    {"AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE"}
    | {"NET_RAW", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"}
)
"""Those that a sandbox's root has."""

_PRIVILEGE = "a sandbox gets no privileges"
_DEVICE = "a sandbox gets no devices or GPUs"
_HOST = "a sandbox cannot reach its host"
_LACKING = "not supported"
_SERVICE = {
    **dict.fromkeys(("privileged", "cpu_rt_period", "cpu_rt_runtime"), _PRIVILEGE),
    **dict.fromkeys(("devices", "device_cgroup_rules", "gpus"), _DEVICE),
    **dict.fromkeys(("use_api_socket", "cgroup_parent", "external_links", "provider"), _HOST),
    **dict.fromkeys(("pid", "ipc", "uts", "cgroup", "userns_mode"), "namespaces are not shared"),
    **dict.fromkeys(("runtime", "isolation"), "there is no other runtime"),
    **dict.fromkeys(("dns", "dns_opt", "dns_search", "domainname", "mac_address"), _LACKING),
    **dict.fromkeys(("blkio_config", "cpuset", "oom_kill_disable", "sysctls"), _LACKING),
    **dict.fromkeys(("credential_spec", "group_add", "models"), _LACKING),
    **dict.fromkeys(("pre_start", "post_start", "pre_stop"), _LACKING),
}
_RESERVATIONS = dict.fromkeys(("devices", "generic_resources"), _DEVICE)
_BUILD = {
    **dict.fromkeys(("privileged", "entitlements"), _PRIVILEGE),
    "ssh": _HOST,
    **dict.fromkeys(("additional_contexts", "extra_hosts", "isolation"), _LACKING),
    **dict.fromkeys(("shm_size", "ulimits"), _LACKING),
}
_ATTACHMENT = dict.fromkeys(
    ("driver_opts", "interface_name", "ipv6_address", "link_local_ips", "mac_address"), _LACKING
)
_NETWORK = {
    "external": "a composition's networks are its own",
    **dict.fromkeys(("driver", "driver_opts", "enable_ipv6"), _LACKING),
}
_VOLUME = dict.fromkeys(("driver", "driver_opts"), "volumes have no drivers")
_FILE = dict.fromkeys(("external", "driver", "driver_opts", "template_driver"), _LACKING)
_AS_BY_DEFAULT = {
    "runtime": ("runc",),
    "isolation": ("default",),
    "cgroup": ("private",),
    "ipc": ("private", "shareable"),
    "driver": ("bridge", "local", "default"),
}
"""The values that ask for what every sandbox has."""
WITHOUT_SECURITY_MODULES = ("label=disable", "apparmor=unconfined", "no-new-privileges=false")


def refusals(project: Project, allow_paths: Sequence[Path]) -> list[Refusal]:
    model, paths = project.model, _Paths(project, allow_paths)
    found: list[Refusal] = []
    for name, service in model.services.items():
        found += _below(f"services.{name}", _service(service, model, paths))
    for name, network in model.networks.items():
        found += _below(f"networks.{name}", _given(network, _NETWORK))
        ipam = _given(network.ipam, dict.fromkeys(("driver", "options"), _LACKING))
        found += _below(f"networks.{name}.ipam", ipam)
        if not network.enable_ipv4:
            found.append((f"networks.{name}.enable_ipv4", "a network has only IPv4"))
        if len(network.ipam.config) > 1:
            found.append((f"networks.{name}.ipam.config", "a network has one subnet"))
    for name, volume in model.volumes.items():
        found += _below(f"volumes.{name}", _given(volume, _VOLUME))
    for kind, resources in (("configs", model.configs), ("secrets", model.secrets)):
        for name, resource in resources.items():
            found += _below(f"{kind}.{name}", _given(resource, _FILE))
            if resource.file and (why := paths.fault(resource.file, must_exist=True)):
                found.append((f"{kind}.{name}.file", why))
            if resource.environment and resource.environment not in project.variables:
                found.append((f"{kind}.{name}.environment", f"{resource.environment} is not set"))
    return found


def is_offline(service: Service, model: Model) -> bool:
    """Whether the file itself cuts a service off from everything outside."""
    if service.shares_network_of:
        service = model.services[model.network_owner(service.shares_network_of)]
    on_networks = [model.networks[name] for name in service.networks]
    return service.network_mode != "bridge" and all(each.internal for each in on_networks)


class _Paths:
    """Judges what may be copied into a sandbox: what lies beside a Compose file, or is allowed."""

    def __init__(self, project: Project, allowed: Sequence[Path]) -> None:
        self._folder = project.folder
        self._allowed = allowed
        self._own = [project.folder, *(file.parent for file in project.files)]

    def fault(self, path: str, *, must_exist: bool, on_host: bool = False) -> str | None:
        real = Path(os.path.realpath(absolute(self._folder, path)))
        roots = self._allowed if on_host else (*self._own, *self._allowed)
        if not any(real.is_relative_to(os.path.realpath(root)) for root in roots):
            where = "is a path on the host" if on_host else "leads out of the project"
            return f"{path} {where}, and is not among the allowed paths"
        if not os.path.exists(real):
            return f"there is no {path}" if must_exist else None
        return None if real.is_file() or real.is_dir() else f"{path} is no file or folder"


def _service(service: Service, model: Model, paths: _Paths) -> Iterator[Refusal]:
    yield from _given(service, _SERVICE)
    reservations = _given(service.deploy.resources.reservations, _RESERVATIONS)
    yield from _below("deploy.resources.reservations", reservations)
    yield from _security(service)
    if service.build:
        yield from _below("build", _build(service.build))
    if service.platform and service.platform.split("/")[0] != "linux":
        yield "platform", "sandboxes run Linux"
    if service.shares_network_of:
        shared = f"it shares the network of {service.shares_network_of}"
        yield from _given(service, dict.fromkeys(("hostname", "extra_hosts"), shared))
        if "NET_RAW" in capabilities(service.cap_add):
            yield "cap_add", f"NET_RAW: {shared}, and only that service has raw sockets there"
    elif service.network_mode not in (None, "", "none", "bridge"):
        yield "network_mode", f"{service.network_mode}: only services share a network"
    for name, attachment in service.networks.items():
        yield from _below(f"networks.{name}", _given(attachment, _ATTACHMENT))
    for name, addresses in service.extra_hosts.items():
        if "host-gateway" in addresses and not is_offline(service, model):
            yield f"extra_hosts.{name}", f"host-gateway: {_HOST}"
    for index, mount in enumerate(service.volumes):
        if why := _mount(mount, paths):
            yield f"volumes[{index}]", why
    if any(entry.startswith("container:") for entry in service.volumes_from):
        yield "volumes_from", "it can name only services"
    for key in sorted(service.storage_opt.keys() - {"size"}):
        yield f"storage_opt.{key}", _LACKING
    for index, grant in enumerate(service.secrets):
        if model.secrets[grant.source].environment:  # of a file, Docker ignores these too
            owner = _given(grant, dict.fromkeys(("uid", "gid", "mode"), _LACKING))
            yield from _below(f"secrets[{index}]", owner)


def capabilities(names: Sequence[str]) -> set[str]:
    return {name.upper().removeprefix("CAP_") for name in names}


def _security(service: Service) -> Iterator[Refusal]:
    added, dropped = capabilities(service.cap_add), capabilities(service.cap_drop)
    if beyond := sorted(added - CAPABILITIES):
        yield "cap_add", f"{', '.join(beyond)}: {_PRIVILEGE}"
    if (CAPABILITIES if "ALL" in dropped else CAPABILITIES & dropped) - added:
        yield "cap_drop", "a sandbox's capabilities are fixed"
    for option in service.security_opt:
        if option.replace(":", "=", 1) not in WITHOUT_SECURITY_MODULES:
            yield "security_opt", f"{option}: a sandbox's confinement is fixed"


def _build(build: Build) -> Iterator[Refusal]:
    yield from _given(build, _BUILD)
    if build.network not in (None, "", "default", "none"):
        yield "network", f"{build.network}: namespaces are not shared"
    if is_remote(build.context or "."):
        yield "context", "give a local folder"


def _mount(mount: Mount, paths: _Paths) -> str | None:
    if mount.type == "bind" and mount.source:
        must_exist = not mount.bind.create_host_path
        return paths.fault(mount.source, must_exist=must_exist, on_host=is_host_path(mount.source))
    if mount.type == "tmpfs" and mount.read_only:
        return f"a read-only tmpfs is {_LACKING}"
    return None if mount.type in ("volume", "tmpfs") else f"the type {mount.type} is {_LACKING}"


def _given(section: Section, reasons: dict[str, str]) -> Iterator[Refusal]:
    for key, why in reasons.items():
        if (value := getattr(section, key)) and value not in _AS_BY_DEFAULT.get(key, ()):
            yield key, why


def _below(parent: str, found: Iterator[Refusal]) -> Iterator[Refusal]:
    return ((f"{parent}.{key}", why) for key, why in found)
