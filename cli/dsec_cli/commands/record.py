"""The `note` and `reward` commands, which add to a sandbox's record."""

import sys
from typing import Annotated, Any

import msgspec
import typer

import dsec
from dsec_cli.commands import options
from dsec_events.api.grades import MAX_REWARD_CALL_BYTES
from dsec_events.model.errors import InvalidRequest


def note(
    id: options.SandboxId,
    data: Annotated[
        str, typer.Argument(metavar="JSON", show_default=False, help="Or -, to read stdin.")
    ],
    note_id: Annotated[
        str | None, typer.Option("--id", help="A note with this id is kept only once.")
    ] = None,
) -> None:
    """Keep JSON, such as a model's message, between a sandbox's steps.

    Example: dsec note 3f9c1a7e5b2d8c40 '{"role": "user", "content": "Fix the bug."}'
    """
    value = _parse(data, "the note", Any)
    with dsec.Client() as client:
        client.get(id).note(value, id=note_id)


def reward(
    id: options.SandboxId,
    value: Annotated[
        float,
        typer.Argument(metavar="REWARD", show_default=False, help="Put -- before one below 0."),
    ],
    grader: Annotated[
        str, typer.Option(metavar="NAME", help="Each grader gives a sandbox one reward.")
    ] = "judge",
    metadata: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="An object, such as the reasons. Or -, to read stdin."),
    ] = None,
) -> None:
    """Record your own judge's reward for a sandbox, however long ago it ended.

    Example: dsec reward 3f9c1a7e5b2d8c40 0.5 --grader style --metadata '{"why": "no tests"}'
    """
    reasons = None if metadata is None else _parse(metadata, "--metadata", dict)
    with dsec.Client() as client:
        client.record_reward(id, value, grader=grader, metadata=reasons)


def _parse(text: str, what: str, kind: Any) -> Any:
    data = sys.stdin.buffer.read(MAX_REWARD_CALL_BYTES + 1) if text == "-" else text
    if len(data) > MAX_REWARD_CALL_BYTES:
        raise InvalidRequest(f"{what} is too large: it has over {MAX_REWARD_CALL_BYTES:,} bytes")
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"cannot read {what}: {error}") from None
