"""The fold's rules for savepoints: the quota that each sandbox's hold, and their end.

The fold knows no single savepoint. Its node reserves space for them ahead, a little at a time.
"""

from dsec_events.fold.bookkeeping import charge
from dsec_events.fold.verdicts import SetAside
from dsec_events.model import events as ev
from dsec_events.model.savepoints import KeptSavepoints
from dsec_events.model.state import Project, State


def apply_savepoints_event(state: State, event: ev.SavepointsEvent) -> SetAside | None:
    project = state.project(event.project)
    match event:
        case ev.SavepointsReserved():
            return _reserve(state, project, event)
        case ev.SavepointsExpired():
            for kept in filter(None, map(project.savepoints.get, event.serials)):
                charge(state, event.project, -kept.size)
                expire(kept, event.at)
        case ev.SavepointsDeleted():
            for serial in event.serials:
                project.savepoints.pop(serial, None)
    return None


def expire(kept: KeptSavepoints, at: float) -> None:
    kept.size, kept.layers, kept.expired_at = 0, (), kept.expired_at or at


def _reserve(state: State, project: Project, event: ev.SavepointsReserved) -> SetAside | None:
    sandbox = project.sandboxes.get(event.id)
    if sandbox is None or sandbox.serial != event.serial:
        return SetAside.UNKNOWN
    request = state.request_of(sandbox)
    if sandbox.ended_at is not None or request.image is None:
        return SetAside.WRONG_STATE
    fresh = KeptSavepoints(sandbox.id, request.image.layers, request.spec.retention)
    kept = project.savepoints.get(event.serial, fresh)
    more = max(event.size - kept.size, 0)
    if not state.can_store(event.project, more):
        return SetAside.OVER_QUOTA
    charge(state, event.project, more)
    kept.size += more
    project.savepoints[event.serial] = kept
    return None
