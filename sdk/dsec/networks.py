"""The calls that manage private networks."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress

from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.arguments import validated
from dsec_events.api import node_calls, subjects, wire
from dsec_events.api.control_calls import Call, SandboxInfo, SandboxRef
from dsec_events.api.networks import (
    CreateNetwork,
    NetworkInfo,
    NetworkList,
    NetworkRef,
    RemoveNetwork,
)
from dsec_events.model.errors import Conflict, InvalidRequest, NotFound, Unavailable

_POLL_DELAYS = (0.002, 0.005, 0.01, 0.02, *[0.1] * 600)


async def create(
    connection: Connection, name: str, subnet: str | None, labels: Mapping[str, str] | None
) -> NetworkInfo:
    fields = {"name": name, "subnet": subnet, "labels": dict(labels or {}), "id": wire.new_id()}
    request = validated(fields, CreateNetwork)
    return await connection.call(subjects.NETWORK_CREATE, request, NetworkInfo)


async def get(connection: Connection, name: str) -> NetworkInfo:
    return await connection.call(subjects.NETWORK_GET, NetworkRef(name=name), NetworkInfo)


async def list_all(connection: Connection) -> list[NetworkInfo]:
    return (await connection.call(subjects.NETWORK_LIST, Call(), NetworkList)).networks


async def remove(connection: Connection, name: str) -> None:
    id = None
    with suppress(NotFound):  # the removal says so
        id = (await get(connection, name)).id  # so that a repeat of the call removes no other
    await connection.call(subjects.NETWORK_REMOVE, RemoveNetwork(name=name, id=id), object)


async def join(
    connection: Connection, node: NodeClient, name: str, aliases: Sequence[str], address: str | None
) -> str:
    """A node cannot see the others, so this checks that the network stays on one."""
    fields = {"sandbox": node.sandbox, "name": name, "aliases": aliases, "address": address}
    validated(fields, node_calls.JoinNetwork)
    own = await connection.call(subjects.GET, SandboxRef(id=node.sandbox), SandboxInfo)
    network = await _get_or_empty(connection, name)
    if node.sandbox in network.members:
        raise Conflict(f"sandbox {node.sandbox} is already on the network {name}")
    _check_node(own, network)
    await node.run_step(validated(fields | {"subnet": network.subnet}, node_calls.JoinNetwork))
    network = await _logged(connection, node.sandbox, name, is_member=True)
    try:
        _check_node(own, await _settled(connection, node.sandbox, network))
    except (InvalidRequest, Unavailable):
        await leave(connection, node, name)
        raise
    return network.members[node.sandbox] or ""


async def leave(connection: Connection, node: NodeClient, name: str) -> None:
    call = validated({"sandbox": node.sandbox, "name": name}, node_calls.LeaveNetwork)
    if node.sandbox not in (await _get_or_empty(connection, name)).members:
        raise NotFound(f"sandbox {node.sandbox} is not on a network {name} of its project")
    await node.run_step(call)
    await _logged(connection, node.sandbox, name, is_member=False)


def _check_node(sandbox: SandboxInfo, network: NetworkInfo) -> None:
    if sandbox.node and (others := [each for each in network.nodes if each != sandbox.node]):
        raise InvalidRequest(
            f"sandbox {sandbox.id} is on node {sandbox.node}, and the network {network.name} on "
            f"{others[0]}. Give it the network as it is created, so that it is placed there."
        )


async def _get_or_empty(connection: Connection, name: str) -> NetworkInfo:
    try:
        return await get(connection, name)
    except NotFound:
        return NetworkInfo(name=name)


async def _settled(connection: Connection, id: str, network: NetworkInfo) -> NetworkInfo:
    """Wait until another member has started, as it may have been placed before the join."""
    earlier = network.members.keys() - {id}
    for delay in _POLL_DELAYS:
        addresses = [address for each, address in network.members.items() if each in earlier]
        if not addresses or any(addresses):
            return network
        await asyncio.sleep(delay)
        network = await _get_or_empty(connection, network.name)
    raise Unavailable(f"the network {network.name} has no node yet, as its members wait to start")


async def _logged(connection: Connection, id: str, name: str, *, is_member: bool) -> NetworkInfo:
    """Wait until the services have read the node's report of a change."""
    for delay in _POLL_DELAYS:
        if (id in (network := await _get_or_empty(connection, name)).members) == is_member:
            return network
        await asyncio.sleep(delay)
    raise Unavailable(f"the log does not show the change of sandbox {id} on the network {name}")
