"""The admitted sandboxes that have no node yet, and which of them gets the next free place."""

from collections import Counter, OrderedDict, deque

from dsec_events.errors import Unavailable
from dsec_events.events import Placed, StopRequested
from dsec_events.spec import Spec
from dsec_events.state import Holdings, Sandbox, State
from dsec_services.fairness import in_turn
from dsec_services.placement.fleet import Fleet
from dsec_services.service import Outputs

Shape = tuple[str, float, int, int, str | None]
"""All of a spec that decides which nodes can take it."""
Lane = tuple[str, Shape]
"""A project has a queue for each shape, so that one which fits nowhere holds up no other."""


class Backlog:
    def __init__(self, state: State, fleet: Fleet) -> None:
        self.queues: dict[Lane, OrderedDict[int, Sandbox]] = {}  # none is empty
        self._state = state
        self._fleet = fleet
        self._in_flight: Counter[str] = Counter()  # by project
        self._in_flight_mb: deque[int] = deque()  # placements land in the order they were made

    def __contains__(self, sandbox: Sandbox) -> bool:
        return bool(self.queues) and sandbox.serial in self.queues.get(self._lane(sandbox), ())

    def add(self, sandbox: Sandbox) -> None:
        if (lane := self._lane(sandbox)) not in self.queues:
            self.queues[lane] = OrderedDict()
        self.queues[lane][sandbox.serial] = sandbox

    def discard(self, sandbox: Sandbox) -> None:
        queue = self.queues.get(lane := self._lane(sandbox))
        if queue and queue.pop(sandbox.serial, None) and not queue:
            del self.queues[lane]

    def landed(self, event: Placed) -> None:
        self._fleet.in_flight[event.node] -= 1
        self._fleet.in_flight_mb[event.node] -= self._in_flight_mb.popleft()
        self._in_flight[event.project] -= 1

    def give_up_stranded(self) -> Outputs:
        """A fork can start only on the node that saved its parent's memory."""
        for lane in list(self.queues):
            home, nodes = lane[1][-1], self._state.nodes
            if home is not None and (home not in nodes or nodes[home].lost):
                why = f"node {home}, which has the memory that it was to start from, is lost"
                for each in self.queues.pop(lane).values():
                    yield StopRequested(each.project, each.id, "failed", Unavailable(why).problem())

    def place(self, now: float) -> Outputs:
        specs = {lane[1]: self._spec(self._head(lane)) for lane in self.queues}
        nodes = {shape: self._fleet.candidates(spec, now) for shape, spec in specs.items()}
        lanes = [lane for lane in self.queues if nodes[lane[1]]]
        wanted = sum(len(self.queues[lane]) for lane in lanes)
        scarce = len(lanes) > 1 and any(
            0 < sum(map(self._fleet.room, names)) < wanted for names in nodes.values()
        )
        while lanes:
            lane = self._whose_turn(lanes) if scarce else lanes[0]
            queue, candidates = self.queues[lane], nodes[lane[1]]
            _, sandbox = queue.popitem(last=False)
            image = self._state.request_of(sandbox).image
            assert image is not None  # it was resolved before it was admitted
            node = self._fleet.choose(candidates, specs[lane[1]], image)
            self._in_flight_mb.append(specs[lane[1]].memory_mb)
            self._in_flight[sandbox.project] += 1
            if not queue:
                del self.queues[lane]
                lanes.remove(lane)
            for shape, names in nodes.items():
                if not self._fleet.fits(node, specs[shape]) and node in names:
                    names.remove(node)
                    lanes = [each for each in lanes if nodes[each[1]]]
            yield Placed(sandbox.project, sandbox.id, node, sandbox.attempt + 1)

    def _whose_turn(self, lanes: list[Lane]) -> Lane:
        """A group that has begun is finished first: two half-placed ones could wait for good."""
        oldest: dict[str, Lane] = {}
        for lane in sorted(lanes, key=lambda lane: self._head(lane).serial):
            head = self._head(lane)
            if head is not self._state.request_of(head).sandboxes[0]:
                return lane
            oldest.setdefault(lane[0], lane)
        serials = {name: self._head(lane).serial for name, lane in oldest.items()}
        return oldest[in_turn(self._state, serials, self._on_nodes)[0]]

    def _on_nodes(self, name: str) -> Holdings:
        in_flight = sum(self._in_flight[each] for each in (name, *self._state.below(name)))
        return Holdings(sandboxes=self._state.project(name).placed + in_flight)

    def _head(self, lane: Lane) -> Sandbox:
        return next(iter(self.queues[lane].values()))

    def _spec(self, sandbox: Sandbox) -> Spec:
        return self._state.request_of(sandbox).spec

    def _lane(self, sandbox: Sandbox) -> Lane:
        spec = self._spec(sandbox)
        home = spec.origin.node if spec.origin else None
        return sandbox.project, (spec.backend, spec.cpus, spec.memory_mb, spec.disk_mb, home)
