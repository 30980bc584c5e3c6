"""Every call that a node answers, by its verb."""

from dsec_events.api import grading_calls, node_calls, savepoint_calls
from dsec_events.api.node_calls import Entrust, NodeCall

BY_VERB: dict[str, type[NodeCall | Entrust]] = {
    call.verb: call
    for module in (node_calls, grading_calls, savepoint_calls)
    for call in vars(module).values()
    if isinstance(call, type) and issubclass(call, NodeCall | Entrust) and hasattr(call, "verb")
}
