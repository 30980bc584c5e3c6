"""Turns a tar file into a layer: one uncompressed EROFS blob, with its manifest."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from dsec_events.errors import Unavailable
from dsec_layers.archive import read_archive
from dsec_layers.changeset import Changeset
from dsec_layers.landmarks import record_landmarks
from dsec_layers.manifest import describe, publish_layer
from dsec_layers.programs import output_of
from dsec_layers.stack import open_stack
from dsec_layers.store import Store
from dsec_layers.tree import MAX_MTIME, Tree

MAX_MKFS_SECONDS = 3600.0
PROGRESS_SECONDS = 1.0
MAPPABLE_BYTES = 2 << 20
"""A virtual machine can map a layer as memory only if its size is a multiple of this."""
MIN_PADDED_BYTES = 16 << 20
"""A smaller layer is not worth its padding."""

Progress = Callable[[str], None]

MKFS_OPTIONS = (
    # No compression, and no file's tail stored beside its inode: a VM can map only whole plain
    # blocks (DAX). Each file is then one run of blocks and the inodes lie close together, so a
    # reader on demand touches few chunks. The price is half a block a file.
    "-Enoinline_data",
    # The default is a random UUID, and a table of shared xattrs in the order of the host's
    # folders. Either would give the same archive another digest.
    "-U64736563-0000-4000-8000-000000000001",
    f"-x{2**31 - 1}",
    "--preserve-mtime",
)
# This fixes the superblock's time and only caps the files'. `-T` would overwrite theirs.
_MKFS_ENV = {"SOURCE_DATE_EPOCH": str(MAX_MTIME)}


def layer_from_tar(
    store: Store,
    tar: Path,
    *,
    at: str | None = None,
    below: Sequence[str] | None = None,
    diff_id: str | None = None,
    progress: Progress,
) -> str:
    """Publish the archive's content, under the path `at`, and return the layer's digest.

    With `below`, it is an OCI changeset that lies on those layers, lowest first. With `diff_id`,
    its uncompressed bytes must have that digest. The same arguments give the same digest, with the
    same version of mkfs.erofs.
    """
    if os.geteuid() != 0:
        raise Unavailable("making a layer needs root, to keep its files' owners; run dsec as root")
    with store.writing(), store.scratch() as scratch, open_stack(store, below or ()) as stack:
        root = scratch / "root"
        # mkfs.erofs reads tar files only from 1.7 on, and would not check them as we must.
        tree = Tree(root, at) if below is None else Changeset(root, at, stack)
        progress(f"packing {_unpack(tar, diff_id, tree, progress):,} entries")
        return layer_from_folder(store, root, progress)


def layer_from_folder(store: Store, root: Path, progress: Progress) -> str:
    """Publish, as it is, a folder that we trust and nobody changes. Returns the digest."""
    with store.writing(), store.scratch() as scratch:
        image = scratch / "layer"
        command = ["mkfs.erofs", "--quiet", *MKFS_OPTIONS, str(image), str(root)]
        output_of(command, timeout=MAX_MKFS_SECONDS, env=_MKFS_ENV)
        if (size := image.stat().st_size) >= MIN_PADDED_BYTES:
            os.truncate(image, size + -size % MAPPABLE_BYTES)
        progress(f"storing a layer of {image.stat().st_size / 2**20:,.1f} MiB")
        manifest = describe(image)
        record_landmarks(store, manifest.layer, image)  # now, while the layer is on this host
        return publish_layer(store, image, manifest)


def _unpack(tar: Path, diff_id: str | None, tree: Tree, progress: Progress) -> int:
    count, reported = 0, time.monotonic()
    with read_archive(tar, diff_id) as entries:
        for header, content in entries:
            tree.add(header, content)
            count += 1
            if time.monotonic() - reported >= PROGRESS_SECONDS:
                progress(f"unpacked {count:,} entries")
                reported = time.monotonic()
    tree.finish()
    if tree.devices_left_out:
        progress(f"left out {tree.devices_left_out:,} device files: a sandbox has its own /dev")
    return count
