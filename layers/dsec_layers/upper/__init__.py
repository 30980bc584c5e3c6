"""Turns an overlay's upper folder into the content of a layer."""

from dsec_layers.upper.attributes import Ids
from dsec_layers.upper.exclusions import Exclusions
from dsec_layers.upper.overlay import Overlay, copy_changes
from dsec_layers.upper.selection import Copied, Selection

__all__ = ["Copied", "Exclusions", "Ids", "Overlay", "Selection", "copy_changes"]
