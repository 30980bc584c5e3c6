"""Turns a recorded step into the node call that repeats it."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from msgspec.structs import asdict, replace

from dsec._transport.node_client import NodeClient
from dsec_events.api import node_calls, node_verbs
from dsec_events.api.node_calls import CHUNK_BYTES, StepState, unescape
from dsec_events.model import steps
from dsec_events.model.steps import Payload, Step
from dsec_replay.rerun.secrets import Secrets


async def begin(node: NodeClient, step: Step, secrets: Secrets, *, offline: bool) -> StepState:
    """Begin the step again. It keeps its id, by which later steps may name it."""
    unmask = partial(secrets.text, step.step)
    action = steps.map_text(step.action, unmask)
    if isinstance(action, steps.Recover):  # a rewind too ends all processes
        action = steps.Rewind(to=action.to)
    content, kind = steps.input_of(action), node_verbs.BY_VERB[action.kind]
    fields: dict[str, Any] = {
        name: value for name, value in asdict(action).items() if name in kind.__struct_fields__
    }
    match action:  # where the call is no copy of the action
        case steps.Run():
            env = {name: unescape(unmask(value)) for name, value in action.env.items()}
            fields |= {"env": env, "files": {}}
        case steps.Snapshot(submission=submission):
            # Without its key, or builds would take the replay's layer for the original's.
            fields |= {"key": None, "memory": False, "group": None, "volume_submission": None}
            # The hidden tests are no part of the rollout, and another cluster lacks them.
            fields["submission"] = submission and replace(submission, tests=())
        case steps.SetNetwork() if offline:
            fields["network"] = "none"
    assert issubclass(kind, node_calls.StepCall)
    call = kind(sandbox=node.sandbox, id=step.id, wait=0, **fields)
    if isinstance(action, steps.Run) and action.files:
        assert isinstance(call, node_calls.Run)
        files = {path: await _whole(secrets, each) for path, each in action.files.items()}
        stdin = None if content is None else await _whole(secrets, content)
        return await node.begin_with_files(call, stdin, files)
    if content is None:
        return await node.begin(call)
    if content.size <= CHUNK_BYTES:
        return await node.begin(call, await _whole(secrets, content))
    return await node.begin(call, partial(_in_chunks, secrets, content))


async def _whole(secrets: Secrets, payload: Payload) -> bytes:
    return b"".join([chunk async for chunk in secrets.chunks(payload)])


async def _in_chunks(secrets: Secrets, payload: Payload) -> AsyncIterator[memoryview]:
    async for chunk in secrets.chunks(payload):
        for at in range(0, len(chunk), CHUNK_BYTES):
            yield memoryview(chunk)[at : at + CHUNK_BYTES]
