"""The fold's rules for volumes: their names, their quota, and the node that each lives on."""

from dsec_events.fold import bookkeeping
from dsec_events.fold.verdicts import SetAside
from dsec_events.model import events as ev
from dsec_events.model.spec import Image
from dsec_events.model.state import Project, Request, Sandbox, State
from dsec_events.model.volumes import MAX_VOLUMES, OwnVolumes, Volume


def create(state: State, event: ev.VolumeCreated) -> SetAside | None:
    project, composition = state.project(event.project), event.composition
    if project.removed:
        return SetAside.UNKNOWN
    own = project.own_volumes.get(composition or "") or OwnVolumes()
    volumes = own.volumes if composition else project.volumes
    if event.name in volumes:
        return SetAside.ID_TAKEN
    size = event.size_mb << 20
    if not composition and not (
        len(volumes) < MAX_VOLUMES and state.can_store(event.project, size)
    ):
        return SetAside.OVER_QUOTA
    layers = Image(layers=(event.layer,) if event.layer else ())
    # A composition's volume exists even so, or its name would come to mean the project's volume.
    if not bookkeeping.claim_layers(state, event.project, layers, event.at) and not composition:
        return SetAside.NO_LAYER
    volumes[event.name] = Volume(
        key=event.key,
        size_mb=event.size_mb,
        created_at=event.at,
        layer=event.layer,
        composition=composition,
        labels=event.labels,
    )
    state.projects[event.project] = project
    if composition:
        project.own_volumes[composition] = own
    else:
        bookkeeping.charge(state, event.project, size)
    return None


def remove(state: State, event: ev.VolumeRemoved) -> SetAside | None:
    project = state.project(event.project)
    own = project.own_volumes.get(event.composition or "") or OwnVolumes()
    volumes = own.volumes if event.composition else project.volumes
    if (volume := volumes.get(event.name)) is None or volume.key != event.key:
        return SetAside.UNKNOWN
    if state.volume_users(event.project, event.name, volume):
        return SetAside.IN_USE
    _discard(state, volumes.pop(event.name))
    if not event.composition:
        bookkeeping.charge(state, event.project, -(volume.size_mb << 20))
    elif not volumes:
        del project.own_volumes[event.composition]
    return None


def remove_all(state: State, project: Project) -> None:
    """Remove a removed project's volumes. The caller recomputes the storage."""
    for _, volume in project.all_volumes():
        _discard(state, volume)
    project.volumes, project.own_volumes = {}, {}


def confirm_deletion(state: State, event: ev.VolumesDeleted) -> None:
    if left := state.volumes_to_delete.pop(event.node, set()).difference(event.volumes):
        state.volumes_to_delete[event.node] = left


def pin(state: State, request: Request, node: str) -> SetAside | None:
    """Give a request's volumes to the node of a placement, unless another node has one."""
    volumes = state.volumes_of(request.project, request.spec).values()
    if any(volume.node not in (None, node) for volume in volumes):
        return SetAside.NODE_CLOSED
    for volume in volumes:
        if volume.node is None:
            volume.node, volume.attempt = node, volume.attempt + 1
    return None


def mark_used(state: State, request: Request) -> None:
    for volume in state.volumes_of(request.project, request.spec).values():
        volume.used = True


def unpin_unused(state: State, request: Request, sandbox: Sandbox) -> None:
    """Let other nodes have the unused volumes of a sandbox that its node did not start."""
    for name, volume in state.volumes_of(request.project, request.spec).items():
        if not volume.used and not any(
            each is not sandbox and each.node is not None
            for each in state.volume_users(request.project, name, volume)
        ):
            _discard(state, volume)


def end_member(state: State, request: Request) -> None:
    """Count a member's end. A composition's own volumes go with its last member."""
    project, member = state.projects[request.project], request.spec.member
    if member and (own := project.own_volumes.get(member.composition)):
        own.members_ended += 1
        if own.members_ended >= member.size:
            for volume in project.own_volumes.pop(member.composition).volumes.values():
                _discard(state, volume)


def _discard(state: State, volume: Volume) -> None:
    """Take a volume from its node, which is to delete it."""
    if volume.node is not None:
        state.volumes_to_delete.setdefault(volume.node, set()).add(volume.id)
        volume.node = None
