"""Each project's rows, as Parquet files in a folder of its own: all that its queries can open.

They are brought up to date when a query needs them. Rows that have settled are added as one more
segment, and the few that may still change are written anew. No file changes once it is written, so
a query reads one moment of the log however long it runs.
"""

import asyncio
import shutil
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from duckdb import DuckDBPyConnection as Cursor
from msgspec import Struct

from dsec_events import wire
from dsec_events.log import EVENTS, TRAJECTORIES
from dsec_projections.database import Database

FULL_BYTES = 8 << 20
"""A segment of this size is never merged, which bounds what one query may have to rewrite."""
FAN_IN = 4
"""This many segments of one level are merged into one of the next."""

_CHANGING = ("requests", "sandboxes", "steps", "nodes")


class _Segment(Struct, frozen=True):
    """The rows that settled after this sequence, and up to where the next segment begins."""

    after: int
    file: str
    level: int
    full: bool


class _Copy(Struct, frozen=True):
    """One table's rows as they were at `sequence` of its stream."""

    sequence: int = 0
    segments: tuple[_Segment, ...] = ()
    unsettled: tuple[str, ...] = ()

    @property
    def files(self) -> list[str]:
        return [*(each.file for each in self.segments), *self.unsettled]


class Extract:
    """One project's folder."""

    def __init__(self, database: Database, project: str, folder: Path) -> None:
        self.folder = folder
        self._database = database
        self._project = project
        self._copies: dict[str, _Copy] = {}
        self._lent: Counter[str] = Counter()
        self._writing = asyncio.Lock()
        folder.mkdir()
        folder.chmod(0o755)  # whatever the umask: its reader is nobody

    @asynccontextmanager
    async def lend(self, tables: list[str]) -> AsyncIterator[dict[str, list[str]]]:
        """The files of these tables, with all that has been committed. They stay until the exit."""
        async with self._writing:
            if any(map(self._is_stale, tables)):
                await self._database.run(partial(self._refresh, tables, set(self._lent)))
            files = {table: self._copies[table].files for table in tables}
        lent = Counter(name for names in files.values() for name in names)
        self._lent += lent
        try:
            yield files
        finally:
            self._lent -= lent

    def _is_stale(self, table: str) -> bool:
        copy = self._copies.get(table)
        return copy is None or copy.sequence < self._database.changed.get((self._project, table), 0)

    def _refresh(self, tables: list[str], lent: set[str], cursor: Cursor) -> None:
        cursor.execute("BEGIN TRANSACTION READ ONLY")
        ends = dict(cursor.execute("SELECT stream, sequence FROM stored.positions").fetchall())
        try:
            for table in filter(self._is_stale, tables):
                end = ends[TRAJECTORIES if table == "steps" else EVENTS]
                self._copies[table] = self._extend(table, end, cursor)
        finally:
            needed = lent.union(*(copy.files for copy in self._copies.values()))
            for path in self.folder.iterdir():
                if path.name not in needed:
                    path.unlink()

    def _extend(self, table: str, end: int, cursor: Cursor) -> _Copy:
        old = self._copies.get(table, _Copy())
        kept, after, level = old.segments, old.sequence, 0
        while len(last := kept[1 - FAN_IN :]) == FAN_IN - 1 and all(
            each.level == level and not each.full for each in last
        ):
            kept, after, level = kept[: 1 - FAN_IN], last[0].after, level + 1
        file = self._write(table, f"settled > {after}", cursor)
        full = (self.folder / file).stat().st_size >= FULL_BYTES
        unsettled = (self._write(table, "settled IS NULL", cursor),) if table in _CHANGING else ()
        return _Copy(end, (*kept, _Segment(after, file, level, full)), unsettled)

    def _write(self, table: str, condition: str, cursor: Cursor) -> str:
        path = self.folder / f"{table}-{wire.new_id()}.parquet"
        cursor.execute(
            f"COPY (FROM stored.{table} WHERE owner = $project AND {condition}) TO $path "
            "(FORMAT parquet, ROW_GROUP_SIZE_BYTES '32MB')",
            {"project": self._project, "path": str(path)},
        )
        path.chmod(0o644)
        return path.name


class Extracts:
    """Every project's folder. They are a cache, which starts empty."""

    def __init__(self, database: Database, folder: Path) -> None:
        self._database = database
        self._folder = folder.absolute()
        self._extracts: dict[str, Extract] = {}
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(0o700)

    def of(self, project: str) -> Extract:
        if project not in self._extracts:
            self._extracts[project] = Extract(self._database, project, self._folder / wire.new_id())
        return self._extracts[project]
