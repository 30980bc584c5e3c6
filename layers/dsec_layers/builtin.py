"""The images that every cluster has, made on first use from the distribution's packages."""

import platform
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from dsec_events.model.errors import NotFound
from dsec_events.model.spec import Image
from dsec_layers import debian
from dsec_layers.busybox import write_busybox_tar
from dsec_layers.cache import cached_layer
from dsec_layers.pack import Progress, layer_from_tar
from dsec_layers.sdk import write_sdk_tar
from dsec_layers.store import Store, digest_of

SDK_LAYER = "dsec-sdk"

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_FORMAT = (
    "-Enoinline_data",
    "-U64736563-0000-4000-8000-000000000001",
    "-x2147483647",
    "--preserve-mtime",
)
"""The layer format as `mkfs.erofs` options.

Part of the cache key, so a change empties the cache.
"""


def _busybox(store: Store, progress: Progress) -> Image:
    layer = _layer(store, write_busybox_tar, progress)
    return Image(layers=(layer,), env={"PATH": _PATH})


def _debian(kind: str, recipe: Sequence[str], store: Store, progress: Progress) -> Image:
    suite = debian.host_suite()

    def make(cache: Store) -> str:
        write = partial(debian.write_debian_tar, suite=suite, progress=progress, recipe=recipe)
        return _layer(cache, write, progress)

    key = digest_of("\n".join((*recipe, *_FORMAT)).encode())
    name = f"python-{kind}-{suite}-{platform.machine()}"  # apart from that of the first release
    layer = cached_layer(store, name, key, make, progress)
    return Image(layers=(layer,), env={"PATH": _PATH, "LANG": "C.UTF-8"})


def _sdk(store: Store, progress: Progress) -> Image:
    return Image(layers=(_layer(store, write_sdk_tar, progress),))


def _layer(store: Store, write_tar: Callable[[Path], None], progress: Progress) -> str:
    with store.writing(), store.scratch() as scratch:
        write_tar(scratch / "root.tar")
        return layer_from_tar(store, scratch / "root.tar", progress=progress)


_BUILDERS: dict[str, Callable[[Store, Progress], Image]] = {
    "busybox": _busybox,
    "python": partial(_debian, "pip", debian.RECIPE),
    "python-science": partial(_debian, "science", debian.SCIENCE_RECIPE),
    SDK_LAYER: _sdk,
}
BUILTIN_IMAGES = tuple(_BUILDERS)


def build_builtin(store: Store, name: str, progress: Progress) -> Image:
    if name not in _BUILDERS:
        raise NotFound(f"{name!r} is not a built-in image; those are {', '.join(BUILTIN_IMAGES)}")
    return _BUILDERS[name](store, progress)
