"""A sandbox's way out: the node carries what its policy allows, and nothing else exists."""

from dsec_nodes.network.border import Border
from dsec_nodes.network.gate import Gate

__all__ = ["Border", "Gate"]
