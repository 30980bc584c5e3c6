"""Zstandard's seekable format: frames that decompress on their own, then a table of their sizes.

Each frame holds one chunk of a layer. The format is specified in zstd's
`contrib/seekable_format`. `unzstd` reads it, and skips the table.
"""

import struct
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import BinaryIO

import zstandard

from dsec_layers.manifest import CHUNK_BYTES

_LEVEL = 1  # the fastest, as a snapshot waits for it

_HEADER = struct.Struct("<II")  # of a skippable frame: its magic, and the size of the rest
_ENTRY = struct.Struct("<II")  # a frame's size, and that of its content
_FOOTER = struct.Struct("<IBI")  # frames, flags, magic
_SKIPPABLE_MAGIC, _SEEKABLE_MAGIC = 0x184D2A5E, 0x8F92EAB1
_USUAL_TABLE_BYTES = 64 << 10  # enough for 2 GiB
_MAX_FRAMES = 1 << 22


def compress(file: BinaryIO) -> Iterator[bytes]:
    compressor, entries = zstandard.ZstdCompressor(_LEVEL), []
    while content := file.read(CHUNK_BYTES):
        yield (frame := compressor.compress(content))
        entries.append(_ENTRY.pack(len(frame), len(content)))
    table = b"".join(entries) + _FOOTER.pack(len(entries), 0, _SEEKABLE_MAGIC)
    yield _HEADER.pack(_SKIPPABLE_MAGIC, len(table)) + table


class SeekTable:
    """Where the frames of a compressed file are. Raises `ValueError` if the table is damaged."""

    def __init__(self, read_last: Callable[[int], bytes]) -> None:
        """`read_last(n)` returns the file's last `n` bytes, or all if there are fewer."""
        tail = read_last(_USUAL_TABLE_BYTES)
        frames, flags, magic = _FOOTER.unpack(tail[-_FOOTER.size :].rjust(_FOOTER.size))
        if (flags, magic) != (0, _SEEKABLE_MAGIC) or not 0 < frames <= _MAX_FRAMES:
            raise ValueError("it does not end with a seek table")
        table_bytes = frames * _ENTRY.size + _FOOTER.size
        if len(tail) < table_bytes and len(tail := read_last(table_bytes)) < table_bytes:
            raise ValueError("its seek table is cut off")
        stored, contents = zip(*_ENTRY.iter_unpack(tail[-table_bytes : -_FOOTER.size]), strict=True)
        if not (
            all(size == CHUNK_BYTES for size in contents[:-1])
            and 0 < contents[-1] <= CHUNK_BYTES
            and all(0 < size <= 2 * CHUNK_BYTES for size in stored)
        ):
            raise ValueError("its seek table has impossible sizes")
        self.size: int = sum(contents)
        """The size of the file's content."""
        self._starts = array("Q", accumulate(stored, initial=0))
        self.stored_size: int = self._starts[-1] + _HEADER.size + table_bytes
        """The size of the file itself, unless the table is damaged."""

    def read(self, read_range: Callable[[int, int], bytes], frames: range) -> list[bytes]:
        """The content of consecutive frames, from one `read_range(offset, length)` of the file.

        That of a damaged or missing frame is empty, so that it spoils no other.
        """
        starts, contents = self._starts[frames.start : frames.stop + 1], []
        if len(starts) > 1:
            first, decompressor = starts[0], zstandard.ZstdDecompressor()
            stored = memoryview(read_range(first, starts[-1] - first))
            for start, end in pairwise(starts):
                contents.append(_decompress(decompressor, stored[start - first : end - first]))
        return contents + [b""] * (len(frames) - len(contents))


def _decompress(decompressor: zstandard.ZstdDecompressor, frame: memoryview) -> bytes:
    with suppress(zstandard.ZstdError):
        if 0 < zstandard.frame_content_size(frame) <= CHUNK_BYTES:  # which is allocated
            return decompressor.decompress(frame)
    return b""
