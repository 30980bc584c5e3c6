"""Writes a tree of nodes as EROFS. The same tree always gives the same bytes.

First come the superblock and all inodes, so that a reader on demand touches few chunks of the
layer to look a path up. Then come the blocks of large folders, and then the files' data.

Nothing is compressed, and no file's tail is stored beside its inode, because a virtual machine can
map only whole plain blocks (DAX). The price is half a block a file.
"""

import heapq
import os
import stat
import uuid
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

from msgspec import Struct

from dsec_layers.erofs import format as erofs
from dsec_layers.erofs.chunks import ChunkLayout, choose_chunk_layout
from dsec_layers.erofs.format import BLOCK_BYTES, round_up
from dsec_layers.erofs.nodes import Node, TooLarge, Write

MAPPABLE_BYTES = 2 << 20
"""A virtual machine can map a layer as memory only if its size is a multiple of this."""
MIN_PADDED_BYTES = 16 << 20
"""Smaller layers are not padded to `MAPPABLE_BYTES`, as it would waste too much of them."""
MAX_HOLE_COST_BYTES = 1 << 30
"""Limit on the chunk maps and stored zeros of sparse files.

The layer's data size is added to it.
"""

_UUID = uuid.UUID("64736563-0000-4000-8000-000000000001").bytes
_BUFFER_BYTES = 1 << 20
_SORTED_AT_ONCE = 1 << 14  # names. A sort holds the interpreter's lock


class _Inode(Struct, gc=False):
    """A node's position and size in the layer."""

    node: Node
    parent: int
    """The inode number of the folder with its first hard link."""
    name: bytes
    number: int = 0
    links: int = 1
    size: int = 0
    tail: int = 0
    """How many of the last bytes of a folder or a symlink follow the inode."""
    chunks: ChunkLayout | None = None
    stored_bytes: int = 0
    """The size of its data blocks, without the inline tail."""
    block: int = 0


