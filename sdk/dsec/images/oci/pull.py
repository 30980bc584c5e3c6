"""Pulls an image from a registry, without the layers that the cluster has."""

import shutil
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

import msgspec

from dsec.images.layers import Progress
from dsec.images.oci import registry
from dsec.images.oci.bundle import Folder
from dsec.images.oci.contents import Contents, read_bundle, read_pulled
from dsec.images.oci.documents import BlobDigest, Config
from dsec.images.oci.upload import layer_keys
from dsec_events.model.spec import MAX_LAYERS

IsStored = Callable[[str], Awaitable[bool]]
"""Whether the cluster has a layer under this key."""


class _Inspected(msgspec.Struct, rename="pascal"):
    layers: list[BlobDigest]


async def pull(
    reference: str,
    architecture: str,
    folder: Path,
    progress: Progress,
    is_stored: IsStored | None,
    login: registry.Login | None,
) -> Contents:
    """Download into an empty folder. Without `is_stored`, every layer is downloaded."""
    auth = registry.login_options(reference, login, folder)

    async def attempt() -> Contents:
        progress(f"pulling {reference}")
        if is_stored and (
            found := await _pull_missing(reference, architecture, folder, progress, is_stored, auth)
        ):
            return found
        # Unconverted: as OCI it would lose Docker's SHELL, HEALTHCHECK and ONBUILD.
        await registry.copy(reference, architecture, "dir", folder / "whole", progress, *auth)
        return read_pulled(Folder(folder / "whole"))

    return await registry.with_retries(reference, attempt)


async def _pull_missing(
    reference: str,
    architecture: str,
    folder: Path,
    progress: Progress,
    is_stored: IsStored,
    auth: list[str],
) -> Contents | None:
    """Pull only the layers that the cluster lacks, or return `None` if none can be left out.

    skopeo skips a blob that an OCI layout already has a file for, so an empty file stands in for
    each stored layer.
    """
    try:
        raw = await registry.inspect(reference, architecture, "--config", "--raw", *auth)
        config = msgspec.json.decode(raw, type=Config)
        keys = list(layer_keys(config.rootfs.diff_ids or []))
        if sum(map(bool, keys)) > MAX_LAYERS:
            return None
        stored = [key is not None and await is_stored(key) for key in keys]
        if not any(stored):
            return None
        listed = await registry.inspect(reference, architecture, "--no-tags", *auth)
        digests = msgspec.json.decode(listed, type=_Inspected).layers
        needed = {digest for digest, has in zip(digests, stored, strict=True) if not has}
    except (msgspec.DecodeError, ValueError):  # the whole pull says what is wrong with the image
        return None
    omitted, layout = frozenset(digests) - needed, folder / "layout"
    shutil.rmtree(layout, ignore_errors=True)  # an earlier attempt's
    for digest in omitted:
        file = layout / "blobs" / digest.replace(":", "/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    await registry.copy(
        reference,
        architecture,
        "oci",
        layout,
        progress,
        "--dest-oci-accept-uncompressed-layers",
        *auth,
    )
    contents = read_bundle(Folder(layout), None, reference, architecture)
    if (
        contents is None
        or [blob.digest for blob in contents.layers] != digests
        or contents.config.rootfs != config.rootfs
    ):
        return None  # the tag has moved meanwhile
    # Only the copy passes skopeo's trust policy, so its config counts.
    config = contents.config.with_docker_settings_of(config)
    return replace(contents, config=config, omitted=omitted)
