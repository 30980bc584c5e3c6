"""Writes a layer as an OCI changeset: the tar file that `pack` makes the same layer of again.

The same arguments give the same bytes, so a download can go on from any offset.
"""

import os
import stat
import tarfile
from collections.abc import Iterator, Sequence

from dsec_events.errors import InvalidRequest
from dsec_layers.changeset import OPAQUE_MARK, WHITEOUT
from dsec_layers.erofs import Erofs, Extents, Inode, reader_of
from dsec_layers.stack import OPAQUE, REDIRECT, Found, Stack, is_whiteout, open_stack
from dsec_layers.store import Store
from dsec_layers.tree import XATTR_RECORD, is_kept

_TYPES = {
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}
"""A tar file has no sockets, and a sandbox has its own devices."""


def tar_of_layer(store: Store, layer: str, below: Sequence[str]) -> Iterator[bytes]:
    """`below` are the layers that it lies on, lowest first."""
    with store.path(layer).open("rb") as file, open_stack(store, [*below, layer]) as stack:
        image = Erofs(reader_of(file), layer)
        first_names: dict[tuple[Erofs, Extents], bytes] = {}
        for path, found in _walk(b"", Found(image, image.root), stack):
            if found is None:
                yield _bytes_of(tarfile.TarInfo(_text(path)))
            elif stat.S_IFMT(found.inode.mode) in _TYPES:
                first = first_names.setdefault((found.image, found.inode.extents), path)
                yield from _entry(path, found, first)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _walk(
    path: bytes, found: Found, stack: Stack, merged: bool = False
) -> Iterator[tuple[bytes, Found | None]]:
    """Each entry, after its folder. One with nothing found is a mark, such as a whiteout."""
    folder, name = os.path.split(path)
    if name.startswith(WHITEOUT):
        raise InvalidRequest(
            f"a layer has the file {_text(path)[:200]!r}, whose name means a deletion in "
            "a tar file. Export without the layers."
        )
    if is_whiteout(found.inode):
        yield os.path.join(folder, WHITEOUT + name), None
        return
    yield path, found
    if not found.is_folder:
        return
    # A changeset cannot rename a folder, so it gets all that lower layers show there.
    renamed = REDIRECT in found.inode.xattrs
    if path and not merged and (renamed or found.inode.xattrs.get(OPAQUE) == b"y"):
        yield os.path.join(path, OPAQUE_MARK), None
    if merged or renamed:
        entries = stack.entries(path)
    else:
        numbers = found.image.names(found.inode.extents)
        entries = {name: Found(found.image, found.image.inode(n)) for name, n in numbers.items()}
    for name, entry in entries.items():
        yield from _walk(os.path.join(path, name), entry, stack, merged or renamed)


def _entry(path: bytes, found: Found, first_name: bytes) -> Iterator[bytes]:
    header = _header(path, found.inode)
    if first_name != path and not found.is_folder:
        header.type, header.linkname = tarfile.LNKTYPE, _text(first_name)
    elif found.is_link:
        header.linkname = _text(b"".join(found.content()))
    elif found.is_file:
        header.size = found.inode.size
    yield _bytes_of(header)
    if header.size:
        yield from found.content()
        yield bytes(-header.size % tarfile.BLOCKSIZE)


def _header(path: bytes, inode: Inode) -> tarfile.TarInfo:
    header = tarfile.TarInfo(_text(path) or ".")
    header.type, header.mode = _TYPES[stat.S_IFMT(inode.mode)], stat.S_IMODE(inode.mode)
    header.uid, header.gid = inode.uid, inode.gid
    header.mtime, nanoseconds = divmod(inode.mtime_ns, 10**9)
    records = {
        XATTR_RECORD + _text(name): _text(value)
        for name, value in sorted(inode.xattrs.items())
        if is_kept(_text(name))
    }
    if nanoseconds:
        records["mtime"] = f"{header.mtime}.{nanoseconds:09}"
    header.pax_headers = records
    return header


def _bytes_of(header: tarfile.TarInfo) -> bytes:
    return header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def _text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")