class Layout:
    """The position of everything in a layer, so its size is known before any data is copied.

    `check` is called often, and may raise to end the work. Nothing here is recursive.
    """

    def __init__(self, root: Node, check: Callable[[], None]) -> None:
        self._check = check
        self._inodes: dict[Node, _Inode] = {}
        self._names: dict[Node, list[bytes]] = {}
        self._end = erofs.SUPERBLOCK_AT + erofs.SUPERBLOCK.size
        self._hole_cost = 0
        self.entries = 0
        """The number of names in all folders."""
        self.data_bytes = 0
        """The total size of the regular files, without their holes."""
        self._place_tree(root)
        self._blocks = self._place_blocks()
        self.used_bytes = self._blocks * BLOCK_BYTES
        is_padded = self.used_bytes >= MIN_PADDED_BYTES
        self.size = round_up(self.used_bytes, MAPPABLE_BYTES if is_padded else BLOCK_BYTES)
        if self._hole_cost > MAX_HOLE_COST_BYTES + self.data_bytes:
            message = (
                f"has sparse files whose data is so scattered that their holes would take "
                f"{self._hole_cost >> 20:,} MiB; the largest file is {self.largest_file()}"
            )
            raise TooLarge(message, "EFBIG")

    def largest_file(self) -> str:
        """The path of the largest file, quoted and truncated for an error message."""
        inodes = self._inodes.values()
        inode = max(inodes, key=lambda each: each.stored_bytes)
        folders = {each.number: each for each in inodes if each.node.is_folder}
        names = []
        while inode.parent != inode.number:
            names.append(inode.name)
            inode = folders[inode.parent]
        return repr(os.fsdecode(b"/" + b"/".join(reversed(names)))[:300])

    def write(self, fd: int) -> None:
        """Write the layer to a file that is empty or holds only zeros."""
        os.ftruncate(fd, self.size)
        inodes, folders = _BufferedWriter(fd), _BufferedWriter(fd)
        inodes.put(erofs.SUPERBLOCK_AT, self._superblock())
        for ino, inode in enumerate(self._inodes.values(), 1):
            self._check()
            node = inode.node
            body = self._encode_folder(inode) if node.is_folder else node.target
            whole = len(body) - inode.tail
            inodes.put(inode.number * erofs.SLOT_BYTES, _encode(inode, ino) + body[whole:])
            if whole:
                folders.put(inode.block * BLOCK_BYTES, body[:whole])
            for part in inode.chunks.encode_map(inode.block) if inode.chunks else ():
                self._check()
                inodes.append(part)
            if node.content is not None and node.ranges:
                node.content.copy_to(self._writer(fd, inode), node.ranges)
        inodes.flush()
        folders.flush()

    def _place_tree(self, root: Node) -> None:
        """Number the inodes depth first, keeping each folder's entries together."""
        top = self._place(root, 0, b"")
        top.parent = top.number
        pending = [top]
        while pending:
            folder, folders = pending.pop(), []
            for name in self._names[folder.node]:
                self._check()
                if (node := folder.node.entries.get(name)) is None:  # "." or ".."
                    continue
                self.entries += 1
                if node in self._inodes:
                    self._inodes[node].links += 1
                    continue
                inode = self._place(node, folder.number, name)
                if node.is_folder:
                    folders.append(inode)
            folder.links = 2 + len(folders)
            pending += reversed(folders)

    def _place(self, node: Node, parent: int, name: bytes) -> _Inode:
        inode = self._inodes[node] = _Inode(node, parent, name)
        record = erofs.EXTENDED.size + len(_encode_xattrs(node.xattrs))
        if stat.S_ISREG(node.mode):
            record += self._measure_file(inode)
        else:
            inode.size = self._measure_folder(node) if node.is_folder else len(node.target)
            if record + (tail := inode.size % BLOCK_BYTES) <= BLOCK_BYTES:
                inode.tail = tail
                record += tail
            inode.stored_bytes = round_up(inode.size - inode.tail, BLOCK_BYTES)
        # The kernel needs an inode and its tail to be in one block. A map may run on.
        if self._end % BLOCK_BYTES + record > BLOCK_BYTES:
            self._end = round_up(self._end, BLOCK_BYTES)
        inode.number = self._end // erofs.SLOT_BYTES
        self._end += round_up(record, erofs.SLOT_BYTES)
        return inode

    def _measure_file(self, inode: _Inode) -> int:
        """Set a file's size and chunk layout, and return the size of its chunk map."""
        node = inode.node
        data_bytes = sum(end - start for start, end in node.ranges)
        chunks = inode.chunks = choose_chunk_layout(node.size, node.ranges, self._check)
        inode.size = node.size
        inode.stored_bytes = chunks.stored_bytes if chunks else round_up(node.size, BLOCK_BYTES)
        self.data_bytes += data_bytes
        map_bytes = chunks.map_bytes if chunks else 0
        self._hole_cost += map_bytes + inode.stored_bytes - round_up(data_bytes, BLOCK_BYTES)
        return map_bytes

    def _measure_folder(self, node: Node) -> int:
        names = self._names[node] = sorted_names([b".", b"..", *node.entries], self._check)
        sizes = [size for _, size in self._folder_blocks(names)]
        return (len(sizes) - 1) * BLOCK_BYTES + sizes[-1]

    def _folder_blocks(self, names: list[bytes]) -> Iterator[tuple[list[bytes], int]]:
        """The names in each block, and how many of its bytes they use."""
        first = used = 0
        for index, name in enumerate(names):
            if used + (size := erofs.DIRENT.size + len(name)) > BLOCK_BYTES:
                self._check()
                yield names[first:index], used
                first, used = index, 0
            used += size
        yield names[first:], used

    def _place_blocks(self) -> int:
        block = round_up(self._end, BLOCK_BYTES) // BLOCK_BYTES
        for files in (False, True):
            for inode in self._inodes.values():
                self._check()
                if inode.stored_bytes and stat.S_ISREG(inode.node.mode) == files:
                    inode.block = block
                    block += inode.stored_bytes // BLOCK_BYTES
        return block

    def _superblock(self) -> bytes:
        root = next(iter(self._inodes.values())).number
        features = erofs.FEATURE_CHUNKED_FILES * any(each.chunks for each in self._inodes.values())
        fields = (erofs.MAGIC, erofs.FEATURE_MTIME, erofs.BLOCK_BITS, root, len(self._inodes))
        return erofs.SUPERBLOCK.pack(*fields, 0, 0, self._blocks, 0, _UUID, features)

    def _encode_folder(self, folder: _Inode) -> bytes:
        listing, dots = bytearray(), {b".": folder.number, b"..": folder.parent}
        for names, _ in self._folder_blocks(self._names[folder.node]):
            listing += bytes(-len(listing) % BLOCK_BYTES)
            name_at = len(names) * erofs.DIRENT.size
            for name in names:
                if name in dots:
                    number, kind = dots[name], stat.S_IFDIR
                else:
                    node = folder.node.entries[name]
                    number, kind = self._inodes[node].number, stat.S_IFMT(node.mode)
                listing += erofs.DIRENT.pack(number, name_at, erofs.DIRENT_TYPES[kind])
                name_at += len(name)
            listing += b"".join(names)
        return bytes(listing)

    def _writer(self, fd: int, inode: _Inode) -> Write:
        spans = inode.chunks.spans if inode.chunks else ((0, inode.size),)
        sizes = (end - start for start, end in spans)
        offsets = list(accumulate(sizes, initial=inode.block * BLOCK_BYTES))

        def write(offset: int, data: bytes) -> None:
            self._check()
            index = bisect_right(spans, offset, key=lambda span: span[0]) - 1
            if index < 0 or offset + len(data) > spans[index][1]:
                raise ValueError(f"the file has no data at byte {offset:,}")
            write_all(fd, offsets[index] + offset - spans[index][0], data)

        return write


