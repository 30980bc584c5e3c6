"""A user's SQL: check that it only reads, run it, and keep its result within bounds."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import duckdb
from duckdb import DuckDBPyConnection as Cursor

from dsec_events.api import wire
from dsec_events.api.control_calls import Sql, Table
from dsec_events.model.errors import InvalidRequest
from dsec_projections import parquet
from dsec_projections.values import to_json

TIMEOUT_SECONDS = 30.0
MAX_ROWS = 100_000
MAX_BYTES = wire.MAX_MESSAGE_BYTES - (1 << 20)

_OUT_OF_MEMORY = (
    "the query went over its memory limit. Narrow it with WHERE, or select fewer columns."
)

TABLE_FUNCTIONS = ("generate_series", "json_each", "json_tree", "range", "unnest")
"""The allowed table functions. Some of DuckDB's others read files or change its settings."""

_ERROR_CHARACTERS = 4000
_TIMESTAMPTZ = "TIMESTAMP WITH TIME ZONE"
_HUGEINT = re.compile(r'("[^"]*"|\'[^\']*\')|\bU?HUGEINT\b')
_INEXACT = re.compile(r"\b(FLOAT|DOUBLE|DECIMAL)\b")
_SEMICOLON = re.compile(rb";")
# DuckDB reserves `at` for AT TIME ZONE and AT (...). Anywhere else, it means the events' column.
_COLUMN_AT = re.compile(rb"at(?![\w$\x80-\xff]|\s+time\s+zone\b|\s*\()", re.IGNORECASE)


def select(call: Sql, cursor: Cursor) -> Table:
    with _read_only(call, cursor) as text:
        return _fetch(text, call.parameters, cursor, exact=call.exact)


def export(call: Sql, cursor: Cursor, send: Callable[[bytes], None]) -> None:
    """Hand the result to `send` as the parts of a Parquet file."""
    file = parquet.PartWriter(send)
    with _read_only(call, cursor) as text:
        result = cursor.sql(text, params=call.parameters)
        # DuckDB would write a HUGEINT, which is what `sum` makes of integers, as a DOUBLE.
        types = [_HUGEINT.sub(lambda m: m[1] or "DECIMAL(38, 0)", str(t)) for t in result.types]
        columns = ", ".join(
            f"#{n}{'' if new == str(old) else f'::{new}'} AS {_quoted(name)}"
            for n, (name, old, new) in enumerate(
                zip(result.columns, result.types, types, strict=True), 1
            )
        )
        cursor.register_filesystem(parquet.StreamingFs(file))
        try:
            cursor.execute(
                f"COPY (SELECT {columns} FROM ({text}\n)) TO '{parquet.PATH}' (FORMAT parquet, "
                "COMPRESSION zstd, ROW_GROUP_SIZE_BYTES '32MB', USE_TMP_FILE false)",
                call.parameters,
            )
        finally:
            cursor.unregister_filesystem(parquet.StreamingFs.protocol)
            file.check_size()  # DuckDB has wrapped that error in a traceback
    file.send_part()


def _quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


@contextmanager
def _read_only(call: Sql, cursor: Cursor) -> Iterator[str]:
    """Check the query and yield it, usable as a subquery. Its errors become `InvalidRequest`."""
    try:
        text = _replace_tokens(call.query, _COLUMN_AT, rb'"\g<0>"')
        _check(text, cursor)
        cursor.execute("BEGIN TRANSACTION READ ONLY")
        yield _replace_tokens(text, _SEMICOLON, b" ")
    except (duckdb.OutOfMemoryException, MemoryError):
        raise InvalidRequest(_OUT_OF_MEMORY) from None
    except (duckdb.Error, OverflowError, UnicodeDecodeError) as error:
        raise InvalidRequest(str(error)[:_ERROR_CHARACTERS]) from None
    except RecursionError:
        raise InvalidRequest("the query, or a value in its result, is nested too deeply") from None


def _check(query: str, cursor: Cursor) -> None:
    if "\0" in query:  # the parser may stop there, and run half of the query
        raise InvalidRequest("the query has a NUL in it. Write chr(0), or pass a parameter.")
    kinds = [statement.type.name for statement in cursor.extract_statements(query)]
    if kinds != ["SELECT"]:
        found = ", ".join(kinds[:10]) or "no statement"
        raise InvalidRequest(f"a query must be exactly one SELECT, and this has: {found}")
    [(text,)] = cursor.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    tree = json.loads(text)
    if tree["error"]:
        raise InvalidRequest(f"a query must be exactly one SELECT: {tree['error_message']}")
    for name in _table_functions(tree):
        if name.lower() not in TABLE_FUNCTIONS:
            raise InvalidRequest(
                f"a query cannot use the table function {name:.100}. It can read the views "
                f"(see SHOW TABLES) and {', '.join(TABLE_FUNCTIONS)}."
            )


def _table_functions(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if node.get("type") == "TABLE_FUNCTION":
            yield node["function"]["function_name"]
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _table_functions(child)


def _replace_tokens(query: str, pattern: re.Pattern[bytes], replacement: bytes) -> str:
    """Replace the tokens that `pattern` matches. Strings, quoted names and comments stay whole."""
    text = query.encode()
    for offset, _ in reversed(duckdb.tokenize(query)):
        if match := pattern.match(text, offset):
            text = text[:offset] + match.expand(replacement) + text[match.end() :]
    return text.decode()


def _fetch(query: str, parameters: list[Any], cursor: Cursor, *, exact: bool) -> Table:
    result = cursor.sql(query, params=parameters)
    columns, types = result.columns, result.types
    names = [str(each) for each in types]
    # DuckDB cannot hand a time with a zone to Python without pytz. The session's zone is UTC.
    casts = [
        "VARCHAR" if exact and _INEXACT.search(name) else name.replace(_TIMESTAMPTZ, "TIMESTAMP")
        for name in names
    ]
    if casts != names:
        pairs = enumerate(zip(names, casts, strict=True), 1)
        columns_cast = (f"#{n}" if new == old else f"#{n}::{new}" for n, (old, new) in pairs)
        result = result.project(", ".join(columns_cast))

    # The cursor streams. The relation would compute its whole result before the first row.
    cursor.execute(result.sql_query(), parameters)
    rows: list[list[Any]] = []
    size = 0
    while found := cursor.fetchone():
        rows.append([to_json(value, kind) for value, kind in zip(found, types, strict=True)])
        size += len(wire.encode(rows[-1])) + 1
        if len(rows) > MAX_ROWS or size > MAX_BYTES:
            limit = f"{MAX_ROWS:,} rows" if len(rows) > MAX_ROWS else f"{MAX_BYTES >> 20} MiB"
            raise InvalidRequest(
                f"the result is over the limit of {limit}. Add a LIMIT, aggregate, or select "
                "fewer columns."
            )
    return Table(columns, names, rows)
