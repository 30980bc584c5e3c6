"""Docker's references and ids, for the project's images.

dsec knows only names. So an id is the digest of an image's layers and settings, and an image
without a tag has a name that begins with `untagged:`. One more such name, a mark, goes with each
tag that a gateway has made, and tells it from those that dsec's own clients rely on.
"""

import hashlib
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from dsec import AsyncClient, ImageInfo, InvalidRequest, NotFound
from dsec.images.oci.registry import is_reference, names_registry

_UNTAGGED = "untagged:"
_TEMPORARY = f"{_UNTAGGED}new-"
_ABANDONED_SECONDS = 3600
"""After this long, a temporary name is one that a killed gateway left, and a prune takes it."""
_HUB = re.compile(r"^((index\.)?docker\.io/)?(library/(?=[^/]+$))?")
_ID = re.compile(r"(?:sha256:)?([0-9a-f]{4,64})")


@dataclass(frozen=True)
class DockerImage:
    """All names that have one id, oldest first."""

    id: str
    infos: list[ImageInfo]

    @property
    def info(self) -> ImageInfo:
        return self.infos[0]

    @property
    def references(self) -> list[str]:
        return sorted({familiar(each.name) for each in self.infos if not is_untagged(each.name)})

    def names_of(self, reference: str) -> list[ImageInfo]:
        """With its mark."""
        mark = _mark(self.id, short := familiar(reference))
        return [each for each in self.infos if each.name == mark or familiar(each.name) == short]

    @property
    def foreign(self) -> set[str]:
        """The references that were made with dsec itself."""
        names = {each.name for each in self.infos}
        own = {familiar(each.name) for each in self.infos if not each.builtin}
        return {it for it in self.references if it in own and _mark(self.id, it) not in names}


def image_id(info: ImageInfo) -> str:
    encoded = msgspec.json.encode(info.image(), order="deterministic")
    return f"sha256:{hashlib.sha256(encoded).hexdigest()}"


def familiar(reference: str) -> str:
    """Return a reference as Docker shows it: with a tag or a digest, and without Hub's prefix."""
    short = _HUB.sub("", reference)
    if names_registry(short):  # without the prefix, its path would read as another registry's
        short = reference
    return short if ":" in short.rpartition("/")[2] else f"{short}:latest"


def joined(repository: str, tag: str | None) -> str:
    """Return the reference that a request gives in two parameters."""
    if tag:
        repository = re.sub(r"(:[^/:@]*)?(@.*)?$", "", repository)
        repository += f"@{tag}" if tag.startswith("sha256:") else f":{tag}"
    if not is_reference(repository):
        raise InvalidRequest(f"invalid reference format: {repository[:300]!r}")
    return familiar(repository)


def stored_name(reference: str) -> str:
    """Return the name to store an image under. With Hub's prefix, it replaces no built-in image."""
    short = familiar(reference)
    return short if names_registry(short) else f"docker.io/{short}"


def temporary_name() -> str:
    """Return a name to make an image under, until `set_tags`. No other request sees it."""
    return _TEMPORARY + secrets.token_hex(8)


def is_untagged(name: str) -> bool:
    return name.startswith(_UNTAGGED)


async def all_images(client: AsyncClient) -> list[DockerImage]:
    """Return the images, newest first."""
    infos = sorted(await client.list_images(), key=lambda info: info.tagged_at)
    own = {familiar(info.name) for info in infos if not info.builtin}
    by_id: defaultdict[str, list[ImageInfo]] = defaultdict(list)
    for info in infos:
        is_recent = time.time() - info.tagged_at < _ABANDONED_SECONDS
        is_hidden = info.builtin and familiar(info.name) in own
        if not (info.disk or is_hidden or (is_recent and info.name.startswith(_TEMPORARY))):
            by_id[image_id(info)].append(info)
    return [DockerImage(id, names) for id, names in reversed(by_id.items())]


async def find_image(client: AsyncClient, reference: str) -> ImageInfo:
    """Return the image with this name, id or start of an id. It is never pulled."""
    if found := await find_by_name(client, reference):
        return found
    if id := _ID.fullmatch(reference):
        images = [
            each for each in await all_images(client) if each.id.startswith(f"sha256:{id[1]}")
        ]
        if len(images) == 1:
            return images[0].info
    raise NotFound(f"No such image: {familiar(reference)}")


async def find_by_name(
    client: AsyncClient, reference: str, *, make: bool = True
) -> ImageInfo | None:
    """Look among the project's images, and then among the built-in ones."""
    if reference.startswith("sha256:"):
        return None
    name = joined(reference, None)
    with suppress(NotFound):
        return await client.inspect_image(stored_name(name))
    try:
        return await client.inspect_image(name)
    except NotFound as error:
        if error.reason != "not_built" or not make:
            return None
    async with await client.create(name, lifetime=60):  # its first use makes it
        return await client.inspect_image(name)


async def set_tags(client: AsyncClient, image: ImageInfo, references: Sequence[str]) -> None:
    """Point references at an image, and remove the names that it had only for lack of any.

    As in Docker, an image that so loses its last tag can still be found by its id.
    """
    id, images = image_id(image), await all_images(client)
    for each in images:
        is_replaced = each.id != id and each.references and {*each.references} <= {*references}
        if is_replaced and each.foreign:  # any other keeps its marks
            with suppress(NotFound):
                await client.tag_image(each.info.name, _untagged_name(each.id))
    known = [info.name for each in images if each.id == id for info in each.infos]
    foreign = {reference for each in images for reference in each.foreign}
    marks = [_mark(id, each) for each in references if each not in foreign]
    for name in [*marks, *map(stored_name, references)] or ([] if known else [_untagged_name(id)]):
        await client.tag_image(image.name, name)
    spare = [image.name] if image.name.startswith(_TEMPORARY) else []
    for name in spare + [each for each in known if references and each == _untagged_name(id)]:
        with suppress(NotFound):
            await client.remove_image(name)


def _mark(id: str, reference: str) -> str:
    return f"{_UNTAGGED}mark-{hashlib.sha256(f'{id} {reference}'.encode()).hexdigest()[:16]}"


def _untagged_name(id: str) -> str:
    return _UNTAGGED + id.removeprefix("sha256:")
