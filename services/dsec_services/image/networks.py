"""The calls about private networks. The image service has them, like all of a project's names."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from ipaddress import IPv4Network

from dsec_events.api import subjects, wire
from dsec_events.api.control_calls import Call
from dsec_events.api.networks import (
    CreateNetwork,
    NetworkInfo,
    NetworkList,
    NetworkRef,
    RemoveNetwork,
)
from dsec_events.fold.verdicts import SetAside, Verdict
from dsec_events.model import addresses
from dsec_events.model.errors import Conflict, Error, InvalidRequest, NotFound, QuotaExceeded
from dsec_events.model.events import NetworkCreated, NetworkRemoved
from dsec_events.model.lifecycle import Phase
from dsec_events.model.private_networks import MAX_DECLARED, DeclaredNetwork
from dsec_events.model.state import Request, Sandbox, State
from dsec_services.runtime.service import AppendThen, Handler, Incoming, Outputs

_range = lru_cache(MAX_DECLARED)(IPv4Network)


class NetworkApi:
    def __init__(self, state: State) -> None:
        self._state = state
        self._in_flight: list[NetworkCreated] = []

    def routes(self) -> Mapping[str, Handler]:
        return {
            subjects.served(subjects.NETWORK_CREATE): self._create,
            subjects.served(subjects.NETWORK_GET): self._get,
            subjects.served(subjects.NETWORK_LIST): self._list,
            subjects.served(subjects.NETWORK_REMOVE): self._remove,
        }

    def _create(self, call: Incoming, now: float) -> Outputs:
        args, project = call.parse(CreateNetwork), call.project
        key = args.id or wire.new_id()
        if args.name in self._state.project(project).networks:
            return [call.answer(self._created(project, args.name, key))]
        if members := self._members(project).get(args.name):
            raise Conflict(f"network {args.name} exists, as sandbox {members[0].id} is on it")
        call.check_backpressure()
        subnet = _range(args.subnet) if args.subnet else self._free_subnet(project, args.name)
        event = NetworkCreated(project, args.name, key, str(subnet), args.labels)
        self._in_flight.append(event)

        def logged(verdict: Verdict) -> Outputs:
            self._in_flight.remove(event)
            if verdict.set_aside is SetAside.OVER_QUOTA:
                why = f"a project has {MAX_DECLARED:,} networks at most. Remove some."
                return [call.answer(QuotaExceeded(why))]
            return [call.answer(self._created(project, args.name, key))]

        return [AppendThen(event, logged)]

    def _free_subnet(self, project: str, name: str) -> IPv4Network:
        used = [each.subnet for each in self._state.project(project).networks.values()]
        used += [each.subnet for each in self._in_flight if each.project == project]
        return addresses.free_range(name, [addresses.UNDECLARED, *map(_range, used)])

    def _created(self, project: str, name: str, key: str) -> NetworkInfo | Error:
        if (network := self._state.project(project).networks.get(name)) is None:
            return NotFound("the project has been removed")
        if network.key != key:
            return Conflict(f"network {name} exists. Remove it first, or choose another name.")
        return _describe(name, network, [])

    def _get(self, call: Incoming, now: float) -> Outputs:
        name = call.parse(NetworkRef).name
        declared = self._state.project(call.project).networks.get(name)
        if not (members := self._members(call.project).get(name, [])) and not declared:
            raise _unknown(name)
        yield call.answer(_describe(name, declared, members))

    def _list(self, call: Incoming, now: float) -> Outputs:
        call.parse(Call)
        declared, members = self._state.project(call.project).networks, self._members(call.project)
        names = sorted({*declared, *members})
        yield call.answer(NetworkList([_describe(n, declared.get(n), members[n]) for n in names]))

    def _remove(self, call: Incoming, now: float) -> Outputs:
        args, project = call.parse(RemoveNetwork), call.project
        network = self._state.project(project).networks.get(args.name)
        if args.id is not None and (network is None or network.key != args.id):
            return [call.answer({})]
        if members := self._members(project).get(args.name):
            first, *others = members
            users = f"{first.id} and {len(others):,} more" if others else first.id
            raise Conflict(f"network {args.name} is in use. First stop {users}.")
        if network is None:
            raise _unknown(args.name)
        removed = NetworkRemoved(project, args.name, network.key)
        return [AppendThen(removed, lambda _: [call.answer({})])]

    def _members(self, project: str) -> defaultdict[str, list[Sandbox]]:
        """By name, the sandboxes that are on each of the project's networks, or wait to be."""
        members = defaultdict(list)
        for request in self._state.project(project).requests.values():
            if request.ended_at is None and not request.spec.member:
                for sandbox in request.sandboxes:
                    if sandbox.phase is not Phase.ENDED:
                        for name in sandbox.networks(request.spec):
                            members[name].append(sandbox)
        return members


def subnet_clash(state: State, request: Request) -> InvalidRequest | None:
    """The error for a request that asks for another subnet than a declared network has."""
    declared, spec = state.project(request.project).networks, request.spec
    for name, asked in spec.networks.items() if spec.networks and not spec.member else ():
        if (
            asked.subnet
            and name in declared
            and _range(asked.subnet) != _range(declared[name].subnet)
        ):
            return InvalidRequest(
                f"the network {name} has the subnet {declared[name].subnet}, not {asked.subnet}"
            )
    return None


def _describe(name: str, network: DeclaredNetwork | None, members: list[Sandbox]) -> NetworkInfo:
    return NetworkInfo(
        name=name,
        id=network.key if network else None,
        subnet=network.subnet if network else None,
        labels=network.labels if network else {},
        created_at=network.created_at if network else None,
        nodes=tuple(sorted({each.node for each in members if each.node})),
        members={each.id: each.current_addresses.get(name) for each in members},
    )


def _unknown(name: str) -> NotFound:
    return NotFound(f"there is no network {name}. `dsec network ls` lists them.")
