"""Implements `Sandbox.note`: a step while the sandbox lives, and an event after its end."""

from collections.abc import Mapping

from dsec._transport import paging
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.late_secrets import late_mask
from dsec_events.api import node_calls, subjects, wire
from dsec_events.api.notes import LateNote, check_note
from dsec_events.masking.keys import MARK
from dsec_events.masking.masks import Mask
from dsec_events.masking.notes import mask_note
from dsec_events.model.errors import Conflict, SandboxEnded, SandboxLost
from dsec_events.model.steps import Note, Step


async def note(
    connection: Connection,
    node: NodeClient,
    data: object,
    id: str,
    secrets: Mapping[str, str] | None,
) -> None:
    check_note(data)
    sent = mask_note(Mask(secrets), data) if secrets else data
    try:
        await node.run_step(node_calls.Note(sandbox=node.sandbox, id=id, data=sent))
    except (SandboxEnded, SandboxLost) as ended:
        history = await paging.history(connection, node.sandbox)
        mask = await late_mask(connection, node, history, secrets)
        if step := next((each for each in history.steps if each.id == id), None):
            if not _could_be(step, sent, is_masked=mask is None or bool(mask.values)):
                raise Conflict(
                    f"step {step.step} of sandbox {node.sandbox} has the id {id!r} and other "
                    "arguments; use a new id"
                ) from None
            return
        if mask is None:
            raise type(ended)(
                f"{ended}, and dsec no longer has its secrets to mask in the note. Give `note` "
                "their values as `secrets`.",
                reason=ended.reason,
            ) from None
        late = LateNote(id=node.sandbox, call=id, data=mask_note(mask, data), masked=True)
        await connection.call(subjects.NOTE, late, dict)


def _could_be(step: Step, data: object, *, is_masked: bool) -> bool:
    """Whether a step is this note, sent before. One that its node masked cannot be compared."""
    if not isinstance(step.action, Note):
        return False
    recorded = wire.encode(step.action.data)
    return recorded == wire.encode(data) or (is_masked and MARK.encode() in recorded)
