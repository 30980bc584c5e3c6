"""What becomes of the `HostConfig` fields that no sandbox has: each is ignored or refused.

A field is ignored only if a workload cannot get less isolation or another result by that.
"""

from collections.abc import Iterator

from dsec import InvalidRequest
from dsec.compose.refusals import CAPABILITIES, WITHOUT_SECURITY_MODULES, capabilities
from dsec_gateways.docker.config import Config, HostConfig

IGNORED = frozenset(
    {"Annotations", "ContainerIDFile", "Init", "LogConfig"}
    | {"BlkioWeight", "BlkioWeightDevice", "CpuShares", "MemoryReservation", "OomScoreAdj"}
    | {"KernelMemory", "KernelMemoryTCP", "MemorySwap", "MemorySwappiness"}
    | {"CpuCount", "CpuPercent", "IOMaximumBandwidth", "IOMaximumIOps"}  # for Windows
)

_PRIVILEGE = "a sandbox gets no privileges"
_FIXED = "a sandbox's confinement is fixed"
REFUSED = {
    **dict.fromkeys(("Privileged", "CpuRealtimePeriod", "CpuRealtimeRuntime"), _PRIVILEGE),
    **dict.fromkeys(
        ("Devices", "DeviceCgroupRules", "DeviceRequests"), "a sandbox gets no devices or GPUs"
    ),
    **dict.fromkeys(
        ("Cgroup", "CgroupnsMode", "IpcMode", "PidMode", "UTSMode", "UsernsMode"),
        "namespaces are not shared",
    ),
    **dict.fromkeys(("CgroupParent", "MaskedPaths", "ReadonlyPaths", "Sysctls"), _FIXED),
    **dict.fromkeys(("Runtime", "Isolation"), "there is no other runtime"),
    **dict.fromkeys(("Dns", "DnsOptions", "DnsSearch"), "a sandbox uses its node's resolver"),
    **dict.fromkeys(("CpusetCpus", "CpusetMems"), "its node picks the CPUs; use NanoCpus"),
    **dict.fromkeys(
        (
            "BlkioDeviceReadBps",
            "BlkioDeviceReadIOps",
            "BlkioDeviceWriteBps",
            "BlkioDeviceWriteIOps",
        ),
        "a sandbox's disk has no rate limit",
    ),
    "GroupAdd": "a user has only the groups of /etc/group",
    "OomKillDisable": "a process that exceeds the memory limit is always killed",
    "VolumeDriver": "volumes have no drivers",
}
_AS_BY_DEFAULT = {
    "CgroupnsMode": ("private",),
    "IpcMode": ("private", "shareable"),
    "Isolation": ("default",),
    "Runtime": ("runc",),
    "VolumeDriver": ("local",),
}
_NEVER_GRANTED = frozenset({"SYS_ADMIN"})
"""Accepted, as SWE-bench's harness asks for it for every instance, though few tests use it."""

_NAMES = {name.lower(): name for name in (*IGNORED, *REFUSED)}


def check(config: Config) -> list[str]:
    """Raise for what cannot be honoured, and return the warnings of the create's answer."""
    for name, why in _refusals(config):
        raise InvalidRequest(f"dsec cannot honour {name}: {why}")
    host = config.host_config
    unknown = [name for name, value in host.others.items() if value and name.lower() not in _NAMES]
    withheld = sorted(capabilities(host.cap_add) & _NEVER_GRANTED)
    return [f"dsec does not know HostConfig.{name}, and ignores it" for name in unknown] + [
        f"dsec does not grant the capability {name}" for name in withheld
    ]


def _refusals(config: Config) -> Iterator[tuple[str, str]]:
    host = config.host_config
    for key, value in host.others.items():
        name = _NAMES.get(key.lower(), key)
        if value and name in REFUSED and value not in _AS_BY_DEFAULT.get(name, ()):
            yield f"HostConfig.{name}", REFUSED[name]
    yield from _security(host)
    if host.network_mode == "host" or host.network_mode.startswith("container:"):
        yield "HostConfig.NetworkMode", f"{host.network_mode}: namespaces are not shared"
    for name in host.storage_opt.keys() - {"size"}:
        yield "HostConfig.StorageOpt", f"{name}: the only option is `size`"
    for name, value in (("Domainname", config.domainname), ("MacAddress", config.mac_address)):
        if value:
            yield name, "a sandbox cannot set it"


def _security(host: HostConfig) -> Iterator[tuple[str, str]]:
    added, dropped = capabilities(host.cap_add), capabilities(host.cap_drop)
    if beyond := sorted(added - CAPABILITIES - _NEVER_GRANTED):
        yield "HostConfig.CapAdd", f"{', '.join(beyond)}: {_PRIVILEGE}"
    if (CAPABILITIES if "ALL" in dropped else CAPABILITIES & dropped) - added:
        yield "HostConfig.CapDrop", _FIXED
    for option in host.security_opt:
        if option.replace(":", "=", 1) not in WITHOUT_SECURITY_MODULES:
            yield "HostConfig.SecurityOpt", f"{option[:100]}: {_FIXED}"
