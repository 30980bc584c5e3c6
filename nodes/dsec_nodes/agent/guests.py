"""Lets a guest composition's members take the places of its host's, until the guest ends.

The originals are frozen and detached from their networks, where the guest's members have their
addresses. In the host's other members, which stay live, all that commands have started is frozen.
An original whose replacement is a stand-in becomes live once all stand-ins have ended.

Nothing is stored: a restarted agent learns all from the specs of the guests that it finds.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast

from dsec_events.api.node_calls import UNGUARDABLE, unescape
from dsec_events.model.errors import Error, InvalidRequest, SandboxEnded
from dsec_events.model.spec import Membership
from dsec_events.model.volumes import path_parts
from dsec_nodes.agent.local_sandbox import LocalSandbox
from dsec_nodes.agent.main_process.registry import MainProcesses
from dsec_nodes.agent.pause import CALL_GRACE_SECONDS
from dsec_nodes.agent.sandbox_networks import SandboxNetworks
from dsec_nodes.agent.volumes import NodeVolumes
from dsec_nodes.backend import Freezable, VolumeSource
from dsec_nodes.exec import Session
from dsec_nodes.network.private.manager import PrivateNetworks
from dsec_nodes.volumes import aside

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.01


@dataclass(eq=False, slots=True)
class _Visit:
    """One guest's time in its host."""

    guest: str
    members: set[LocalSandbox] = field(default_factory=set)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while the host is being changed."""
    has_begun: bool = False


class Guests:
    def __init__(
        self,
        networks: PrivateNetworks,
        main_processes: MainProcesses,
        policies: SandboxNetworks,
        volumes: NodeVolumes,
    ) -> None:
        self._volumes = volumes
        self._returning = asyncio.Lock()
        self._policies = policies
        self._networks = networks
        self._main_processes = main_processes
        self._visits: dict[tuple[str, str], _Visit] = {}
        """By project and host."""

    async def enter(self, sandbox: LocalSandbox) -> None:
        """Return once a sandbox may be created: for a guest's, once its host has made room."""
        if not (member := sandbox.record.spec.member) or not member.guest_of:
            return
        await _until(lambda: sandbox.ending or self._join(sandbox, member))
        if sandbox.ending or not (visit := self._join(sandbox, member)):
            return
        async with visit.lock:
            if not visit.has_begun:
                await self._begin(sandbox, member)
                visit.has_begun = True
            if member.joins_host:
                if (owner := sandbox.network_owner) is None:
                    name = sandbox.record.spec.network_owner
                    raise InvalidRequest(
                        f"its host's service {name}, whose network it shares, has ended"
                    )
                await self._policies.follow_guest(owner)

    async def leave(self, sandbox: LocalSandbox) -> None:
        """Call this for a sandbox that has been destroyed. A guest's last gives the places back."""
        key = sandbox.ref.project, sandbox.guest_of or ""
        if (visit := self._visits.get(key)) is None or sandbox not in visit.members:
            return
        async with visit.lock:
            if visit.members == {sandbox}:
                visit.has_begun = False
                host = [each for each in _host(sandbox) if each.gate.guest]
                for each in host:
                    await self.return_files(each)
                await self._put_back(host)
            elif [each for each in visit.members if _is_stand_in(each)] == [sandbox]:
                await self._end_stand_ins(sandbox)
            visit.members.remove(sandbox)
            if not visit.members:
                del self._visits[key]

    async def recover(self, sandboxes: Iterable[LocalSandbox]) -> None:
        """Keep the hosts of an earlier agent's guests as they are, and put all others back."""
        members = [(each, member) for each in sandboxes if (member := each.record.spec.member)]
        for sandbox, member in members:
            if member.guest_of and (visit := self._join(sandbox, member)) and not visit.has_begun:
                visit.has_begun = True
                for each in self._claim(sandbox, member):
                    if each.is_replaced:
                        await _logging_errors(each, self._freeze_original(each))
                    else:
                        each.gate.set_frozen(sandbox.record.began)
                if not any(map(_is_stand_in, sandbox.own_members())):
                    await self._end_stand_ins(sandbox)
        await self._put_back([e for e, _ in members if not (e.guest_of or e.gate.guest)])

    async def return_files(self, sandbox: LocalSandbox) -> None:
        """Put back what a guest has had set aside in a member's volumes, which must be open."""
        if member := sandbox.record.spec.member:
            for volume in self._volumes_of([sandbox]).values():
                async with self._returning:
                    work = asyncio.to_thread(_move, aside.move_back, volume, member.composition)
                    await _logging_errors(sandbox, work)

    def _join(self, sandbox: LocalSandbox, member: Membership) -> _Visit | None:
        """Count a member into its guest's visit, unless it is another guest's turn."""
        key = sandbox.ref.project, member.networks_of
        visit = self._visits.setdefault(key, _Visit(member.composition))
        if visit.guest != member.composition:
            return None
        visit.members.add(sandbox)
        return visit

    async def _begin(self, sandbox: LocalSandbox, member: Membership) -> None:
        # No copy may have the guest's writes to a volume, nor wait for a step that is kept out.
        await _until(lambda: sandbox.ending or not any(map(Session.is_copying, _sessions(sandbox))))
        if not _host(sandbox) or len(_sessions(sandbox)) < len(_host(sandbox)):
            raise InvalidRequest(f"its host, composition {member.guest_of}, is not running")
        host = self._claim(sandbox, member)
        await asyncio.gather(*(each.wake() for each in sandbox.pauses_to_end()))
        with suppress(TimeoutError):  # earlier calls get under way, to be frozen with the rest
            async with asyncio.timeout(CALL_GRACE_SECONDS):
                await _until(lambda: not any(map(Session.delays_pause, _sessions(sandbox))))
        returning = _named(host, member.stand_ins)
        replaced = [each for each in host if each.is_replaced and each not in returning]
        for each in host:
            if each not in replaced:
                with suppress(SandboxEnded):
                    await _freeze_commands(each)
        for originals in (replaced, returning):  # the connections within each group can stay
            for each in originals:
                with suppress(SandboxEnded):
                    await self._freeze_original(each)
            for each in originals:
                await _logging_errors(each, self._abort_connections(each))
        await self._set_files_aside(host, member)

    async def _set_files_aside(self, host: list[LocalSandbox], member: Membership) -> None:
        for name, volume in self._volumes_of(host).items():
            if name in member.set_aside:
                paths = ["/".join(path_parts(unescape(each))) for each in member.set_aside[name]]
                try:
                    await asyncio.to_thread(_move, aside.move_out, volume, member.guest_of, paths)
                except OSError as error:  # as in a volume that the agent has filled
                    why = f"cannot set aside the tests and caches in {name}: {error.strerror}"
                    raise InvalidRequest(why, reason=UNGUARDABLE) from None

    def _volumes_of(self, members: list[LocalSandbox]) -> dict[str, VolumeSource]:
        """Their managed volumes that are open, by name."""
        found = {}
        for each in members:
            for mount in each.record.spec.volume_mounts():
                with suppress(Error):
                    found[mount.name] = self._volumes.mounted_at(each, mount.target)
        return found

    async def _end_stand_ins(self, guest: LocalSandbox) -> None:
        """Make their originals live. None runs before all are on their networks."""
        assert guest.record.spec.member
        originals = _named(_host(guest), guest.record.spec.member.stand_ins)
        for each in originals:
            if each.endpoints is not None:
                await _logging_errors(each, self._networks.attach(each.endpoints))
        for each in originals:
            each.gate.set_frozen(time.monotonic())
            await _logging_errors(each, self._release(each))

    def _claim(self, sandbox: LocalSandbox, member: Membership) -> list[LocalSandbox]:
        """Keep calls out of a guest's host, mark the originals, and return all its members."""
        for each in (host := _host(sandbox)):
            assert each.record.spec.member
            each.gate.guest = member.composition
            each.is_replaced = each.record.spec.member.service in member.replaces
            self._main_processes.follow_freezer(each)
        return host

    async def _freeze_original(self, original: LocalSandbox) -> None:
        await _container(original).hold()
        original.gate.set_frozen(None)  # its init's clock stands still too
        if original.endpoints is not None and not _shares_with_running(original):
            await self._networks.detach(original.endpoints)

    async def _abort_connections(self, original: LocalSandbox) -> None:
        if original.instance is not None and _shares_with_running(original):
            await self._networks.abort_connections_of(original.instance)
        elif original.endpoints is not None:
            await self._networks.abort_connections(original.endpoints)

    async def _put_back(self, members: list[LocalSandbox]) -> None:
        """Undo whatever a guest has done to them. None runs before all are on their networks."""
        for each in members:
            if each.endpoints is not None:
                await _logging_errors(each, self._networks.attach(each.endpoints))
            if each.egress is not None:
                await _logging_errors(each, self._policies.follow_guest(each, has_left=True))
        for each in members:
            await _logging_errors(each, self._thaw(each))

    async def _thaw(self, sandbox: LocalSandbox) -> None:
        sandbox.gate.guest = None
        sandbox.gate.set_frozen(None)
        _container(sandbox).thaw_commands()
        await self._release(sandbox)

    async def _release(self, sandbox: LocalSandbox) -> None:
        if sandbox.is_replaced:
            sandbox.is_replaced = False
            self._main_processes.follow_freezer(sandbox)
            await _container(sandbox).release()


