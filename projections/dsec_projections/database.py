"""The DuckDB file: opens it, commits rows with their log position, and runs work on cursors."""

import asyncio
import hashlib
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar

import duckdb
import msgspec
from duckdb import DuckDBPyConnection as Cursor

from dsec_events.api import wire
from dsec_events.log.stream import EVENTS, LOSS_NOTICE, TRAJECTORIES, Record, Stream
from dsec_events.model.errors import Unavailable
from dsec_projections import catalog, damage
from dsec_projections.rows import Rows

logger = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT = 11
"""The version of `schema.sql`.

A file of another version is moved aside and rebuilt from the log.
"""
MEMORY_LIMIT = "768MiB"
CACHE_BYTES = 64 << 20
"""DuckDB keeps each block that it writes until it meets its limit. Past this, they are dropped."""
TRIM_BYTES = 32 << 20
"""That is done after each this many bytes of rows, so a cache that only serves reads stays."""
SPILL_LIMIT = "4GiB"
CURSORS = 12
"""How many cursors may work at once. Each has a thread, so none waits for another's query."""

_ROW_BYTES = 7 * wire.MAX_MESSAGE_BYTES
"""The largest row. A step's has its command twice, and quoting can make one five times as long."""

_ROW_GROUP_ROWS = 32_768
"""A batch fills several row groups of this size. Each is compressed once, straight into the file,
and a history has less to read."""

_THREADS: dict[str, str | bool | int | float | list[str]] = {"threads": 2, "async_threads": 2}
"""Set when DuckDB starts, or it would start five threads for each core."""
_SETTINGS = f"""
    SET GLOBAL memory_limit = '{MEMORY_LIMIT}';
    SET GLOBAL max_temp_directory_size = '{SPILL_LIMIT}';
    SET GLOBAL preserve_insertion_order = false;  -- or a Parquet row group has no limit in bytes
    SET GLOBAL checkpoint_threshold = '128MiB';  -- each one compresses every table's end anew
    SET GLOBAL write_buffer_row_group_count = 1;
    SET GLOBAL enable_external_file_cache = false;  -- a batch's path is used again for the next
    SET GLOBAL autoinstall_known_extensions = false;
"""

_KEYS = {"nodes": "name", "requests": "serial", "sandboxes": "serial"}
"""The tables in which a row replaces the last one with its key. To delete and insert takes DuckDB
a third of the time of an update."""
# A node's report of a step is stored only if the sandbox was on that node at that point of the
# stream: the last to take it over, or else its first. With EXISTS, each commit would make a hash
# table of every sandbox that there has been.
_OWN_STEPS = """(
    SELECT reported.* EXCLUDE (author)
    FROM {} AS reported LEFT JOIN stored.sandboxes AS sandbox USING (serial)
    LEFT JOIN (SELECT serial, arg_max(node, attempt) AS node FROM stored.takeovers GROUP BY serial)
        AS taken USING (serial)
    WHERE author IS NULL OR (
        coalesce(taken.node, list_any_value(attempt_nodes), sandbox.node) = author
        AND sandbox.owner = reported.owner AND sandbox.id = reported.sandbox_id))"""
_OWN_TAKEOVERS = """
    SELECT reported.* EXCLUDE (author)
    FROM {} AS reported JOIN stored.sandboxes AS sandbox USING (serial)
    WHERE attempt > 0 AND attempt_nodes[attempt] = author AND sandbox.owner = reported.owner"""


class Position(msgspec.Struct, frozen=True):
    """A position in a stream. The hash of the message there tells this log from another."""

    sequence: int = 0
    sha256: str = ""

    @classmethod
    def of(cls, record: Record) -> Self:
        return cls(record.sequence, hashlib.sha256(record.data).hexdigest())

    async def is_in(self, stream: Stream) -> bool:
        if self.sequence == 0:
            return True
        message = await stream.message_with_retry(self.sequence)
        return message is not None and hashlib.sha256(message).hexdigest() == self.sha256


