"""Copies each project's rows to Parquet files in its own folder, which is all its queries can open.

The files are updated when a query needs them, or after many new rows. Final rows (those with
`settled` set) are appended as a segment, and the few mutable rows are rewritten. No file changes
once it is written, so a query sees a consistent snapshot however long it runs.
"""

import asyncio
import hashlib
import logging
import os
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import NoReturn, Self

import duckdb
import msgspec
from duckdb import DuckDBPyConnection as Cursor
from msgspec import Struct

from dsec_events.api import wire
from dsec_events.log.stream import EVENTS, TRAJECTORIES
from dsec_projections import catalog
from dsec_projections.database import Database

logger = logging.getLogger(__name__)

AHEAD_BYTES = 96 << 20
"""This much of one project's rows for one table, as JSON, is copied before any query asks."""
FULL_BYTES = 8 << 20
"""A segment of this size is never merged, which bounds what one query may have to rewrite."""
FAN_IN = 4
"""This many segments of one level are merged into one of the next."""

_MUTABLE_TABLES = ("requests", "sandboxes", "steps", "nodes")


class _Segment(Struct, frozen=True):
    """A file of the rows that became final after sequence `after`, up to `until`."""

    after: int
    until: int
    file: str
    checksum: str
    level: int
    full: bool


class _TableFiles(Struct, frozen=True):
    """One table's rows as they were at `sequence` of its stream."""

    segments: tuple[_Segment, ...] = ()
    mutable: tuple[str, ...] | None = None
    """The file of rows that may still change. None until a query needs it."""

    @property
    def sequence(self) -> int:
        return self.segments[-1].until if self.segments else 0

    @property
    def files(self) -> list[str]:
        return [*(each.file for each in self.segments), *(self.mutable or ())]


def _checksum(path: Path) -> str:
    """A file's SHA-256.

    DuckDB checks none for Parquet, and reads wrong values from a damaged file.
    """
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class ProjectParquet:
    """One project's folder."""

    def __init__(self, database: Database, project: str, folder: Path) -> None:
        self.folder = folder
        self._database = database
        self._project = project
        self._tables: dict[str, _TableFiles] = {}
        self._pinned: Counter[str] = Counter()
        self._writing = asyncio.Lock()
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)  # whatever the umask: it is read as the user `nobody`

    def restore(self, table: str, segments: tuple[_Segment, ...]) -> list[Path]:
        """Reuse an earlier run's segments if they are intact, and return their paths."""
        known = {self.folder / each.file: each.checksum for each in segments}
        if not all(path.exists() and _checksum(path) == known[path] for path in known):
            return []
        self._tables[table] = _TableFiles(segments)
        return list(known)

    async def write_ahead(self, table: str) -> None:
        async with self._writing:
            await self._refresh([table], mutable=False)

    @asynccontextmanager
    async def pin(self, tables: list[str]) -> AsyncIterator[dict[str, list[str]]]:
        """Yield these tables' files, brought up to date. They are not deleted until the exit."""
        async with self._writing:
            if any(map(self._is_stale, tables)):
                await self._refresh(tables, mutable=True)
            files = {table: self._tables[table].files for table in tables}
        pinned = Counter(name for names in files.values() for name in names)
        self._pinned += pinned
        try:
            yield files
        finally:
            self._pinned -= pinned

    def _is_stale(self, table: str) -> bool:
        table_files, changed = self._tables.get(table, _TableFiles()), self._database.changed
        return table_files.mutable is None or table_files.sequence < changed.get(
            (self._project, table), 0
        )

    async def _refresh(self, tables: list[str], *, mutable: bool) -> None:
        for table in tables:
            del self._database.uncopied[self._project, table]
        await self._database.run(partial(self._write_tables, tables, mutable, set(self._pinned)))

    def _write_tables(
        self, tables: list[str], mutable: bool, pinned: set[str], cursor: Cursor
    ) -> None:
        cursor.execute("BEGIN TRANSACTION READ ONLY")
        ends = dict(cursor.execute("SELECT stream, sequence FROM stored.positions").fetchall())
        stale = list(filter(self._is_stale, tables))
        try:
            for table in stale:
                end = ends[TRAJECTORIES if table in catalog.FROM_NODES else EVENTS]
                segments = self._append_segment(table, end, cursor)
                if table not in _MUTABLE_TABLES:
                    self._tables[table] = _TableFiles(segments, ())
                elif mutable:
                    file = self._write(table, "settled IS NULL", cursor)
                    self._tables[table] = _TableFiles(segments, (file,))
                else:
                    self._tables[table] = _TableFiles(segments)
            cursor.commit()
            for table in stale:
                if self._tables[table].segments[-1].full:
                    self._persist(table, cursor)
        finally:
            needed = pinned.union(*(table_files.files for table_files in self._tables.values()))
            for path in self.folder.iterdir():
                if path.name not in needed:
                    path.unlink()

    def _append_segment(self, table: str, end: int, cursor: Cursor) -> tuple[_Segment, ...]:
        old = self._tables.get(table, _TableFiles())
        kept, after, level = old.segments, old.sequence, 0
        while len(last := kept[1 - FAN_IN :]) == FAN_IN - 1 and all(
            each.level == level and not each.full for each in last
        ):
            kept, after, level = kept[: 1 - FAN_IN], last[0].after, level + 1
        file = self._write(table, f"settled > {after}", cursor)
        path = self.folder / file
        full = path.stat().st_size >= FULL_BYTES
        return (*kept, _Segment(after, end, file, _checksum(path), level, full))

    def _write(self, table: str, condition: str, cursor: Cursor) -> str:
        path = self.folder / f"{table}-{wire.new_id()}.parquet"
        cursor.execute(
            f"COPY (FROM stored.{table} WHERE owner = $project AND {condition}) TO $path "
            "(FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, ROW_GROUP_SIZE_BYTES '32MB')",
            {"project": self._project, "path": str(path)},
        )
        path.chmod(0o644)
        return path.name

    def _persist(self, table: str, cursor: Cursor) -> None:
        """Record the table's segments for the next run.

        The last is full, so none will be merged.
        """
        segments = self._tables[table].segments
        for each in reversed(segments):
            if each.full and each is not segments[-1]:
                break  # it and those before it were synced earlier
            with (self.folder / each.file).open("rb") as file:
                os.fsync(file.fileno())
        cursor.execute(
            """MERGE INTO stored.segments USING (VALUES (?, ?, ?)) AS kept(owner, name, files)
            USING (owner, name) WHEN MATCHED THEN UPDATE WHEN NOT MATCHED THEN INSERT""",
            [self._project, table, wire.encode(segments).decode()],
        )


