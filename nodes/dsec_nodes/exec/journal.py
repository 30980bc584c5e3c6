"""The node's on-disk journal of sandboxes and steps, which makes each step happen at most once.

One SQLite file holds each sandbox's record and steps. It is the index too, so a sandbox costs the
same memory after any number of steps. Nothing is synced, so after a power cut it may lack steps
that were answered. A new boot therefore starts it empty, and that ends every sandbox of the last
one: a function's too, which has no process to lose and would otherwise run those steps again.

The table `deeds` holds `SandboxRecord`s, `bequests` holds `SavedForkPoint`s, and `lineages` holds
each fork's `InheritedState`. A step is `settled` once the log has its result.
"""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from dsec_events.api import wire
from dsec_events.api.assignments import AttemptRef
from dsec_events.masking.shared import Place
from dsec_events.model.errors import Conflict, InvalidRequest, Unavailable
from dsec_events.model.events import Paused, Resumed
from dsec_events.model.main_process import MainStatus
from dsec_events.model.network import Network
from dsec_events.model.spec import Origin
from dsec_events.model.steps import Step
from dsec_nodes.exec import savepoint_records
from dsec_nodes.exec.inherited_state import (
    FORK_POINT_SECONDS,
    NOTHING_INHERITED,
    InheritedState,
    SavedForkPoint,
)
from dsec_nodes.exec.savepoint_records import SavepointRecords
from dsec_nodes.exec.secret_store import SecretStore

logger = logging.getLogger(__name__)

FORMAT = 1
DELETED_AT_ONCE = 200
"""How many steps are deleted before other tasks get a turn."""

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_SCHEMA = f"""
    pragma synchronous = off;
    pragma journal_mode = wal;
    pragma user_version = {FORMAT};
    create table if not exists deeds (sandbox text primary key, deed blob) without rowid;
    create table if not exists steps (
        sandbox text, id text, step blob, settled integer, unique (sandbox, id)
    );
    create table if not exists networks (sandbox text primary key, network blob) without rowid;
    create table if not exists pauses (sandbox text primary key, report blob) without rowid;
    create table if not exists mains (sandbox text primary key, status blob) without rowid;
    create table if not exists lineages (sandbox text primary key, lineage blob) without rowid;
    create table if not exists bequests (key text primary key, expires real, bequest blob);
    create table if not exists boots (id text primary key) without rowid;
    {savepoint_records.SCHEMA}
"""

_decode = msgspec.json.Decoder(Step).decode
_decode_network = msgspec.json.Decoder(Network).decode
_decode_pause = msgspec.json.Decoder(Paused | Resumed).decode


