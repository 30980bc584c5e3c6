"""The fold's rules for the events that move sandboxes through the lifecycle table.

Every reader runs these for nearly every event, so a dictionary finds each kind's handler, which is
several times faster than a `match`. A handler sees the sandbox before its phase changes. It either
returns why the event is set aside, or copies the event's data into the state.
"""

import sys
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from dsec_events.fold import bookkeeping, networks, pauses, recovery, usage, volumes
from dsec_events.fold.verdicts import SetAside
from dsec_events.model import events as ev
from dsec_events.model.errors import Problem, SandboxEnded, SandboxLost
from dsec_events.model.interning import intern
from dsec_events.model.lifecycle import TRANSITIONS, Phase
from dsec_events.model.main_process import NOT_STARTED, command_of, end_reason_of
from dsec_events.model.state import Request, Sandbox, State

_ENDED = Phase.ENDED  # a member is slow to look up in its enum
_FROM_NODES = frozenset(ev.NodeStatusEvent.__subclasses__())


def move_request(
    state: State, event: ev.RequestEvent, request: Request, sandboxes: tuple[Sandbox, ...]
) -> SetAside | None:
    """Move all of a request's `sandboxes` that have not ended, or none of them."""
    kind = type(event)
    movable = 0
    for sandbox in sandboxes:
        movable += kind in TRANSITIONS[sandbox.phase]
    if type(event) is ev.Delayed and movable:
        # A group's members are placed one by one, so only some of them may be waiting.
        request.waiting = event.reason
        return None
    if not 0 < movable == len(sandboxes):
        return SetAside.WRONG_STATE

    if type(event) is ev.Resolved:
        if not bookkeeping.claim_layers(state, event.project, event.image, event.at):
            return SetAside.NO_LAYER
        request.image, request.resolved_at, request.waiting = intern(event.image), event.at, None
        if command_of(request.spec, event.image):
            request.unready = len(request.sandboxes)
            for sandbox in sandboxes:
                sandbox.main = NOT_STARTED
    elif type(event) is ev.Admitted:
        times = state.allowance(request.spec)
        for name in state.self_and_ancestors(request.project):
            project = state.projects[name]
            if project.held.exceeds(project.quota, request.spec, len(sandboxes), times):
                return SetAside.OVER_QUOTA
        request.admitted_at, request.waiting = event.at, None
    elif isinstance(event, ev.Rejected):
        for sandbox in sandboxes:
            _set_end_reason(request, sandbox, "rejected", event.problem)
    for sandbox in sandboxes:
        _set_phase(state, request, sandbox, TRANSITIONS[sandbox.phase][kind], event.at)
    return None


def move_sandbox(state: State, event: Any, request: Request, sandbox: Sandbox) -> SetAside | None:
    """Apply a `SandboxEvent` that is in the lifecycle table."""
    kind = type(event)
    phase = TRANSITIONS[sandbox.phase].get(kind)
    if phase is None:
        return SetAside.WRONG_STATE
    if kind in _FROM_NODES and (event.node != sandbox.node or event.attempt != sandbox.attempt):
        return SetAside.OLD_ATTEMPT
    if set_aside := _HANDLERS[kind](state, event, request, sandbox):
        return set_aside
    _set_phase(state, request, sandbox, phase, event.at)
    if request.spec.volumes and kind in (ev.Refused, ev.Failed):
        volumes.unpin_unused(state, request, sandbox)
    if kind is ev.Refused or kind is ev.Recovering:
        sandbox.node = None  # only now, when it has left that node's totals
    return None


def _set_phase(state: State, request: Request, sandbox: Sandbox, phase: Phase, at: float) -> None:
    before, sandbox.phase = sandbox.phase, phase
    bookkeeping.recount(state, request, sandbox, before)
    if phase is _ENDED:
        sandbox.ended_at = at
        if kept := state.projects[sandbox.project].savepoints.get(sandbox.serial):
            kept.ended_at = at
        request.ended += 1
        if request.ended == len(request.sandboxes):
            request.ended_at = at
            bookkeeping.retire(state, request)
            if request.spec.member:
                volumes.end_member(state, request)


def _placed(state: State, event: ev.Placed, request: Request, sandbox: Sandbox) -> SetAside | None:
    if event.attempt != sandbox.attempt + 1:
        return SetAside.OLD_ATTEMPT
    if (node := state.nodes.get(event.node)) is None or node.lost:
        return SetAside.NODE_LOST
    if node.draining or node.left:
        return SetAside.NODE_CLOSED
    if request.spec.volumes and (set_aside := volumes.pin(state, request, event.node)):
        return set_aside
    sandbox.node, sandbox.attempt, sandbox.generation = sys.intern(event.node), event.attempt, 1
    request.waiting = None
    if sandbox.recovery:
        sandbox.recovery.nodes += (sandbox.node,)
    else:
        sandbox.placed_at = event.at
    return None


