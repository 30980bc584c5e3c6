"""envd's `Process` service: commands and terminals."""

import asyncio
import signal
from collections.abc import AsyncIterator
from typing import Annotated

from msgspec import Meta, field

import dsec
from dsec_gateways.e2b import connect
from dsec_gateways.e2b.accounts import BASH, exists
from dsec_gateways.e2b.commands import Command
from dsec_gateways.e2b.errors import Code, Failure, unsupported
from dsec_gateways.e2b.messages import Message
from dsec_gateways.e2b.outages import reporting_outages
from dsec_gateways.e2b.routes import Call, Routes
from dsec_gateways.e2b.state import SANDBOXES

_SIGNALS = {"SIGNAL_SIGKILL": 9, 9: 9, "SIGNAL_SIGTERM": 15, 15: 15}
_BY_SIGNAL = 128
_Side = Annotated[int, Meta(ge=0, le=0xFFFF)]

routes = Routes()


class Config(Message, frozen=True):
    cmd: Annotated[str, Meta(min_length=1)]
    args: tuple[str, ...] = ()
    envs: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None


class Size(Message, frozen=True):
    rows: _Side = 0
    cols: _Side = 0


class Terminal(Message, frozen=True):
    size: Size = Size()


class Start(Message, frozen=True):
    process: Config
    pty: Terminal | None = None
    tag: str | None = None
    stdin: bool = True


class Selector(Message, frozen=True):
    pid: int | None = None
    tag: str | None = None


class Selecting(Message, frozen=True):
    process: Selector


class Input(Message, frozen=True):
    stdin: bytes | None = None
    pty: bytes | None = None


class Data(Message, frozen=True):
    input: Input


class SendInput(Selecting, frozen=True):
    input: Input


class StreamInput(Message, frozen=True):
    start: Selecting | None = None
    data: Data | None = None


class SendSignal(Selecting, frozen=True):
    signal: str | int = 0


class Update(Selecting, frozen=True):
    pty: Terminal | None = None


@routes.server_stream("process.Process/Start", Start)
async def start(call: Call, asked: Start, send: connect.Send) -> None:
    async with reporting_outages(call):
        await _follow(await _start(call, asked), send)


async def _start(call: Call, asked: Start) -> Command:
    config, size = asked.process, (asked.pty or Terminal()).size
    name, cwd = (await call.account()).name, await _directory(call, config.cwd)
    program = await _program(call, config.cmd)
    return await call.sandbox.commands.start(
        [program, *config.args],
        asked.tag,
        user=call.user,
        cwd=cwd,
        env={"USER": name, "LOGNAME": name} | config.envs,
        stdin=None if asked.stdin or asked.pty else b"",
        tty=asked.pty is not None,
        rows=size.rows,
        columns=size.cols,
        timeout=connect.timeout_of(call.request),
        timeout_kills="group",
    )


@routes.server_stream("process.Process/Connect", Selecting)
async def reconnect(call: Call, asked: Selecting, send: connect.Send) -> None:
    async with reporting_outages(call):
        await _follow(await _find(call, asked), send)


@routes.unary("process.Process/List", Message)
async def list_processes(call: Call, _: Message) -> object:
    def describe(command: Command) -> object:
        envs = {k: v for k, v in command.env.items() if k not in ("USER", "LOGNAME")}
        config = Config(command.argv[0], tuple(command.argv[1:]), envs, command.cwd)
        return {"pid": command.pid, "config": config} | (
            {"tag": command.tag} if command.tag else {}
        )

    await call.request.app[SANDBOXES].get(call.sandbox.id, fresh=True)  # it may have ended
    return {"processes": [*map(describe, await call.sandbox.commands.running())]}


@routes.unary("process.Process/SendInput", SendInput)
async def send_input(call: Call, asked: SendInput) -> object:
    await _write(await _find(call, asked), asked.input)
    return {}


