"""The table of a network's names: DNS records in a memory file, which each member's init reads.

`names.h` in the init's source has the format.
"""

import os
import struct
from collections.abc import Iterable
from ipaddress import IPv4Address

from dsec_events.model.private_networks import is_dns_name

TTL_SECONDS = 5
_HEADER = struct.Struct("III")
_HALF_BYTES = 8 << 20
"""Room for all that the most members with the most aliases can have. The file is sparse."""
_A, _PTR, _IN = 1, 12, 1


def records(network: str, address: IPv4Address, names: Iterable[str]) -> tuple[bytes, ...]:
    """One member's records. As in Docker, each name also has a form that ends in the network's.

    A reverse look-up gives the first name. Those that DNS cannot carry are left out.
    """
    both = (form for name in names for form in (f"{name}.{network}", name))
    valid = [*filter(is_dns_name, both)]
    found = [_record(name, _A, address.packed) for name in dict.fromkeys(map(str.lower, valid))]
    found += [_record(address.reverse_pointer, _PTR, _encode(name)) for name in valid[:1]]
    return tuple(found)


def create_table() -> int:
    table = os.memfd_create("dsec-names")
    os.fchmod(table, 0o600)
    return table


def publish(table: int, data: bytes) -> None:
    """Replace all records. They go beside the old ones, so dying half way leaves those in force."""
    version = _HEADER.unpack(os.pread(table, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))[0] + 1
    offset = _HEADER.size + version % 2 * _HALF_BYTES
    os.pwrite(table, data, offset)
    os.pwrite(table, _HEADER.pack(version % (1 << 32), offset, len(data)), 0)


def _record(name: str, kind: int, data: bytes) -> bytes:
    return _encode(name) + struct.pack("!HHIH", kind, _IN, TTL_SECONDS, len(data)) + data


def _encode(name: str) -> bytes:
    return b"".join(bytes([len(label)]) + label for label in name.encode().split(b".")) + b"\0"
