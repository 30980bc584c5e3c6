"""The arbiter. Appends never conflict; this decides, the same for every reader, which count.

It reads no clock and makes no id, and a verdict never changes: a stored log must fold the same
way in every later release. New behaviour goes behind `state.rules`.
"""

from dsec_events import events as ev
from dsec_events import metering, pausing
from dsec_events.errors import Problem, SandboxEnded, SandboxLost
from dsec_events.lifecycle import TRANSITIONS, Phase
from dsec_events.spec import Image
from dsec_events.state import (
    Layer,
    Node,
    Project,
    Request,
    Role,
    Sandbox,
    State,
    Tag,
    node_role,
    share,
)
from dsec_events.tenancy import govern
from dsec_events.verdicts import SetAside, Verdict

__all__ = ["SetAside", "Verdict", "fold"]

# An ended request's id is remembered this long, unless this many later ones have ended.
REMEMBER_SECONDS = 3600
REMEMBER_REQUESTS = 100_000


def fold(state: State, event: ev.Event) -> Verdict:
    """Accept the next event of the log into `state`, or set it aside."""
    request, sandboxes = _subjects(state, event)
    set_aside = _check_writer(state, event)
    if set_aside is not None:
        pass
    elif isinstance(event, ev.Requested):
        return _request(state, event)
    elif not isinstance(event, ev.RequestEvent | ev.SandboxEvent):
        set_aside = _configure(state, event)
    elif request is None:
        set_aside = None if isinstance(event, ev.Acknowledged) else SetAside.UNKNOWN
    elif isinstance(event, ev.Note):
        pass
    elif (set_aside := _check_move(state, event, request, sandboxes)) is None:
        for sandbox in sandboxes:
            _move(state, event, request, sandbox)
    return Verdict(event, set_aside, request, sandboxes)


def _subjects(state: State, event: ev.Event) -> tuple[Request | None, tuple[Sandbox, ...]]:
    if isinstance(event, ev.SandboxEvent):
        if sandbox := state.project(event.project).sandboxes.get(event.id):
            return state.request_of(sandbox), (sandbox,)
    elif isinstance(event, ev.RequestEvent) and (
        request := state.project(event.project).requests.get(event.id)
    ):
        return request, tuple(each for each in request.sandboxes if each.phase is not Phase.ENDED)
    return None, ()


def _check_writer(state: State, event: ev.Event) -> SetAside | None:
    role = state.writers.get(event.writer)
    if role is None:
        needs_none = isinstance(event, ev.RulesAnnounced | ev.RoleClaimed | ev.NodeJoined)
        return None if needs_none else SetAside.NO_ROLE
    if event.n <= role.counter:
        return SetAside.REPEAT
    role.counter = event.n
    return None


def _configure(state: State, event: ev.Event) -> SetAside | None:
    match event:
        case ev.RulesAnnounced(rules=rules):
            if rules > ev.RULES:
                raise ev.UnreadableLog(
                    f"the log goes on under rules {rules}, and this release of dsec knows "
                    f"rules up to {ev.RULES}. Upgrade this process."
                )
            if rules <= state.rules:
                return SetAside.OLD_RULES
            state.rules, state.log = rules, state.log or event.log
        case ev.RoleClaimed(role=role):
            if event.replaces != state.epoch(role):
                return SetAside.OLD_EPOCH
            _hand_over(state, role, event)
        case ev.NodeJoined(node=name):
            _hand_over(state, node_role(name), event)
            node = state.nodes.setdefault(name, Node(event.capacity))
            node.capacity, node.lost, node.joined_at = event.capacity, False, event.at
        case ev.NodeLost(node=name):
            if name not in state.nodes or event.epoch != state.epoch(node_role(name)):
                return SetAside.OLD_EPOCH
            state.nodes[name].lost, state.nodes[name].lost_at = True, event.at
        case ev.Metered():
            metering.read(state, event)
        case ev.JobEvent():
            return pausing.lease(state, event)
        case ev.ProjectEvent():
            return govern(state, event)
        case ev.LayerStored() | ev.LayersDropped() | ev.ImageTagged() | ev.ImageUntagged():
            return _shelve(state, state.projects.setdefault(event.project, Project()), event)
    return None


