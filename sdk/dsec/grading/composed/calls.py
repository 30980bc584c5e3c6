"""Tells from the states of a composition's services which of them talk to which. No I/O."""

from collections.abc import Mapping, Sequence, Set
from itertools import permutations
from typing import NamedTuple

from dsec.members import Members
from dsec_events.api.grading_calls import ServiceState

States = Mapping[str, ServiceState]
_LOCALHOST = "127.0.0.1"
_SESSION_PORTS = {1433, 1521, 3306, 5432, 5671, 5672}
"""SQL Server, Oracle, MySQL, PostgreSQL and AMQP, whose plain clients do not reconnect.

Those of HTTP, Redis and MongoDB do.
"""


class Call(NamedTuple):
    client: str
    server: str


def addresses(members: Members, name: str) -> set[str | None]:
    owner = members.get(members[name].spec.network_of or name, members[name])
    return {each.address for each in (owner.spec.networks or {}).values()}


def among(members: Members, states: States) -> list[Call]:
    """The TCP connections, with recent ones. Only the end that closed one remembers it."""
    local = on_localhost(members)
    return [
        Call(client, server)
        for client, server in permutations(states, 2)
        if states[server].is_serving
        if addresses(members, server).intersection(states[client].called)
        or addresses(members, client).intersection(states[server].called_by)
        or (
            (client, server) in local
            and _LOCALHOST in states[server].called + states[server].called_by
        )
    ]


def of_starts(members: Members, states: States) -> list[Call]:
    """The calls in a new copy. A service whose packets left no such trace may have called any."""
    found = among(members, states)
    traced = {name for each in found for name in each}
    reached = [name for name, state in states.items() if state.was_reached]
    return found + [
        Call(client, server)
        for client, server in permutations(reached, 2)
        if not (client in traced or states[client].called or states[client].called_by)
    ]


def held(members: Members, states: States) -> dict[Call, set[int]]:
    """The connections that are open now, each with the server's ports."""
    found: dict[Call, set[int]] = {}
    for client, state in states.items():
        for server in members.keys() - {client}:
            for address in state.connected_to.keys() & addresses(members, server):
                found.setdefault(Call(client, server), set()).update(state.connected_to[address])
    return found


def sessions(members: Members, states: States) -> set[Call]:
    """The open connections whose clients may not survive a reset."""
    return {call for call, ports in held(members, states).items() if ports & _SESSION_PORTS}


def on_localhost(members: Members) -> list[Call]:
    """Each pair of services that share a network namespace, in both orders."""
    owners = {name: each.spec.network_of for name, each in members.items() if each.spec.network_of}
    return [Call(one, two) for one, two in permutations(owners, 2) if owners[one] == owners[two]]


def connected(first: Set[str], calls: Sequence[Call], allowed: Set[str]) -> set[str]:
    """Those `allowed` services that are `first`, or that such calls connect with them."""
    found, more = set[str](), first & allowed
    while more:
        found |= more
        more = allowed & {name for each in calls if found & {*each} for name in each} - found
    return found
