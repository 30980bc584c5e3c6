"""Builds intake's replies from the state."""

import bisect
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from dsec_events.api import control_calls, wire
from dsec_events.api.control_calls import GroupInfo, Member, NodeStatus, Page, SandboxInfo, Status
from dsec_events.api.jobs import JobInfo
from dsec_events.api.sandbox_info import describe
from dsec_events.model.errors import Error, NotFound, SandboxEnded
from dsec_events.model.lifecycle import Phase
from dsec_events.model.state import Project, Request, Sandbox, State

PAGE_BYTES = 1 << 20
_INFO_BYTES = 700  # about what a `SandboxInfo` takes, labels, layers and network aside


def find(state: State, project: str, id: str) -> Sandbox:
    sandbox = state.project(project).sandboxes.get(id)
    if sandbox is None:
        raise missing(id)
    return sandbox


def missing(id: str) -> NotFound:
    return NotFound(f"there is no sandbox {id}. If it ended some time ago, `dsec history` has it.")


def ended_error(sandbox: Sandbox) -> Error | None:
    """The error for a caller who needs the sandbox alive, or `None` if it is."""
    if sandbox.end_reason is None:
        return None
    if sandbox.problem is not None and sandbox.end_reason == "lost":
        return sandbox.problem.exception()
    message = f"sandbox {sandbox.id} has ended: {sandbox.end_reason}"
    return SandboxEnded(message, reason=sandbox.end_reason)


def jobs(state: State, project: str) -> list[JobInfo]:
    names = {*state.project(project).leases, *state.project(project).jobs}
    return [job(state, project, name) for name in sorted(names)]


def job(state: State, project: str, name: str) -> JobInfo:
    lease = state.project(project).leases.get(name)
    phases = Counter(each.phase for each in state.job_sandboxes(project, name))
    return JobInfo(
        name=name,
        sandboxes={phase.value: count for phase, count in phases.items()},
        lease_seconds=lease.seconds if lease else None,
        renewed_at=lease.renewed_at if lease else None,
    )


def describe_request(state: State, request: Request) -> SandboxInfo | GroupInfo:
    if request.count is None:
        return describe(state, request.sandboxes[0])
    members = [Member(each.id, each.phase.value, each.node) for each in request.sandboxes]
    return GroupInfo(request.id, members)


def page(state: State, project: str, query: control_calls.List) -> Page:
    found: list[SandboxInfo] = []
    size = 0
    for sandbox in _candidates(state.project(project), query):
        wanted = sandbox.phase == query.state if query.state else sandbox.phase is not Phase.ENDED
        if sandbox.serial <= query.after or not wanted or query.node not in (None, sandbox.node):
            continue
        spec = state.request_of(sandbox).spec
        if query.job in (None, spec.job) and query.labels.items() <= spec.labels.items():
            found.append(describe(state, sandbox))
            texts = (*spec.labels, *spec.labels.values(), *spec.layers, *spec.network)
            size += _INFO_BYTES + sum(map(len, texts))
            size += len(wire.encode(spec.annotations)) if spec.annotations else 0
            if size > PAGE_BYTES:
                return Page(found, after=sandbox.serial)
    return Page(found, after=None)


def _candidates(project: Project, query: control_calls.List) -> Iterator[Sandbox]:
    """The sandboxes by serial, skipping earlier pages and, where possible, other jobs."""
    if query.job is None or query.state == Phase.ENDED:
        requests = list(project.requests.values())
    else:
        requests = list(project.jobs.get(query.job, {}).values())
    start = bisect.bisect(requests, query.after, key=lambda request: request.sandboxes[-1].serial)
    for request in requests[start:]:
        yield from request.sandboxes


def status(state: State, name: str) -> Status:
    return Status(
        log=state.log,
        nodes=[
            NodeStatus(
                node_name, node.state, len(node.sandboxes), replace(node.capacity, directories={})
            )
            for node_name, node in state.nodes.items()
            if not node.removed
        ],
        project=name,
        quota=state.limits(name),
        held=state.quota_held(name),
        cpu_seconds=state.project(name).cpu_seconds,
    )
