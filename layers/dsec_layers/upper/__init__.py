"""Turns an overlay's upper folder into the content of a layer."""

from dsec_layers.upper.attributes import Ids
from dsec_layers.upper.exclusions import Exclusions
from dsec_layers.upper.overlay import Overlay, copy_changes

__all__ = ["Exclusions", "Ids", "Overlay", "copy_changes"]
