"""Tells a damaged DuckDB file from other errors, and moves it out of the way of a rebuild."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

logger = logging.getLogger(__name__)

_SIGNS = re.compile(
    "Corrupt database file|Corrupt WAL file|Failure while replaying WAL|"
    "not a valid DuckDB database file|Could not read enough bytes from file"
)
"""DuckDB has no class for these, and gives most as a plain `Error`."""


class Damaged(BaseException):
    """No `Exception`, so that it ends all work on the file and is no call's answer.

    Callers send again, and are answered from the rebuilt file.
    """


@contextmanager
def noticing() -> Iterator[None]:
    """For the projector's own statements. A user's could say anything in an error."""
    try:
        yield
    except duckdb.Error as error:
        if _SIGNS.search(str(error)) and not isinstance(error, duckdb.DataError):
            raise Damaged(str(error)) from None
        raise


def move_aside(path: Path, cause: BaseException) -> None:
    """Only the latest is kept, or a failing disk would fill up with them."""
    aside = path.with_stem(f"{path.stem}-damaged")
    for suffix in (".wal", ""):
        Path(f"{aside}{suffix}").unlink(missing_ok=True)
        if (file := Path(f"{path}{suffix}")).exists():
            file.rename(f"{aside}{suffix}")
    logger.error(
        "%s is damaged, so check its disk: %s. It was moved to %s, and is rebuilt from the log.",
        path,
        cause,
        aside,
    )
