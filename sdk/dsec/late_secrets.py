"""Masks what is added to a sandbox's record once its node no longer has the secrets."""

from collections.abc import Mapping

from dsec._transport import paging
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec_events.api.control_calls import History
from dsec_events.masking.keys import MARK, placeholder, withheld
from dsec_events.masking.masks import Mask
from dsec_events.model.steps import Run


async def late_mask(
    connection: Connection, node: NodeClient, history: History, given: Mapping[str, str] | None
) -> Mask | None:
    """Return the mask for all of the sandbox's secrets, or `None` if a value is unknown.

    The handle that created the sandbox has those of its `create`. A caller who has `given` any
    answers for the rest. `history` needs no steps.
    """
    if given is None:
        spec = history.events[0].data["spec"]
        own = {*spec.get("secret_names", ()), *withheld(spec["env"])}
        if own - node.secrets.keys() or await _had_others(connection, history, own):
            return None
    return Mask(node.secrets, passed=(given or {}).items())


async def _had_others(connection: Connection, history: History, own: set[str]) -> bool:
    """Whether its node masked values that its `create` did not give."""
    said = {each.kind: each.data.get("other_secrets") for each in history.events if each.accepted}
    if said.get("started") or said.get("stopped"):
        return True
    if said.get("stopped") is False and "recovering" not in said:
        return False
    # A node that had it was lost, is away or is of an older release. Its steps show commands' keys.
    steps = (await paging.history(connection, history.id)).steps
    runs = (each.action for each in steps if isinstance(each.action, Run))
    values = {value for run in runs for value in run.env.values() if value.startswith(MARK)}
    return bool(values - {*map(placeholder, own)})