class Journals:
    """The database of all of a node's sandboxes, keyed by the names that their backends use."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.secret_store = SecretStore(path)
        boot = _BOOT_ID.read_text()
        try:
            self._database = _open(path, boot)
        except sqlite3.Error as error:
            raise Unavailable(f"the node cannot open {path}: {error}") from error
        self.execute("insert or ignore into boots values (?)", boot)
        self.expire_fork_points()

    def close(self) -> None:
        self._database.close()

    def records(self) -> dict[str, bytes]:
        return dict(self.execute("select sandbox, deed from deeds"))

    def begin(self, sandbox: str, record: bytes) -> None:
        self.execute("replace into deeds values (?, ?)", sandbox, record)

    async def delete(self, sandbox: str, *, has_savepoints: bool = True) -> None:
        """Delete a sandbox. Its record goes last, so that the next agent finishes what is left."""
        self.secret_store.delete(sandbox)
        self.secret_store.delete(_inherited_key(sandbox))
        self.secret_store.delete(_passed_key(sandbox))
        self.secret_store.delete(_sources_key(sandbox))
        self.secret_store.delete(_layers_key(sandbox))
        self.secret_store.delete(_shared_key(sandbox))
        some = "select rowid from steps where sandbox = ? limit ?"
        deletion = f"delete from steps where rowid in ({some}) returning 1"
        while True:
            if len(self.execute(deletion, sandbox, DELETED_AT_ONCE)) < DELETED_AT_ONCE:
                break
            await asyncio.sleep(0)
        self.execute("delete from networks where sandbox = ?", sandbox)
        self.execute("delete from pauses where sandbox = ?", sandbox)
        self.execute("delete from mains where sandbox = ?", sandbox)
        self.execute("delete from lineages where sandbox = ?", sandbox)
        if has_savepoints:
            SavepointRecords(self.execute, sandbox).delete()
        self.execute("delete from deeds where sandbox = ?", sandbox)

    def fork_point(self, project: str, origin: Origin) -> SavedForkPoint:
        query = "select bequest from bequests where key = ?"
        for (row,) in self.execute(query, origin.key):
            if (fork_point := msgspec.json.decode(row, type=SavedForkPoint)).project == project:
                return fork_point
        raise InvalidRequest(
            f"node {origin.node} has no memory that this project saved as {origin.key}. It is "
            f"kept for {FORK_POINT_SECONDS:g} s; fork again"
        )

    def expire_fork_points(self) -> None:
        deletion = "delete from bequests where expires < ? returning key"
        for (key,) in self.execute(deletion, time.time()):
            self.secret_store.delete(_fork_point_key(key))

    def execute(self, statement: str, *values: object) -> list[Any]:
        try:
            return self._database.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            if _is_damage(error):
                raise self.unreadable(error) from error
            raise Unavailable(f"the node cannot write its journal {self._path}: {error}") from error

    def unreadable(self, cause: Exception) -> Unavailable:
        return Unavailable(
            f"{self._path} is damaged, or of a newer dsec: {cause}. Run `dsec down` on that host, "
            "which ends its sandboxes and removes the file"
        )


class Journal:
    """One sandbox's part of the database: its steps, network policy, pause state and secrets."""

    __slots__ = ("_journals", "_sandbox", "count")

    def __init__(self, journals: Journals, sandbox: str) -> None:
        self._journals = journals
        self._sandbox = sandbox
        self.count = 0

    @property
    def savepoints(self) -> SavepointRecords:
        return SavepointRecords(self._journals.execute, self._sandbox)

    def recover(self) -> list[Step]:
        """Count the steps that an earlier agent began, and return those that are not yet logged."""
        rows = self._journals.execute(
            "select iif(settled, null, step) from steps where sandbox = ?", self._sandbox
        )
        self.count = len(rows)
        try:
            return sorted((_decode(step) for (step,) in rows if step), key=lambda step: step.step)
        except msgspec.DecodeError as error:
            raise Unavailable(f"the node's journal entry for a step is damaged: {error}") from error

    def find(self, id: str, *, logged: bool = True) -> Step | None:
        """The step with that id. With `logged`, only if the log has its result."""
        query = "select step from steps where sandbox = ? and id = ? and settled >= ?"
        rows = self._journals.execute(query, self._sandbox, id, logged)
        return _decode(rows[0][0]) if rows else None

    def commands_before(self, instant: float) -> list[str]:
        """The ids of the commands that had begun by then."""
        query = """
            select id from (select id, cast(step as text) as step from steps where sandbox = ?)
            where json_extract(step, '$.action.kind') = 'run'
            and json_extract(step, '$.started_at') <= ?
        """
        return [id for (id,) in self._journals.execute(query, self._sandbox, instant)]

    def write(self, step: Step) -> None:
        """Save a step before it begins, and again once it has a result."""
        self._journals.execute(
            "insert into steps values (?, ?, ?, false) "
            "on conflict (sandbox, id) do update set step = excluded.step",
            self._sandbox,
            step.id,
            wire.encode(step),
        )
        self.count = max(self.count, step.step)

    def network(self) -> Network | None:
        """The policy that a step last put in place of the one from `create`."""
        query = "select network from networks where sandbox = ?"
        rows = self._journals.execute(query, self._sandbox)
        return _decode_network(rows[0][0]) if rows else None

    def save_network(self, network: Network) -> None:
        statement = "replace into networks values (?, ?)"
        self._journals.execute(statement, self._sandbox, wire.encode(network))

    def pause(self) -> Paused | Resumed | None:
        """The last report of a pause or a resume."""
        rows = self._journals.execute("select report from pauses where sandbox = ?", self._sandbox)
        return _decode_pause(rows[0][0]) if rows else None

    def save_pause(self, report: Paused | Resumed) -> None:
        statement = "replace into pauses values (?, ?)"
        self._journals.execute(statement, self._sandbox, msgspec.json.encode(report))

    def main_status(self) -> MainStatus | None:
        rows = self._journals.execute("select status from mains where sandbox = ?", self._sandbox)
        return msgspec.json.decode(rows[0][0], type=MainStatus) if rows else None

    def save_main_status(self, status: MainStatus) -> None:
        statement = "replace into mains values (?, ?)"
        self._journals.execute(statement, self._sandbox, msgspec.json.encode(status))

    def secrets(self) -> dict[str, str] | None:
        return self._journals.secret_store.get(self._sandbox)

    def save_secrets(self, secrets: dict[str, str]) -> None:
        """Save secrets outside SQLite, whose log and free pages would outlive the sandbox."""
        self._journals.secret_store.put(self._sandbox, secrets)

    def passed_keys(self) -> dict[str, str]:
        """The keys that commands had in their `env`, in the order of their arrival."""
        return self._journals.secret_store.get(_passed_key(self._sandbox)) or {}

    def save_passed_keys(self, keys: dict[str, str]) -> None:
        self._journals.secret_store.put(_passed_key(self._sandbox), keys)

    def key_sources(self) -> dict[str, str]:
        """With `recover`: the `key_source` of each of those, in the same order."""
        return self._journals.secret_store.get(_sources_key(self._sandbox)) or {}

    def save_key_sources(self, sources: dict[str, str]) -> None:
        self._journals.secret_store.put(_sources_key(self._sandbox), sources)

    def inherited_state(self) -> InheritedState:
        query = "select lineage from lineages where sandbox = ?"
        rows = self._journals.execute(query, self._sandbox)
        return msgspec.json.decode(rows[0][0], type=InheritedState) if rows else NOTHING_INHERITED

    def inherited_secrets(self) -> list[tuple[str, str]]:
        return _unnumbered(self._journals.secret_store.get(_inherited_key(self._sandbox)))

    def layer_secrets(self) -> list[tuple[str, str]]:
        """The secrets that the files of the sandbox's layers hold."""
        return _unnumbered(self._journals.secret_store.get(_layers_key(self._sandbox)))

    def save_layer_secrets(self, secrets: Sequence[tuple[str, str]]) -> None:
        self._journals.secret_store.put(_layers_key(self._sandbox), _numbered(secrets))

    def shared_secrets(self) -> list[Place]:
        """The secrets of all members of its composition."""
        kept = self._journals.secret_store.get(_shared_key(self._sandbox)) or {}
        found = ((*key.split("=", 1), value) for key, value in kept.items())
        return [(name, value.encode(), int(origin)) for origin, name, value in found]

    def save_shared_secrets(self, places: Sequence[Place]) -> None:
        kept = {f"{origin}={name}": value.decode() for name, value, origin in places}
        self._journals.secret_store.put(_shared_key(self._sandbox), kept)

    def save_for_forks(
        self, key: str, fork_point: SavedForkPoint, secrets: Sequence[tuple[str, str]]
    ) -> None:
        """Save a fork point for the forks whose `origin` has that key. It outlives the sandbox."""
        statement = "insert into bequests values (?, ?, ?)"
        expires = time.time() + FORK_POINT_SECONDS
        self._journals.execute(statement, key, expires, msgspec.json.encode(fork_point))
        if secrets:
            self._journals.secret_store.put(_fork_point_key(key), _numbered(secrets))
        asyncio.get_running_loop().call_later(
            FORK_POINT_SECONDS + 1, self._journals.expire_fork_points
        )

    def inherit(self, sandbox: AttemptRef, origin: Origin, fork_point: SavedForkPoint) -> None:
        """Begin as a fork, whose first steps are the commands that its parent was running."""
        if secrets := self._journals.secret_store.get(_fork_point_key(origin.key)):
            self._journals.secret_store.put(_inherited_key(self._sandbox), secrets)
        statement = "replace into lineages values (?, ?)"
        self._journals.execute(statement, self._sandbox, msgspec.json.encode(fork_point.lineage))
        ours = {"sandbox_id": sandbox.id, "serial": sandbox.serial}
        for number, step in enumerate(fork_point.steps, start=1):
            self.write(replace(step, **ours, step=number, started_at=round(time.time(), 6)))

    def mark_logged(self, id: str) -> None:
        """Mark that the log has the step's result."""
        self._journals.execute(
            "update steps set settled = true where sandbox = ? and id = ?", self._sandbox, id
        )


