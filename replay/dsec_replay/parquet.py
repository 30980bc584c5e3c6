"""Converts trajectories from JSON Lines to Parquet."""

import asyncio
import glob
import shutil
from pathlib import Path
from typing import BinaryIO

from dsec_events.model.errors import Unavailable

MAX_RECORD_BYTES = 256 << 20
"""DuckDB holds a whole record, several times over."""
ROW_GROUP_BYTES = 32 << 20

_FILES = "STRUCT(path VARCHAR, content VARCHAR)[]"
_REWARDS = """STRUCT(
    grader VARCHAR, reward DOUBLE, outcome VARCHAR, name VARCHAR, "at" TIMESTAMP, reason VARCHAR,
    metadata JSON, tests MAP(VARCHAR, VARCHAR), dropped MAP(VARCHAR, VARCHAR),
    suspect MAP(VARCHAR, VARCHAR), exit_code BIGINT, stdout VARCHAR, stderr VARCHAR)[]"""
_COLUMNS = {
    "version": "INTEGER",
    "sandbox_id": "VARCHAR",
    "serial": "BIGINT",
    "job": "VARCHAR",
    "labels": "MAP(VARCHAR, VARCHAR)",
    "image": "VARCHAR",
    "layers": "VARCHAR[]",
    "digests": "VARCHAR[]",
    "backend": "VARCHAR",
    "forked_from": "VARCHAR",
    "forked_at_step": "BIGINT",
    "requested_at": "TIMESTAMP",
    "started_at": "TIMESTAMP",
    "ended_at": "TIMESTAMP",
    "state": "VARCHAR",
    "end_reason": "VARCHAR",
    "error_code": "VARCHAR",
    "error_message": "VARCHAR",
    "reward": "DOUBLE",
    "rewards": _REWARDS,
    "finished": "BOOLEAN",
    "steps": f"""STRUCT(
        step BIGINT, kind VARCHAR, id VARCHAR, started_at TIMESTAMP, duration DOUBLE,
        command VARCHAR, cwd VARCHAR, shell VARCHAR, background BOOLEAN, path VARCHAR,
        process VARCHAR, outcome VARCHAR, exit_code BIGINT, truncated BOOLEAN, error_code VARCHAR,
        error_message VARCHAR, input VARCHAR, stdout VARCHAR, stderr VARCHAR, files {_FILES},
        outputs {_FILES}, labels MAP(VARCHAR, VARCHAR), rewards {_REWARDS}, note JSON,
        changes STRUCT(path VARCHAR, kind VARCHAR, size BIGINT)[])[]""",
    "composition": "VARCHAR",
    "service": "VARCHAR",
    "lineage": "STRUCT(sandbox_id VARCHAR, serial BIGINT, step BIGINT)[]",
    "start_rewards": _REWARDS,
}
_COPY = f"""
    COPY (
        FROM read_json(
            $source, format = 'newline_delimited', columns = $columns, maximum_object_size = $size,
            hive_partitioning = false
        )
    ) TO $target (FORMAT parquet, COMPRESSION zstd, ROW_GROUP_SIZE_BYTES {ROW_GROUP_BYTES})"""


async def convert(source: Path, longest_line: int, file: BinaryIO) -> None:
    """Convert `source`, and write the result to `file`.

    `source` is an absolute path in a folder of its own, which is also used for temporary files.
    """
    import duckdb  # large, and nothing else in this package needs it

    target = source.with_suffix(".parquet")
    arguments = {
        "source": glob.escape(str(source)),
        "target": str(target),
        "columns": _COLUMNS,
        "size": longest_line + (1 << 20),
    }
    # Row groups have a limit in bytes only if order is not promised. One thread keeps the order.
    settings: dict[str, str | bool | int | float | list[str]] = {
        "threads": 1,
        "async_threads": 1,
        "preserve_insertion_order": False,
        "autoinstall_known_extensions": False,
        "temp_directory": str(source.parent),
    }
    with duckdb.connect(config=settings) as database:
        try:
            await asyncio.to_thread(database.execute, _COPY, arguments)
        except duckdb.Error as error:
            raise Unavailable(f"cannot write the Parquet file: {error}") from None
        finally:
            database.interrupt()  # or, once cancelled, closing would wait for it to finish
    await asyncio.to_thread(source.unlink)
    with target.open("rb") as made:
        await asyncio.to_thread(shutil.copyfileobj, made, file)