def _started(state: State, event: ev.Started, request: Request, sandbox: Sandbox) -> None:
    sandbox.disk_limit_mb, sandbox.addresses = event.disk_limit_mb, event.addresses or None
    sandbox.other_secrets |= event.other_secrets is True
    if sandbox.recovery:
        sandbox.recovery.deadline = None
    else:
        lifetime = request.spec.lifetime
        sandbox.started_at, sandbox.vmm = event.at, event.vmm
        sandbox.deadline = None if lifetime is None else event.at + lifetime
        request.started += 1
    if request.spec.volumes:
        volumes.mark_used(state, request)
    sandbox.confirmed = sandbox.generation
    if sandbox.pause_reason is not None:
        pauses.next_generation(request, sandbox, event.at)


def _stopped(state: State, event: ev.Stopped, request: Request, sandbox: Sandbox) -> None:
    sandbox.other_secrets |= event.other_secrets is True
    usage.apply_final(state, event, sandbox)


def _main_changed(state: State, event: ev.MainChanged, request: Request, sandbox: Sandbox) -> None:
    if sandbox.main is None:  # it has none, whatever its node says
        return
    if event.status.ready and sandbox.ready_at is None:
        sandbox.ready_at = event.at
        request.unready -= 1
    # A restarted agent may repeat its earlier reports.
    sandbox.main = replace(event.status, ready=sandbox.ready_at is not None)


def _main_failed(state: State, event: ev.MainFailed, request: Request, sandbox: Sandbox) -> None:
    _set_end_reason(request, sandbox, end_reason_of(event.problem.reason), event.problem)
    usage.apply_final(state, event, sandbox)


def _renewed(
    state: State, event: ev.Renewed, request: Request, sandbox: Sandbox
) -> SetAside | None:
    if sandbox.started_at is None:  # only one that is being recovered waits and has a lifetime
        return SetAside.WRONG_STATE
    sandbox.deadline = event.at + event.lifetime
    return None


def _stop_requested(
    state: State, event: ev.StopRequested, request: Request, sandbox: Sandbox
) -> SetAside | None:
    if event.deadline is not None and event.deadline != sandbox.due_at:
        return SetAside.OLD_DEADLINE
    if event.reason == "idle_timeout" and sandbox.on_purpose:
        return SetAside.OLD_DEADLINE
    sandbox.generation += 1
    _set_end_reason(request, sandbox, event.reason, event.problem)
    return None


def _lost(state: State, event: ev.Lost, request: Request, sandbox: Sandbox) -> None:
    _set_end_reason(request, sandbox, "lost", _loss(sandbox, event.reason))
    usage.apply_final(state, event, sandbox)


def _loss(sandbox: Sandbox, reason: str) -> Problem:
    return Problem(SandboxLost.code, f"sandbox {sandbox.id} was lost: {reason}", reason)


def _set_end_reason(
    request: Request, sandbox: Sandbox, reason: str, problem: Problem | None
) -> None:
    """Record why a sandbox ends. The first reason wins: one lost while stopping was stopped."""
    if sandbox.end_reason is not None:
        return
    if sandbox.recovery:
        sandbox.recovery.deadline = None
        if problem and reason in ("failed", "start_timeout"):  # its rollout must not be scored
            why = f"it could not be recovered: {problem.message}"
            reason, problem = "lost", _loss(sandbox, why)
    sandbox.end_reason, sandbox.problem, sandbox.deadline = reason, problem, None
    sandbox.pause_reason = sandbox.retained_until = None
    if request.failure is None and not request.ready:
        message = f"sandbox {sandbox.id} ended ({reason}) before its request was fulfilled"
        request.failure = problem or Problem(SandboxEnded.code, message, reason)


_HANDLERS: dict[type[ev.Event], Callable[[State, Any, Request, Sandbox], SetAside | None]] = {
    ev.Placed: _placed,
    ev.Started: _started,
    ev.PauseRequested: pauses.apply_intent,
    ev.ResumeRequested: pauses.apply_intent,
    ev.Paused: lambda _, event, request, sandbox: pauses.confirm(event, sandbox),
    ev.Resumed: lambda _, event, request, sandbox: pauses.confirm(event, sandbox),
    ev.Renewed: _renewed,
    ev.StopRequested: _stop_requested,
    ev.Refused: lambda _, event, request, sandbox: None,
    ev.Failed: lambda _, event, request, sandbox: _set_end_reason(
        request, sandbox, "failed", event.problem
    ),
    ev.Stopped: _stopped,
    ev.Lost: _lost,
    ev.Recovering: recovery.begin,
    ev.MainChanged: _main_changed,
    ev.MainFailed: _main_failed,
    ev.NetworkJoined: networks.join,
    ev.NetworkLeft: networks.leave,
}