def _numbered(secrets: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Make the names distinct, as a sandbox and its parent may use the same one."""
    return {f"{n}={name}": value for n, (name, value) in enumerate(secrets)}


def _unnumbered(kept: dict[str, str] | None) -> list[tuple[str, str]]:
    return [(name.partition("=")[2], value) for name, value in (kept or {}).items()]


def _layers_key(sandbox: str) -> str:
    return f"layers-{sandbox}"


def _shared_key(sandbox: str) -> str:
    return f"shared-{sandbox}"


def _inherited_key(sandbox: str) -> str:
    return f"inherited-{sandbox}"


def _passed_key(sandbox: str) -> str:
    return f"passed-{sandbox}"


def _sources_key(sandbox: str) -> str:
    return f"sources-{sandbox}"


def _fork_point_key(key: str) -> str:
    return f"bequeathed-{key}"


def _open(path: Path, boot: str) -> sqlite3.Connection:
    if path.exists() and not _is_of_boot(path, boot):
        logger.warning("discarding %s: it is from an earlier boot, or damaged", path)
        discard(path)
    database = _connect(path)
    [(found,)] = database.execute("pragma user_version")
    if found > FORMAT:
        database.close()
        raise Conflict(f"{path} has format {found}, which needs a newer dsec")
    database.executescript(_SCHEMA)
    return database


def _connect(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(path, isolation_level=None)
    database.execute("pragma locking_mode = exclusive")  # saves a file lock in each statement
    return database


def _is_of_boot(path: Path, boot: str) -> bool:
    try:
        with closing(_connect(path)) as database:
            if not database.execute("select 1 from sqlite_schema where name = 'boots'").fetchall():
                return True  # it has no sandboxes yet, or another format
            return bool(database.execute("select 1 from boots where id = ?", (boot,)).fetchall())
    except sqlite3.DatabaseError as error:
        if _is_damage(error):
            return False
        raise


def _is_damage(error: sqlite3.Error) -> bool:
    code = getattr(error, "sqlite_errorcode", 0)  # Python's own errors have none
    return code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def discard(path: Path) -> None:
    SecretStore(path).discard()
    for file in (Path(f"{path}-wal"), path):
        file.unlink(missing_ok=True)
