"""A sandbox's savepoints in the node's journal, for its calls and for the next agent."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from dsec_events.model.savepoints import FileChange, Savepoint
from dsec_events.model.steps import Step

SCHEMA = """
    create table if not exists savepoints (
        sandbox text, number integer, step integer, size integer, record blob, unlogged blob,
        primary key (sandbox, number)
    );
    create index if not exists savepoints_by_step on savepoints (sandbox, step);
    create table if not exists shells (sandbox text primary key, states blob) without rowid;
"""

_decode = msgspec.json.Decoder(Savepoint).decode


class SavepointRecords:
    """A record's `changes` are kept only until the log has them, in the column `unlogged`."""

    def __init__(self, execute: Callable[..., list[Any]], sandbox: str) -> None:
        self._execute, self._sandbox = execute, sandbox

    def add(self, record: Savepoint, changes: tuple[FileChange, ...]) -> None:
        encoded = map(msgspec.json.encode, (record, changes))
        values = self._sandbox, record.number, record.step, record.size, *encoded
        self._execute("insert into savepoints values (?, ?, ?, ?, ?, ?)", *values)

    def mark_logged(self, number: int) -> None:
        statement = "update savepoints set unlogged = null where sandbox = ? and number = ?"
        self._execute(statement, self._sandbox, number)

    def unlogged(self) -> list[Savepoint]:
        query = "select record, unlogged from savepoints where sandbox = ? and unlogged is not null"
        return [
            replace(_decode(record), changes=msgspec.json.decode(data, type=tuple[FileChange, ...]))
            for record, data in self._execute(query, self._sandbox)
        ]

    def latest(self) -> Savepoint | None:
        query = "select record from savepoints where sandbox = ? order by number desc limit 1"
        return next((_decode(record) for (record,) in self._execute(query, self._sandbox)), None)

    def of_step(self, step: int) -> list[Savepoint]:
        query = """
            select record from savepoints indexed by savepoints_by_step
            where sandbox = ? and step = ? order by number
        """
        return [_decode(record) for (record,) in self._execute(query, self._sandbox, step)]

    def stored_bytes(self) -> int:
        query = "select coalesce(sum(size), 0) from savepoints where sandbox = ?"
        return int(self._execute(query, self._sandbox)[0][0])

    def steps_without(self) -> list[Step]:
        """The steps that have ended and have no savepoint of that, in the order of their ends."""
        query = """
            select step from steps where sandbox = ?1 and settled
            and json_extract(cast(step as text), '$.step')
                not in (
                    select step from savepoints where sandbox = ?1
                    and json_extract(cast(record as text), '$.moment') is not 'start'
                )
            order by json_extract(cast(step as text), '$.result.ended_at')
        """
        rows = self._execute(query, self._sandbox)
        return [msgspec.json.decode(step, type=Step) for (step,) in rows]

    def shells(self) -> dict[str, str] | None:
        rows = self._execute("select states from shells where sandbox = ?", self._sandbox)
        return msgspec.json.decode(rows[0][0], type=dict[str, str]) if rows else None

    def save_shells(self, states: Mapping[str, str]) -> None:
        self._execute(
            "replace into shells values (?, ?)", self._sandbox, msgspec.json.encode(states)
        )

    def delete(self) -> None:
        self._execute("delete from savepoints where sandbox = ?", self._sandbox)
        self._execute("delete from shells where sandbox = ?", self._sandbox)
