"""Converts batches of log messages to rows for the tables of `schema.sql`. No I/O.

The rows do not depend on how the log is split into batches: an event's row is fixed by its
verdict, and a sandbox's row is the fold's state after the last event accepted for it.
"""

import itertools
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter, itemgetter
from typing import Any, get_args

import msgspec
from msgspec.structs import asdict

from dsec_events.api.subjects import DEFAULT_PROJECT
from dsec_events.fold import usage
from dsec_events.fold.apply import fold
from dsec_events.fold.verdicts import SetAside, Verdict
from dsec_events.log.node_validation import events_of, savepoints_of, steps_of, takeovers_of
from dsec_events.log.stream import Record
from dsec_events.model import events as ev
from dsec_events.model.addresses import names_on
from dsec_events.model.recovery import Takeover, holds_takeovers
from dsec_events.model.savepoints import Savepoint, holds_savepoints
from dsec_events.model.state import Node, Request, Sandbox, State
from dsec_events.model.steps import Run, Step

Row = dict[str, Any]
"""Values by column. A missing column is NULL, and a key that is no column is ignored."""

_PIECE_ROWS = 1000
_encode_lines = msgspec.json.Encoder().encode_lines
_KINDS = {each: each.__struct_config__.tag for each in get_args(ev.AnyEvent)}
_WITH_OWN_TABLE = frozenset({ev.Graded, ev.Blocked, ev.NodeMetered, ev.LayerLoaded})
"""The events that have a table of their own too."""
_WITH_PASSWORDS = {each for each in _KINDS if issubclass(each, ev.ProjectEvent | ev.NodeAdded)}
_ABOUT_ONE = {each for each in _KINDS if issubclass(each, ev.SandboxEvent)}
_CHANGING = {each for each in _KINDS if issubclass(each, ev.SandboxEvent | ev.RequestEvent)}
_CHANGING -= {ev.Delayed, ev.Acknowledged, ev.Noted, *_WITH_OWN_TABLE}
"""The events that may change the row of a request or a sandbox."""


class _EventRow(msgspec.Struct, gc=False, omit_defaults=True):
    """A row of `events`. It is the most common row, and a struct takes half the time of a dict."""

    sequence: int
    index: int
    at: float
    kind: str
    writer: str
    data: object
    project: str | None
    owner: str
    settled: int
    set_aside: SetAside | None = None
    sandbox_id: str | None = None
    serial: int | None = None
    group_serial: int | None = None


class Rows:
    """New and changed rows as JSON lines, which DuckDB reads far quicker than bound values."""

    def __init__(self) -> None:
        self.lines = defaultdict[str, list[bytes]](list)
        """The encoded rows by table, in pieces."""
        self.sizes = Counter[tuple[str, str]]()
        """The approximate size of those rows, by owner and table."""

    def add(
        self, table: str, rows: Iterable[Any], owner_of: Callable[[Any], str] = itemgetter("owner")
    ) -> None:
        remaining = iter(rows)
        while piece := list(itertools.islice(remaining, _PIECE_ROWS)):
            lines = _encode_lines(piece)
            self.lines[table].append(lines)
            for owner, count in Counter(map(owner_of, piece)).items():
                self.sizes[owner, table] += len(lines) * count // len(piece)


class _Batch:
    """Gathers the rows of a batch of events.

    A final row is made at once, while its objects are still in the processor's cache. Any other
    waits for the batch's end, by when it has often changed again.
    """

    def __init__(self, state: State, *, live: bool) -> None:
        self._state = state
        self._live = live
        self._rows = Rows()
        self._events: list[_EventRow] = []
        self._final = defaultdict[str, list[Row]](list)
        self._requests: dict[int, Request] = {}
        self._sandboxes: dict[int, tuple[Request, Sandbox]] = {}
        self._nodes: set[str] = set()

    def fold(self, record: Record) -> None:
        state, sequence = self._state, record.sequence
        for index, event in enumerate(events_of(record)):
            verdict = fold(state, event)
            self._events.append(row := _event_row(sequence, index, verdict))
            if verdict.set_aside is not None:
                continue
            kind, request = type(event), verdict.request
            if kind in _CHANGING and request is not None:
                if request.admitted_at is None or kind is ev.Admitted:
                    self._request_changed(request, sequence)
                if self._live or request.ended:
                    self._sandboxes_changed(request, verdict.sandboxes, sequence)
            elif kind in _WITH_OWN_TABLE:
                for table, extra in _extra_rows(state, event, row):
                    self._final[table].append(extra)
            if self._live:
                self._nodes.add(getattr(event, "node", ""))
                if type(event) is ev.Metered:
                    for sandbox, _ in usage.readings(state, event):
                        self._sandboxes[sandbox.serial] = state.request_of(sandbox), sandbox
        if len(self._events) >= _PIECE_ROWS // 2:
            self._encode_final()

    def rows(self) -> Rows:
        self._encode_final()
        rows, nodes = self._rows, self._state.nodes
        rows.add("requests", (_request_row(each, None) for each in self._requests.values()))
        rows.add("sandboxes", (_sandbox_row(*each, None) for each in self._sandboxes.values()))
        rows.add("nodes", (_node_row(name, nodes[name]) for name in self._nodes & nodes.keys()))
        return rows

    def _request_changed(self, request: Request, sequence: int) -> None:
        if request.admitted_at is None and request.ended_at is None:
            self._requests[_serial(request)] = request
        else:
            self._requests.pop(_serial(request), None)
            self._final["requests"].append(_request_row(request, sequence))

    def _sandboxes_changed(
        self, request: Request, sandboxes: tuple[Sandbox, ...], sequence: int
    ) -> None:
        for sandbox in sandboxes:
            if sandbox.ended_at is not None:
                self._sandboxes.pop(sandbox.serial, None)
                self._final["sandboxes"].append(_sandbox_row(request, sandbox, sequence))
            elif self._live:
                self._sandboxes[sandbox.serial] = request, sandbox

    def _encode_final(self) -> None:
        self._rows.add("events", self._events, attrgetter("owner"))
        self._events.clear()
        while self._final:
            self._rows.add(*self._final.popitem())