def _shelve(state: State, project: Project, event: ev.Event) -> SetAside | None:
    match event:
        case ev.LayerStored():
            known = project.layers.get(event.layer)
            if not known and not state.has_room(event.project, event.size):
                return SetAside.OVER_QUOTA
            state.charge(event.project, event.size - (known.size if known else 0))
            used_at = known.used_at if known else None
            project.layers[event.layer] = Layer(event.size, event.at, used_at=used_at)
            if event.key is not None:
                project.keys[event.key] = event.layer
        case ev.LayersDropped():
            dropped = set(event.layers)
            if not dropped <= set(state.unneeded(event.project, event.used_before)):
                return SetAside.IN_USE
            state.charge(event.project, -sum(project.layers[each].size for each in dropped))
            project.layers = {k: v for k, v in project.layers.items() if k not in dropped}
            project.keys = {k: v for k, v in project.keys.items() if v not in dropped}
        case ev.ImageTagged():
            if not _claim_layers(state, event.project, event.image):
                return SetAside.NO_LAYER
            project.images[event.name] = Tag(event.image, event.at, event.leaks)
        case ev.ImageUntagged():
            if project.images.pop(event.name, None) is None:
                return SetAside.UNKNOWN
    return None


def _claim_layers(state: State, project: str, image: Image, used_at: float | None = None) -> bool:
    """Mark the image's layers as needed, if the project has them all."""
    layers = [layer for digest in image.layers if (layer := state.layer(project, digest))]
    if len(layers) < len(image.layers):
        return False
    for layer in layers:
        layer.claimed, layer.used_at = True, used_at or layer.used_at
    return True


def _hand_over(state: State, name: str, event: ev.Event) -> None:
    if old := state.roles.get(name):
        state.writers.pop(old.writer, None)
    role = Role(state.epoch(name) + 1, event.writer, event.n)
    state.roles[name] = state.writers[event.writer] = role


def _request(state: State, event: ev.Requested) -> Verdict:
    project = state.project(event.project)
    if project.removed:
        return Verdict(event, SetAside.UNKNOWN)
    ids = event.sandbox_ids()
    if any(id in project.requests or id in project.sandboxes for id in (event.id, *ids)):
        return Verdict(event, SetAside.ID_TAKEN)

    deadline = event.at + event.spec.start_timeout
    sandboxes = tuple(
        Sandbox(event.project, id, event.id, serial, deadline=deadline)
        for serial, id in enumerate(ids, start=state.serial + 1)
    )
    state.serial += len(sandboxes)
    spec = share(event.spec)
    request = Request(event.project, event.id, spec, event.count, event.at, sandboxes)
    state.insert(request)
    _forget_old(state, event.at)
    return Verdict(event, None, request, sandboxes)


def _forget_old(state: State, now: float) -> None:
    ended = state.ended
    while ended and (
        len(ended) > REMEMBER_REQUESTS or (ended[0].ended_at or 0) < now - REMEMBER_SECONDS
    ):
        state.forget(ended.popleft())


