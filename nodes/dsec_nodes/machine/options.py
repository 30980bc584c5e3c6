"""What an operator chooses about a node's virtual machines."""

from typing import Literal

from msgspec import Struct


class Options(Struct, frozen=True, kw_only=True):
    microvm: Literal["firecracker", "qemu"] = "firecracker"
    kernel: str | None = None
    """Without one, the distribution's package is fetched on first use."""
    kernel_modules: str | None = None
    pmem: bool = True
    templates: bool = True
    cached_kernels: int = 4
    """How many of the latest stay in the host's cache, besides those that machines need."""
