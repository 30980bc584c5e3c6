"""The fold's rules for projects: their tree, their quotas and their credentials."""

from msgspec.structs import replace

from dsec_events.fold import bookkeeping, savepoints, volumes
from dsec_events.fold.verdicts import SetAside
from dsec_events.model import events as ev
from dsec_events.model.events import FIRST_CREDENTIAL
from dsec_events.model.limits import MAX_CREDENTIALS, MAX_DEPTH, MAX_DESCENDANTS, MAX_PROJECTS
from dsec_events.model.spec import Quota, excess
from dsec_events.model.state import Credential, Project, State


def apply_project_event(state: State, event: ev.ProjectEvent) -> SetAside | None:
    if isinstance(event, ev.ProjectCreated):
        return _create(state, event)
    project = state.project(event.project)
    if project.removed:
        return SetAside.UNKNOWN
    match event:
        case ev.QuotaSet():
            if project.above and excess(event.quota, state.limits(project.above[0])):
                return SetAside.OVER_QUOTA
            project.quota = event.quota
        case ev.ProjectRemoved():
            if not project.above:
                return SetAside.UNKNOWN
            _remove(state, event.project, event.at)
        case ev.CredentialIssued():
            if event.name in project.credentials:
                return SetAside.ID_TAKEN
            if len(project.credentials) >= MAX_CREDENTIALS:
                return SetAside.OVER_QUOTA
            project.credentials[event.name] = Credential(event.password_hash, event.at, event.job)
        case ev.CredentialRevoked():
            if project.credentials.pop(event.name, None) is None:
                return SetAside.UNKNOWN
    state.projects[event.project] = project
    state.auth_version += not isinstance(event, ev.QuotaSet)
    return None


def why_no_subproject(state: State, parent: str, quota: Quota) -> str | None:
    """Say why `parent` cannot have one more subproject with this quota, if it cannot."""
    lineage = state.self_and_ancestors(parent)
    if len(lineage) > MAX_DEPTH:
        return f"projects nest {MAX_DEPTH} deep at most"
    if len(state.descendants(lineage[-1])) >= MAX_PROJECTS:
        return f"a cluster has {MAX_PROJECTS:,} projects at most"
    if len(lineage) > 1 and len(state.descendants(lineage[-2])) >= MAX_DESCENDANTS:
        return f"a project has {MAX_DESCENDANTS} projects below it at most"
    return excess(quota, state.limits(parent))


def _create(state: State, event: ev.ProjectCreated) -> SetAside | None:
    parent = state.project(event.parent)
    if parent.removed:
        return SetAside.UNKNOWN
    if event.name in parent.children or event.project in (*state.projects, event.parent):
        return SetAside.ID_TAKEN
    if why_no_subproject(state, event.parent, event.quota):
        return SetAside.OVER_QUOTA
    state.projects.setdefault(event.parent, parent).children[event.name] = event.project
    state.projects[event.project] = Project(
        quota=event.quota,
        above=state.self_and_ancestors(event.parent),
        credentials={FIRST_CREDENTIAL: Credential(event.password_hash, event.at)},
    )
    state.auth_version += 1
    return None


def _remove(state: State, id: str, at: float) -> None:
    """Remove a subtree. Its parent inherits the layers, untagged, so that `gc` can delete them."""
    parent = state.projects[state.projects[id].above[0]]
    parent.children = {name: child for name, child in parent.children.items() if child != id}
    for project in [state.projects[each] for each in (id, *state.descendants(id))]:
        for digest, layer in project.layers.items():
            parent.layers.setdefault(digest, replace(layer, claimed=True, used_at=None))
        project.removed = True
        for table in project.children, project.credentials, project.images, project.networks:
            table.clear()
        project.layers, project.keys = {}, {}
        volumes.remove_all(state, project)
        for kept in project.savepoints.values():
            savepoints.expire(kept, at)
    bookkeeping.recompute_storage(state)
