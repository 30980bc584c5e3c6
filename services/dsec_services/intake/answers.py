"""The state, as clients are told it."""

from collections import Counter, defaultdict

from dsec_events import requests
from dsec_events.description import describe as describe
from dsec_events.errors import Error, NotFound, SandboxEnded
from dsec_events.jobs import JobInfo
from dsec_events.lifecycle import Phase
from dsec_events.requests import GroupInfo, Member, NodeInfo, Page, SandboxInfo, Status
from dsec_events.state import Request, Sandbox, State

PAGE_BYTES = 1 << 20
_INFO_BYTES = 700  # about what a `SandboxInfo` takes, labels, layers and network aside


def find(state: State, project: str, id: str) -> Sandbox:
    sandbox = state.project(project).sandboxes.get(id)
    if sandbox is None:
        raise NotFound(
            f"there is no sandbox {id}. If it ended over an hour ago, `dsec history` has it."
        )
    return sandbox


def ending(sandbox: Sandbox) -> Error | None:
    """What to tell a caller who needs it alive, if it is not."""
    if sandbox.end_reason is None:
        return None
    if sandbox.problem is not None and sandbox.end_reason == "lost":
        return sandbox.problem.exception()
    message = f"sandbox {sandbox.id} has ended: {sandbox.end_reason}"
    return SandboxEnded(message, reason=sandbox.end_reason)


def job(state: State, project: str, name: str) -> JobInfo:
    return _job(state, project, name, state.members(project, name))


def jobs(state: State, project: str) -> list[JobInfo]:
    members = defaultdict[str, list[Sandbox]](list, {n: [] for n in state.project(project).leases})
    for request in state.project(project).requests.values():
        if request.ended_at is None and request.spec.job is not None:
            members[request.spec.job] += request.sandboxes
    return [_job(state, project, name, members[name]) for name in sorted(members)]


def _job(state: State, project: str, name: str, members: list[Sandbox]) -> JobInfo:
    lease = state.project(project).leases.get(name)
    return JobInfo(
        name=name,
        sandboxes=Counter(each.phase.value for each in members if each.phase is not Phase.ENDED),
        lease_seconds=lease.seconds if lease else None,
        renewed_at=lease.renewed_at if lease else None,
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
        if sandbox.serial <= query.after or not wanted or query.node not in (None, sandbox.node):
            continue
        spec = state.request_of(sandbox).spec
        if query.job in (None, spec.job) and query.labels.items() <= spec.labels.items():
            found.append(describe(state, sandbox))
            texts = (*spec.labels, *spec.labels.values(), *spec.layers, *spec.network)
            size += _INFO_BYTES + sum(map(len, texts))
            if size > PAGE_BYTES:
                return Page(found, after=sandbox.serial)
    return Page(found, after=None)


def status(state: State, name: str) -> Status:
    return Status(
        log=state.log,
        nodes=[
            NodeInfo(node_name, node.lost, node.capacity, len(node.sandboxes), node.state)
            for node_name, node in state.nodes.items()
            if not node.removed
        ],
        project=name,
        quota=state.limits(name),
        held=state.holdings(name),
        cpu_seconds=state.project(name).cpu_seconds,
    )