class ParquetCache:
    """The Parquet folders of all projects, which can always be rebuilt. Make one with `open`."""

    def __init__(self, database: Database, folder: Path) -> None:
        self._database = database
        self._folder = folder.absolute()
        self._projects: dict[str, ProjectParquet] = {}

    @classmethod
    async def open(cls, database: Database, folder: Path) -> Self:
        """Keep the segments that the database knows, and delete all else in `folder`."""
        cache = cls(database, folder)
        await database.run(cache._restore)
        return cache

    def of(self, project: str) -> ProjectParquet:
        if project not in self._projects:
            folder = self._folder / hashlib.sha256(project.encode()).hexdigest()[:32]
            self._projects[project] = ProjectParquet(self._database, project, folder)
        return self._projects[project]

    async def write_ahead(self) -> NoReturn:
        """Copy rows as they pile up, so that no query finds much to copy first."""
        while True:
            await self._database.committed.wait()
            self._database.committed.clear()
            due = [key for key, size in self._database.uncopied.items() if size >= AHEAD_BYTES]
            for project, table in due:
                try:
                    await self.of(project).write_ahead(table)
                except (OSError, duckdb.Error) as error:  # the next query tries again
                    logger.warning("could not copy %s to %s: %s", table, self._folder, error)

    def _restore(self, cursor: Cursor) -> None:
        self._folder.mkdir(0o700, exist_ok=True)
        kept: set[Path] = set()
        for project, table, files in cursor.execute("FROM stored.segments").fetchall():
            segments = msgspec.json.decode(files, type=tuple[_Segment, ...])
            kept.update(self.of(project).restore(table, segments))
        for path in set(self._folder.glob("*/*")) - kept:
            path.unlink()
        for folder in set(self._folder.glob("*/")) - {e.folder for e in self._projects.values()}:
            folder.rmdir()