def of_events(state: State, records: Iterable[Record], stored: int, *, live: bool) -> Rows:
    """Fold `records` into `state`. Those up to sequence `stored` have their rows already.

    Without `live`, rows that may still change are left out, for `of_live` to give in the end.
    """
    batch = _Batch(state, live=live)
    for record in records:
        if record.sequence > stored:
            batch.fold(record)
        else:
            for event in events_of(record):
                fold(state, event)
    return batch.rows()


def of_live(state: State) -> Rows:
    """The nodes, and the sandboxes that have not ended."""
    rows = Rows()
    live = (
        _sandbox_row(request, sandbox, None)
        for request in state.requests()
        for sandbox in request.sandboxes
        if sandbox.ended_at is None
    )
    rows.add("sandboxes", live)
    rows.add("nodes", (_node_row(*each) for each in state.nodes.items()))
    return rows


def of_steps(records: Iterable[Record]) -> Rows:
    """One row for each step: its first record that has a result, or else its first.

    The savepoints on the same stream get their rows too, and so do takeovers, which must be in the
    last of the `records`.
    """
    rows = Rows()
    finished: set[tuple[int, int, str]] = set()
    begun: dict[tuple[int, int, str], Row] = {}
    savepoints: dict[tuple[int, int, int, str], Row] = {}
    takeovers: list[Row] = []
    for record in records:
        if holds_takeovers(record.data):
            takeovers += (_takeover_row(each, record.sequence) for each in takeovers_of(record))
            continue
        if holds_savepoints(record.data):
            for each in savepoints_of(record):
                row = _savepoint_row(each, record.sequence)
                savepoints.setdefault((each.serial, each.number, each.part, each.node), row)
            continue
        settled = []
        for step in steps_of(record):
            key = step.serial, step.step, step.node  # another node's must not hide the real one
            if step.result is None:
                begun.setdefault(key, _step_row(step, record.node, None))
            elif key not in finished:
                finished.add(key)
                settled.append(_step_row(step, record.node, record.sequence))
        rows.add("steps", settled)
    rows.add("steps", (row for key, row in begun.items() if key not in finished))
    rows.add("savepoints", savepoints.values())
    rows.add("takeovers", takeovers)  # last, as they are of no effect on the rows before them
    return rows


def _serial(request: Request) -> int:
    return request.sandboxes[0].serial


def _event_row(sequence: int, index: int, verdict: Verdict) -> _EventRow:
    event, request = verdict.event, verdict.request
    project = getattr(event, "project", None)
    kind, owner = _KINDS[type(event)], project or DEFAULT_PROJECT
    data: object = event
    id = serial = group = None
    if request is None:
        id = getattr(event, "id", None)
        if type(event) is ev.Graded:  # unverified, so readers check the owner too
            serial = event.serial
        elif type(event) in _WITH_PASSWORDS:
            data = {k: v for k, v in msgspec.to_builtins(event).items() if k != "password_hash"}
            if isinstance(event, ev.ProjectCreated):
                owner = event.parent  # the creator, as the id may be another's
    elif request.count is None or type(event) in _ABOUT_ONE:
        sandbox = (verdict.sandboxes or request.sandboxes)[0]
        id, serial = sandbox.id, sandbox.serial
    else:
        group = _serial(request)
    return _EventRow(
        sequence, index, event.at, kind, event.writer, data, project, owner, sequence,
        verdict.set_aside, id, serial, group,
    )  # fmt: skip


