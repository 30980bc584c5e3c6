"""A file's owner, mode and extended attributes, in the ids that its sandbox knows."""

import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

from dsec_layers.erofs.nodes import NO_XATTRS

_ACLS = (b"system.posix_acl_access", b"system.posix_acl_default")
_NOBODY = 65_534
_CAPABILITY = b"security.capability"
_CAPABILITY_V3 = struct.Struct("<I16sI")  # revision and flags, the sets, and whose root they suit
_REVISION_2, _REVISION_3, _REVISION_MASK = 0x02000000, 0x03000000, 0xFF000000
_ACL_HEADER_BYTES = 4
_ACL_ENTRY = struct.Struct("<HHI")  # tag, permissions, id
_ACL_NAMED = (0x02, 0x08)  # the tags of a user and of a group that are given by id


class Extent(NamedTuple):
    """One line of a `uid_map`: `size` ids from `inside` stand for the host's ids from `host`."""

    inside: int
    host: int
    size: int


class Ids(NamedTuple):
    """A sandbox's map of uids, which is also that of its gids. An unmapped id counts as nobody."""

    extents: tuple[Extent, ...] = (Extent(0, 0, 1 << 32),)

    @classmethod
    def parse(cls, uid_map: str) -> Self:
        return cls(tuple(Extent(*map(int, line.split())) for line in uid_map.splitlines()))

    def uid_map(self) -> str:
        return "\n".join(f"{inside} {host} {size}" for inside, host, size in self.extents)

    @property
    def root(self) -> int:
        """The host id of the sandbox's root."""
        return self.on_host(0)

    def inside(self, id: int) -> int:
        for inside, host, size in self.extents:
            if host <= id < host + size:
                return id - host + inside
        return _NOBODY

    def on_host(self, id: int) -> int:
        for inside, host, size in self.extents:
            if inside <= id < inside + size:
                return id - inside + host
        return self.on_host(_NOBODY)


class Attributes(NamedTuple):
    uid: int
    gid: int
    mode: int
    xattrs: Mapping[bytes, bytes]

    @classmethod
    def inside(cls, ids: Ids, uid: int, gid: int, mode: int, xattrs: Mapping[bytes, bytes]) -> Self:
        """Map to the sandbox's ids, and drop overlayfs xattrs and the host's security labels."""
        kept = {
            name: _map_xattr_ids(name, value, ids)
            for name, value in xattrs.items()
            if is_kept(name, value)
        }
        return cls(ids.inside(uid), ids.inside(gid), mode, kept or NO_XATTRS)


def is_kept(name: bytes, value: bytes) -> bool:
    if name in _ACLS:
        return len(value) % _ACL_ENTRY.size == _ACL_HEADER_BYTES
    return name == _CAPABILITY or name.startswith(b"user.")


def xattr_on_host(name: bytes, value: bytes, ids: Ids) -> bytes:
    """Map an xattr of `Attributes` back to the host's ids."""
    if name in _ACLS:
        return _map_acl(value, ids.on_host)
    if name == _CAPABILITY:
        header, sets, root = _CAPABILITY_V3.unpack(value.ljust(_CAPABILITY_V3.size, b"\0"))
        return _CAPABILITY_V3.pack(header & ~_REVISION_MASK | _REVISION_3, sets, ids.on_host(root))
    return value


def _map_acl(value: bytes, change: Callable[[int], int]) -> bytes:
    return value[:_ACL_HEADER_BYTES] + b"".join(
        _ACL_ENTRY.pack(tag, permissions, change(id) if tag in _ACL_NAMED else id)
        for tag, permissions, id in _ACL_ENTRY.iter_unpack(value[_ACL_HEADER_BYTES:])
    )


def _map_xattr_ids(name: bytes, value: bytes, ids: Ids) -> bytes:
    if name in _ACLS:
        return _map_acl(value, ids.inside)
    if name == _CAPABILITY and len(value) == _CAPABILITY_V3.size:
        header, sets, root = _CAPABILITY_V3.unpack(value)
        if root == ids.root:  # revision 2 means the root of whoever mounts the layer
            return struct.pack("<I16s", header & ~_REVISION_MASK | _REVISION_2, sets)
        return _CAPABILITY_V3.pack(header, sets, ids.inside(root))
    return value
