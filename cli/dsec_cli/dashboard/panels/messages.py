"""Reads a note as a model's message: OpenAI's, Anthropic's, Inspect's or Harbor's (ATIF)."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct


class Block(Struct, frozen=True):
    kind: Literal["text", "reasoning", "call", "json"]
    text: str


class Message(Struct, frozen=True):
    role: str
    blocks: list[Block]


def indented(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2)


def message_of(note: Any) -> Message:
    """Pick out a note's role, text and tool calls. Any other JSON is shown as it is."""
    match note:
        case {"role": str(role)} | {"source": str(role)}:
            blocks = [block for block in _blocks(note) if block.text]
            return Message(role[:40], blocks or [Block("json", indented(note))])
        case str():
            return Message("note", [Block("text", note)])
    return Message("note", [Block("json", indented(note))])


def shortened(message: Message, limit: int) -> Message:
    """Keep the first `limit` characters. Each block counts as at least a line."""
    blocks: list[Block] = []
    for block in message.blocks:
        if limit <= 0:
            return Message(message.role, [*blocks, Block("text", "…")])
        blocks.append(Block(block.kind, block.text[:limit] + "…" * (len(block.text) > limit)))
        limit -= max(len(block.text), 80)
    return Message(message.role, blocks)


def _blocks(note: dict[str, Any]) -> Iterator[Block]:
    if isinstance(reasoning := note.get("reasoning_content"), str):
        yield Block("reasoning", reasoning)
    yield from _content(note.get("content", note.get("message")))
    if isinstance(calls := note.get("tool_calls"), list):
        yield from map(_call, calls)


def _content(part: Any) -> Iterator[Block]:
    match part:
        case None:
            pass
        case list():
            for each in part:
                yield from _content(each)
        case str(text) | {"text": str(text)}:
            yield Block("text", text)
        case {"reasoning": str(text)} | {"thinking": str(text)}:
            yield Block("reasoning", text)
        case {"type": "tool_use"}:
            yield _call(part)
        case {"type": "tool_result", "content": content}:
            yield from _content(content)
        case {"type": str(kind)}:  # such as an image
            yield Block("text", f"[{kind}]")
        case _:
            yield Block("json", indented(part))


def _call(call: Any) -> Block:
    match call:
        case (
            {"function": {"name": str(name), "arguments": arguments}}
            | {"function": str(name), "arguments": arguments}
            | {"function_name": str(name), "arguments": arguments}
            | {"name": str(name), "input": arguments}
        ):
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            return Block("call", f"{name} {arguments}")
    return Block("json", indented(call))
