"""What a sandbox may reach."""

from typing import Literal, TypeAlias

Network: TypeAlias = Literal["none", "open"] | tuple[str, ...] | dict[str, bool]
"""Nothing; everything outside; a list of hosts, addresses and ports; or services by name."""
