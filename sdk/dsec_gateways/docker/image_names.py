"""Finds the image that a client names."""

import hashlib
from contextlib import suppress

import msgspec

import dsec


async def find_image(client: dsec.AsyncClient, reference: str) -> dsec.ImageInfo:
    with suppress(dsec.NotFound):
        return await client.inspect_image(reference)
    try:
        await (await client.create(reference)).stop()  # a built-in image is made at its first use
        return await client.inspect_image(reference)
    except dsec.NotFound:
        tag = "" if ":" in reference.rpartition("/")[2] else ":latest"
        raise dsec.NotFound(f"No such image: {reference}{tag}") from None


def image_id(image: dsec.ImageInfo) -> str:
    return f"sha256:{hashlib.sha256(msgspec.json.encode(image.image())).hexdigest()}"
