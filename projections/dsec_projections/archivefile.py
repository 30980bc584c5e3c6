"""The archive's file format: consecutive messages of a stream as a plain Parquet file."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

import duckdb
import msgspec

from dsec_events.api import wire
from dsec_events.log.archive import Message
from dsec_events.model.decoding import UnreadableLog

FORMAT = 1
_KEY = "dsec_archive_format"
_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "threads": 1,  # so that the same messages give the same bytes
    "async_threads": 1,  # or it starts four for each core
    "temp_directory": "",
    "autoinstall_known_extensions": False,
}


def encode(messages: Sequence[Message]) -> bytes:
    with _in_memory() as (lines, source), _in_memory() as (parquet, target):
        lines.writelines(msgspec.json.encode(each) + b"\n" for each in messages)
        lines.flush()
        with duckdb.connect(config=_SETTINGS) as connection:
            connection.execute(
                f"""COPY (
                    SELECT sequence, subject, make_timestamp(microseconds) AS time,
                        from_base64(data) AS data
                    FROM read_json('{source}', format = 'newline_delimited',
                        maximum_object_size = {2 * wire.MAX_MESSAGE_BYTES},
                        columns = {{sequence: 'BIGINT', subject: 'VARCHAR',
                            microseconds: 'BIGINT', data: 'VARCHAR'}})
                ) TO '{target}' (FORMAT parquet, COMPRESSION zstd, USE_TMP_FILE false,
                    KV_METADATA {{{_KEY}: '{FORMAT}'}})"""
            )
        return parquet.read()


def decode(data: bytes) -> list[Message]:
    with _in_memory() as (parquet, path), duckdb.connect(config=_SETTINGS) as connection:
        parquet.write(data)
        parquet.flush()
        formats = f"SELECT decode(value) FROM parquet_kv_metadata('{path}') WHERE key = '{_KEY}'"
        (found,) = connection.execute(formats).fetchone() or ("none",)
        if found != str(FORMAT):
            raise UnreadableLog(
                f"a file of the archive has format {found}, and this release reads format "
                f"{FORMAT}. Upgrade dsec."
            )
        connection.execute(
            f"SELECT sequence, subject, epoch_us(time), data FROM read_parquet('{path}')"
        )
        return [Message(*row) for row in connection.fetchall()]


@contextmanager
def _in_memory() -> Iterator[tuple[BinaryIO, str]]:
    """A memory file and its path. Archiving frees a full disk, so it must not need disk space."""
    with open(os.memfd_create("archive"), "w+b") as file:
        yield file, f"/proc/self/fd/{file.fileno()}"
