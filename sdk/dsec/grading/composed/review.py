"""Saves all of a composition's services and volumes, without the changes that may not arrive.

A shared volume is reviewed as another service's files are, against the task's first start.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from dsec.concurrency import gather
from dsec.grading.commands import program_folders
from dsec.grading.composed.layout import Layout
from dsec.grading.composed.rewrites import Change, changes_in
from dsec.members import Member, Members, Saved, digest_of, size_of
from dsec_events.api.grades import GradeRequest
from dsec_events.api.node_calls import Snapshot, unescape
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.steps import Dropped, Ending, Submission, VolumeSubmission, VolumeUse
from dsec_events.model.volumes import Mount

_ELSEWHERE = re.compile(r"([^/:]+):(/.*)", re.DOTALL)
_MAX_LISTED = 100
"""A review lists no more dropped paths, so this many may hide another."""


@dataclass(frozen=True, slots=True)
class Rules:
    """What may arrive of each service's files."""

    layout: Layout
    submissions: Mapping[str, Submission]

    @classmethod
    def of(cls, layout: Layout, asked: Submission, paths: Mapping[str, list[str]]) -> Self:
        """`asked` is for the graded service, and `paths` are let in from the others."""
        if unknown := paths.keys() - (layout.members.keys() - {layout.service}):
            raise InvalidRequest(f"`paths` names {min(unknown)}, which is not another service")
        others = {n: _of_sidecar(each, paths.get(n, [])) for n, each in layout.members.items()}
        return cls(layout, others | {layout.service: asked})

    async def save_first(self, copy: Members, id: str) -> Saved:
        """Save the task's first start. The result's `extra` has the layout's reviewed mounts."""
        call, grader = Snapshot(sandbox="each", trusted=True, evictable=True), self.layout.service
        return await copy.save(
            id,
            call,
            instead={n: replace(call, submission=each) for n, each in self.submissions.items()},
            volumes=dict.fromkeys(self.layout.mounted(), call),
            extra=[(copy[grader].node, each) for each in _in_place(self.layout, call)],
        )

    def use(self, service: str, mount: Mount) -> VolumeUse:
        """What may arrive in a volume, as one service mounts it."""
        asked, prefix = self.submissions[service], f"{service}:"
        if service == self.layout.service:  # what it mounts is outside its working tree
            asked = replace(asked, sidecar=True, paths=(), hidden=(), mounts=asked.hidden)
            prefix = ""
        return VolumeUse(
            target=mount.target, subpath=mount.subpath, submission=asked, prefix=prefix
        )


@dataclass(frozen=True, slots=True)
class Review:
    """Compares a rollout with its task's `first` start."""

    rules: Rules
    first: Saved
    max_bytes: int
    """What the first start wrote is free of this limit."""

    async def save(self, id: str, guest: str | None = None) -> Saved:
        """Save the rollout as its first start was saved. `guest` is the one that it has now."""
        layout, first = self.rules.layout, self.first
        call = Snapshot(sandbox="each", evictable=True, max_bytes=self.max_bytes, guest=guest)
        files = {
            name: replace(call, submission=each, free_bytes=size_of(first.endings[name]))
            for name, each in self.rules.submissions.items()
        }
        shared = {}
        for name, mounts in layout.mounted().items():
            before, uses = first.volume_endings[name], (self.rules.use(*each) for each in mounts)
            asked = VolumeSubmission(digest_of(before), tuple(uses))
            shared[name] = replace(call, volume_submission=asked, free_bytes=size_of(before))
        extra = [
            (layout.members[layout.service].node, replace(each, free_bytes=size_of(before)))
            for each, before in zip(_in_place(layout, call), first.extra, strict=True)
        ]
        return await layout.members.save(id, call, instead=files, volumes=shared, extra=extra)

    async def changes(self, saved: Saved) -> list[Change]:
        """The files that the rollout changed, and that a service's start could overwrite."""
        layout, first = self.rules.layout, self.first
        root = Mount("/", "", (), read_only=False, copies=False)
        own = [(first.endings[n], saved.endings[n], [(n, root)]) for n in layout.members]
        shared = [
            (first.volume_endings[name], saved.volume_endings[name], mounts)
            for name, mounts in layout.mounted().items()
        ]
        found = await gather(changes_in(layout.members.nodes(), *each) for each in own + shared)
        return [change for each in found for change in each]

    def dropped_elsewhere(self, saved: Saved) -> dict[str, str]:
        """What did not arrive of the volumes, and of the other services as `SERVICE:PATH`."""
        others = (each for each in saved.endings.items() if each[0] != self.rules.layout.service)
        found = [_dropped(each, f"{name}:") for name, each in others]
        found += map(_dropped, saved.volume_endings.values())
        return {path: why for each in found for path, why in each.items()}

    def added_tests(self, saved: Saved) -> dict[str, dict[str, tuple[str, ...]]]:
        """For each of the composition's own volumes: the new tests that a guest can set aside."""
        members = self.rules.layout.members.values()
        return {
            name: ending.submitted.added_tests
            for name, ending in saved.volume_endings.items()
            if ending.submitted and len(ending.submitted.dropped) < _MAX_LISTED
            if any(name in each.membership.volumes for each in members)
        }

    def tampering(self, saved: Saved, *, spares_tests: bool) -> Iterator[tuple[str, str]]:
        """Yield the services that have a dropped change, each with its path."""
        spared = {*self.dropped_elsewhere(self.first)}
        if spares_tests:
            spared.update(*self.added_tests(saved).values())
        found = [([name], _dropped(each, f"{name}:")) for name, each in saved.endings.items()]
        for volume, mounts in self.rules.layout.mounted().items():
            found.append(([name for name, _ in mounts], _dropped(saved.volume_endings[volume])))
        for services, paths in found:
            if path := next((each for each in paths if each not in spared), None):
                yield from ((name, unescape(path)) for name in services)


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


def _of_sidecar(member: Member, paths: list[str]) -> Submission:
    path = (member.resolved.image.env | member.spec.env).get("PATH")
    return Submission(paths=tuple(paths), programs=program_folders(path), sidecar=True)


def _in_place(layout: Layout, call: Snapshot) -> list[Snapshot]:
    """The snapshots that save the reviewed mounts as layers, each at its mount point."""
    call = replace(call, in_place=True, inherited=True)
    return [replace(call, volume=each.target) for each in layout.reviewed]


def _dropped(ending: Ending, prefix: str = "") -> dict[str, str]:
    listed = ending.submitted.dropped if ending.submitted else {}
    return {prefix + path: why for path, why in listed.items() if why != Dropped.CACHE}
