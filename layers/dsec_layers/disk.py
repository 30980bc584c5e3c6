"""A bootable disk's format and size, from a header that is not trusted."""

import os
import struct
from typing import BinaryIO, Literal, NamedTuple

from dsec_events.errors import InvalidRequest

MAX_BYTES = 2 << 40
_QCOW2 = struct.Struct(">4sIQ8xQI36xQ")
_EXTERNAL_DATA = 1 << 2
_OTHERS = {b"KDMV": "VMDK", b"vhdxfile": "VHDX", b"conectix": "VHD", b"<<< ": "VDI"}
_CONVERT = "make a plain one with `qemu-img convert -O qcow2`"


class Disk(NamedTuple):
    format: Literal["raw", "qcow2"]
    size: int
    """In bytes, as a guest sees it."""


def examine(file: BinaryIO, name: str) -> Disk:
    """Raises `InvalidRequest` unless it is a disk that stands alone."""
    file.seek(0)
    sector = file.read(512)
    if len(sector) < 512:
        raise InvalidRequest(f"{name} is not a disk: it is shorter than one sector")
    magic, version, backing, size, encryption, features = _QCOW2.unpack_from(sector)
    if magic != b"QFI\xfb":
        for start, other in _OTHERS.items():
            if sector.startswith(start):
                raise InvalidRequest(f"{name} is a {other} file, not raw or qcow2; {_CONVERT}")
        if sector[510:] != b"\x55\xaa":
            raise InvalidRequest(
                f"{name} is neither qcow2 nor a raw disk with a boot sector; "
                "unpack it if it is compressed, and give it a boot loader for BIOS"
            )
        found = Disk("raw", file.seek(0, os.SEEK_END))
    elif version not in (2, 3):
        raise InvalidRequest(f"{name} is qcow version {version}; {_CONVERT}")
    elif backing:
        raise InvalidRequest(f"{name} has a backing file; {_CONVERT}")
    elif version == 3 and features & _EXTERNAL_DATA:
        raise InvalidRequest(f"{name} keeps its data in another file; {_CONVERT}")
    elif encryption:
        raise InvalidRequest(f"{name} is encrypted; {_CONVERT}")
    else:
        found = Disk("qcow2", size)
    if not 0 < found.size <= MAX_BYTES:
        raise InvalidRequest(f"{name} holds {found.size} bytes; a disk may hold up to 2 TiB")
    return found
