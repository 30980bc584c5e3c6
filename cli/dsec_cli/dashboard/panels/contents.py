"""An opened step: its command, input and output. Long texts come in parts."""

import math
from typing import Any

from dsec._transport import paging
from dsec._transport.node_client import NodeClient
from dsec.process import PAST_THE_END, read_output
from dsec_cli.dashboard.panels.messages import indented, message_of
from dsec_cli.dashboard.panels.steps import command_of, read_steps
from dsec_cli.dashboard.panels.view import View, given
from dsec_cli.dashboard.source import Source
from dsec_events.api import subjects
from dsec_events.api.control_calls import DownloadChunk, History, ReadPayload
from dsec_events.model.errors import NotFound
from dsec_events.model.main_process import restarts_before
from dsec_events.model.steps import Note, Payload, Run, Step, Unpack, input_of
from dsec_replay.jsonwriter import readable
from dsec_replay.timelines import describe_step

PART_BYTES = 256 << 10
LINE_BYTES = 4096
"""A part goes on for up to this much more, to end with a line."""

"""A read from here gives no bytes, but says where the output ends."""
_LATER = "The output will be shown once the command has ended."
_SETTINGS = ("cwd", "user", "shell", "timeout", "cpu_timeout", "background", "tty")


async def step(source: Source, view: View) -> object:
    """Describe a step. `contents` names its texts, which `part` reads."""
    found = await _find(source, view)
    action, result = found.action, found.result
    if isinstance(action, Note):
        return {"final": True, "message": message_of(action.data), "json": indented(action.data)}
    reply: dict[str, Any] = {
        "final": result is not None,
        "contents": [*_payloads(found)],
        "problem": result and result.problem,
        "settings": {"id": found.id},
    }
    if not isinstance(action, Run):
        return reply | {"description": describe_step(found)}
    reply["settings"] |= {name: value for name in _SETTINGS if (value := getattr(action, name))}
    reply["settings"] |= {f"${name}": value for name, value in action.env.items()} | action.labels
    reply["command"] = command_of(action)
    return reply if result else reply | await _so_far(source, found, action)


async def part(source: Source, view: View) -> object:
    """Read the part `view.page` of one of a step's contents."""
    found, name = await _find(source, view), given(view.name, "content")
    if (payload := _payloads(found).get(name)) is None:
        raise NotFound(f"step {found.step} has no {name:.200}")
    offset = (view.page - 1) * PART_BYTES
    data = await _read(source, found, payload, offset, PART_BYTES + LINE_BYTES)
    start, end = _boundary(data, 0) if offset else 0, _boundary(data, PART_BYTES)
    text = data[start:end]
    if (cut := getattr(found.result, f"{name}_cut", None)) is not None:
        at, is_last = cut - offset - start, offset + end >= payload.size
        if 0 <= at < len(text) + is_last:
            dropped = getattr(found.result, f"{name}_size") - payload.size
            gap = f"\n[{dropped:,} bytes are missing here: they were past max_output]\n"
            text = text[:at] + gap.encode() + text[at:]
    parts = math.ceil(payload.size / PART_BYTES)
    return {"final": True, "text": _text(text), "size": payload.size, "parts": parts}


async def _find(source: Source, view: View) -> Step:
    number = given(view.step, "step")
    for found in await read_steps(source, given(view.serial, "sandbox"), number, number):
        return found
    raise NotFound(f"this sandbox has no step {number}")


def _payloads(step: Step) -> dict[str, Payload]:
    action, result = step.action, step.result
    found: dict[str, Payload | None] = {}
    if isinstance(action, Run):
        found |= {f"input file {readable(path)}": each for path, each in action.files.items()}
    if not isinstance(action, Unpack):
        found["stdin" if isinstance(action, Run) else "content"] = input_of(action)
    if result is not None:
        # A stream may have been dropped whole.
        found["stdout"] = (result.stdout or Payload(0)) if result.stdout_size else None
        found["stderr"] = (result.stderr or Payload(0)) if result.stderr_size else None
        found |= {f"output file {readable(path)}": each for path, each in result.files.items()}
    return {name: each for name, each in found.items() if each is not None}


async def _read(source: Source, step: Step, payload: Payload, offset: int, length: int) -> bytes:
    if payload.blob is None:
        return payload.data[offset : offset + length]
    data = b""
    while len(data) < min(length, payload.size - offset):
        call = ReadPayload(
            id=step.sandbox_id,
            serial=step.serial,
            step=step.step,
            blob=payload.blob,
            offset=offset + len(data),
        )
        chunk, body = await source.call_for_body(subjects.PAYLOAD, call, DownloadChunk)
        data += body[: length - len(data)]
        if not chunk.more:
            break
    return data


def _boundary(data: bytes, at: int) -> int:
    """Where a part that is due to end `at` does end: after a line, or else after a character."""
    if (newline := data.find(b"\n", at, at + LINE_BYTES)) >= 0:
        return newline + 1
    return next((n for n in range(at, at + 4) if n >= len(data) or data[n] >> 6 != 0b10), at)


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


async def _so_far(source: Source, step: Step, run: Run) -> dict[str, object]:
    """Read the end of a running command's output from its node, without affecting the sandbox."""
    (sandbox,) = await source.sql("SELECT state FROM sandboxes WHERE serial = ?", step.serial)
    if sandbox["state"] == "ended":
        return {"withheld": "The sandbox has ended, and no result of this command is recorded."}
    if sandbox["state"] != "running":
        return {"withheld": f"The sandbox is {sandbox['state']}, so its output cannot be read now."}
    if run.lossless:
        return {"withheld": f"{_LATER} With lossless=True, a read would take it from its reader."}
    node = NodeClient(await source.connect(), step.sandbox_id, step.node)
    history = await source.call(subjects.HISTORY, paging.events_only(step.sandbox_id), History)
    was_given_secrets = history.events[0].data["spec"].get("secret_names")
    # A node of an older release never says `has_secrets`.
    if was_given_secrets or (await node.step_state(step.id)).has_secrets:
        return {"withheld": f"{_LATER} The sandbox has secrets, which only the record masks."}
    ends, _ = await read_output(node, step.id, PAST_THE_END, PAST_THE_END, 0)
    stdout, stderr = (max(0, end.offset - PART_BYTES) for end in ends)
    tails, _ = await read_output(node, step.id, stdout, stderr, 0)
    so_far = {name: "…" * bool(at) + _text(data[:PART_BYTES]) for name, at, data in tails if data}
    # Each read restarts the idle timer, which only a main process leaves running.
    once = restarts_before(step.id) is not None
    return {"final": once, "so_far": so_far}
