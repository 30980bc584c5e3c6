"""The structures of uncompressed EROFS, as the kernel's `fs/erofs/erofs_fs.h` defines them."""

import stat
import struct

MAGIC = 0xE0F5E1E2
BLOCK_BITS = 12
BLOCK_BYTES = 1 << BLOCK_BITS

SUPERBLOCK_AT = 1024
# magic, compatible features, block bits, the root, inodes, time, ns, blocks, the inodes' first
# block, UUID, incompatible features
SUPERBLOCK = struct.Struct("<I4xIBxHQQIII4x16s16xI44x")
FEATURE_MTIME = 2
FEATURE_CHUNKED_FILES = 4

SLOT_BYTES = 32
"""An inode's number is its offset in these units. Its xattrs follow it, then its tail or map."""
COMPACT = struct.Struct("<HHHHI4xIIHH4x")  # format, xattr words, mode, links, size, block, ino, ids
# format, xattr words, mode, size, block, ino, uid, gid, time, ns, links
EXTENDED = struct.Struct("<HHH2xQIIIIQII16x")
IS_EXTENDED = 1
PLAIN, INLINE_TAIL, CHUNKED = 0, 2, 4

MAX_CHUNK_SHIFT = 31
"""A chunked inode has a shift in place of its block: each chunk is `BLOCK_BYTES << shift`."""
CHUNK = struct.Struct("<I")  # its first block
NULL_CHUNK = CHUNK.pack(0xFFFFFFFF)

XATTRS_HEADER_BYTES = 12
XATTR = struct.Struct("<BBH")  # the name's size, its prefix, the value's size
XATTR_PREFIXES = {
    1: b"user.",
    2: b"system.posix_acl_access",
    3: b"system.posix_acl_default",
    4: b"trusted.",
    6: b"security.",
}
MAX_XATTR_NAME_BYTES = 255
MAX_XATTR_VALUE_BYTES = 0xFFFF

DIRENT = struct.Struct("<QHBx")  # the inode, where in the block the name begins, the type
DIRENT_TYPES = {stat.S_IFREG: 1, stat.S_IFDIR: 2, stat.S_IFCHR: 3, stat.S_IFIFO: 5, stat.S_IFLNK: 7}
MAX_NAME_BYTES = 255


def round_up(size: int, unit: int) -> int:
    return size + -size % unit
