"""Decides which of the graded service's volumes its grader mounts.

Another service could change a shared volume after its review. So where a volume overlaps what the
tests load, or no other service has it, the grader only gets the changes there that may arrive.
"""

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from dsec.files import remote
from dsec.grading.commands import GraderCommand
from dsec.listening import count_ports
from dsec.members import Members
from dsec_events.api import grading_calls
from dsec_events.api.grades import GradeRequest
from dsec_events.api.node_calls import escape, unescape
from dsec_events.model.steps import Submission
from dsec_events.model.volumes import Mount, path_parts

_SEARCH_PATHS = """
    PYTHONPATH PYTHONHOME PYTHONUSERBASE VIRTUAL_ENV NODE_PATH LD_LIBRARY_PATH LD_PRELOAD CLASSPATH
    GOPATH GOROOT CARGO_HOME RUSTUP_HOME PERL5LIB RUBYLIB GEM_HOME BASH_ENV ENV
""".split()  # noqa: SIM905
"""The variables that say where programs load code from, besides `PATH`."""
_SHM = ("dev", "shm")


@dataclass(frozen=True, slots=True)
class Layout:
    """A composition's members, and the grader's place among them."""

    members: Members
    service: str
    reviewed: list[Mount]
    """The graded service's mounts whose files are reviewed, outer ones first."""
    unmounted: frozenset[str]
    """Their mount points, and the others that the grader goes without."""
    ports: dict[str, int]
    """How many ports to wait for, in the services that are ready without a health check."""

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

    def mounted(self) -> dict[str, list[tuple[str, Mount]]]:
        """The volumes that an agent may have changed, each with its mounts in a grader's copy."""
        written = set(self.members.written()) & self.members.volumes.keys()
        found: dict[str, list[tuple[str, Mount]]] = {}
        for service, mount in self.members.mounts():
            is_left_out = service == self.service and mount.target in self.unmounted
            if mount.name in written and not is_left_out:
                found.setdefault(mount.name, []).append((service, mount))
        return found


def _mounted_beside(members: Members, service: str) -> set[str]:
    """The volumes that the other services mount."""
    return {mount.name for name, mount in members.mounts() if name != service}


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
