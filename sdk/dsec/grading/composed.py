"""Grades a member of a composition, beside its other services or copies of them.

Every member's changes are reviewed, and no process is copied. A shared volume is reviewed as
another service's files are, against the task's first start. But another service could change it
later. So where a volume overlaps what the tests load, or no other service has it, the grader does
not mount it: it gets the changes there that may arrive.
"""

import dataclasses
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from msgspec.structs import replace

from dsec import creation, volumes
from dsec._transport.connection import Connection
from dsec.concurrency import gather
from dsec.files import remote
from dsec.grading.commands import GraderCommand, program_folders
from dsec.grading.rewrites import Change, changes_in
from dsec.listening import count_ports
from dsec.members import Member, Members, Saved, digest_of, size_of
from dsec.snapshots import stacked
from dsec_events.api import grading_calls, node_calls
from dsec_events.api.control_calls import Create
from dsec_events.api.grades import GradeRequest
from dsec_events.api.node_calls import escape, unescape
from dsec_events.masking.shared import given_to
from dsec_events.model.errors import InvalidRequest, NotFound
from dsec_events.model.spec import OwnVolume
from dsec_events.model.steps import (
    Dropped,
    Ending,
    Submission,
    Submitted,
    VolumeSubmission,
    VolumeUse,
)
from dsec_events.model.volumes import Mount, path_parts

_SEARCH_PATHS = """
    PYTHONPATH PYTHONHOME PYTHONUSERBASE VIRTUAL_ENV NODE_PATH LD_LIBRARY_PATH LD_PRELOAD CLASSPATH
    GOPATH GOROOT CARGO_HOME RUSTUP_HOME PERL5LIB RUBYLIB GEM_HOME BASH_ENV ENV
""".split()  # noqa: SIM905
"""The variables that say where programs load code from, besides `PATH`."""
_NOT_IN_A_GRADER = ("network", "protect", "read_only", "qos")
_NOT_IN_A_COPY = ("stop_signal", "stop_timeout", "savepoints")
"""Nothing in a grader's composition is kept, so nothing has to be saved or stopped gently."""
_ELSEWHERE = re.compile(r"([^/:]+):(/.*)", re.DOTALL)
_MAX_LISTED = 100
"""A review lists no more dropped paths, so this many may hide another."""
_SHM = ("dev", "shm")
_COMPOSE_SECRET = "DSEC_SECRET_1"
"""A service that has it has an entrypoint that only writes the secrets' files."""
_ONLY_THE_ENTRYPOINT = {
    "completed": False,
    "command": ["true"],
    "restart": "no",
    "healthcheck": {"test": ["NONE"]},
}


