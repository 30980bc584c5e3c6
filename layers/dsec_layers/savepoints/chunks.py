"""Cuts a file's data into chunks at fixed offsets, so that a small write changes few of them."""

from collections.abc import Callable

from dsec_events.masking.masks import RUN, Mask
from dsec_layers.erofs.nodes import Ranges
from dsec_layers.savepoints.tree import Entry
from dsec_layers.upper.files import File

CHUNK_BYTES = 256 << 10


def read_chunks(
    file: File, ranges: Ranges, entry: Entry, mask: Mask | None, keep: Callable[[bytes], bytes]
) -> None:
    """Give `entry` the chunks of a mounted file. `keep` stores one, and returns its digest."""
    offsets = {at for start, end in ranges for at in range(_floor(start), end, CHUNK_BYTES)}
    margin = max(map(len, mask.values), default=0) if mask else 0  # a secret may span two chunks
    chunks, runs = [], set[tuple[int, ...]]()
    for offset in sorted(offsets):
        start = max(offset - margin, 0)
        data = _read(file, start, min(offset + CHUNK_BYTES + margin, file.size))
        if mask and mask.finds(data):
            parts, tables = zip(*mask.mask_chunks([data], start), strict=True)
            data = b"".join(parts)
            runs.update(RUN.iter_unpack(b"".join(tables)))
        data = data[offset - start :][:CHUNK_BYTES]
        if data != bytes(len(data)):
            chunks.append((offset, keep(data)))
    entry.chunks, entry.masked = tuple(chunks), b"".join(RUN.pack(*run) for run in sorted(runs))


def unmasked(data: bytes, offset: int, entry: Entry, mask: Mask) -> bytes:
    """Put the secrets back into the chunk at `offset`."""
    table = entry.masked
    return mask.unmask(data, offset, len(table) // RUN.size, lambda at, size: table[at : at + size])


def _floor(offset: int) -> int:
    return offset - offset % CHUNK_BYTES


def _read(file: File, start: int, end: int) -> bytes:
    pieces: list[bytes] = []
    file.content().copy_to(lambda _, piece: pieces.append(piece), [(start, end)])
    return b"".join(pieces).ljust(end - start, b"\0")
