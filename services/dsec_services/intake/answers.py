"""The state, as clients are told it."""

from dsec_events import requests
from dsec_events.errors import NotFound
from dsec_events.lifecycle import STARTING, Phase
from dsec_events.requests import GroupInfo, Member, NodeInfo, Page, SandboxInfo, Status
from dsec_events.spec import Quota
from dsec_events.state import Request, Sandbox, State

PAGE_BYTES = 1 << 20
_INFO_BYTES = 600  # about what a `SandboxInfo` takes, labels and layers aside


def find(state: State, project: str, id: str) -> Sandbox:
    sandbox = state.project(project).sandboxes.get(id)
    if sandbox is None:
        raise NotFound(
            f"there is no sandbox {id}. If it ended over an hour ago, `dsec history` has it."
        )
    return sandbox


def describe(state: State, sandbox: Sandbox) -> SandboxInfo:
    request = state.request_of(sandbox)
    spec = request.spec
    return SandboxInfo(
        id=sandbox.id,
        state=sandbox.phase.value,
        node=sandbox.node,
        image=spec.image,
        layers=spec.layers,
        backend=spec.backend,
        cpus=spec.cpus,
        memory_mb=spec.memory_mb,
        disk_mb=spec.disk_mb,
        pids=spec.pids,
        job=spec.job,
        labels=spec.labels,
        requested_at=request.requested_at,
        started_at=sandbox.started_at,
        deadline=sandbox.deadline,
        ended_at=sandbox.ended_at,
        waiting=request.waiting if sandbox.phase in STARTING else None,
        end_reason=sandbox.end_reason,
        problem=sandbox.problem,
    )


def describe_request(state: State, request: Request) -> SandboxInfo | GroupInfo:
    if request.count is None:
        return describe(state, request.sandboxes[0])
    members = [Member(each.id, each.phase.value, each.node) for each in request.sandboxes]
    return GroupInfo(request.id, members)


def page(state: State, project: str, query: requests.List) -> Page:
    found: list[SandboxInfo] = []
    size = 0
    for sandbox in state.project(project).sandboxes.values():  # in the order of their serials
        wanted = sandbox.phase == query.state if query.state else sandbox.phase is not Phase.ENDED
        if sandbox.serial <= query.after or not wanted:
            continue
        spec = state.request_of(sandbox).spec
        if query.job in (None, spec.job) and query.labels.items() <= spec.labels.items():
            found.append(describe(state, sandbox))
            size += _INFO_BYTES + sum(map(len, (*spec.labels, *spec.labels.values(), *spec.layers)))
            if size > PAGE_BYTES:
                return Page(found, after=sandbox.serial)
    return Page(found, after=None)


def status(state: State, name: str) -> Status:
    project = state.project(name)
    held = project.held
    return Status(
        log=state.log,
        nodes=[
            NodeInfo(node_name, node.lost, node.capacity, len(node.sandboxes))
            for node_name, node in state.nodes.items()
        ],
        project=name,
        quota=project.quota,
        held=Quota(sandboxes=held.sandboxes, cpus=held.millicpus / 1000, memory_mb=held.memory_mb),
        cpu_seconds=project.cpu_seconds,
    )
