"""Tracks the node that ties sandboxes together: that of their composition, network or volume."""

import itertools

from dsec_events.model.lifecycle import ON_NODE
from dsec_events.model.spec import COLOCATE
from dsec_events.model.state import Request, Sandbox, State

_Key = tuple[str, str]
"""A project, and one of a spec's `shared` names, its volumes or its label `COLOCATE`."""


class Affinity:
    def __init__(self, state: State) -> None:
        self._state = state
        self._nodes: dict[_Key, dict[int, str]] = {}
        """The node of each sandbox that shares the key, by serial. None is empty."""

    def pinned_nodes(self, sandbox: Sandbox) -> dict[str, str]:
        """The nodes that the sandbox has to be on, each with what is there."""
        pinned = {
            next(iter(nodes.values())): key[1]
            for key in self._keys(sandbox)
            if (nodes := self._nodes.get(key)) and not key[1].startswith(COLOCATE)
        }
        volumes = self._state.volumes_of(sandbox.project, self._state.request_of(sandbox).spec)
        return {each.node: f"volume {name}" for name, each in volumes.items() if each.node} | pinned

    def preferred_node(self, sandbox: Sandbox) -> str | None:
        """The node of those with the same label `COLOCATE`, unless that takes no sandboxes."""
        if (value := self._state.request_of(sandbox).spec.labels.get(COLOCATE)) is None:
            return None
        others = self._nodes.get((sandbox.project, f"{COLOCATE} {value}"), {}).values()
        volumes = self._state.project(sandbox.project).volumes.values()
        homes = (each.node for each in volumes if each.labels.get(COLOCATE) == value)
        nodes = itertools.chain(others, homes)
        return next(
            (each for each in nodes if each and self._state.nodes[each].state == "up"), None
        )

    def ties(self, request: Request) -> bool:
        """Whether all of a request's sandboxes have to be on one node."""
        spec = request.spec
        return bool(
            spec.shared()
            or COLOCATE in spec.labels
            or (spec.volumes and self._state.volumes_of(request.project, spec))
        )

    def add(self, sandbox: Sandbox, node: str) -> None:
        """Count a placement, which the log may not show yet."""
        for key in self._keys(sandbox):
            self._nodes.setdefault(key, {})[sandbox.serial] = node

    def update(self, sandbox: Sandbox) -> None:
        """Follow the log: the sandbox has got a node, or has none."""
        if sandbox.phase in ON_NODE and sandbox.node is not None:
            self.add(sandbox, sandbox.node)
            return
        for key in self._keys(sandbox):
            self._discard(sandbox, key)

    def leave(self, sandbox: Sandbox, network: str) -> None:
        for name in self._state.request_of(sandbox).spec.shared([network]):
            self._discard(sandbox, (sandbox.project, name))

    def _discard(self, sandbox: Sandbox, key: _Key) -> None:
        if (nodes := self._nodes.get(key)) and nodes.pop(sandbox.serial, None) and not nodes:
            del self._nodes[key]

    def _keys(self, sandbox: Sandbox) -> list[_Key]:
        spec = self._state.request_of(sandbox).spec
        volumes = self._state.volumes_of(sandbox.project, spec).items()
        names = (
            *spec.shared(sandbox.later_addresses),
            *(f"volume {n}" for n, each in volumes if not each.composition),
        )
        label = [f"{COLOCATE} {spec.labels[COLOCATE]}"] if COLOCATE in spec.labels else []
        return [(sandbox.project, name) for name in (*names, *label)]
