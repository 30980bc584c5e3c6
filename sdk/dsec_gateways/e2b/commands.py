"""A sandbox's running commands, and the clients that follow each.

A command is `lossless`, so its followers get all of its output, however much. It would stall with
no reader, so the gateway reads it whether or not anyone follows, as envd does.
"""

import asyncio
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Unpack

import dsec
from dsec.actions import Run
from dsec.concurrency import gather
from dsec.process import StartOptions
from dsec_gateways.server import Tasks

NO_PID = 1 << 22
"""Above all of Linux's. It stands for a command that ended before its own was known."""

_PREFIX = "e2b:"

Event = dsec.Output | dsec.Result | Exception
Follower = asyncio.Queue[Event]


@dataclass(eq=False, slots=True)
class Command:
    process: dsec.AsyncProcess
    pid: int
    argv: Sequence[str]
    env: dict[str, str]
    cwd: str | None
    has_terminal: bool
    has_stdin: bool
    is_killed: bool = False
    followers: set[Follower] = field(default_factory=set)

    @property
    def tag(self) -> str | None:
        return self.process.id.split(":", 2)[2] or None

    @contextmanager
    def followed(self) -> Iterator[Follower]:
        """Give a queue of its output from now on, and then of its result or an error."""
        self.followers.add(follower := Follower(maxsize=1))
        try:
            yield follower
        finally:
            self.drop(follower)

    def drop(self, follower: Follower) -> None:
        self.followers.discard(follower)
        with suppress(asyncio.QueueEmpty):
            follower.get_nowait()  # the reader may be waiting for room

    async def publish(self, event: Event) -> None:
        for follower in list(self.followers):
            if follower in self.followers:
                await follower.put(event)


class Commands:
    def __init__(self, sandbox: dsec.AsyncSandbox, tasks: Tasks, *, is_new: bool) -> None:
        self._sandbox = sandbox
        self._tasks = tasks
        self._running: dict[str, Command] = {}
        self._starting: set[str] = set()
        self._knows_all = is_new
        self._adopting = asyncio.Lock()

    async def start(
        self, argv: Sequence[str], tag: str | None, **options: Unpack[StartOptions]
    ) -> Command:
        """Start a command. Follow it before the next `await`, so as to miss none of its output."""
        await self.running()
        options["id"] = id = f"{_PREFIX}{secrets.token_hex(8)}:{tag or ''}"
        options["lossless"] = True
        self._starting.add(id)
        try:
            process = await self._sandbox.start(argv, **options)
            pid = await process.pid()
        except BaseException:
            self._knows_all = False  # it may have started
            self._tasks.start(self.adopt())
            raise
        finally:
            self._starting.remove(id)
        env, cwd = dict(options.get("env") or {}), str(options["cwd"])
        has_terminal, has_stdin = options.get("tty", False), options.get("stdin") is None
        return self._read(Command(process, pid or NO_PID, argv, env, cwd, has_terminal, has_stdin))

    async def running(self) -> list[Command]:
        """Return the commands that have not ended, also those that an earlier gateway started."""
        async with self._adopting:
            if not self._knows_all:
                await gather(map(self._adopt, await self._sandbox.steps(running=True)))
                self._knows_all = True
        return [each for each in self._running.values() if not each.is_killed]

    def end_streams(self, error: Exception) -> None:
        """Give each follower an error. The commands go on, and can be followed again."""
        for command in self._running.values():
            for follower in list(command.followers):
                command.drop(follower)
                follower.put_nowait(error)

    async def adopt(self) -> None:
        with suppress(dsec.Error):  # the sandbox's next call tries again
            await self.running()

    async def _adopt(self, step: dsec.Step) -> None:
        run, is_known = step.action, step.id in self._running.keys() | self._starting
        if isinstance(run, Run) and step.id.startswith(_PREFIX) and not is_known:
            process = await self._sandbox.process(step.id)
            if pid := await process.pid():
                argv, has_stdin = run.command, run.stdin is None
                command = Command(process, pid, argv, run.env, run.cwd, run.tty, has_stdin)
                self._read(command, *await process.output_sizes())

    def _read(self, command: Command, stdout: int = 0, stderr: int = 0) -> Command:
        self._running[command.process.id] = command
        self._tasks.start(self._relay(command, {"stdout": stdout, "stderr": stderr}))
        return command

    async def _relay(self, command: Command, offsets: dict[str, int]) -> None:
        end: Event
        try:
            async for output in command.process.output(**offsets):
                _check_complete(offsets[output.source], output.offset)
                offsets[output.source] += len(output.data)
                await command.publish(output)
            end = await command.process.wait()
            _check_complete(sum(offsets.values()), end.stdout_size + end.stderr_size)
        except Exception as error:
            end, self._knows_all = error, False
        self._running.pop(command.process.id, None)
        await command.publish(end)


def _check_complete(read: int, written: int) -> None:
    if read < written:
        raise dsec.OutputDropped("a part of the command's output went to another reader")
