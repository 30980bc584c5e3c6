"""QEMU as a machine's monitor: `-M microvm`, or the PC `q35`."""

from dsec_nodes.machine.qemu.host import missing
from dsec_nodes.machine.qemu.vmm import Qemu

__all__ = ["Qemu", "missing"]
