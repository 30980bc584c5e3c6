"""Tar files to order, and what a store holds afterwards."""

import io
import tarfile

from dsec_layers.pack import layer_from_tar


def entry(name, data=b"", **fields):
    header = tarfile.TarInfo(name)
    header.size = len(data)
    for field, value in fields.items():
        setattr(header, field, value)
    return header, data


def folder(name, mode=0o755, **fields):
    return entry(name, type=tarfile.DIRTYPE, mode=mode, **fields)


def symlink(name, target, **fields):
    return entry(name, type=tarfile.SYMTYPE, linkname=str(target), **fields)


def hard_link(name, target):
    return entry(name, type=tarfile.LNKTYPE, linkname=str(target))


def tar_of(*entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", encoding="utf-8") as tar:
        for header, data in entries:
            tar.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def pack(store, archive, at=None, progress=lambda line: None):
    path = store.root.parent / "archive"
    path.write_bytes(archive)
    return layer_from_tar(store, path, at=at, progress=progress)


def contents(store, part="*"):
    return sorted(store.root.glob(f"v1/{part}/*"))