@routes.client_stream("process.Process/StreamInput", StreamInput)
async def stream_input(call: Call, messages: AsyncIterator[StreamInput]) -> object:
    command = None
    async for message in messages:
        if message.start:
            command = await _find(call, message.start)
        elif message.data:
            if command is None:
                raise Failure(Code.INVALID, "the stream must first name its process")
            await _write(command, message.data.input)
    return {}


@routes.unary("process.Process/CloseStdin", Selecting)
async def close_stdin(call: Call, asked: Selecting) -> object:
    command = await _find(call, asked)
    if command.has_terminal:
        raise Failure(Code.INVALID, "a terminal's input cannot be closed; send it Ctrl-D")
    command.has_stdin = False
    await command.process.close_stdin()
    return {}


@routes.unary("process.Process/SendSignal", SendSignal)
async def send_signal(call: Call, asked: SendSignal) -> object:
    if asked.signal not in _SIGNALS:
        raise unsupported("other signals than SIGKILL and SIGTERM")
    command = await _find(call, asked)
    await command.process.signal(_SIGNALS[asked.signal])
    command.is_killed |= _SIGNALS[asked.signal] == 9
    return {}


@routes.unary("process.Process/Update", Update)
async def update(call: Call, asked: Update) -> object:
    command = await _find(call, asked)
    if asked.pty:
        if not command.has_terminal:
            raise Failure(Code.INVALID, f"process {command.pid} has no terminal")
        await command.process.resize(asked.pty.size.rows, asked.pty.size.cols)
    return {}


async def _program(call: Call, program: str) -> str:
    """The SDKs ask for Bash, which E2B installs in every template. Here an image may lack it."""
    accounts = call.sandbox.accounts
    if program != BASH or (accounts and accounts.has_bash):
        return program
    return BASH if await exists(call.sandbox.handle, BASH) else "/bin/sh"


async def _directory(call: Call, given: str | None) -> str:
    """A missing directory is an error in E2B, and would be an exit code here."""
    cwd = await call.resolve(given)
    if (given or call.user) and not await exists(call.sandbox.handle, f"{cwd}/"):
        raise Failure(Code.INVALID, f"cwd {cwd!r} does not exist, or is no directory")
    return cwd


async def _find(call: Call, asked: Selecting) -> Command:
    pid, tag = asked.process.pid, asked.process.tag
    for command in await call.sandbox.commands.running():
        if command.pid == pid or (tag and command.tag == tag):
            return command
    raise Failure(Code.NOT_FOUND, f"process {tag or pid} not found")


async def _write(command: Command, given: Input) -> None:
    data = given.pty if command.has_terminal else given.stdin
    if data is None:
        wanted = "pty" if command.has_terminal else "stdin"
        raise Failure(Code.INVALID, f"process {command.pid} takes its input as `{wanted}`")
    if not command.has_stdin:
        raise Failure(Code.INVALID, f"the stdin of process {command.pid} is closed or not enabled")
    await command.process.write(data)


async def _follow(command: Command, send: connect.Send) -> None:
    with command.followed() as events:
        await send({"event": {"start": {"pid": command.pid}}})
        while True:
            try:
                async with asyncio.timeout(connect.KEEPALIVE_SECONDS):
                    event = await events.get()
            except TimeoutError:
                await send({"event": {"keepalive": {}}})
                continue
            match event:
                case dsec.Output():
                    source = "pty" if command.has_terminal else event.source
                    await send({"event": {"data": {source: event.data}}})
                case dsec.Result():
                    return await send({"event": {"end": _ending(event)}})
                case _:
                    raise event


def _ending(result: dsec.Result) -> dict[str, object]:
    """A process's end in Go's terms, in which a signal gives the exit code -1."""
    if result.outcome == "timed_out":
        raise Failure(Code.TIMED_OUT, "the command's timeout has passed")
    exited, code = result.outcome == "exited", result.exit_code
    status = f"exit status {code}"
    if not exited:
        status = f"signal: {(signal.strsignal(code - _BY_SIGNAL) or 'unknown').lower()}"
    ending = {"exitCode": code if exited else -1, "exited": exited, "status": status}
    return ending | {"error": status} if code else ending
