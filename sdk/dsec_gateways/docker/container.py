"""One container: its sandbox, the record kept with that, and its state in Docker's words."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
from msgspec.structs import replace

import dsec
from dsec_gateways.docker.config import Config
from dsec_gateways.docker.events import Events

RECORD = "docker"
"""The key of the record among a sandbox's annotations, and of an amendment in a note."""
NO_EXIT_CODE = -1
"""The exit code of a container that the platform has failed, which no process can have."""
_NO_USER = "no such user or group"
_PAUSED_BY_A_CLIENT = ("requested", "job", "lease")


class Record(msgspec.Struct, kw_only=True, omit_defaults=True):
    """All that a later gateway needs to know of a container."""

    name: str
    image_id: str
    config: Config
    extra: dict[str, Any] = {}
    """What the extensions keep."""
    removed: bool = False
    """Set for one whose sandbox did not end with its removal."""


class Container:
    def __init__(
        self, sandbox: dsec.AsyncSandbox, info: dsec.SandboxInfo, record: Record, events: Events
    ) -> None:
        assert info.main is not None
        self.id, self.sandbox, self.record = sandbox.id, sandbox, record
        self.info = info
        """As last seen. It is not current for the main process."""
        self.main = info.main
        self.exits = 0
        """How many runs this gateway has seen end."""
        self.fault = ""
        """Why its sandbox has ended, if not by its removal."""
        self.bind_fault = ""
        """Why its binds may lack what it wrote before its exit, which then has no code."""
        self.unreported: dict[str, str] = {}
        """Why execs have failed, by their ids, until their clients are sure to know."""
        self.removing = self.removed = self.is_being_restarted = False
        self.lock = asyncio.Lock()
        """Held for a start, a rename and a removal."""
        self.readers = 0
        self._events = events
        self._changed = asyncio.Event()

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def config(self) -> Config:
        return self.record.config

    @property
    def runs(self) -> int:
        """How many runs of the main process have begun."""
        return self.main.run.number if self.main.run else 0

    @property
    def state(self) -> str:
        """A pause that dsec made by itself is none here, as any call ends it."""
        if self.fault:
            return "dead"
        if self.main.state == "running":
            return "paused" if self.info.pause_reason in _PAUSED_BY_A_CLIENT else "running"
        return "removing" if self.removing else self.main.state

    @property
    def is_running(self) -> bool:
        """In the engine's sense, which includes a pause and the wait for a restart."""
        return self.state in ("running", "paused", "restarting")

    @property
    def exit_code(self) -> int:
        """That of its last run that ended."""
        main = self.main
        if self.bind_fault or (self.fault and main.state in ("running", "restarting")):
            return NO_EXIT_CODE
        if main.exit_code is None:
            return NO_EXIT_CODE if main.run and main.run.ended_at else 0
        return 128 if self.lacks_its_user else main.exit_code

    @property
    def error(self) -> str:
        if self.failed_to_start and not self.fault:
            return start_error(self.main.detail)
        detail = "" if self.main.state == "running" else self.main.detail
        return self.fault or self.bind_fault or detail

    @property
    def failed_to_start(self) -> bool:
        return self.main.run is not None and self.main.run.outcome == "not_started"

    @property
    def lacks_its_user(self) -> bool:
        """The engine takes this failed start for a fault of its own."""
        return self.failed_to_start and self.main.detail.endswith(_NO_USER)

    def require_running(self) -> None:
        match self.state:
            case "paused":
                raise dsec.Conflict(
                    f"Container {self.name} is paused, unpause the container before exec"
                )
            case "restarting":
                raise dsec.Conflict(
                    f"Container {self.id} is restarting, wait until the container is running"
                )
            case state if state != "running":
                why = f": {self.fault}" if self.fault else ""
                raise dsec.Conflict(f"container {self.id} is not running{why}")

    def report_failed_exec(self) -> None:
        """Raise, once, for a failed exec that was not inspected, as `fsync` does for a write.

        docker-py takes an error frame for output, and a broken connection for the output's end.
        """
        if self.unreported:
            id, why = self.unreported.popitem()
            raise dsec.Error(f"the output of the earlier exec {id} is not complete: {why}")

    async def process(self, run: int) -> dsec.AsyncProcess:
        """A run of the main process, from 0."""
        return await self.sandbox.process(f"main-{run + 1}" if run else "main", latest=False)

    async def refresh(self) -> None:
        """Learn of a pause that another client asked for."""
        if not self.fault:
            with suppress(dsec.NotFound):
                self.info = await self.sandbox.info()

    async def amend(self, **changes: Any) -> None:
        """Change fields of the record, by a note. `extra` adds to what that has."""
        await self.sandbox.note({RECORD: changes})
        self.record = amended(self.record, changes)

    def emit(self, action: str, /, **attributes: str) -> None:
        own = {**self.config.labels, "image": self.config.image, "name": self.name}
        self._events.emit("container", action, self.id, **own | attributes)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Keep its sandbox past a removal, while a client still gets the output."""
        self.readers += 1
        try:
            yield
        finally:
            self.readers -= 1
            self.notify()

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def until(self, is_met: Callable[[], object]) -> None:
        """Wait until a condition holds, or the container is removed or dead."""
        while not (is_met() or self.removed or self.fault):
            await self._changed.wait()

    async def until_ended(self, run: int) -> None:
        """Wait until the end of a run, from 0, may be reported."""
        await self.until(lambda: self.runs > run + 1 or self.main.state != "running")

    async def until_read(self) -> None:
        while self.readers:
            await self._changed.wait()

    async def until_removed(self) -> None:
        while not self.removed:
            await self._changed.wait()


def start_error(detail: str) -> str:
    """Say why a program did not start, in the words by which clients pick an exit code."""
    subject, _, reason = detail.rpartition(": ")
    if reason == _NO_USER:
        return f"unable to find user {subject}: no matching entries in passwd file"
    if reason == "command not found":
        is_path = "/" in subject
        reason = "no such file or directory" if is_path else "executable file not found in $PATH"
    reason = reason[:1].lower() + reason[1:]
    return f'unable to start container process: exec: "{subject}": {reason}: unknown'


def amended(record: Record, changes: dict[str, Any]) -> Record:
    return replace(record, **changes | {"extra": record.extra | changes.get("extra", {})})
