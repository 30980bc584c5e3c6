"""The table of step kinds agrees with the calls and the actions that `dsec_events` declares."""

from typing import get_args

from dsec_events.api import node_calls, node_verbs
from dsec_events.model import steps
from dsec_nodes.exec.step_kinds import KINDS


def test_every_step_call_and_every_action_has_its_kind():
    verbs = {
        verb for verb, call in node_verbs.BY_VERB.items() if issubclass(call, node_calls.StepCall)
    }
    # The steps of `run_many` are of the kind `run`, and only the node begins a `recover`.
    assert KINDS.keys() - {"recover"} == verbs - {node_calls.RunMany.verb}
    assert {kind.action for kind in KINDS.values()} == set(get_args(steps.AnyAction))


def test_an_action_keeps_every_argument_of_its_call():
    """Fields are copied by name, so one that the action lacks would be dropped silently."""
    not_arguments = {*node_calls.InputCall.__struct_fields__, "typed"}
    for verb in KINDS.keys() & node_verbs.BY_VERB.keys():
        arguments = set(node_verbs.BY_VERB[verb].__struct_fields__) - not_arguments
        assert arguments <= set(KINDS[verb].action.__struct_fields__), verb


def test_the_text_of_a_new_kind_is_masked_unless_it_is_exempt():
    class Move(steps.Action, frozen=True, kw_only=True, tag="move"):
        sources: tuple[str, ...]
        target: str
        process: str

    masked = steps.map_text(Move(sources=("a", "b"), target="c", process="p", user="u"), str.upper)
    assert masked == Move(sources=("A", "B"), target="C", process="p", user="U")
