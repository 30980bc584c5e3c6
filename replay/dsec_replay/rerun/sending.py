"""A recorded step, as the call that does it again."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from msgspec.structs import asdict, replace

from dsec.line import Line
from dsec_events import calls, steps
from dsec_events.calls import CHUNK_BYTES, StepState, unescape
from dsec_events.steps import Payload, Step
from dsec_replay.rerun.secrets import Secrets


async def begin(line: Line, step: Step, secrets: Secrets, *, offline: bool) -> StepState:
    """Return once the node has the step. It keeps its id, by which later steps may name it."""
    action, text = step.action, secrets.text
    head: dict[str, Any] = {"sandbox": line.sandbox, "id": step.id, "wait": 0}
    user = action.user and text(action.user)
    call: calls.StepCall
    content: Payload | None = None
    match action:
        case steps.Run(command=command, stdin=content):
            fields: dict[str, Any] = asdict(action) | {
                "command": text(command) if isinstance(command, str) else (*map(text, command),),
                "env": {name: unescape(text(value)) for name, value in action.env.items()},
                "cwd": action.cwd and text(action.cwd),
                "user": user,
                "files": {},
            }
            del fields["stdin"]
            call = calls.Run(**head, **fields)
            if action.files:
                files = {path: await _whole(secrets, each) for path, each in action.files.items()}
                stdin = None if content is None else await _whole(secrets, content)
                return await line.begin_with_files(call, stdin, files)
        case steps.Write(content=content):
            call = calls.Write(**head, path=text(action.path), mode=action.mode, user=user)
        case steps.Unpack(archive=content):
            call = calls.Unpack(**head, path=text(action.path), user=user)
        case steps.Remove(recursive=recursive):
            call = calls.Remove(**head, path=text(action.path), recursive=recursive, user=user)
        case steps.Feed(content=content):
            call = calls.Feed(**head, process=action.process, close=action.close)
        case steps.Signal():
            call = calls.Signal(**head, process=action.process, signal=action.signal)
        case steps.Snapshot(include=include):
            # Without its key, or builds would take the replay's layer for the original's.
            call = calls.Snapshot(
                **head,
                exclude=tuple(map(text, action.exclude)),
                include=include and tuple(map(text, include)),
                max_bytes=action.max_bytes,
                trusted=action.trusted,
                inherited=action.inherited,
                refuse_secrets=action.refuse_secrets,
                # The hidden tests are no part of the rollout, and another cluster lacks them.
                submission=action.submission and replace(action.submission, tests=()),
            )
        case steps.SetNetwork():
            call = calls.SetNetwork(**head, network="none" if offline else action.network)
        case steps.WriteConsole(content=content):
            call = calls.WriteConsole(**head)
    if content is None:
        return await line.begin(call)
    if content.size <= CHUNK_BYTES:
        return await line.begin(call, await _whole(secrets, content))
    return await line.begin(call, partial(_in_chunks, secrets, content))


async def _whole(secrets: Secrets, payload: Payload) -> bytes:
    return b"".join([chunk async for chunk in secrets.chunks(payload)])


async def _in_chunks(secrets: Secrets, payload: Payload) -> AsyncIterator[memoryview]:
    async for chunk in secrets.chunks(payload):
        for at in range(0, len(chunk), CHUNK_BYTES):
            yield memoryview(chunk)[at : at + CHUNK_BYTES]
