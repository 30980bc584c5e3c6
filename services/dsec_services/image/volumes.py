"""The calls about volumes. They are the image service's, as volumes share the layers' quota."""

from collections import Counter
from collections.abc import Mapping

from dsec_events.api import subjects
from dsec_events.api.control_calls import Call
from dsec_events.api.volumes import (
    CreateVolume,
    RemoveVolume,
    VolumeInfo,
    VolumeList,
    VolumeRef,
    creation_events,
)
from dsec_events.fold.verdicts import SetAside, Verdict
from dsec_events.model.errors import Conflict, Error, InvalidRequest, NotFound, QuotaExceeded
from dsec_events.model.events import VolumeRemoved
from dsec_events.model.state import State
from dsec_events.model.volumes import MAX_VOLUMES, Directory, Volume
from dsec_services import volume_names
from dsec_services.image.catalog import LayerCatalog
from dsec_services.runtime.service import AppendThen, Handler, Incoming, Outputs

SWEEP_SECONDS = 60.0
"""How often to look for the volumes of compositions whose members never all reached the log."""


class VolumeApi:
    def __init__(self, state: State, catalog: LayerCatalog) -> None:
        self._state = state
        self._catalog = catalog
        self._swept_at = 0.0

    def routes(self) -> Mapping[str, Handler]:
        return {
            subjects.served(subjects.VOLUME_CREATE): self._create,
            subjects.served(subjects.VOLUME_GET): self._get,
            subjects.served(subjects.VOLUME_LIST): self._list,
            subjects.served(subjects.VOLUME_REMOVE): self._remove,
        }

    def tick(self, now: float) -> Outputs:
        if abs(now - self._swept_at) < SWEEP_SECONDS:
            return
        self._swept_at = now
        owners = {name: each for name, each in self._state.projects.items() if each.own_volumes}
        for id, project in owners.items():
            members = (r.spec.member for r in project.requests.values() if r.ended_at is None)
            live = {member.composition for member in members if member}
            for name, volume in project.all_volumes():
                is_old = now - volume.created_at > SWEEP_SECONDS
                if volume.composition and volume.composition not in live and is_old:
                    yield VolumeRemoved(id, name, volume.key, volume.composition)

    def _create(self, call: Incoming, now: float) -> Outputs:
        args, project = call.parse(CreateVolume), call.project
        if args.name in self._state.project(project).volumes:
            return [call.answer(self._created(project, args))]
        if args.name in volume_names.directories(self._state, project):
            raise Conflict(f"{args.name} is the name of a published directory. Choose another.")
        self._catalog.require(project, [args.layer] if args.layer else [])
        call.check_backpressure()

        def logged(verdict: Verdict) -> Outputs:
            if verdict.set_aside is SetAside.OVER_QUOTA:
                return [call.answer(self._over_quota(project, args))]
            return [call.answer(self._created(project, args))]

        (event,) = creation_events(project, {args.name: args})
        event.labels = args.labels
        return [*self._catalog.evict(project, args.size_mb << 20, now), AppendThen(event, logged)]

    def _created(self, project: str, args: CreateVolume) -> VolumeInfo | Error:
        if (volume := self._state.project(project).volumes.get(args.name)) is None:
            return NotFound(f"the project, or the layer of volume {args.name}, has been removed")
        if (volume.size_mb, volume.layer) != (args.size_mb, args.layer):
            return Conflict(
                f"volume {args.name} exists, with {volume.size_mb:,} MiB and "
                f"{volume.layer or 'no layer'}. Remove it first, or choose another name."
            )
        if volume.labels != args.labels:
            return Conflict(f"volume {args.name} exists, with other labels. Choose another name.")
        return _describe(args.name, volume, self._users(project))

    def _over_quota(self, project: str, args: CreateVolume) -> Error:
        if len(self._state.project(project).volumes) >= MAX_VOLUMES:
            return QuotaExceeded(f"a project has {MAX_VOLUMES:,} volumes at most. Remove some.")
        return QuotaExceeded(
            f"a volume of {args.size_mb:,} MiB is more than `stored_mb` lets the project still "
            "store. Give it a lower `size_mb`, remove volumes or images, or ask for a larger quota."
        )

    def _get(self, call: Incoming, now: float) -> Outputs:
        name = call.parse(VolumeRef).name
        yield call.answer(self._all(call.project).get(name) or volume_names.unknown(name))

    def _list(self, call: Incoming, now: float) -> Outputs:
        call.parse(Call)
        found = self._all(call.project)
        yield call.answer(VolumeList([found[name] for name in sorted(found)]))

    def _remove(self, call: Incoming, now: float) -> Outputs:
        args, project = call.parse(RemoveVolume), call.project
        volume = self._state.project(project).volumes.get(args.name)
        if args.id is not None and (volume is None or volume.key != args.id):
            return [call.answer({})]
        if volume is None:
            if args.name in volume_names.directories(self._state, project):
                raise InvalidRequest(f"{args.name} is published by the operator, in dsec.toml")
            raise NotFound(f"there is no volume {args.name}. `dsec volume ls` lists them.")

        def logged(verdict: Verdict) -> Outputs:
            if verdict.set_aside is not SetAside.IN_USE:
                return [call.answer({})]
            first, *others = self._state.volume_users(project, args.name, volume)
            users = f"{first.id} and {len(others):,} more" if others else first.id
            return [call.answer(Conflict(f"volume {args.name} is in use. First stop {users}."))]

        return [AppendThen(VolumeRemoved(project, args.name, volume.key), logged)]

    def _all(self, project: str) -> dict[str, VolumeInfo]:
        users, published = self._users(project), volume_names.directories(self._state, project)
        found = {name: _published(name, nodes, users) for name, nodes in published.items()}
        managed = self._state.project(project).volumes.items()
        return found | {name: _describe(name, volume, users) for name, volume in managed}

    def _users(self, project: str) -> Counter[str]:
        """By name, how many sandboxes mount each of the project's volumes and directories."""
        users: Counter[str] = Counter()
        for request in self._state.project(project).requests.values():
            if request.ended_at is None and request.spec.volumes:
                managed = self._state.volumes_of(project, request.spec)
                for name in {each.name for each in request.spec.volume_mounts()}:
                    if name not in managed or managed[name].composition is None:
                        users[name] += len(request.sandboxes) - request.ended
        return users


def _describe(name: str, volume: Volume, users: Counter[str]) -> VolumeInfo:
    return VolumeInfo(
        name=name,
        kind="managed",
        id=volume.key,
        size_mb=volume.size_mb,
        layer=volume.layer,
        created_at=volume.created_at,
        nodes=() if volume.node is None else (volume.node,),
        sandboxes=users[name],
        labels=volume.labels,
    )


def _published(name: str, nodes: dict[str, Directory], users: Counter[str]) -> VolumeInfo:
    return VolumeInfo(
        name=name,
        kind="published",
        writable=any(each.writable for each in nodes.values()),
        nodes=tuple(sorted(nodes)),
        sandboxes=users[name],
    )
