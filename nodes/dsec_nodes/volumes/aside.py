"""Moves files out of a managed volume's content for a while. All functions block.

They wait in a folder that no sandbox sees, each under a number, beside a link that has its path.
So an agent that restarts can put them back. The host's mount of a volume follows no link.
"""

import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from dsec_layers.submission import names

logger = logging.getLogger(__name__)

_LINK, _LATE = ".path", ".late"


def move_out(content: Path, owner: str, paths: Iterable[str]) -> None:
    """Set aside these paths of a volume, and all of its folders of caches."""
    aside = _folder(content, owner)
    first = max(map(_number, aside.glob("*")), default=-1) + 1
    for number, path in enumerate([*paths, *_caches(content)], first):
        aside.mkdir(exist_ok=True)
        (aside / f"{number}{_LINK}").symlink_to(path)
        with suppress(FileNotFoundError):
            (content / path).rename(aside / str(number))


def move_back(content: Path, owner: str) -> None:
    """Undo `move_out`, and remove whatever has taken a file's place meanwhile.

    A file that cannot return, as to a full volume, waits for a later call. It then replaces
    nothing, as the place may hold newer work.
    """
    aside = _folder(content, owner)
    for link in sorted(aside.glob("*.*"), key=_number, reverse=True):  # a folder before its files
        try:
            if os.path.lexists(file := link.with_suffix("")):
                file.rename(_free(content, link.readlink(), replaces=link.suffix == _LINK))
        except (OSError, RecursionError) as error:
            logger.warning("%r cannot return to its volume yet: %s", os.readlink(link), error)
            link.rename(link.with_suffix(_LATE))
        else:
            link.unlink()
    with suppress(OSError):
        aside.rmdir()


def _free(content: Path, path: Path, *, replaces: bool) -> Path:
    """Make the folders of a path, and see that nothing has its name."""
    for folder in (content / each for each in reversed(path.parents[:-1])):
        if not _is_folder(folder):
            _remove(folder, replaces=replaces)
            folder.mkdir()
    _remove(content / path, replaces=replaces)
    return content / path


def _remove(path: Path, *, replaces: bool) -> None:
    if os.path.lexists(path) and not replaces:
        raise FileExistsError("its place is taken")
    if _is_folder(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _is_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def _number(entry: Path) -> int:
    return int(entry.stem)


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
