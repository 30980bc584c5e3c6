"""Finds which machine backends this host can run, without starting a VM, and opens them."""

from pathlib import Path

from dsec_events.model.spec import MACHINES
from dsec_layers.checks import how_to_install
from dsec_nodes.machine import firecracker, kernel, qemu
from dsec_nodes.machine.backend import MachineBackend
from dsec_nodes.machine.options import Options
from dsec_nodes.machine.vm_resources import find_ip
from dsec_nodes.machine.vmm import VmmDriver


def monitor_of(backend: str, options: Options) -> str:
    return options.microvm if backend == "microvm" else "qemu"


def missing(options: Options) -> dict[str, str]:
    """For each backend that the host cannot run: why not, and what the operator can do."""
    common = kernel.missing(Path(options.kernel) if options.kernel else None)
    common = common or (None if find_ip() else f"`ip` is missing: {how_to_install('iproute2')}")
    reasons = {
        name: (qemu if monitor_of(name, options) == "qemu" else firecracker).missing() or common
        for name in MACHINES
    }
    return {name: reason for name, reason in reasons.items() if reason}


def open_backend(name: str, folder: Path, options: Options) -> MachineBackend:
    vmm: VmmDriver
    if monitor_of(name, options) == "firecracker":
        vmm = firecracker.Firecracker(folder / "firecracker")
    else:
        vmm = qemu.Qemu("microvm" if name == "microvm" else "q35")
    return MachineBackend(name, folder, vmm, options)
