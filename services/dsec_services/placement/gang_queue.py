"""The admitted sandboxes that must share a node, and have none yet.

A gang is the members of a composition, or the sandboxes of a request with a private network or a
volume. It is placed on one node in one step, or not at all, so gangs never wait for each other.
"""

from collections.abc import Iterator

from dsec_events.model.errors import Error, InvalidRequest
from dsec_events.model.events import StopRequested
from dsec_events.model.state import Request, Sandbox, State
from dsec_services import volume_names
from dsec_services.placement.affinity import Affinity
from dsec_services.placement.node_picker import NodePicker
from dsec_services.runtime.service import Outputs

_Key = tuple[str, str]
"""A project, and the id of the gang's first request."""


class GangQueue:
    def __init__(self, state: State, picker: NodePicker, affinity: Affinity) -> None:
        self.gangs: dict[_Key, dict[int, Sandbox]] = {}  # oldest first, and none is empty
        self._state = state
        self._picker = picker
        self._affinity = affinity

    def __contains__(self, sandbox: Sandbox) -> bool:
        return bool(self.gangs) and sandbox.serial in self.gangs.get(self._key_of(sandbox), ())

    def add(self, sandbox: Sandbox) -> None:
        self.gangs.setdefault(self._key_of(sandbox), {})[sandbox.serial] = sandbox

    def discard(self, sandbox: Sandbox) -> None:
        if sandbox in self:
            key = self._key_of(sandbox)
            del self.gangs[key][sandbox.serial]
            if not self.gangs[key]:
                del self.gangs[key]

    def place(self, now: float, reserved: set[str], before: float) -> Outputs:
        """Place the gangs whose serials are below `before`, on nodes that are not `reserved`.

        One that has to wait reserves the nodes that it could use, so that no later one starves it.
        """
        for key in list(self.gangs):
            if len(reserved) == len(self._state.nodes):
                return
            members = list(self.gangs[key].values())
            if members[0].serial >= before or not self._is_admitted(members[0]):
                continue
            pinned = self._pinned_nodes(members)
            requests = [self._state.request_of(each) for each in members]
            distinct = [*{request.id: request for request in requests}.values()]
            if error := self._why_never(distinct, pinned):
                for each in self.gangs.pop(key).values():
                    yield StopRequested(each.project, each.id, "failed", error.problem())
                continue
            specs = [request.spec for request in requests]
            possible = set(self._possible_nodes(distinct, pinned))
            preferred = possible & {self._affinity.preferred_node(members[0])}
            possible = (preferred or possible) - reserved
            if free := [n for n in sorted(possible) if not self._picker.obstacle(n, specs, now)]:
                assert requests[0].image is not None  # it was resolved before it was admitted
                node = self._picker.choose(free, requests[0].image)
                del self.gangs[key]
                for sandbox, spec in zip(members, specs, strict=True):
                    self._affinity.add(sandbox, node)
                    yield self._picker.assign(sandbox, spec, node)
            else:
                reserved |= possible

    def explain(self, sandbox: Sandbox, now: float) -> str | None:
        """Why the sandbox's gang has no node, unless it still waits to be admitted."""
        if not self._is_admitted(sandbox):
            return None
        members = list(self.gangs[self._key_of(sandbox)].values())
        requests = [self._state.request_of(each) for each in members]
        specs = [request.spec for request in requests]
        for node, what in self._pinned_nodes(members).items():
            why = self._picker.obstacle(node, specs, now) or "kept for an earlier request"
            return f"node {node}, which has its {what}: {why}"
        return self._picker.explain(specs, now, self._with_volumes(requests, {}))

    def _possible_nodes(self, requests: list[Request], pinned: dict[str, str]) -> Iterator[str]:
        specs = [request.spec for request in requests]
        nodes = self._with_volumes(requests, pinned)
        return (name for name in nodes if self._picker.could_hold(name, *specs))

    def _with_volumes(self, requests: list[Request], pinned: dict[str, str]) -> set[str]:
        homes = (volume_names.nodes_with(self._state, r.project, r.spec) for r in requests)
        return set(pinned or self._state.nodes).intersection(*homes)

    def _pinned_nodes(self, members: list[Sandbox]) -> dict[str, str]:
        one_of_each = {each.request: each for each in members}.values()
        return {n: what for s in one_of_each for n, what in self._affinity.pinned_nodes(s).items()}

    def _why_never(self, requests: list[Request], pinned: dict[str, str]) -> Error | None:
        for request in requests:
            if error := volume_names.why_unmountable(self._state, request.project, request.spec):
                return error
        places = " and ".join(f"its {what} on node {node}" for node, what in pinned.items())
        if len(pinned) > 1:
            return InvalidRequest(f"a sandbox runs on one node, but this one has {places}")
        if self._state.nodes and not self._with_volumes(requests, pinned):
            where = f"it has {places}, which does not publish" if pinned else "no node publishes"
            return InvalidRequest(f"{where} all of the directories that it needs")
        return None

    def _is_admitted(self, sandbox: Sandbox) -> bool:
        """Whether all of the sandbox's gang holds its quota, and none of it has failed."""
        return all(each.admitted_at and not each.failure for each in self._requests(sandbox))

    def _key_of(self, sandbox: Sandbox) -> _Key:
        return sandbox.project, self._requests(sandbox)[0].id

    def _requests(self, sandbox: Sandbox) -> list[Request]:
        return self._state.gang_of(self._state.request_of(sandbox))
