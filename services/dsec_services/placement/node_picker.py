"""Picks the node for a sandbox: the least loaded of a few random candidates."""

import random
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from dsec_events.api.assignments import HEARTBEAT_SECONDS, Heartbeat
from dsec_events.model.events import Placed
from dsec_events.model.spec import Image, Spec, missing_capacity, missing_room
from dsec_events.model.state import Sandbox, State

CHOICES = 3
"""How many nodes are compared. A few spread load almost as well as all, and do not herd."""
HEALTHY_SECONDS = 5 * HEARTBEAT_SECONDS
BACKOFF_SECONDS = 0.5
"""How long a node gets no placements after it has refused one."""
UNSEEN_MEMORY_MB = 64
"""What a sandbox is taken to use until its node's heartbeat counts it."""
SANDBOXES_PER_CORE = 32
"""This many weigh as much as full memory, or idle ones would pile up where their layers are."""
CACHED_BONUS = 0.05
"""How much more loaded a node may be and still win, if it has the image's layers."""
CORES_PER_SHARED_PICK = 16
"""Sandboxes of one image that are placed together share a pick: one for this many of the node's
cores. They still start side by side, and a burst takes far fewer messages to nodes and back."""

_RESERVED = "kept for a group that came earlier"


@dataclass(slots=True)
class _LastHeartbeat:
    at: float
    heartbeat: Heartbeat


@dataclass(slots=True)
class _Pick:
    candidates: list[str]
    image: Image
    node: str
    uses_left: float


class NodePicker:
    def __init__(self, state: State, rng: random.Random) -> None:
        self.in_flight_by_project: Counter[str] = Counter()
        """The placements that the log does not show yet."""
        self._in_flight: Counter[str] = Counter()  # by node, like the next
        self._in_flight_mb: Counter[str] = Counter()
        self._each_in_flight_mb: deque[int] = deque()  # in the order in which they are logged
        self._state = state
        self._rng = rng
        self._last_heartbeats: dict[str, _LastHeartbeat] = {}
        self._refused_at: dict[str, float] = {}
        self._pick: _Pick | None = None

    def receive_heartbeat(self, heartbeat: Heartbeat, now: float) -> None:
        self._last_heartbeats[heartbeat.node] = _LastHeartbeat(now, heartbeat)

    def refused(self, node: str, now: float) -> None:
        self._refused_at[node] = now

    def candidates(self, spec: Spec, now: float) -> list[str]:
        return [name for name in self._state.nodes if not self.obstacle(name, (spec,), now)]

    def choose(self, candidates: list[str], image: Image) -> str:
        """Pick a node. Calls that pass the very same list are for sandboxes placed together."""
        pick = self._pick
        is_shared = pick and pick.candidates is candidates and pick.image == image
        if not (pick and is_shared and pick.uses_left >= 1 and pick.node in candidates):
            node = self._least_loaded(candidates, image)
            uses = self._state.nodes[node].capacity.cpus / CORES_PER_SHARED_PICK
            pick = self._pick = _Pick(candidates, image, node, uses)
        pick.uses_left -= 1
        return pick.node

    def _least_loaded(self, candidates: list[str], image: Image) -> str:
        def cost(name: str) -> float:
            cached = self._last_heartbeats[name].heartbeat.layers.issuperset(image.layers)
            return self._load(name) - CACHED_BONUS * cached

        return min(self._rng.sample(candidates, min(CHOICES, len(candidates))), key=cost)

    def assign(self, sandbox: Sandbox, spec: Spec, node: str) -> Placed:
        """Return the event that places a sandbox, and count it until `placement_logged`."""
        self._in_flight[node] += 1
        self._in_flight_mb[node] += spec.memory_mb
        self._each_in_flight_mb.append(spec.memory_mb)
        self.in_flight_by_project[sandbox.project] += 1
        return Placed(sandbox.project, sandbox.id, node, sandbox.attempt + 1)

    def placement_logged(self, event: Placed) -> None:
        self._in_flight[event.node] -= 1
        self._in_flight_mb[event.node] -= self._each_in_flight_mb.popleft()
        self.in_flight_by_project[event.project] -= 1

    def free_slots(self, name: str) -> int:
        """How many more sandboxes the node can hold."""
        return self._state.nodes[name].capacity.sandboxes - self._held(name)

    def fits(self, name: str, memory_mb: int) -> bool:
        """Whether the node has a free slot, and stays within its overcommit with this much more."""
        node = self._state.nodes[name]
        ratio = node.capacity.overcommit
        asked_mb = node.unpaused_mb + self._in_flight_mb[name] + memory_mb
        within = ratio is None or asked_mb <= ratio * node.capacity.memory_mb
        return within and self.free_slots(name) > 0

    def could_hold(self, name: str, *specs: Spec) -> bool:
        """Whether the node is up, and would take such sandboxes together if it were empty."""
        node = self._state.nodes[name]
        has_origin = all(spec.origin is None or spec.origin.node == name for spec in specs)
        return has_origin and node.state == "up" and not missing_room(node.capacity, specs)

    def sandboxes_in_the_way_of(self, spec: Spec) -> Iterator[Sandbox]:
        """The sandboxes on all nodes that could hold such a sandbox."""
        for name, node in self._state.nodes.items():
            if self.could_hold(name, spec):
                yield from node.sandboxes.values()

    def explain(self, specs: Sequence[Spec], now: float, among: Collection[str]) -> str:
        """Why none `among` these is a candidate, such as "2 nodes: full; 1 node: draining"."""
        listed = [
            name for name in self._state.nodes if name in among and self._state.listed_node(name)
        ]
        reasons = Counter(self.obstacle(name, specs, now) or _RESERVED for name in listed)
        parts = [f"{n} node{'s' * (n > 1)}: {why}" for why, n in reasons.most_common()]
        return "; ".join(parts) or "no node has joined the cluster"

    def obstacle(self, name: str, specs: Sequence[Spec], now: float) -> str | None:
        """Why the node cannot take these sandboxes now, or `None` if it can."""
        node, last = self._state.nodes[name], self._last_heartbeats.get(name)
        for spec in specs:
            if spec.origin is not None and spec.origin.node != name:
                return "without its parent's memory"
            if lack := missing_capacity(node.capacity, spec):
                return f"without {lack}"
        if node.draining or node.left:
            return "down" if node.left else "draining"
        if node.lost or last is None or now - last.at > HEALTHY_SECONDS:
            return "not answering"
        if self.free_slots(name) < len(specs):
            return "full"
        if not self.fits(name, sum(spec.memory_mb for spec in specs)):
            return "at its limit of overcommit"
        if now - self._refused_at.get(name, -BACKOFF_SECONDS) < BACKOFF_SECONDS:
            return "resting after a refusal"
        return last.heartbeat.refusing

    def _held(self, name: str) -> int:
        return len(self._state.nodes[name].sandboxes) + self._in_flight[name]

    def _load(self, name: str) -> float:
        """The used fraction of the node's scarcest resource, plus its sandboxes per core."""
        capacity, held = self._state.nodes[name].capacity, self._held(name)
        heartbeat = self._last_heartbeats[name].heartbeat
        memory_mb = heartbeat.memory_mb + UNSEEN_MEMORY_MB * max(0, held - heartbeat.sandboxes)
        scarcest = max(held / capacity.sandboxes, memory_mb / capacity.memory_mb)
        return scarcest + held / (SANDBOXES_PER_CORE * capacity.cpus)
