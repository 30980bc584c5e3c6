"""The gateway's sandboxes: a cache of what the cluster has, and E2B's timeouts on top of dsec's.

A sandbox's timeout is its `lifetime`, so the cluster ends it even while no gateway runs. But a
lifetime also runs during a pause, and it cannot end in one. A sandbox that is paused, or that
pauses at its timeout, therefore has `HELD_SECONDS` added, and the gateway's timer pauses it.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

import dsec
from dsec.actions import Note
from dsec_gateways.e2b.accounts import Account, Accounts, read_accounts
from dsec_gateways.e2b.commands import Commands
from dsec_gateways.e2b.errors import Code, Failure, gone
from dsec_gateways.e2b.network import Network
from dsec_gateways.e2b.templates import Settings
from dsec_gateways.server import Tasks

LABELS = {"dsec.gateway": "e2b"}
ANNOTATION = "e2b"
DEFAULT_TIMEOUT_SECONDS = 300
MAX_TIMEOUT_SECONDS = 30 * 24 * 3600
HELD_SECONDS = 330 * 24 * 3600
MAX_CACHED_IMAGES = 1024

_MIN_LIFETIME_SECONDS = 0.001
_RECHECK_SECONDS = 5.0
_MAX_UNCHECKED_SECONDS = 3600.0
"""So that one that another client has stopped leaves the cache."""
_NETWORK_NOTE = "e2b.network"

log = logging.getLogger(__name__)


class Record(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What E2B knows of a sandbox and dsec does not. It is kept as an annotation."""

    id: str
    """The sandbox's id, or its group's. A copy that another client makes has another."""
    gateway: str = ""
    """The id of the gateway that made it."""
    template: str
    settings: Settings
    metadata: dict[str, str] = {}
    network: Network = Network()
    auto_pause: bool = False
    auto_resume: bool = False
    timeout: int = DEFAULT_TIMEOUT_SECONDS
    retention: int | None = None
    volumes: dict[str, str] = {}

    def lifetime(self, timeout: float) -> float:
        return max(timeout + HELD_SECONDS * self.auto_pause, _MIN_LIFETIME_SECONDS)

    def annotations(self) -> dict[str, Any]:
        return {ANNOTATION: msgspec.json.decode(msgspec.json.encode(self))}


class Sandbox:
    """One sandbox, as it was last seen."""

    def __init__(
        self, handle: dsec.AsyncSandbox, info: dsec.SandboxInfo, record: Record, commands: Commands
    ) -> None:
        self.id = info.id
        self.handle = handle
        self.info = info
        self.record = record
        self.commands = commands
        self.accounts: Accounts | None = None
        self.known_network: Network | None = None
        self.changing = asyncio.Lock()
        self.timer: asyncio.TimerHandle | None = None
        self.is_being_checked = False

    async def account(self, user: str | None) -> Account:
        """Find a user, or the default one."""
        name = user or self.record.settings.user
        if not (account := self.accounts and self.accounts.find(name)):
            self.accounts = await read_accounts(self.handle)
            account = self.accounts.find(name)
        if account is None:
            raise Failure(Code.UNAUTHENTICATED, f"invalid username: {name[:80]!r}")
        return account

    async def network(self) -> Network:
        """Its network settings as they are now. An update is kept as a note."""
        if self.known_network is None:
            actions = [step.action for step in await self.handle.steps()]
            notes = [
                it.data for it in actions if isinstance(it, Note) and isinstance(it.data, dict)
            ]
            updates = [note[_NETWORK_NOTE] for note in notes if _NETWORK_NOTE in note]
            latest = msgspec.convert(updates[-1], Network) if updates else self.record.network
            self.known_network = self.known_network or latest
        return self.known_network

    async def note_network(self, network: Network) -> None:
        await self.handle.note({_NETWORK_NOTE: msgspec.json.decode(msgspec.json.encode(network))})
        self.known_network = network


def is_paused(info: dsec.SandboxInfo) -> bool:
    """dsec's other pauses end by themselves at the next call, so E2B's clients see none."""
    return info.pause_reason == "requested"


