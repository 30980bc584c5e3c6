"""Implements `Sandbox.note`: a step while the sandbox lives, and an event after its end."""

from collections.abc import Mapping

from dsec._transport import paging
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec_events.api import node_calls, subjects, wire
from dsec_events.api.control_calls import History
from dsec_events.api.notes import LateNote, check_note
from dsec_events.masking.keys import MARK
from dsec_events.masking.masks import Mask
from dsec_events.masking.notes import mask_note
from dsec_events.model.errors import Conflict, SandboxEnded, SandboxLost
from dsec_events.model.steps import Note, Step, payloads_of


async def note(
    connection: Connection,
    node: NodeClient,
    data: object,
    id: str,
    secrets: Mapping[str, str] | None,
) -> None:
    check_note(data)
    if secrets:
        data = mask_note(Mask(secrets), data)
    try:
        await node.run_step(node_calls.Note(sandbox=node.sandbox, id=id, data=data))
    except (SandboxEnded, SandboxLost) as ended:
        history = await paging.history(connection, node.sandbox)
        has_secrets = node.has_secrets or _has_secrets(history)
        if step := next((each for each in history.steps if each.id == id), None):
            if not _could_be(step, data, is_masked=has_secrets):
                raise Conflict(
                    f"step {step.step} of sandbox {node.sandbox} has the id {id!r} and other "
                    "arguments; use a new id"
                ) from None
            return
        if has_secrets and secrets is None:
            raise type(ended)(
                f"{ended}, and dsec no longer has its secrets to mask in the note. Give `note` "
                "their values as `secrets`.",
                reason=ended.reason,
            ) from None
        late = LateNote(id=node.sandbox, call=id, data=data, masked=True)
        await connection.call(subjects.NOTE, late, dict)


def _could_be(step: Step, data: object, *, is_masked: bool) -> bool:
    """Whether a step is this note, sent before. One that its node masked cannot be compared."""
    if not isinstance(step.action, Note):
        return False
    recorded = wire.encode(step.action.data)
    return recorded == wire.encode(data) or (is_masked and MARK.encode() in recorded)


def _has_secrets(history: History) -> bool:
    """Whether the sandbox was given secrets or keys, or its record has masked any."""
    spec = history.events[0].data["spec"]
    texts = wire.encode([spec["env"], [step.action for step in history.steps]])
    payloads = (each for step in history.steps for each in payloads_of(step))
    return (
        bool(spec.get("secret_names")) or MARK.encode() in texts or any(p.masked for p in payloads)
    )