def _extra_rows(state: State, event: ev.Event, stored: _EventRow) -> Iterator[tuple[str, Row]]:
    row = asdict(event)
    row["owner"], row["settled"], row["index"] = stored.owner, stored.settled, stored.index
    row["sandbox_id"], row["serial"] = stored.sandbox_id, stored.serial
    if isinstance(event, ev.Graded):
        row["name"] = ev.name_of_reward(event.name, event.grader)
        yield "rewards", row | (asdict(event.explanation) if event.explanation else {})
    elif isinstance(event, ev.Blocked):
        yield "guards", row
    elif isinstance(event, ev.LayerLoaded):
        yield "image_loads", row
    elif isinstance(event, ev.NodeMetered) and event.node in state.nodes:
        capacity = state.nodes[event.node].capacity
        used = {"used_cpus": event.cpus, "used_memory_mb": event.memory_mb}
        yield "capacity", row | used | {"cpus": capacity.cpus, "memory_mb": capacity.memory_mb}


def _node_row(name: str, node: Node) -> Row:
    return asdict(node.capacity) | {
        "name": name,
        "state": node.state,
        "joined_at": node.joined_at,
        "lost_at": node.lost_at,
        "max_sandboxes": node.capacity.sandboxes,
        "sandboxes": len(node.sandboxes),
        "owner": DEFAULT_PROJECT,
    }


def _request_row(request: Request, settled: int | None) -> Row:
    spec = request.spec
    return {
        "serial": _serial(request),
        "group_id": None if request.count is None else request.id,
        "requested_at": request.requested_at,
        "resolved_at": request.resolved_at,
        "admitted_at": request.admitted_at,
        "job": spec.job,
        "composition": spec.member.composition if spec.member else None,
        "service": spec.member.service if spec.member else None,
        "labels": spec.labels,
        "image": spec.image,
        "layers": spec.layers,
        "digests": request.image and request.image.layers,
        "backend": spec.backend,
        "cpus": spec.cpus,
        "memory_mb": spec.memory_mb,
        "disk_mb": spec.disk_mb,
        "pids": spec.pids,
        "qos": spec.qos,
        "retention": spec.retention,
        "idle_timeout": spec.idle_timeout,
        "lifetime": spec.lifetime,
        "owner": request.project,
        "settled": settled,
    }


def _sandbox_row(request: Request, sandbox: Sandbox, settled: int | None) -> Row:
    row = {
        "serial": sandbox.serial,
        "request_serial": _serial(request),
        "owner": sandbox.project,
        "id": sandbox.id,
        "state": sandbox.phase,
        "node": sandbox.node,
        "attempts": sandbox.attempt,
        "started_at": sandbox.started_at,
        "ended_at": sandbox.ended_at,
        "end_reason": sandbox.end_reason,
        "metered_at": sandbox.metered_at,
        "placed_at": sandbox.placed_at,
        "pause_reason": sandbox.pause_reason,
        "settled": settled,
    }
    if (used := sandbox.usage) is not None:
        row |= asdict(used)
    if (problem := sandbox.problem) is not None:
        row |= {"error_code": problem.code, "error_message": problem.message}
    if (vmm := sandbox.vmm) is not None:
        row |= {"vmm": vmm.name, "accelerator": vmm.accelerator}
    if (main := sandbox.main) is not None:
        row |= {"main_state": main.state, "health": main.health, "ready_at": sandbox.ready_at}
        row |= {"restarts": main.restarts, "exit_code": main.exit_code}
    if (recovery := sandbox.recovery) is not None:
        row |= {"recoveries": recovery.count, "attempt_nodes": recovery.nodes}
    if sandbox.addresses:
        row["networks"] = [
            {"name": name, "address": address, "names": names_on(name, sandbox.id, request.spec)}
            for name, address in sandbox.addresses.items()
            if name in (request.spec.networks or ())  # a node may report anything
        ]
    return row


def _step_row(step: Step, author: str | None, settled: int | None) -> Row:
    command = step.action.command if isinstance(step.action, Run) else None
    return {
        "serial": step.serial,
        "step": step.step,
        "owner": step.project,
        "sandbox_id": step.sandbox_id,
        "node": step.node,
        "id": step.id,
        "kind": step.action.kind,
        "started_at": step.started_at,
        "command": shlex.join(command) if isinstance(command, tuple) else command,
        "outcome": step.result and step.result.outcome,
        "exit_code": step.result and step.result.exit_code,
        "duration": step.result and step.result.duration,
        "record": step,
        "author": author,
        "settled": settled,
    }


def _takeover_row(takeover: Takeover, settled: int) -> Row:
    whose = {"owner": takeover.project, "author": takeover.node}
    return asdict(takeover) | whose | {"settled": settled}


def _savepoint_row(savepoint: Savepoint, settled: int) -> Row:
    return {
        "serial": savepoint.serial,
        "number": savepoint.number,
        "part": savepoint.part,
        "step": savepoint.step,
        "owner": savepoint.project,
        "sandbox_id": savepoint.sandbox_id,
        "record": savepoint,
        "author": savepoint.node,
        "settled": settled,
    }
