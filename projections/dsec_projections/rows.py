"""What a stretch of the log means for the tables of `schema.sql`. No I/O.

Where a stretch begins and ends never shows in the tables: an event's row is fixed by its verdict,
and a sandbox's row is the fold's state after the last event that it accepted for that sandbox.
"""

import shlex
from collections.abc import Iterable

from msgspec import to_builtins
from msgspec.structs import asdict

from dsec_events import events as ev
from dsec_events import metering
from dsec_events.fold import Verdict, fold
from dsec_events.lifecycle import Phase
from dsec_events.log import Record
from dsec_events.state import Node, Request, Sandbox, State
from dsec_events.steps import Run, Step, decode_steps
from dsec_events.subjects import DEFAULT_PROJECT

Row = dict[str, object]
Rows = dict[str, list[Row]]
"""New and changed rows, by table."""


def of_events(state: State, records: Iterable[Record], stored: int) -> Rows:
    """Fold `records` into `state`. Those up to sequence `stored` have their rows already."""
    events: list[Row] = []
    rewards: list[Row] = []
    guards: list[Row] = []
    capacity: list[Row] = []
    loads: list[Row] = []
    requests: dict[int, tuple[Request, int]] = {}
    sandboxes: dict[int, tuple[Request, Sandbox, int]] = {}
    for record in records:
        for index, event in enumerate(ev.decode_events(record.data)):
            verdict = fold(state, event)
            if record.sequence <= stored:
                continue
            events.append(_event(record.sequence, index, verdict))
            if verdict.accepted:
                if isinstance(event, ev.Metered):
                    for sandbox, _ in metering.readings(state, event):
                        of = state.request_of(sandbox)
                        sandboxes[sandbox.serial] = of, sandbox, record.sequence
                elif isinstance(event, ev.NodeMetered) and event.node in state.nodes:
                    capacity.append(events[-1] | _capacity(event, state.nodes[event.node]))
                elif isinstance(event, ev.LayerLoaded):
                    loads.append(events[-1] | asdict(event))
            request = verdict.request
            if request is None or not verdict.accepted or isinstance(event, ev.Delayed):
                continue
            if isinstance(event, ev.Note):
                if isinstance(event, ev.Graded):
                    grade = {"grader": event.grader, "reward": event.reward}
                    rewards.append(events[-1] | grade | {"outcome": event.outcome})
                elif isinstance(event, ev.Blocked):
                    guards.append(events[-1] | _guard(event))
                continue
            if request.admitted_at is None or isinstance(event, ev.Admitted):
                requests[_serial(request)] = request, record.sequence
            for sandbox in verdict.sandboxes:
                sandboxes[sandbox.serial] = request, sandbox, record.sequence
    return {
        "events": events,
        "rewards": rewards,
        "guards": guards,
        "capacity": capacity,
        "image_loads": loads,
        "nodes": [_node(*each) for each in state.nodes.items()],
        "requests": [_request(*each) for each in requests.values()],
        "sandboxes": [_sandbox(*each) for each in sandboxes.values()],
    }


def of_steps(records: Iterable[Record]) -> Rows:
    """One row for each step: its first record that has a result, or else its first."""
    steps: dict[tuple[int, int], tuple[Step, int]] = {}
    for record in records:
        for step in decode_steps(record.data):
            known = steps.get((step.serial, step.step))
            if known is None or (known[0].result is None and step.result is not None):
                steps[step.serial, step.step] = step, record.sequence
    return {"steps": [_step(*each) for each in steps.values()]}


def _serial(request: Request) -> int:
    return request.sandboxes[0].serial


def _capacity(event: ev.NodeMetered, node: Node) -> Row:
    used = {"used_cpus": event.cpus, "used_memory_mb": event.memory_mb}
    return asdict(event) | used | {"cpus": node.capacity.cpus, "memory_mb": node.capacity.memory_mb}


def _node(name: str, node: Node) -> Row:
    return asdict(node.capacity) | {
        "name": name,
        "state": "lost" if node.lost else "up",
        "joined_at": node.joined_at,
        "lost_at": node.lost_at,
        "max_sandboxes": node.capacity.sandboxes,
        "sandboxes": len(node.sandboxes),
        "owner": DEFAULT_PROJECT,
    }


def _event(sequence: int, index: int, verdict: Verdict) -> Row:
    event, request = verdict.event, verdict.request
    project = getattr(event, "project", None)
    row: Row = {
        "sequence": sequence,
        "index": index,
        "at": event.at,
        "kind": event.kind,
        "writer": event.writer,
        "set_aside": verdict.set_aside,
        "project": project,
        "data": event,
        "owner": project or DEFAULT_PROJECT,
        "settled": sequence,
    }
    if isinstance(event, ev.ProjectCreated | ev.CredentialIssued):
        row["data"] = {k: v for k, v in to_builtins(event).items() if k != "password_hash"}
    if isinstance(event, ev.ProjectCreated):
        row["owner"] = event.parent  # whose act it is: if set aside, the id may be a stranger's
    if not isinstance(event, ev.RequestEvent | ev.SandboxEvent):
        return row
    if request is None:
        row["sandbox_id"] = event.id
    elif isinstance(event, ev.SandboxEvent):
        row["sandbox_id"], row["serial"] = event.id, verdict.sandboxes[0].serial
    elif request.count is None:
        row["sandbox_id"], row["serial"] = event.id, _serial(request)
    else:
        row["group_serial"] = _serial(request)
    return row


def _guard(event: ev.Blocked) -> Row:
    return {"node": event.node, "guard": event.guard, "detail": event.detail, "count": event.count}


def _request(request: Request, sequence: int) -> Row:
    spec = request.spec
    final = request.admitted_at is not None or request.ended_at is not None
    return {
        "serial": _serial(request),
        "group_id": None if request.count is None else request.id,
        "requested_at": request.requested_at,
        "resolved_at": request.resolved_at,
        "admitted_at": request.admitted_at,
        "job": spec.job,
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
        "settled": sequence if final else None,
    }


def _sandbox(request: Request, sandbox: Sandbox, sequence: int) -> Row:
    return (asdict(sandbox.usage) if sandbox.usage else {}) | {
        "serial": sandbox.serial,
        "request_serial": _serial(request),
        "owner": sandbox.project,
        "id": sandbox.id,
        "state": sandbox.phase,
        "pause_reason": sandbox.pause_reason,
        "node": sandbox.node,
        "attempts": sandbox.attempt,
        "started_at": sandbox.started_at,
        "ended_at": sandbox.ended_at,
        "end_reason": sandbox.end_reason,
        "error_code": sandbox.problem and sandbox.problem.code,
        "error_message": sandbox.problem and sandbox.problem.message,
        "metered_at": sandbox.metered_at,
        "placed_at": sandbox.placed_at,
        "vmm": sandbox.vmm and sandbox.vmm.name,
        "accelerator": sandbox.vmm and sandbox.vmm.accelerator,
        "settled": sequence if sandbox.phase is Phase.ENDED else None,
    }


def _step(step: Step, sequence: int) -> Row:
    command = step.action.command if isinstance(step.action, Run) else None
    return {
        "serial": step.serial,
        "step": step.step,
        "owner": step.project,
        "sandbox_id": step.sandbox_id,
        "node": step.node,
        "id": step.id,
        "kind": step.action.__struct_config__.tag,
        "started_at": step.started_at,
        "command": shlex.join(command) if isinstance(command, tuple) else command,
        "outcome": step.result and step.result.outcome,
        "exit_code": step.result and step.result.exit_code,
        "duration": step.result and step.result.duration,
        "record": step,
        "settled": None if step.result is None else sequence,
    }