class Database:
    """An open projection. Make one with `open`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.positions = {EVENTS: Position(), TRAJECTORIES: Position()}
        self.changed: dict[tuple[str, str], int] = {}
        """By project and table, the sequence of the last commit that had rows for them."""
        self.uncopied: Counter[tuple[str, str]] = Counter()
        """By project and table, the bytes committed since their segments were last written."""
        self.committed = asyncio.Event()
        self._untrimmed = self._working = 0
        self._column_types: dict[str, str] = {}
        self._threads = ThreadPoolExecutor(CURSORS, "duckdb")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with damage.detect():
                self._connection = _attach(path)
        except (OSError, duckdb.Error) as error:
            raise Unavailable(
                f"cannot open the projection {path}: {error}. If no other projector has it "
                "open, delete it: it is rebuilt from the log."
            ) from None

    @classmethod
    async def open(cls, path: Path, streams: list[Stream]) -> Self:
        """Open the projection of these streams. Any other file at `path` is moved aside."""
        while True:
            database = await asyncio.to_thread(cls, path)
            try:
                mismatch = await database._validate(streams)
            except BaseException:
                database.close()
                raise
            if mismatch is None:
                return database
            database.close()
            _move_aside(path, mismatch)

    def close(self) -> None:
        self._threads.shutdown()
        self._connection.close()

    async def run(self, work: Callable[[Cursor], T]) -> T:
        """Do `work` in a thread. Cancelling interrupts it, and waits until it has stopped."""
        if self._untrimmed >= TRIM_BYTES and not self._working:
            self._trim_cache()
        with self._connection.cursor() as cursor:
            with damage.detect():
                cursor.execute("USE projection")
            running = asyncio.get_running_loop().run_in_executor(self._threads, work, cursor)
            self._working += 1
            try:
                await asyncio.wait([running])
            except asyncio.CancelledError:
                while not running.done():
                    cursor.interrupt()  # repeated, as one between two statements is lost
                    await asyncio.wait([running], timeout=0.05)
                logger.debug("interrupted work ended with %r", running.exception())
                raise
            finally:
                self._working -= 1
            with damage.detect():
                return running.result()

    async def commit(self, rows: Rows, stream: str, position: Position, log: str | None) -> None:
        """Store the rows and the position that they bring the stream to, or neither."""

        def write(cursor: Cursor) -> None:
            # Before the commit, so that whoever sees the rows also sees this.
            self.changed.update(dict.fromkeys(rows.sizes, position.sequence))
            with ExitStack() as files:
                writes = [
                    self._write_statement(table, files.enter_context(_in_memory(lines)), lines)
                    for table, lines in rows.lines.items()
                ]
                # All in one call: after each, this thread must win the GIL back from the fold.
                cursor.execute(
                    f"""BEGIN; {"".join(writes)}
                    UPDATE stored.positions
                    SET sequence = {position.sequence}, sha256 = '{position.sha256}'
                    WHERE stream = '{stream}';
                    UPDATE stored.identity SET log = ? WHERE log IS NULL""",
                    [log],
                )
            cursor.commit()

        await self.run(write)
        self.positions[stream] = position
        self.uncopied.update(rows.sizes)
        self.committed.set()
        self._untrimmed += rows.sizes.total()

    def _trim_cache(self) -> None:
        """Lower the limit for a moment, so that DuckDB drops the blocks that it used longest ago.

        No work may meet that limit. So this is called when there is none, and lets none begin.
        """
        self._untrimmed = 0
        with suppress(duckdb.Error):  # the limit then stays, and the next work meets any damage
            query = "SELECT tag, memory_usage_bytes FROM duckdb_memory()"
            held = dict(self._connection.execute(query).fetchall())
            if (excess := held["BASE_TABLE"] - CACHE_BYTES) > 0:
                self._connection.execute(
                    f"""SET GLOBAL memory_limit = '{sum(held.values()) - excess}B';
                    SET GLOBAL memory_limit = '{MEMORY_LIMIT}'"""
                )

    def _write_statement(self, table: str, path: str, pieces: list[bytes]) -> str:
        longest = min(max(map(len, pieces)), _ROW_BYTES)  # each thread's buffer has twice this
        batch = f"""read_json('{path}', format = 'newline_delimited',
            columns = {self._column_types[table]}, maximum_object_size = {longest})"""
        if table == "steps":
            return f"""MERGE INTO stored.steps USING {_OWN_STEPS.format(batch)} AS batch
                USING (serial, step)
                WHEN MATCHED AND steps.outcome IS NULL AND batch.outcome IS NOT NULL THEN UPDATE
                WHEN NOT MATCHED THEN INSERT;"""
        if table == "savepoints":  # a record may repeat
            return f"""MERGE INTO stored.savepoints USING {_OWN_STEPS.format(batch)} AS batch
                USING (serial, number, part) WHEN NOT MATCHED THEN INSERT;"""
        if table == "takeovers":
            return f"INSERT INTO stored.takeovers {_OWN_TAKEOVERS.format(batch)};"
        insert = f"INSERT INTO stored.{table} FROM {batch};"
        if key := _KEYS.get(table):
            return f"""DELETE FROM stored.{table}
                WHERE settled IS NULL AND {key} IN (SELECT {key} FROM {batch}); {insert}"""
        return insert

    async def _validate(self, streams: list[Stream]) -> str | None:
        """Prepare this file for use, or return the reason why it cannot be used."""
        found = await self.run(_read_format)
        if found != FORMAT:
            return f"its format is {found or 'unknown'}, and this release writes {FORMAT}"
        await self.run(self._read_layout)
        missing = [each.name for each in streams if not await self.positions[each.name].is_in(each)]
        if missing == [TRAJECTORIES] and self.positions[EVENTS].sequence:  # so it is this log's
            self._report_lost_steps()
        if missing:
            return f"it is of another log, or of messages that {missing[0]} has lost"
        await self.run(lambda cursor: cursor.execute(_SETTINGS))
        return None

    def _report_lost_steps(self) -> None:
        last = self.positions[TRAJECTORIES].sequence
        notice = (
            f"the log has lost its last steps, up to message {last:,} of {TRAJECTORIES}, so check "
            "its disk. Histories lack those steps. All before them is kept."
        )
        logger.error("%s", notice)
        try:
            self._path.with_name(LOSS_NOTICE).write_text(notice)
        except OSError as error:
            logger.warning("could not leave a notice for `dsec up`: %s", error)

    def _read_layout(self, cursor: Cursor) -> None:
        for stream, *position in cursor.execute("FROM stored.positions").fetchall():
            self.positions[stream] = Position(*position)
        for table in catalog.TABLES:
            columns = cursor.execute(f"DESCRIBE stored.{table}").fetchall()
            more = {"author": "VARCHAR"} if table in catalog.FROM_NODES else {}
            self._column_types[table] = repr({name: kind for name, kind, *_ in columns} | more)


def _attach(path: Path) -> Cursor:
    """Open the file as the database `projection`. Only `ATTACH` takes the size of row groups."""
    connection = duckdb.connect(config=_THREADS | {"temp_directory": f"{path}.tmp"})
    quoted = duckdb.ConstantExpression(str(path))
    connection.execute(f"ATTACH {quoted} AS projection (ROW_GROUP_SIZE {_ROW_GROUP_ROWS})")
    return connection


@contextmanager
def _in_memory(pieces: list[bytes]) -> Iterator[str]:
    """The path of a file with these bytes. DuckDB reads it in half the time of a parameter."""
    with open(os.memfd_create("rows"), "wb", buffering=0) as file:
        max_pieces = os.sysconf("SC_IOV_MAX")
        for start in range(0, len(pieces), max_pieces):
            batch = pieces[start : start + max_pieces]
            if os.writev(file.fileno(), batch) != sum(map(len, batch)):
                raise duckdb.OutOfMemoryException("there is no memory for a batch of rows")
        yield f"/proc/self/fd/{file.fileno()}"


def _read_format(cursor: Cursor) -> int | None:
    """The file's format version. An empty file first gets the schema."""
    if not cursor.execute("FROM duckdb_tables()").fetchall():
        cursor.begin()
        cursor.execute(catalog.SCHEMA)
        cursor.execute("INSERT INTO stored.identity VALUES (?, NULL)", [FORMAT])
        for stream in (EVENTS, TRAJECTORIES):
            cursor.execute("INSERT INTO stored.positions VALUES (?, 0, '')", [stream])
        cursor.commit()
    try:
        row = cursor.execute("SELECT format FROM stored.identity").fetchone()
    except (duckdb.CatalogException, duckdb.BinderException):
        return None
    return row[0] if row else None


def _move_aside(path: Path, mismatch: str) -> None:
    aside = path.with_stem(f"{path.stem}-{time.strftime('%Y%m%d')}-{wire.new_id()[:8]}")
    path.rename(aside)
    logger.warning("moved %s to %s and will rebuild it from the log: %s", path, aside, mismatch)
