"""Apply one event to the cluster's state, or set it aside. Every reader reaches the same verdict.

So appends never conflict: the fold decides which events count. It reads no clock and makes no id,
and a verdict never changes, because a stored log must fold the same way in every later release.
New behaviour goes behind `state.rules`.
"""

import sys
from collections.abc import Callable
from typing import Any, get_args

from dsec_events.fold import (
    bookkeeping,
    expiry,
    networks,
    nodes,
    notes,
    pauses,
    rewards,
    usage,
    volumes,
)
from dsec_events.fold.images import apply_image_event
from dsec_events.fold.projects import apply_project_event
from dsec_events.fold.sandboxes import move_request, move_sandbox
from dsec_events.fold.savepoints import apply_savepoints_event
from dsec_events.fold.verdicts import SetAside, Verdict
from dsec_events.model import events as ev
from dsec_events.model.decoding import UnreadableLog
from dsec_events.model.interning import intern
from dsec_events.model.lifecycle import Phase
from dsec_events.model.state import Project, Request, Role, Sandbox, State, node_role


def fold(state: State, event: ev.Event) -> Verdict:
    """Accept the next event of the log into `state`, or set it aside."""
    role = state.writers.get(event.writer)
    if role is None:
        set_aside = _check_without_role(event)
    elif event.n <= role.counter:
        set_aside = SetAside.REPEAT
    else:
        set_aside, role.counter = None, event.n
    return _RULES[type(event)](state, event, set_aside)


def _apply_transition(state: State, event: ev.SandboxEvent, set_aside: SetAside | None) -> Verdict:
    project = state.projects.get(event.project)
    if project is None or (sandbox := project.sandboxes.get(event.id)) is None:
        return Verdict(event, set_aside or SetAside.UNKNOWN)
    request = project.requests[sandbox.request]
    set_aside = set_aside or move_sandbox(state, event, request, sandbox)
    return Verdict(event, set_aside, request, (sandbox,))


def _apply_annotation(
    state: State, event: ev.AnnotationEvent, set_aside: SetAside | None
) -> Verdict:
    project = state.project(event.project)
    sandbox, counts = project.sandboxes.get(event.id), False
    if isinstance(event, ev.Graded) and state.rules >= 2:
        sandbox, counts = rewards.graded_sandbox(project, event.id, event.serial), True
        set_aside = set_aside or rewards.apply_reward(state, event, sandbox)
    if sandbox is None:
        counts = counts or isinstance(event, ev.Acknowledged)
        return Verdict(event, set_aside or (None if counts else SetAside.UNKNOWN))
    if set_aside is None and isinstance(event, ev.Noted):
        set_aside = notes.apply_note(sandbox, event)
    if set_aside is None and isinstance(event, ev.Blocked):
        is_other_node = event.node != sandbox.node and event.writer.startswith(node_role(""))
        set_aside = SetAside.NOT_ITS_OWN if is_other_node else None
    return Verdict(event, set_aside, project.requests[sandbox.request], (sandbox,))


def _apply_measurement(
    state: State, event: ev.Metered | ev.LayerLoaded | ev.NodeMetered, set_aside: SetAside | None
) -> Verdict:
    if set_aside or isinstance(event, ev.NodeMetered):
        return Verdict(event, set_aside)
    if event.project and event.project not in state.projects:
        return Verdict(event, SetAside.UNKNOWN)  # a node must not be able to invent a project
    if type(event) is ev.Metered:
        usage.apply_readings(state, event)
    return Verdict(event)


def _apply_other(state: State, event: ev.Event, set_aside: SetAside | None) -> Verdict:
    return Verdict(event, set_aside or _apply_cluster_event(state, event))


def _apply_request_event(
    state: State, event: ev.RequestEvent, set_aside: SetAside | None
) -> Verdict:
    if set_aside is None and type(event) is ev.Requested:
        return _add_request(state, event)
    request = state.project(event.project).requests.get(event.id)
    if request is None:
        return Verdict(event, set_aside or SetAside.UNKNOWN)
    sandboxes = request.sandboxes
    if request.ended:
        sandboxes = tuple(each for each in sandboxes if each.phase is not Phase.ENDED)
    set_aside = set_aside or move_request(state, event, request, sandboxes)
    return Verdict(event, set_aside, request, sandboxes)