def _host(guest: LocalSandbox) -> list[LocalSandbox]:
    return [each for each in guest.members_of(guest.guest_of) if not each.ending]


def _named(members: list[LocalSandbox], services: Collection[str]) -> list[LocalSandbox]:
    return [each for each in members if (it := each.record.spec.member) and it.service in services]


def _is_stand_in(sandbox: LocalSandbox) -> bool:
    member = sandbox.record.spec.member
    return member.service in member.stand_ins if member else False


def _move(move: Callable[..., None], volume: VolumeSource, *arguments: object) -> None:
    with volume.folder() as content:
        move(content, *arguments)


def _sessions(guest: LocalSandbox) -> list[Session]:
    return [each.session for each in _host(guest) if each.session is not None]


def _container(member: LocalSandbox) -> Freezable:
    return cast("Freezable", member.instance)


def _shares_with_running(original: LocalSandbox) -> bool:
    """Whether a live member, or a guest's, is in its network namespace."""
    owner = original.network_owner or original
    users = (each for each in original.with_peers if each is owner or each.joins(owner))
    return any(not (each.is_replaced or each.ending) for each in users)


async def _freeze_commands(live: LocalSandbox) -> None:
    if live.session is not None:
        await _container(live).freeze_commands(live.session.service_cgroups)
        live.gate.set_frozen(time.monotonic())


async def _until(is_met: Callable[[], object]) -> None:
    """Poll. No other task runs between the last look and the return."""
    while not is_met():  # noqa: ASYNC110 (many kinds of step end such a wait, and it is rare)
        await asyncio.sleep(_POLL_SECONDS)


async def _logging_errors(sandbox: LocalSandbox, work: Awaitable[None]) -> None:
    """For work on one member that must not hold up the others."""
    try:
        await work
    except (OSError, Error) as error:
        logger.warning("in %s, for a guest: %s", sandbox.ref.id, error, extra=sandbox.ref.tags)
