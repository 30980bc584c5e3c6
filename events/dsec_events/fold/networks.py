"""The fold's rules for private networks: their declarations, and later changes of members."""

from dsec_events.fold.verdicts import SetAside
from dsec_events.model import events as ev
from dsec_events.model.private_networks import MAX_DECLARED, MAX_NETWORKS, DeclaredNetwork
from dsec_events.model.state import Request, Sandbox, State


def create(state: State, event: ev.NetworkCreated) -> SetAside | None:
    project = state.project(event.project)
    if project.removed:
        return SetAside.UNKNOWN
    if event.name in project.networks:
        return SetAside.ID_TAKEN
    if len(project.networks) >= MAX_DECLARED:
        return SetAside.OVER_QUOTA
    project.networks[event.name] = DeclaredNetwork(event.key, event.subnet, event.at, event.labels)
    state.projects[event.project] = project
    return None


def remove(state: State, event: ev.NetworkRemoved) -> SetAside | None:
    networks = state.project(event.project).networks
    if event.name not in networks or networks[event.name].key != event.key:
        return SetAside.UNKNOWN
    del networks[event.name]
    return None


def join(
    state: State, event: ev.NetworkJoined, request: Request, sandbox: Sandbox
) -> SetAside | None:
    current = sandbox.current_addresses
    if request.spec.member or event.network in current or len(current) >= MAX_NETWORKS:
        return SetAside.WRONG_STATE
    sandbox.later_addresses = current | {event.network: event.address}
    return None


def leave(
    state: State, event: ev.NetworkLeft, request: Request, sandbox: Sandbox
) -> SetAside | None:
    current = sandbox.current_addresses
    if request.spec.member:
        return SetAside.WRONG_STATE
    sandbox.later_addresses = {key: each for key, each in current.items() if key != event.network}
    return None
