"""Waits until the servers in a copy of a composition listen, as the original's do.

One without a health check counts as ready while it still installs, loads or sleeps. Tests would
then fail to reach it, and a grade's first start would be saved half done.
"""

from collections.abc import Mapping

from dsec import creation
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec._transport.retry import NOT_LISTENING, Retries
from dsec.concurrency import gather
from dsec.members import Members
from dsec_events.api import grading_calls
from dsec_events.api.compositions import CompositionInfo, CreateComposition
from dsec_events.model.main_process import healthcheck_of

MAX_SECONDS = 120.0


async def count_ports(members: Members) -> dict[str, int]:
    """Count the ports of each server that has no health check. The agent may have changed which."""
    if members.ports is not None:
        return members.ports
    unchecked = {
        name: each.node
        for name, each in members.items()
        if not healthcheck_of(each.spec, each.resolved.image)
    }
    found = zip(unchecked, await gather(map(_ports, unchecked.values())), strict=True)
    return {name: len(ports) for name, ports in found if ports}


async def start_copy(
    connection: Connection, request: CreateComposition, counts: Mapping[str, int]
) -> CompositionInfo:
    """Create a composition, and wait until those servers have that many ports or have exited.

    An agent can keep that from happening, so the wait ends without an error.
    """
    copy = await creation.send_composition(connection, request)

    async def wait_for(name: str) -> None:
        node = NodeClient(connection, copy.services[name].id, copy.services[name].node)
        retries = Retries(NOT_LISTENING, min(request.services[name].start_timeout, MAX_SECONDS))
        while (ports := await _ports(node)) is not None and len(ports) < counts[name]:
            if not await retries.wait():
                return

    await gather(map(wait_for, counts))
    return copy


async def _ports(node: NodeClient) -> tuple[int, ...] | None:
    call = grading_calls.ListPorts(sandbox=node.sandbox)
    return (await node.call(call, grading_calls.MainPorts))[0].ports
