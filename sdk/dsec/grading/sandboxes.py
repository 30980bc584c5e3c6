"""Creates the sandboxes that a grade needs for a while, alone or in a composition."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from dsec import creation, listening
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.grading.composed.copies import Around
from dsec.members import Members
from dsec.snapshots import describe
from dsec_events.api import subjects, wire
from dsec_events.api.control_calls import SandboxInfo
from dsec_events.model.errors import Conflict, NotFound, Unavailable

PURPOSE_LABEL = "dsec.grader"
ARGUMENTS_LABEL = "dsec.grading"
IDLE_SECONDS = 300.0
"""It ends the sandboxes of a client that has died."""
GUEST_IDLE_SECONDS = 20.0
"""The same for a grader beside live services, as their rollout is frozen until it ends."""


@asynccontextmanager
async def temporary(
    connection: Connection,
    arguments: dict[str, Any],
    around: Around | None = None,
    id: str | None = None,
) -> AsyncIterator[NodeClient]:
    """Create a sandbox, in a composition that has the `id` if there is one `around` it.

    They are stopped when the block ends.
    """
    id, is_ours = id or f"grade-{wire.new_id()}", True
    try:
        if around is None:
            info = await creation.create(connection, arguments | {"id": id}, SandboxInfo)
        else:
            services = around.with_grader(arguments)
            whole = creation.parse_composition(services, around.volumes, id, **around.guest)
            copy = await listening.start_copy(connection, whole, around.ports)
            info = copy.services[around.service]
        yield NodeClient(connection, info.id, info.node)
    except Conflict:
        is_ours = False  # a call with this id and other arguments is using it
        raise
    finally:
        if is_ours:
            await stop(connection, subjects.COMPOSITION_STOP if around else subjects.STOP, id)


async def stop(connection: Connection, verb: str, id: str) -> None:
    with suppress(NotFound, Unavailable):  # never made, or its idle timeout ends it
        await connection.call(verb, {"id": id}, dict)


async def members_around(connection: Connection, node: NodeClient) -> Members:
    composition = (await describe(node)).spec["member"]["composition"]
    return await Members.describe(connection, composition)
