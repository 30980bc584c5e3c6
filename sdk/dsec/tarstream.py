"""A local folder as a GNU tar stream, made in bounded memory."""

import io
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

CHUNK_BYTES = 1 << 20


def tar_chunks(folder: Path) -> Iterator[bytes]:
    """The folder's content, in chunks of about `CHUNK_BYTES`. Links are kept, never followed.

    What belongs to the folder's owner becomes root's: a checkout of yours is root's in a sandbox,
    while a root file system keeps its users.
    """
    yield from in_chunks(_pieces(folder.resolve()))


def in_chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """An archive's entries, and then its end mark."""
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk) + bytes(2 * tarfile.BLOCKSIZE)


def _pieces(folder: Path) -> Iterator[bytes]:
    owner = folder.stat()
    with tarfile.open(fileobj=io.BytesIO(), mode="w") as describer:  # it tracks hard links
        for path in _walk(folder):
            entry = describer.gettarinfo(path, path.relative_to(folder).as_posix())
            if entry is None:  # a socket, which no archive can hold
                continue
            entry.uid = 0 if entry.uid == owner.st_uid else entry.uid
            entry.gid = 0 if entry.gid == owner.st_gid else entry.gid
            entry.uname = entry.gname = ""
            yield entry.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
            if entry.isreg():
                yield from _content(path, entry.size)


def _walk(folder: Path) -> Iterator[Path]:
    """Each folder before what it holds. A loop, as a tree can be deeper than Python's stack."""
    ahead = sorted(folder.iterdir(), key=str, reverse=True)
    while ahead:
        yield (path := ahead.pop())
        if not path.is_symlink() and path.is_dir():
            ahead += sorted(path.iterdir(), key=str, reverse=True)


def _content(path: Path, size: int) -> Iterator[bytes]:
    left = size
    with path.open("rb") as file:
        while left:
            piece = file.read(min(left, CHUNK_BYTES))
            if not piece:
                raise OSError(0, "the file shrank while it was being read", str(path))
            left -= len(piece)
            yield piece
    yield bytes(-size % tarfile.BLOCKSIZE)
