"""Answers `dsec.sandbox.note`, for a sandbox that has ended. Until then, its node takes notes."""

from dsec_events.api.notes import LateNote, check_note
from dsec_events.fold import notes
from dsec_events.fold.verdicts import SetAside
from dsec_events.masking.keys import withheld
from dsec_events.model.errors import Conflict, Error, InvalidRequest, QuotaExceeded
from dsec_events.model.events import Noted
from dsec_events.model.state import Sandbox, State
from dsec_services.intake import replies
from dsec_services.runtime.service import AppendThen, Incoming, Outputs


def record_note(state: State, call: Incoming) -> Outputs:
    args = call.parse(LateNote)
    check_note(args.data)
    sandbox = replies.find(state, call.project, args.id)
    if sandbox.end_reason is None:
        raise Conflict(f"sandbox {args.id} has not ended, so send the note to its node")
    if has_secrets(state, sandbox) and not args.masked:
        raise InvalidRequest(
            f"sandbox {args.id} has ended, and dsec no longer has its secrets. Take them out of "
            "the note, and send it with `masked`."
        )
    event = Noted(call.project, args.id, args.call, args.data)
    if notes.check_note(sandbox, event) is not None:
        return [call.answer(_refusal(sandbox, event) or {})]

    def answer(_: object) -> Outputs:
        if (latest := state.project(call.project).sandboxes.get(args.id)) is None:
            return [call.answer(replies.missing(args.id))]
        return [call.answer(_refusal(latest, event) or {})]

    return [AppendThen(event, answer)]


def has_secrets(state: State, sandbox: Sandbox) -> bool:
    spec = state.request_of(sandbox).spec
    return bool(spec.secret_names or withheld(spec.env) or sandbox.other_secrets)


def _refusal(sandbox: Sandbox, event: Noted) -> Error | None:
    """Why the sandbox does not have this note, if it does not."""
    if notes.fingerprint(event) in sandbox.late_notes:
        return None
    if notes.check_note(sandbox, event) is SetAside.ID_TAKEN:
        return Conflict(f"sandbox {sandbox.id} has another note with the id {event.call!r}")
    return QuotaExceeded(
        f"after its end, sandbox {sandbox.id} takes at most {notes.MAX_LATE_NOTES} notes, with "
        f"{notes.MAX_LATE_BYTES:,} bytes together. Send notes before the stop."
    )
