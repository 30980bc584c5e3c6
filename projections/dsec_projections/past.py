"""The state at a past position, from the stored events and their verdicts.

Folding the log again would take minutes. A verdict never changes, so it is enough to look at the
accepted events of what was asked about: one sandbox's go through the fold itself, and those of
many are summed up in SQL.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from duckdb import DuckDBPyConnection as Cursor

from dsec_events.api.control_calls import Member, SandboxInfo
from dsec_events.api.past_calls import PastNode, PastState, Position, ReadState, Tally
from dsec_events.api.sandbox_info import describe
from dsec_events.api.subjects import DEFAULT_PROJECT
from dsec_events.fold.apply import fold
from dsec_events.model import events as ev
from dsec_events.model.decoding import decode_events
from dsec_events.model.errors import InvalidRequest, NotFound, Unauthorized
from dsec_events.model.lifecycle import HOLDS_QUOTA, Phase
from dsec_events.model.spec import Capacity
from dsec_events.model.state import Node, State

_END = 1 << 62

# The first comparison, which the second implies, lets DuckDB skip whole stretches of the table.
_UP_TO_POSITION = "sequence <= $sequence AND (sequence < $sequence OR index <= $index)"
_ACCEPTED = f"set_aside IS NULL AND {_UP_TO_POSITION}"
_VISIBLE = f"(owner = $project OR $project = '{DEFAULT_PROJECT}')"

_FIRST_AFTER = """
    SELECT sequence, index FROM stored.events WHERE "at" > ? ORDER BY sequence, index LIMIT 1"""
_LAST = f"""
    SELECT sequence, index, "at" FROM stored.events WHERE {_VISIBLE} AND {_UP_TO_POSITION}
    ORDER BY sequence DESC, index DESC LIMIT 1"""

_WITH_ID = """
    SELECT serial, request_serial FROM stored.sandboxes
    WHERE owner = ? AND id = ? ORDER BY serial DESC"""
_EVENTS = f"""
    SELECT sequence, index, data FROM (
        FROM stored.events WHERE serial = $serial
        UNION ALL FROM stored.events WHERE group_serial = $request
    ) WHERE owner = $project AND {_ACCEPTED} ORDER BY sequence, index"""
_SIBLING_PLACED = f"""
    SELECT sequence, index FROM stored.events
    WHERE serial >= $request AND serial < $request + $count AND kind = 'placed' AND {_ACCEPTED}
    ORDER BY sequence DESC, index DESC LIMIT 1"""
_STEPS = """
    SELECT count(*), list(step ORDER BY step) FILTER (coalesce(started_at + duration > $at, true))
    FROM stored.steps WHERE serial = $serial AND started_at <= $at"""

_NODES = f"""
    SELECT name, any_value(capacity) FILTER (kind = 'node_joined'), list(kind ORDER BY place)
    FROM (
        SELECT
            data ->> 'node' AS name, kind, max((sequence, index)) AS place,
            arg_max(data -> 'capacity', (sequence, index)) AS capacity
        FROM stored.events
        WHERE {_ACCEPTED} AND kind IN (
            'node_joined', 'node_lost', 'node_left', 'node_removed', 'node_drained',
            'node_undrained')
        GROUP BY name, kind
    ) GROUP BY name HAVING bool_or(kind = 'node_joined') ORDER BY name"""
# This restates the lifecycle table. A property test compares it with the fold.
_LIVE = f"""
    CREATE TEMPORARY TABLE live AS
    WITH candidates AS (
        SELECT serial, request_serial, owner, id FROM stored.sandboxes
        WHERE {_VISIBLE} AND (settled IS NULL OR settled >= $sequence)
    ), accepted AS NOT MATERIALIZED (
        SELECT serial, group_serial, kind, data, (sequence::HUGEINT << 32) + index AS place
        FROM stored.events WHERE {_ACCEPTED}
    ), transitions AS (
        SELECT serial, kind, place FROM accepted SEMI JOIN candidates USING (serial)
        UNION ALL
        SELECT candidates.serial, kind, place
        FROM accepted JOIN candidates ON group_serial = request_serial WHERE kind != 'delayed'
    ), summaries AS (
        SELECT
            serial,
            arg_max(kind, place) FILTER (kind IN (
                'requested', 'resolved', 'admitted', 'placed', 'refused', 'started', 'paused',
                'resumed', 'recovering')) AS last,
            bool_or(kind = 'stop_requested') AS stopping
        FROM transitions GROUP BY serial
        HAVING NOT bool_or(kind IN ('rejected', 'failed', 'main_failed', 'stopped', 'lost'))
    ), placements AS (
        SELECT serial, arg_max(data ->> 'node', place) AS node
        FROM accepted SEMI JOIN candidates USING (serial) WHERE kind = 'placed' GROUP BY serial
    ), states AS (
        SELECT *, last IN ('placed', 'started', 'paused', 'resumed') AS on_node FROM summaries
        WHERE last IS NOT NULL AND (on_node OR NOT stopping)
    )
    SELECT
        serial, candidates.owner, id, CASE WHEN on_node THEN node END AS node,
        CASE WHEN stopping THEN 'stopping'
             WHEN last IN ('started', 'resumed') THEN 'running'
             WHEN last IN ('refused', 'recovering') THEN 'admitted'
             ELSE last END AS state,
        round_even(cpus * 1000, 0)::BIGINT AS millicpus, memory_mb
    FROM states JOIN candidates USING (serial) LEFT JOIN placements USING (serial)
    JOIN (SELECT serial AS request_serial, cpus, memory_mb FROM stored.requests)
        USING (request_serial)"""
_ON_NODE = "($node IS NULL OR node = $node)"
_TALLIES = f"""
    SELECT node, state, count(*), sum(millicpus), sum(memory_mb) FROM live WHERE {_ON_NODE}
    GROUP BY ALL"""
_LISTED = f"""
    SELECT id, state, node FROM live WHERE owner = $project AND {_ON_NODE}
    ORDER BY serial LIMIT $limit"""


def read_state(project: str, call: ReadState, cursor: Cursor) -> PastState:
    if call.node is not None and project != DEFAULT_PROJECT:
        raise Unauthorized(f"only the root project, {DEFAULT_PROJECT}, may ask about a node")
    cursor.begin()  # never committed: all the queries see the same tables, and `live` goes with it
    tables = _PastTables(cursor, project, call)
    return tables.of_many(call.node, call.limit) if call.id is None else tables.of_sandbox(call.id)


class _PastTables:
    """The tables up to the last event that the project can see at the requested moment."""

    def __init__(self, cursor: Cursor, project: str, call: ReadState) -> None:
        self._cursor, self._project = cursor, project
        self._position = self._upper_bound(call)
        last = self._query(_LAST, project=project)
        if not last:
            raise NotFound("nothing had happened yet by then. `dsec events` shows what has.")
        self._position, self._at = last[0][:2], last[0][2]
        if call.sequence is None:
            self._at = time.time() if call.at is None else call.at

    def of_sandbox(self, id: str) -> PastState:
        with_id = self._cursor.execute(_WITH_ID, [self._project, id]).fetchall()
        for serial, request in with_id:
            if rows := self._query(_EVENTS, serial=serial, request=request, project=self._project):
                break
        else:
            raise NotFound(
                f"sandbox {id} had not been requested yet by then. See `dsec history {id}`."
                if with_id
                else f"no sandbox has had the id {id}"
            )
        events = {(row[0], row[1]): decode_events(row[2].encode())[0] for row in rows}
        info = _refold(id, self._without_old_delays(events, request))
        arguments = {"serial": serial, "at": self._at}
        ((steps, under_way),) = self._cursor.execute(_STEPS, arguments).fetchall()
        return PastState(
            at=self._at,
            position=self._position,
            sandbox=info,
            steps=steps,
            under_way=[] if info.state == Phase.ENDED else under_way or [],
        )

    def of_many(self, node: str | None, limit: int) -> PastState:
        nodes = self._query(_NODES) if self._project == DEFAULT_PROJECT else []
        if node is not None and not (nodes := [each for each in nodes if each[0] == node]):
            raise NotFound(f"no node named {node} had joined by then. `dsec state` lists them.")
        self._query(_LIVE, project=self._project)
        counts = self._cursor.execute(_TALLIES, {"node": node}).fetchall()
        by_node = defaultdict[str, list[Any]](list)
        for row in counts:
            by_node[row[0]].append(row)
        arguments = {"node": node, "project": self._project, "limit": limit + 1}
        listed = self._cursor.execute(_LISTED, arguments).fetchall()
        return PastState(
            at=self._at,
            position=self._position,
            nodes=[
                _node(name, capacity, kinds, _tally(by_node[name]))
                for name, capacity, kinds in nodes
            ],
            held=_tally(counts),
            sandboxes=[Member(*row) for row in listed[:limit]],
            more=len(listed) > limit,
        )

    def _upper_bound(self, call: ReadState) -> Position:
        """The last position to include. Clocks differ, so a time stops at the first later event."""
        if call.sequence is not None:
            ((end,),) = self._cursor.execute("SELECT max(sequence) FROM stored.events").fetchall()
            if call.sequence > (end or 0):
                raise InvalidRequest(
                    f"the log has not reached position {call.sequence}. "
                    f"For a Unix time, write @{call.sequence}."
                )
            return call.sequence, _END if call.index is None else call.index
        if call.at is None or not (
            later := self._cursor.execute(_FIRST_AFTER, [call.at]).fetchall()
        ):
            return _END, _END
        return later[0][0], later[0][1] - 1

    def _without_old_delays(self, events: dict[Position, ev.Event], request: int) -> list[ev.Event]:
        """Drop `Delayed` events before a group member's placement, which clears the delay."""
        requested = next(iter(events.values()))
        assert isinstance(requested, ev.Requested)
        placed = self._query(_SIBLING_PLACED, request=request, count=requested.count or 1)
        return [
            event
            for position, event in events.items()
            if not (isinstance(event, ev.Delayed) and placed and position < placed[0])
        ]

    def _query(self, query: str, **arguments: object) -> list[tuple[Any, ...]]:
        sequence, index = self._position
        arguments |= {"sequence": sequence, "index": index}
        return self._cursor.execute(query, arguments).fetchall()


