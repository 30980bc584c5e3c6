"""The qcow2 file that takes a guest's changes to a user's disk."""

import os
import struct

from dsec_events.errors import InvalidRequest
from dsec_layers import disk
from dsec_nodes.machine.vmm import BootDisk, Housing

_CLUSTER_BITS = 16
_CLUSTER = 1 << _CLUSTER_BITS
_HEADER = struct.Struct(">4sIQIIQIIQQIIQ")  # of version 2
_TABLE_CLUSTERS = 8
"""Each counts the references to 16 TiB. A table that had to move would move past the limit."""


def check(base: BootDisk) -> int:
    """The disk's size as its guest sees it. A client checks too, but need not be ours."""
    with open(base.path, "rb") as file:
        found = disk.examine(file, "the image's disk")
    if found.format != base.format:
        raise InvalidRequest(f"the image's disk is {found.format}, not {base.format} as it says")
    return found.size


def create(housing: Housing, size: int, disk_mb: int) -> None:
    """Empty, at its full length: a header, reference counts and their table, and a blank L1."""
    size += -size % 512
    l1_entries = -(-size // (_CLUSTER * _CLUSTER // 8))
    counts, table = _CLUSTER, 2 * _CLUSTER
    l1 = table + _TABLE_CLUSTERS * _CLUSTER
    used = -(-(l1 + 8 * l1_entries) // _CLUSTER)
    header = _HEADER.pack(
        b"QFI\xfb", 2, 0, 0, _CLUSTER_BITS, size, 0, l1_entries, l1, table, _TABLE_CLUSTERS, 0, 0
    )
    with open(housing.disk, "wb") as file:
        file.truncate(disk_mb << 20)
        for at, data in ((0, header), (counts, b"\0\1" * used), (table, counts.to_bytes(8))):
            os.pwrite(file.fileno(), data, at)
        os.fchown(file.fileno(), housing.user, housing.user)
