"""Moves files out of a managed volume's content for a while. Both functions block.

They wait in a folder that no sandbox sees, each under a number, beside a link that has its path.
So an agent that restarts can put them back. The host's mount of a volume follows no link.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from dsec_layers.submission import names

_LINK = ".path"


def move_out(content: Path, owner: str, paths: Iterable[str]) -> None:
    """Set aside these paths of a volume, and all of its folders of caches."""
    aside = _folder(content, owner)
    for number, path in enumerate([*paths, *_caches(content)]):
        aside.mkdir(exist_ok=True)
        (aside / f"{number}{_LINK}").symlink_to(path)
        with suppress(FileNotFoundError):
            (content / path).rename(aside / str(number))


def move_back(content: Path, owner: str) -> None:
    """Undo `move_out`. A cache that has been made again stays as it is now."""
    if not (aside := _folder(content, owner)).exists():
        return
    for link in aside.glob(f"*{_LINK}"):
        with suppress(OSError):
            (target := content / link.readlink()).parent.mkdir(parents=True, exist_ok=True)
            link.with_suffix("").rename(target)
    with suppress(RecursionError):
        shutil.rmtree(aside)


def _folder(content: Path, owner: str) -> Path:
    return content.with_name(f"aside-{owner}")


def _caches(content: Path) -> Iterator[str]:
    pending = [""]
    while pending:
        folder = pending.pop()
        with suppress(FileNotFoundError), os.scandir(content / folder) as entries:
            for each in entries:
                path = os.path.join(folder, each.name)
                if names.CACHE_FOLDERS.match(os.fsencode(each.name)):
                    yield path
                elif each.is_dir(follow_symlinks=False):
                    pending.append(path)