def _check_move(
    state: State, event: ev.Event, request: Request, sandboxes: tuple[Sandbox, ...]
) -> SetAside | None:
    if isinstance(event, ev.Delayed):
        # A group's members are placed one by one, so only some of them may be waiting.
        waits = any(ev.Delayed in TRANSITIONS[each.phase] for each in sandboxes)
        return None if waits else SetAside.WRONG_STATE
    if not sandboxes or any(type(event) not in TRANSITIONS[each.phase] for each in sandboxes):
        return SetAside.WRONG_STATE

    sandbox = sandboxes[0]
    match event:
        case ev.Report() if (event.node, event.attempt) != (sandbox.node, sandbox.attempt):
            return SetAside.OLD_ATTEMPT
        case ev.Placed() if event.attempt != sandbox.attempt + 1:
            return SetAside.OLD_ATTEMPT
        case ev.Placed() if event.node not in state.nodes or state.nodes[event.node].lost:
            return SetAside.NODE_LOST
        case ev.StopRequested() if event.deadline not in (None, sandbox.due_at):
            return SetAside.OLD_DEADLINE
        case ev.StopRequested(reason="idle_timeout") if sandbox.on_purpose:
            return SetAside.OLD_DEADLINE
        case ev.PauseRequested() | ev.ResumeRequested():
            return pausing.check_wish(state, event, request, sandbox)
        case ev.Resolved() if not _claim_layers(state, event.project, event.image, event.at):
            return SetAside.NO_LAYER
        case ev.Admitted():
            for name in state.line(request.project):
                project = state.projects[name]
                if project.held.exceeds(project.quota, request.spec, len(sandboxes)):
                    return SetAside.OVER_QUOTA
    return None


def _move(state: State, event: ev.Event, request: Request, sandbox: Sandbox) -> None:
    if isinstance(event, ev.Delayed):
        request.waiting = event.reason
        return
    state.count(request, sandbox, -1)
    sandbox.phase = TRANSITIONS[sandbox.phase][type(event)]
    if isinstance(event, ev.Resolved | ev.Admitted | ev.Placed):
        request.waiting = None
    match event:
        case ev.Resolved():
            request.image, request.resolved_at = share(event.image), event.at
        case ev.Admitted():
            request.admitted_at = event.at
        case ev.Placed():
            sandbox.node, sandbox.attempt, sandbox.generation = event.node, event.attempt, 1
            sandbox.placed_at = event.at
        case ev.Started():
            lifetime = request.spec.lifetime
            sandbox.started_at, sandbox.vmm = event.at, event.vmm
            sandbox.deadline = None if lifetime is None else event.at + lifetime
            request.started += 1
            sandbox.confirmed = sandbox.generation
            if sandbox.pause_reason is not None:
                pausing.order(request, sandbox, event.at)
        case ev.PauseRequested() | ev.ResumeRequested():
            pausing.wish(event, request, sandbox)
        case ev.Paused() | ev.Resumed():
            pausing.confirm(event, sandbox)
        case ev.Refused():
            sandbox.node = None
        case ev.Renewed():
            sandbox.deadline = event.at + event.lifetime
        case ev.StopRequested():
            sandbox.generation += 1
            _doom(request, sandbox, event.reason, event.problem)
        case ev.Rejected():
            _doom(request, sandbox, "rejected", event.problem)
        case ev.Failed():
            _doom(request, sandbox, "failed", event.problem)
        case ev.Lost():
            message = f"sandbox {sandbox.id} was lost: {event.reason}"
            _doom(request, sandbox, "lost", Problem(SandboxLost.code, message, event.reason))
    if isinstance(event, ev.Stopped | ev.Lost):
        metering.close(state, event, sandbox)
    state.count(request, sandbox, +1)

    if sandbox.phase is Phase.ENDED:
        sandbox.ended_at = event.at
        request.ended += 1
        if request.ended == len(request.sandboxes):
            request.ended_at = event.at
            state.ended.append(request)


def _doom(request: Request, sandbox: Sandbox, reason: str, problem: Problem | None) -> None:
    """Note why a sandbox ends. The first reason stands: one lost while it stops was stopped."""
    if sandbox.end_reason is not None:
        return
    sandbox.end_reason, sandbox.problem, sandbox.deadline = reason, problem, None
    sandbox.pause_reason = sandbox.retained_until = None
    if request.failure is None and not request.fulfilled:
        message = f"sandbox {sandbox.id} ended ({reason}) before its request was fulfilled"
        request.failure = problem or Problem(SandboxEnded.code, message, reason)