def _node(name: str, capacity: str, kinds: list[str], held: Tally) -> PastNode:
    """A node's past state. `kinds` has its last event of each kind, in log order."""
    since_joining = kinds[kinds.index("node_joined") :]
    drains = [each for each in kinds if each in ("node_drained", "node_undrained", "node_removed")]
    node = Node(
        msgspec.json.decode(capacity, type=Capacity),
        lost="node_lost" in since_joining,
        left="node_left" in since_joining,
        removed="node_removed" in since_joining,
        draining=drains[-1:] == ["node_drained"],
    )
    return PastNode(name=name, state=node.state, capacity=node.capacity, held=held)


def _tally(counts: Sequence[tuple[Any, ...]]) -> Tally:
    states = dict.fromkeys(map(str, Phase), 0)
    for _, state, count, _, _ in counts:
        states[state] += count
    holding = [row for row in counts if row[1] in HOLDS_QUOTA]
    return Tally(
        states={state: count for state, count in states.items() if count},
        cpus=sum(row[3] for row in holding) / 1000,
        memory_mb=sum(row[4] for row in holding),
    )


def _refold(id: str, events: Sequence[ev.Event]) -> SandboxInfo:
    """Fold a sandbox's accepted events as if it were alone in a cluster that allows them all."""
    state = State()
    for n, event in enumerate(_with_prerequisites(id, events)):
        event.writer, event.n = "past", n
        request = fold(state, event).request
        if request and isinstance(event, ev.Delayed):  # alone and placed, it would be set aside
            request.waiting = event.reason
    (sandbox,) = (
        each for project in state.projects.values() for each in project.sandboxes.values()
    )
    return describe(state, sandbox)


def _with_prerequisites(id: str, events: Sequence[ev.Event]) -> Iterator[ev.Event]:
    """Yield each event, after synthetic events that make the fold accept it."""
    yield ev.RulesAnnounced(ev.RULES, "past")
    yield ev.RoleClaimed("past", 0)
    job = None
    for event in events:
        match event:
            case ev.Requested():
                event.count, job = None, event.spec.job
            case ev.Resolved():
                yield from (ev.LayerStored(event.project, each, 0) for each in event.image.layers)
            case ev.Placed():
                no_capacity = Capacity(backends=(), cpus=0, memory_mb=0, disk_mb=0, sandboxes=0)
                yield ev.NodeJoined(event.node, no_capacity)
            case ev.PauseRequested(renewed_at=float(renewed_at)) if job is not None:
                yield ev.LeaseRenewed(event.project, job, 0, at=renewed_at)
        if isinstance(event, ev.RequestEvent):
            event.id = id
        yield event
