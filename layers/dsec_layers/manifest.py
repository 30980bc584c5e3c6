"""A layer's manifest: what lets a reader check any one chunk without having the rest."""

import hashlib
from pathlib import Path

import msgspec

from dsec_events.errors import Unavailable
from dsec_events.spec import Digest
from dsec_layers.store import FolderStore, digest_of

VERSION = 1
# A sandbox reads little of an image, and in scattered places: larger chunks fetch more that is
# never read, and smaller ones cost more round trips.
CHUNK_BYTES = 256 << 10


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    version: int
    layer: Digest
    size: int
    chunk_size: int
    chunks: tuple[Digest, ...]


class _Versioned(msgspec.Struct):
    version: int


def describe(image: Path) -> Manifest:
    whole = hashlib.sha256()
    chunks = []
    with image.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            whole.update(chunk)
            chunks.append(digest_of(chunk))
        return Manifest(
            version=VERSION,
            layer=f"sha256:{whole.hexdigest()}",
            size=file.tell(),
            chunk_size=CHUNK_BYTES,
            chunks=tuple(chunks),
        )


def publish_layer(store: FolderStore, image: Path, manifest: Manifest) -> str:
    """Move an EROFS file into the store. The manifest goes first, so that no layer lacks one."""
    store.put_manifest(manifest.layer, msgspec.json.encode(manifest))
    return store.put_file(image, digest=manifest.layer)


def read_manifest(store: FolderStore, layer: str) -> Manifest:
    data = store.manifest(layer)
    try:
        version = msgspec.json.decode(data, type=_Versioned).version
        if version != VERSION:
            raise Unavailable(
                f"the manifest of layer {layer} has version {version}, and this dsec reads only "
                f"version {VERSION}; upgrade it"
            )
        return msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Unavailable(
            f"the manifest of layer {layer} is damaged ({error}); import the layer again"
        ) from error