@dataclass(frozen=True, slots=True)
class Around:
    """The composition that a grader is to be a member of."""

    service: str
    services: dict[str, dict[str, Any]]
    """The arguments of all services. The grader's own go on top of those of `service`."""
    volumes: dict[str, dict[str, Any]]
    ports: dict[str, int]
    """How many ports to wait for, in the services that are ready without a health check."""
    guest_of: str | None = None
    """The composition whose other services stay live beside these."""

    def watching(self, paths: Mapping[str, tuple[str, ...]]) -> "Around":
        """Have the node see which of these files each service reads."""
        watchers = {name: self.services[name] | {"watched": each} for name, each in paths.items()}
        return dataclasses.replace(self, services=self.services | watchers)

    def with_grader(self, grader: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """Return the services. They all get the grader's job, labels and idle timeout."""
        common = {name: grader[name] for name in ("job", "labels", "idle_timeout")}
        services = {name: arguments | common for name, arguments in self.services.items()}
        own = services[self.service] = services[self.service] | dict(grader)
        for each in services.values():  # a network namespace has one policy
            if "network_of" in own and each.get("network_of") == own["network_of"]:
                each["network"] = own.get("network", "none")
        return services


@dataclass(frozen=True, slots=True)
class Layout:
    """What a grader's composition gets of the graded one, and which volumes the grader mounts."""

    members: Members
    service: str
    reviewed: list[Mount]
    """The graded service's mounts whose files are reviewed, outer ones first."""
    unmounted: frozenset[str]
    """Their mount points, and the others that the grader goes without."""
    ports: dict[str, int]

    @classmethod
    async def find(
        cls, members: Members, service: str, asked: Submission, loaded: list[str]
    ) -> Self:
        """`loaded` are the paths that the tests depend on, besides those in `asked`."""
        written = members.written()
        graded = members[service]
        mounts = sorted(graded.spec.volume_mounts(), key=lambda each: len(path_parts(each.target)))
        paths = {*(asked.paths or ("/",)), *asked.sealed, *asked.scripts, *asked.programs, *loaded}
        call = grading_calls.CheckMounts(
            sandbox=graded.node.sandbox,
            points=(*(each.target for each in mounts), *(graded.spec.tmpfs or ())),
            tests=asked.tests,
            paths=tuple(sorted(paths)),
        )
        found, _ = await graded.node.call(call, grading_calls.CheckedMounts)
        reviewed, unmounted, theirs = [], set(found.covering), _mounted_beside(members, service)
        for mount in mounts:
            is_own = mount.name not in theirs
            is_unsafe = mount.name in written and (is_own or mount.target in found.overlapping)
            is_published = mount.name not in members.volumes
            if path_parts(mount.target) == _SHM or (is_published and mount.name in written):
                unmounted.add(mount.target)  # pytest's report passes through the first
            elif not is_published and (is_unsafe or mount.target in found.covering):
                reviewed.append(mount)
                unmounted.add(mount.target)
        return cls(members, service, reviewed, frozenset(unmounted), await count_ports(members))

    def shared(self) -> tuple[str, ...]:
        """The mount points at which the grader sees files that had no review."""
        written = self.members.written()
        return tuple(
            escape(each.target)
            for each in self.members[self.service].spec.volume_mounts()
            if each.name in written and each.target not in self.unmounted
        )

    def notes(self) -> tuple[str, ...]:
        """Say which volumes the grader did not share with the other services."""
        theirs = _mounted_beside(self.members, self.service)
        points = [repr(each.target) for each in self.reviewed if each.name in theirs]
        note = f"The grader had a copy of {', '.join(points)} that the other services did not see."
        return (note,) if points else ()

    def reviews(self, asked: Submission, paths: Mapping[str, list[str]]) -> dict[str, Submission]:
        """What may arrive of each service's files. `paths` are let in from the other services."""
        if unknown := paths.keys() - (self.members.keys() - {self.service}):
            raise InvalidRequest(f"`paths` names {min(unknown)}, which is not another service")
        others = {
            name: _review_of(each, paths.get(name, [])) for name, each in self.members.items()
        }
        return others | {self.service: asked}

    async def peek(self, id: str) -> dict[str, Ending]:
        """Learn each service's trusted layers and whether it has exited, and store no files."""
        call = node_calls.Snapshot(sandbox="each", include=(), inherited=True, evictable=True)
        return (await self.members.save(id, call, volumes={})).endings

    def first_start(self, peeked: Mapping[str, Ending], secrets: Mapping[str, str]) -> Around:
        """The composition as it was created."""
        services, seeds = self._as_created(peeked, secrets)
        return Around(self.service, services, volumes.as_arguments(seeds), self.ports)

    def awaited(self, peeked: Mapping[str, Ending]) -> list[str]:
        """The services whose work is not done when a first start is ready, but will be."""
        return [
            name
            for name, ending in peeked.items()
            if self.members.has_completed(name, ending)
            and not self.members.baseline(name).completed
        ]

    def mounted(self) -> dict[str, list[tuple[str, Mount]]]:
        """The volumes that an agent may have changed, each with its mounts in a grader's copy."""
        written = set(self.members.written()) & self.members.volumes.keys()
        found: dict[str, list[tuple[str, Mount]]] = {}
        for service, mount in self.members.mounts():
            is_left_out = service == self.service and mount.target in self.unmounted
            if mount.name in written and not is_left_out:
                found.setdefault(mount.name, []).append((service, mount))
        return found

    async def save_first(self, copy: Members, id: str, reviews: Mapping[str, Submission]) -> Saved:
        """Save a `first_start`. The result's `extra` has the reviewed mounts."""
        call = node_calls.Snapshot(sandbox="each", trusted=True, evictable=True)
        return await copy.save(
            id,
            call,
            instead={name: replace(call, submission=each) for name, each in reviews.items()},
            volumes=dict.fromkeys(self.mounted(), call),
            extra=[(copy[self.service].node, each) for each in self._in_place(call)],
        )

    async def save(
        self,
        reviews: Mapping[str, Submission],
        first: Saved,
        max_bytes: int,
        id: str,
        guest: str | None,
    ) -> Saved:
        """Save the rollout, as `save_first` did its `first` start. What that wrote is free."""
        call = node_calls.Snapshot(sandbox="each", evictable=True, max_bytes=max_bytes, guest=guest)
        files = {
            name: replace(call, submission=each, free_bytes=size_of(first.endings[name]))
            for name, each in reviews.items()
        }
        shared = {}
        for name, mounts in self.mounted().items():
            uses = tuple(self._use(service, each, reviews[service]) for service, each in mounts)
            before = first.volume_endings[name]
            asked = VolumeSubmission(digest_of(before), uses)
            shared[name] = replace(call, volume_submission=asked, free_bytes=size_of(before))
        extra = [
            (self.members[self.service].node, replace(each, free_bytes=size_of(before)))
            for each, before in zip(self._in_place(call), first.extra, strict=True)
        ]
        return await self.members.save(id, call, instead=files, volumes=shared, extra=extra)

    async def changes(self, first: Saved, saved: Saved) -> list[Change]:
        """The files that the rollout changed, and that a service's start could overwrite."""
        root = Mount("/", "", (), read_only=False, copies=False)
        own = [(first.endings[name], saved.endings[name], [(name, root)]) for name in self.members]
        shared = [
            (first.volume_endings[name], saved.volume_endings[name], mounts)
            for name, mounts in self.mounted().items()
        ]
        found = await gather(changes_in(self.members.nodes(), *each) for each in own + shared)
        return [change for each in found for change in each]

    def _use(self, service: str, mount: Mount, asked: Submission) -> VolumeUse:
        prefix = f"{service}:"
        if service == self.service:  # what it mounts is outside its working tree
            unlinkable, prefix = asked.hidden, ""
            asked = replace(asked, sidecar=True, paths=(), hidden=(), mounts=unlinkable)
        return VolumeUse(
            target=mount.target, subpath=mount.subpath, submission=asked, prefix=prefix
        )

    def dropped_elsewhere(self, saved: Saved) -> dict[str, str]:
        """What did not arrive of the volumes, and of the other services as `SERVICE:PATH`."""
        own = [(f"{name}:", each) for name, each in saved.endings.items() if name != self.service]
        return {
            prefix + path: why
            for prefix, ending in (*own, *(("", each) for each in saved.volume_endings.values()))
            if ending.submitted
            for path, why in ending.submitted.dropped.items()
            if why != Dropped.CACHE
        }

    def tampering(self, first: Saved, saved: Saved) -> Iterator[tuple[str, str]]:
        """Yield the services that have a dropped change which may do harm, each with its path."""
        own = [(f"{name}:", [name], each) for name, each in saved.endings.items()]
        shared = [
            ("", [name for name, _ in mounts], saved.volume_endings[key])
            for key, mounts in self.mounted().items()
        ]
        at_first = self.dropped_elsewhere(first)
        for prefix, services, ending in own + shared:
            found = ending.submitted or Submitted()
            listed = [path for path, why in found.dropped.items() if why != Dropped.CACHE]
            harmless = found.added_tests if len(listed) < _MAX_LISTED else ()
            paths = (prefix + path for path in listed if path not in harmless)
            if path := next((path for path in paths if path not in at_first), None):
                yield from ((name, unescape(path)) for name in services)

    def _in_place(self, call: node_calls.Snapshot) -> list[node_calls.Snapshot]:
        """The snapshots that save the reviewed mounts as layers, each at its mount point."""
        call = replace(call, in_place=True, inherited=True)
        return [replace(call, volume=each.target) for each in self.reviewed]

    def as_graded(self, saved: Saved, secrets: Mapping[str, str]) -> Around:
        """The composition with the agent's changes."""
        services = {
            name: self._service(
                name,
                stacked(self.members[name].node.sandbox, (), ending),
                secrets,
                completed=self.members.has_completed(name, ending),
            )
            for name, ending in saved.endings.items()
        }
        return self._around(services, saved.volumes)

    def as_guest(
        self, copy: Around, restarted: Collection[str], shared: Collection[str], *, runs_main: bool
    ) -> Around:
        """Those services of the `copy`, in the places of the rollout's own.

        They use the rollout's `shared` volumes, and copies of the others.
        """
        graded = self.members[self.service]
        services = {name: dict(copy.services[name]) for name in sorted(restarted)}
        for each in services.values():
            each["depends_on"] = {k: v for k, v in each["depends_on"].items() if k in services}
        if not runs_main:
            has_secrets = _COMPOSE_SECRET in graded.spec.secret_names
            services[self.service] |= _ONLY_THE_ENTRYPOINT if has_secrets else {"completed": True}
            for each in services.values():
                each["depends_on"].pop(self.service, None)
        mounted = {mount.name for each in services.values() for mount in volumes.mounts_of(each)}
        return Around(
            self.service,
            services,
            {name: each for name, each in copy.volumes.items() if name in mounted - {*shared}},
            {name: count for name, count in copy.ports.items() if name in services},
            guest_of=graded.membership.composition,
        )

    def as_baseline(self, saved: Saved, secrets: Mapping[str, str]) -> Around:
        """The composition without any agent's changes."""
        return self._around(*self._as_created(saved.endings, secrets))

    def _as_created(
        self, endings: Mapping[str, Ending], secrets: Mapping[str, str]
    ) -> tuple[dict[str, dict[str, Any]], dict[str, OwnVolume]]:
        services, seeds = {}, dict(self.members.volumes)
        for name, member in self.members.items():
            ending = endings[name]
            layers = ending.base or stacked(member.node.sandbox, (), ending)
            baseline = self.members.baseline(name)
            services[name] = self._service(name, layers, secrets, completed=baseline.completed)
            seeds |= baseline.volumes
        return services, seeds

    def _service(
        self, name: str, layers: tuple[str, ...], secrets: Mapping[str, str], *, completed: bool
    ) -> dict[str, Any]:
        spec = self.members[name].spec
        given = given_to(name, secrets, self.members)
        own = {each: given[each] for each in spec.secret_names if each in given}
        request: Create = creation.parse({"image": "parent", "secrets": own})
        arguments = self.members.as_service(name, layers, request, completed=completed)
        if spec.volumes:  # what the copy shares with the rollout, it must not change
            shared = (m for m in spec.volume_mounts() if m.name not in self.members.volumes)
            arguments["volumes"] = spec.volumes | volumes.read_only(shared)
        arguments = {k: v for k, v in arguments.items() if k not in _NOT_IN_A_COPY}
        return arguments | {"labels": {}, "lifetime": None}

    def _around(
        self, services: dict[str, dict[str, Any]], seeds: Mapping[str, OwnVolume]
    ) -> Around:
        own = {k: v for k, v in services[self.service].items() if k not in _NOT_IN_A_GRADER}
        for name in own.keys() & {"volumes", "tmpfs"}:
            own[name] = {at: each for at, each in own[name].items() if at not in self.unmounted}
        services = services | {self.service: own}
        return Around(self.service, services, volumes.as_arguments(seeds), self.ports)


async def check_is_no_composition(connection: Connection, id: str) -> None:
    """Refuse a composition's id in place of a sandbox's, as a caller on the bus may give."""
    try:
        found = await creation.get_composition(connection, id)
    except (NotFound, InvalidRequest):
        return
    members = ", ".join(sorted(each.id for each in found.services.values()))
    raise InvalidRequest(f"{id} is a composition. Grade one of its members: {members}")


def split_paths(request: GradeRequest) -> tuple[GradeRequest, dict[str, list[str]]]:
    """Take each `SERVICE:/PATH` out of a request's `paths`, and return those by service."""
    own: list[str] = []
    elsewhere: dict[str, list[str]] = {}
    for path in request.paths or ():
        if match := _ELSEWHERE.fullmatch(path):
            elsewhere.setdefault(match[1], []).append(posixpath.normpath(match[2]))
        else:
            own.append(path)
    return replace(request, paths=tuple(own) or None), elsewhere


def _mounted_beside(members: Members, service: str) -> set[str]:
    """The volumes that the other services mount."""
    return {mount.name for name, mount in members.mounts() if name != service}


def _review_of(member: Member, paths: list[str]) -> Submission:
    """What may arrive of a service that is not the graded one."""
    path = (member.resolved.image.env | member.spec.env).get("PATH")
    return Submission(paths=tuple(paths), programs=program_folders(path), sidecar=True)


def loaded_paths(
    request: GradeRequest, command: GraderCommand, env: Mapping[str, str]
) -> Iterator[str]:
    """Yield where the grader's command takes code from, or leaves its result."""
    searched = (each for name in _SEARCH_PATHS for each in env.get(name, "").split(":"))
    yield from (escape(each) for each in searched if each.startswith("/"))
    if (home := env.get("HOME", "")).startswith("/"):
        yield escape(posixpath.join(home, ".local"))
    yield from map(remote, command.code())
    for path in (request.report, request.reward_file):
        if path:
            yield remote(posixpath.normpath(posixpath.join(command.directory, unescape(path))))