def ends_at(info: dsec.SandboxInfo) -> float:
    """When its timeout passes. For one that is paused, that was at the pause."""
    assert info.deadline is not None
    return info.deadline - HELD_SECONDS * _is_held(info)


def _is_held(info: dsec.SandboxInfo) -> bool:
    return info.deadline is not None and info.deadline - time.time() > MAX_TIMEOUT_SECONDS + 3600


class Sandboxes:
    def __init__(self, client: dsec.AsyncClient, job: str | None, tasks: Tasks) -> None:
        self._client = client
        self._job = job
        self._tasks = tasks
        self._known: dict[str, Sandbox] = {}
        self._accounts: dict[tuple[str, ...], Accounts] = {}
        self._adopted = asyncio.Event()

    async def adopt_all(self, gateway: str) -> None:
        """Take over the timers of all sandboxes, and the commands of those that `gateway` made.

        Another gateway may still be running, and output goes to only one reader.
        """
        while True:
            try:
                for info, record in await self.list():
                    with suppress(Failure):
                        sandbox = await self.get(info.id)
                        if record.gateway == gateway:
                            self._tasks.start(sandbox.commands.adopt())
                return
            except dsec.Unauthorized:  # then it can have made none
                return
            except dsec.Error as error:
                log.warning("cannot list E2B's sandboxes yet: %s", error)
            finally:
                self._adopted.set()
            await asyncio.sleep(_RECHECK_SECONDS)

    async def known(self) -> Iterator[Sandbox]:
        await self._adopted.wait()
        return reversed(self._known.values())

    async def list(self) -> list[tuple[dsec.SandboxInfo, Record]]:
        found = await self._client.list_info(job=self._job, labels=LABELS)
        return [(info, record) for info in found if (record := self._record_of(info))]

    async def add(self, handle: dsec.AsyncSandbox, *, is_new: bool) -> Sandbox:
        info = await handle.info()
        if (record := self._record_of(info)) is None:
            raise _absent(info)
        if (sandbox := self._known.get(info.id)) is None:
            commands = Commands(handle, self._tasks, is_new=is_new)
            sandbox = self._known[info.id] = Sandbox(handle, info, record, commands)
            sandbox.known_network = record.network if is_new else None
        self._observe(sandbox, info)
        return sandbox

    async def learn_accounts(self, sandbox: Sandbox, layers: tuple[str, ...]) -> None:
        """Give a new sandbox its image's accounts, so that its first call need not read them."""
        if layers not in self._accounts:
            if len(self._accounts) >= MAX_CACHED_IMAGES:
                del self._accounts[next(iter(self._accounts))]
            self._accounts[layers] = await read_accounts(sandbox.handle)
        sandbox.accounts = self._accounts[layers]

    async def get(self, id: str, *, fresh: bool = False) -> Sandbox:
        """Find a sandbox that is running or paused."""
        try:
            if (sandbox := self._known.get(id)) is None:
                return await self.add(await self._client.get(id), is_new=False)
            if fresh:
                async with sandbox.changing:
                    self._observe(sandbox, await sandbox.handle.info())
            return sandbox
        except (dsec.NotFound, dsec.InvalidRequest):
            self._forget(id)
            raise gone(f"there is none with the id {id[:80]!r}") from None

    async def running(self, id: str, *, fresh: bool = False) -> Sandbox:
        """Find a sandbox for a call inside it. That wakes a paused one only with `auto_resume`."""
        sandbox = await self.get(id, fresh=fresh)
        if is_paused(sandbox.info) and is_paused((await self.get(id, fresh=True)).info):
            if not sandbox.record.auto_resume:
                raise _paused(id)
            await self.resume(sandbox, max(sandbox.record.timeout, DEFAULT_TIMEOUT_SECONDS))
        return sandbox

    async def set_timeout(self, sandbox: Sandbox, timeout: float) -> None:
        async with sandbox.changing:
            if is_paused(sandbox.info):
                raise _paused(sandbox.id)
            self._observe(sandbox, await sandbox.handle.renew(sandbox.record.lifetime(timeout)))

    async def pause(self, sandbox: Sandbox) -> None:
        async def whole() -> None:
            async with sandbox.changing:
                await self._pause(sandbox)

        await self._tasks.finish(whole())

    async def resume(self, sandbox: Sandbox, timeout: float) -> None:
        """Let it run for `timeout` seconds from now, or for longer if it was going to."""
        async with sandbox.changing:
            if was_paused := is_paused(sandbox.info):
                await sandbox.handle.resume()
            if was_paused or ends_at(sandbox.info) < time.time() + timeout:
                self._observe(sandbox, await sandbox.handle.renew(sandbox.record.lifetime(timeout)))

    async def stop(self, sandbox: Sandbox) -> None:
        await sandbox.handle.stop()
        self._forget(sandbox.id)

    def _record_of(self, info: dsec.SandboxInfo) -> Record | None:
        """Return `None` unless a gateway made it, and it has started and not begun to end."""
        is_live = info.started_at and info.deadline and not info.end_reason
        if is_live and LABELS.items() <= info.labels.items() and self._job in (None, info.job):
            with suppress(msgspec.ValidationError):
                record = msgspec.convert(info.annotations.get(ANNOTATION), Record)
                return record if info.id.partition("-")[0] == record.id else None
        return None

    def _observe(self, sandbox: Sandbox, info: dsec.SandboxInfo) -> None:
        if info.end_reason:
            self._forget(info.id)
            raise _absent(info)
        sandbox.info = info
        if is_paused(info):
            sandbox.commands.end_streams(_paused(info.id))
            self._check_in(sandbox, (info.retained_until or info.deadline or 0) - time.time())
        else:
            self._check_in(sandbox, ends_at(info) - time.time())

    def _check_in(self, sandbox: Sandbox, seconds: float) -> None:
        if sandbox.timer:
            sandbox.timer.cancel()
        pauses = _is_held(sandbox.info) and not is_paused(sandbox.info)
        seconds = min(seconds, _MAX_UNCHECKED_SECONDS)
        sandbox.timer = asyncio.get_running_loop().call_later(
            seconds if pauses else max(seconds, 0) + _RECHECK_SECONDS,
            lambda: self._tasks.start(self._check(sandbox)),
        )

    async def _check(self, sandbox: Sandbox) -> None:
        """Pause a sandbox whose timeout says so, or forget one that has ended."""
        if sandbox.is_being_checked:  # that check sets the next timer
            return
        sandbox.is_being_checked = True
        try:
            async with sandbox.changing:
                self._observe(sandbox, info := await sandbox.handle.info())
                if _is_held(info) and not is_paused(info) and ends_at(info) <= time.time():
                    await self._pause(sandbox)
        except (Failure, dsec.NotFound, dsec.SandboxEnded, dsec.SandboxLost):
            self._forget(sandbox.id)
        except dsec.Error as error:
            log.warning("cannot check the timeout of sandbox %s: %s", sandbox.id, error)
            self._check_in(sandbox, _RECHECK_SECONDS)
        finally:
            sandbox.is_being_checked = False

    async def _pause(self, sandbox: Sandbox) -> None:
        """The lifetime comes first, as a pause may be slow. The timer completes a broken one."""
        self._observe(sandbox, await sandbox.handle.renew(HELD_SECONDS))
        self._observe(sandbox, await sandbox.handle.pause())

    def _forget(self, id: str) -> None:
        if (sandbox := self._known.pop(id, None)) and sandbox.timer:
            sandbox.timer.cancel()


def _paused(id: str) -> Failure:
    return gone(f"{id} is paused; connect to it first")


def _absent(info: dsec.SandboxInfo) -> Failure:
    if info.end_reason and LABELS.items() <= info.labels.items():
        if info.problem and info.problem.code == dsec.SandboxLost.code:
            return Failure(Code.LOST, info.problem.message)
        cause = f": {info.problem.message}" if info.problem else ""
        return gone(f"{info.id} has ended ({info.end_reason}){cause}")
    return gone(f"there is none with the id {info.id!r}")