def _check_without_role(event: ev.Event) -> SetAside | None:
    """A writer that holds no role may only begin the log, or take a role."""
    if isinstance(event, ev.Disregarded):
        return SetAside.NOT_ITS_OWN
    needs_no_role = ev.RulesAnnounced | ev.TailLost | ev.RoleClaimed | ev.NodeJoined
    return None if isinstance(event, needs_no_role) else SetAside.NO_ROLE


def _apply_cluster_event(state: State, event: ev.Event) -> SetAside | None:
    match event:
        case ev.RulesAnnounced(rules=rules):
            if rules > ev.RULES:
                raise UnreadableLog(
                    f"the log goes on under rules {rules}, and this release of dsec knows "
                    f"rules up to {ev.RULES}. Upgrade this process."
                )
            if rules <= state.rules:
                return SetAside.OLD_RULES
            state.rules, state.log = rules, state.log or event.log
            if rules >= 2:
                expiry.split_by_project(state)
        case ev.TailLost():
            if event.serial <= state.serial:
                return SetAside.OLD_EPOCH
            state.serial_at_loss, state.serial = state.serial, event.serial
        case ev.RoleClaimed(role=role):
            if event.replaces != state.epoch(role):
                return SetAside.OLD_EPOCH
            _transfer_role(state, role, event)
        case ev.NodeJoined(node=name):
            if set_aside := nodes.join(state, event):
                return set_aside
            _transfer_role(state, node_role(name), event)
        case ev.NodeEvent():
            return nodes.apply_node_event(state, event)
        case ev.NodeLost(node=name):
            if name not in state.nodes or event.epoch != state.epoch(node_role(name)):
                return SetAside.OLD_EPOCH
            state.nodes[name].lost, state.nodes[name].lost_at = True, event.at
        case ev.VolumeCreated():
            return volumes.create(state, event)
        case ev.VolumeRemoved():
            return volumes.remove(state, event)
        case ev.VolumesDeleted():
            volumes.confirm_deletion(state, event)
        case ev.NetworkCreated():
            return networks.create(state, event)
        case ev.NetworkRemoved():
            return networks.remove(state, event)
        case ev.SavepointsEvent():
            return apply_savepoints_event(state, event)
        case ev.JobEvent():
            return pauses.apply_lease_event(state, event)
        case ev.ProjectEvent():
            return apply_project_event(state, event)
        case ev.LayerStored() | ev.LayersDropped() | ev.ImageTagged() | ev.ImageUntagged():
            project = state.projects.setdefault(event.project, Project())
            return apply_image_event(state, project, event)
    return None


def _transfer_role(state: State, name: str, event: ev.Event) -> None:
    if old := state.roles.get(name):
        state.writers.pop(old.writer, None)
    role = Role(state.epoch(name) + 1, event.writer, event.n)
    state.roles[name] = state.writers[event.writer] = role


def _add_request(state: State, event: ev.Requested) -> Verdict:
    project = state.project(event.project)
    if project.removed:
        return Verdict(event, SetAside.UNKNOWN)
    if expiry.was_evicted(project, event.id):
        return Verdict(event, SetAside.ID_TAKEN)
    ids = event.sandbox_ids()
    for id in (event.id, *ids):
        if id in project.requests or id in project.sandboxes:
            return Verdict(event, SetAside.ID_TAKEN)
    member = event.spec.member
    if member and member.service in project.compositions.get(member.composition, ()):
        return Verdict(event, SetAside.ID_TAKEN)

    owner, deadline = sys.intern(event.project), event.at + event.spec.start_timeout
    rewards = () if state.rules >= 2 else None
    members = []
    for id in ids:
        state.serial += 1
        members.append(
            Sandbox(owner, id, event.id, state.serial, deadline=deadline, rewards=rewards)
        )
    sandboxes = tuple(members)
    request = Request(owner, event.id, intern(event.spec), event.count, event.at, sandboxes)
    bookkeeping.insert(state, request)
    expiry.forget_old(state, state.projects[owner], len(sandboxes), event.at)
    return Verdict(event, None, request, sandboxes)


_FAMILIES: dict[Any, Callable[[State, Any, SetAside | None], Verdict]] = {
    ev.AnnotationEvent: _apply_annotation,
    ev.SandboxEvent: _apply_transition,
    ev.RequestEvent: _apply_request_event,
    ev.Metered | ev.LayerLoaded | ev.NodeMetered: _apply_measurement,
    ev.Event: _apply_other,
}
_RULES = {
    kind: next(rule for family, rule in _FAMILIES.items() if issubclass(kind, family))
    for kind in get_args(ev.AnyEvent)
}
"""Each kind has its first family's. This is much quicker than `isinstance`, for a struct."""
