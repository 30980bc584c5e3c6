"""The calls that manage private networks."""

from collections.abc import Mapping
from contextlib import suppress

from dsec._transport.connection import Connection
from dsec.arguments import validated
from dsec_events.api import subjects, wire
from dsec_events.api.control_calls import Call
from dsec_events.api.networks import (
    CreateNetwork,
    NetworkInfo,
    NetworkList,
    NetworkRef,
    RemoveNetwork,
)
from dsec_events.model.errors import NotFound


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