def sorted_names(names: list[bytes], check: Callable[[], None]) -> list[bytes]:
    """Sort a folder of any size without holding up other threads."""
    if len(names) <= _SORTED_AT_ONCE:
        return sorted(names)
    parts, merged = [], []
    for start in range(0, len(names), _SORTED_AT_ONCE):
        check()
        parts.append(sorted(names[start : start + _SORTED_AT_ONCE]))
    for name in heapq.merge(*parts):
        check()
        merged.append(name)
    return merged


def _encode(inode: _Inode, ino: int) -> bytes:
    node, xattrs = inode.node, _encode_xattrs(inode.node.xattrs)
    layout = erofs.CHUNKED if inode.chunks else erofs.INLINE_TAIL if inode.tail else erofs.PLAIN
    words = xattrs and (len(xattrs) - erofs.XATTRS_HEADER_BYTES) // 4 + 1
    block = inode.chunks.shift if inode.chunks else inode.block
    fields = (layout << 1 | erofs.IS_EXTENDED, words or 0, node.mode, inode.size, block, ino)
    time = divmod(node.mtime_ns, 10**9)
    return erofs.EXTENDED.pack(*fields, node.uid, node.gid, *time, inode.links) + xattrs


def _encode_xattrs(xattrs: Mapping[bytes, bytes]) -> bytes:
    if not xattrs:
        return b""
    parts = [bytes(erofs.XATTRS_HEADER_BYTES)]
    for name, value in sorted(xattrs.items()):
        index, prefix = next(p for p in erofs.XATTR_PREFIXES.items() if name.startswith(p[1]))
        rest = name.removeprefix(prefix)
        entry = erofs.XATTR.pack(len(rest), index, len(value)) + rest + value
        parts.append(entry + bytes(-len(entry) % 4))
    return b"".join(parts)


class _BufferedWriter:
    """Batches writes at increasing offsets, in a part of the file that nothing else writes to."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._start = 0
        self._buffer = bytearray()

    def put(self, at: int, data: bytes) -> None:
        if not self._buffer:
            self._start = at
        self._buffer += bytes(at - self._start - len(self._buffer))
        self.append(data)

    def append(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) >= _BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        write_all(self._fd, self._start, self._buffer)
        self._start += len(self._buffer)
        self._buffer = bytearray()


def write_all(fd: int, at: int, data: bytes | bytearray) -> None:
    done = 0
    while done < len(data):  # a disk that fills up writes only a part
        done += os.pwrite(fd, data[done:] if done else data, at + done)
