"""How notes are read as messages, and long texts are cut into parts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsec_cli.dashboard.panels import contents
from dsec_cli.dashboard.panels.messages import message_of, shortened

CALL = ("call", 'bash {"cmd": "ls"}')
THOUGHT, SAID = ("reasoning", "Hm."), ("text", "Look.")
WORDS = st.sampled_from(
    [
        "role",
        "source",
        "content",
        "message",
        "text",
        "type",
        "tool_use",
        "tool_result",
        "tool_calls",
        "function",
        "name",
        "arguments",
        "input",
        "reasoning",
    ]
)
JSON = st.recursive(
    st.none() | st.integers() | WORDS | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner),
    max_leaves=12,
)


@pytest.mark.parametrize(
    "note",
    [
        {
            "role": "assistant",
            "reasoning_content": "Hm.",
            "content": "Look.",
            "tool_calls": [{"function": {"name": "bash", "arguments": '{"cmd": "ls"}'}}],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "text", "text": "Look."},
                {"type": "tool_use", "name": "bash", "input": {"cmd": "ls"}},
            ],
        },
        {
            "role": "assistant",
            "content": [{"type": "reasoning", "reasoning": "Hm."}, {"text": "Look."}],
            "tool_calls": [{"function": "bash", "arguments": {"cmd": "ls"}}],
        },
        {
            "source": "agent",
            "reasoning_content": "Hm.",
            "message": "Look.",
            "tool_calls": [{"function_name": "bash", "arguments": {"cmd": "ls"}}],
        },
    ],
    ids=["openai", "anthropic", "inspect", "atif"],
)
def test_each_format_of_message_reads_the_same(note):
    assert [(each.kind, each.text) for each in message_of(note).blocks] == [THOUGHT, SAID, CALL]


@given(JSON | st.dictionaries(WORDS, JSON).map(lambda note: note | {"role": "user"}))
def test_any_note_shows_something_and_its_row_is_short(note):
    assert message_of(note).blocks
    assert sum(len(each.text) for each in shortened(message_of(note), 100).blocks) <= 102


@given(st.text("aé€😀\n", max_size=60), st.integers(0, 60))
def test_a_part_ends_where_the_next_begins_and_between_characters(text, at):
    data = text.encode()
    end = contents._boundary(data, at)
    assert end == at + contents._boundary(data[at:], 0)
    assert data[:end].decode() + data[end:].decode() == text
