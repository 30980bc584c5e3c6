"""Which folders belong to the hidden tests, so that none of an agent's changes may lie in them."""

import asyncio
import os
from collections.abc import Iterator, Sequence

from dsec_events import calls, requests, subjects
from dsec_events.bus import Bus
from dsec_events.calls import MAX_EXCLUDED, escape, unescape
from dsec_events.errors import InvalidRequest
from dsec_events.orders import Inspect
from dsec_events.spec import Image
from dsec_layers.erofs import Erofs, Inode, reader_of
from dsec_layers.store import Store

PATIENCE_SECONDS = 4.0
"""For the image service. The client asks again."""

_TEST_FOLDERS = (b"test", b"tests")


async def outline(
    bus: Bus, node: str, store: Store, project: str, image: Image, call: calls.Outline
) -> calls.Outlined:
    layers: list[str] = []
    for name in call.layers:  # as the project, so that it reads no layer but its own
        subject, asked = subjects.inspect(node), Inspect(project, name)
        found = await bus.call(subject, asked, requests.ImageInfo, patience=PATIENCE_SECONDS)
        layers += (layer for layer in found.layers if layer not in image.layers)
    shared = [os.fsencode(unescape(path)) + b"/" for path in call.shared]
    folders = await asyncio.to_thread(_sealed, store, layers, shared)
    if len(folders) > MAX_EXCLUDED:
        raise InvalidRequest(
            f"the hidden tests lie in over {MAX_EXCLUDED} folders; name some with `sealed`"
        )
    return calls.Outlined(tuple(layers), tuple(escape(os.fsdecode(each)) for each in folders))


def _sealed(store: Store, layers: Sequence[str], shared: Sequence[bytes]) -> list[bytes]:
    def search(layer: Erofs, path: bytes, folder: Inode) -> Iterator[bytes]:
        entries = list(layer.entries(folder.extents))
        folders = {name: number for name, number, is_folder in entries if is_folder}
        theirs = len(folders) < len(entries) or os.path.basename(path) in _TEST_FOLDERS
        if path and theirs and not any(each.startswith(path + b"/") for each in shared):
            yield path
        else:
            for name, number in folders.items():
                yield from search(layer, path + b"/" + name, layer.inode(number))

    found: set[bytes] = set()
    for digest in layers if shared else ():
        with store.path(digest).open("rb") as file:
            layer = Erofs(reader_of(file), digest)
            found.update(search(layer, b"", layer.root))
    return sorted(found)
