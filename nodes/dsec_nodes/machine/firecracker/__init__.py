"""Firecracker, under its jailer, as the monitor of the `microvm` backend."""

from dsec_nodes.machine.firecracker.vmm import Firecracker, missing

__all__ = ["Firecracker", "missing"]
