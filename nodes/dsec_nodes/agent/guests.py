"""Lets a guest composition's members take the places of its host's, until the guest ends.

The originals are frozen and detached from their networks, where the guest's members have their
addresses. Nothing is stored: a restarted agent learns all from the specs of the guests it finds.
"""

import asyncio
import logging
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass, field

from dsec_events.model.errors import Error, InvalidRequest
from dsec_events.model.spec import Membership
from dsec_nodes.agent.local_sandbox import LocalSandbox
from dsec_nodes.agent.main_process.registry import MainProcesses
from dsec_nodes.backend import Freezable
from dsec_nodes.network.private.manager import PrivateNetworks

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02


@dataclass(eq=False, slots=True)
class _Visit:
    """One guest's time in its host."""

    guest: str
    members: set[LocalSandbox] = field(default_factory=set)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while the host is being changed."""
    has_begun: bool = False


class Guests:
    def __init__(self, networks: PrivateNetworks, main_processes: MainProcesses) -> None:
        self._networks = networks
        self._main_processes = main_processes
        self._visits: dict[tuple[str, str], _Visit] = {}
        """By project and host."""

    async def enter(self, sandbox: LocalSandbox) -> None:
        """Return once a sandbox may be created: for a guest's, once its host has made room."""
        if not (member := sandbox.record.spec.member) or not member.guest_of:
            return
        while not (visit := self._join(sandbox, member)):
            if sandbox.ending:
                return
            await asyncio.sleep(_POLL_SECONDS)
        async with visit.lock:
            if not visit.has_begun:
                await self._begin(sandbox, member)
                visit.has_begun = True

    async def leave(self, sandbox: LocalSandbox) -> None:
        """Call this for a sandbox that has been destroyed. A guest's last gives the places back."""
        key = sandbox.ref.project, sandbox.guest_of or ""
        if (visit := self._visits.get(key)) is None or sandbox not in visit.members:
            return
        async with visit.lock:
            if visit.members == {sandbox}:
                visit.has_begun = False
                for each in sandbox.members_of(sandbox.guest_of):
                    await _logging_errors(each, self._restore(each))
            visit.members.remove(sandbox)
            if not visit.members:
                del self._visits[key]

    async def recover(self, sandboxes: Iterable[LocalSandbox]) -> None:
        """Keep the originals of an earlier agent's guests frozen, and put all others back."""
        members = [(each, member) for each in sandboxes if (member := each.record.spec.member)]
        for sandbox, member in members:
            if member.guest_of and (visit := self._join(sandbox, member)) and not visit.has_begun:
                visit.has_begun = True
                for each in _originals(sandbox, member):
                    await _logging_errors(each, self._replace(each))
        for sandbox, member in members:
            if sandbox.endpoints and not (member.guest_of or sandbox.is_replaced):
                await _logging_errors(sandbox, self._networks.attach(sandbox.endpoints))

    def _join(self, sandbox: LocalSandbox, member: Membership) -> _Visit | None:
        """Count a member into its guest's visit, unless it is another guest's turn."""
        key = sandbox.ref.project, member.networks_of
        visit = self._visits.setdefault(key, _Visit(member.composition))
        if visit.guest != member.composition:
            return None
        visit.members.add(sandbox)
        return visit

    async def _begin(self, sandbox: LocalSandbox, member: Membership) -> None:
        host = [each for each in sandbox.members_of(member.guest_of) if not each.ending]
        if not host or any(each.session is None for each in host):
            raise InvalidRequest(f"its host, composition {member.guest_of}, is not running")
        await asyncio.gather(*(each.wake() for each in sandbox.pauses_to_end()))
        originals = _originals(sandbox, member)
        for each in originals:
            await self._replace(each)
        for each in originals:  # now that all are detached, those among them can stay
            if each.endpoints is not None:
                await _logging_errors(each, self._networks.abort_connections(each.endpoints))

    async def _replace(self, original: LocalSandbox) -> None:
        assert isinstance(original.instance, Freezable)
        original.is_replaced = True
        self._main_processes.follow_freezer(original)
        await original.instance.hold()
        if original.endpoints is not None:
            await self._networks.detach(original.endpoints)

    async def _restore(self, sandbox: LocalSandbox) -> None:
        if not sandbox.is_replaced or sandbox.ending:
            return
        assert isinstance(sandbox.instance, Freezable)
        try:
            if sandbox.endpoints is not None:
                await self._networks.attach(sandbox.endpoints)
        finally:
            await sandbox.instance.release()
            sandbox.is_replaced = False
            self._main_processes.follow_freezer(sandbox)


def _originals(guest: LocalSandbox, member: Membership) -> list[LocalSandbox]:
    return [
        each
        for each in guest.members_of(member.guest_of)
        if (own := each.record.spec.member) and own.service in member.replaces and each.instance
    ]


async def _logging_errors(sandbox: LocalSandbox, work: Awaitable[None]) -> None:
    """For work on one member that must not hold up the others."""
    try:
        await work
    except (OSError, Error) as error:
        logger.warning("in %s, for a guest: %s", sandbox.ref.id, error, extra=sandbox.ref.tags)
