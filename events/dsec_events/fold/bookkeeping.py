"""Keeps the state's indexes and totals in step with its requests, sandboxes and layers."""

from dsec_events.model.lifecycle import HOLDS_QUOTA, ON_NODE, STARTING, Phase
from dsec_events.model.spec import Image
from dsec_events.model.state import EndedRequests, Project, Request, Sandbox, State

_COUNTED = (STARTING, HOLDS_QUOTA, ON_NODE, ON_NODE - {Phase.PAUSED})
_CHANGES = {
    before: {after: [(after in each) - (before in each) for each in _COUNTED] for after in Phase}
    for before in Phase
}
"""For each transition, the change in the number of sandboxes in each set of `_COUNTED`."""
_UNCOUNTED = Phase.ENDED
"""A phase that counts in no total."""


def insert(state: State, request: Request) -> None:
    if (project := state.projects.get(request.project)) is None:
        project = state.projects[request.project] = Project()
    project.requests[request.id] = request
    if member := request.spec.member:
        project.compositions.setdefault(member.composition, {})[member.service] = request
    if request.spec.job is not None and request.ended_at is None:
        project.jobs.setdefault(request.spec.job, {})[request.id] = request
    for sandbox in request.sandboxes:
        project.sandboxes[sandbox.id] = sandbox
        recount(state, request, sandbox, _UNCOUNTED)


def retire(state: State, request: Request) -> None:
    """Move a request whose last sandbox has ended from its job to the ended requests."""
    ended = state.projects[request.project].ended if state.rules >= 2 else state.ended
    ended.requests.append(request)
    ended.sandboxes += len(request.sandboxes)
    jobs, job = state.projects[request.project].jobs, request.spec.job
    if job is not None and request.id in jobs.get(job, ()):
        del jobs[job][request.id]
        if not jobs[job]:
            del jobs[job]


def forget_oldest(state: State, ended: EndedRequests) -> None:
    request = ended.requests.popleft()
    ended.sandboxes -= len(request.sandboxes)
    project = state.projects[request.project]
    del project.requests[request.id]
    if member := request.spec.member:
        del project.compositions[member.composition][member.service]
        if not project.compositions[member.composition]:
            del project.compositions[member.composition]
    for sandbox in request.sandboxes:
        del project.sandboxes[sandbox.id]


def recount(state: State, request: Request, sandbox: Sandbox, before: Phase) -> None:
    """Update the totals of projects and nodes, as a sandbox has left the phase `before`."""
    starting, held, placed, unpaused = _CHANGES[before][sandbox.phase]
    project = state.projects[request.project]
    if starting:
        project.starting += starting
    if held or placed:
        for name in (request.project, *project.above):
            each = state.projects[name]
            each.placed += placed
            if held:
                each.held.add(request.spec, held)
    if (placed or unpaused) and sandbox.node is not None:
        node = state.nodes[sandbox.node]
        node.unpaused_mb += unpaused * request.spec.memory_mb
        if placed > 0:
            node.sandboxes[sandbox.serial] = sandbox
        elif placed < 0:
            del node.sandboxes[sandbox.serial]


def claim_layers(state: State, project: str, image: Image, used_at: float | None = None) -> bool:
    """Mark the image's layers as needed, if the project has them all."""
    layers = []
    for digest in image.layers:
        if (layer := state.layer(project, digest)) is None:
            return False
        layers.append(layer)
    for layer in layers:
        layer.claimed, layer.used_at = True, used_at or layer.used_at
    return True


def charge(state: State, name: str, size: int) -> None:
    """Add `size` bytes to `stored`, for a project and its ancestors."""
    for each in state.self_and_ancestors(name):
        state.projects[each].stored += size


def recompute_storage(state: State) -> None:
    """Recompute every project's `stored` from its layers, volumes and savepoints."""
    for project in state.projects.values():
        project.stored = 0
    for name, project in state.projects.items():
        charge(state, name, sum(layer.size for layer in project.layers.values()))
        charge(state, name, sum(volume.size_mb << 20 for volume in project.volumes.values()))
        charge(state, name, sum(kept.size for kept in project.savepoints.values()))
