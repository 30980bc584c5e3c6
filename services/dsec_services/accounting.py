"""Accounting: admits requests within their project's quota, first come first served, and meters."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from dsec_events import subjects
from dsec_events.errors import Error, InvalidRequest, QuotaExceeded
from dsec_events.events import Admitted, Delayed, NodeMetered, QuotaSet, Rejected, Resolved
from dsec_events.fold import SetAside, Verdict
from dsec_events.lifecycle import Phase
from dsec_events.orders import Heartbeat
from dsec_events.spec import Quota
from dsec_events.state import Holdings, Request, State
from dsec_services.service import Handler, Incoming, Outputs, Service

METER_SECONDS = 30.0


@dataclass
class _Meter:
    """One node's use since `since`, added up from its heartbeats."""

    since: float
    last_at: float
    last: Heartbeat
    cpu_seconds: float = 0.0
    memory_mb_seconds: float = 0.0


class Accounting(Service):
    role = "accounting"

    def __init__(self, state: State, quota: Quota) -> None:
        super().__init__(state)
        self._quota = quota
        self._queues: dict[str, OrderedDict[str, Request]] = defaultdict(OrderedDict)
        self._arrivals: list[Request] = []
        self._in_flight: dict[tuple[str, str], Request] = {}
        self._meters: dict[str, _Meter] = {}

    def routes(self) -> Mapping[str, Handler]:
        return {subjects.heartbeat(): self._meter}

    def recover(self, now: float) -> Outputs:
        if self.state.project(subjects.DEFAULT_PROJECT).quota != self._quota:
            return [QuotaSet(subjects.DEFAULT_PROJECT, self._quota)]  # which requeues, once read
        return [*self._requeue(), *self.settle(now)]

    def landed(self, verdict: Verdict) -> Outputs:
        event = verdict.event
        if isinstance(event, Admitted):
            request = self._in_flight.pop((event.project, event.id))
            if verdict.set_aside is SetAside.OVER_QUOTA:  # the quota shrank meanwhile
                yield from self._enqueue(request)

    def react(self, verdict: Verdict, now: float) -> Outputs:
        if not verdict.accepted:
            return
        if isinstance(verdict.event, QuotaSet):
            yield from self._requeue()
        elif (request := verdict.request) is None:
            return
        elif isinstance(verdict.event, Resolved):
            yield from self._enqueue(request)
        elif request.failure is not None:
            self._queues[request.project].pop(request.id, None)

    def settle(self, now: float) -> Outputs:
        for name, queue in self._queues.items():
            if queue:
                yield from self._admit(name, queue)
        for request in self._arrivals:
            if request.id in self._queues[request.project] and request.waiting is None:
                yield Delayed(request.project, request.id, "the project's quota is in use")
        self._arrivals.clear()

    def _requeue(self) -> Outputs:
        self._queues.clear()
        for request in self.state.requests():
            yield from self._enqueue(request)

    def _enqueue(self, request: Request) -> Outputs:
        waits = request.failure is None and request.sandboxes[0].phase is Phase.RESOLVED
        if not waits or (request.project, request.id) in self._in_flight:
            return
        if error := self._hopeless(request):
            yield Rejected(request.project, request.id, error.problem())
        else:
            self._queues[request.project][request.id] = request
            self._arrivals.append(request)

    def _admit(self, name: str, queue: OrderedDict[str, Request]) -> Outputs:
        """Nothing passes the head of the queue, or small requests could starve a large group."""
        project = self.state.project(name)
        held = replace(project.held)
        for request in self._in_flight.values():
            if request.project == name:
                held.add(request.spec, len(request.sandboxes))
        while queue:
            request = next(iter(queue.values()))
            if held.exceeds(project.quota, request.spec, len(request.sandboxes)):
                return
            held.add(request.spec, len(request.sandboxes))
            self._in_flight[name, request.id] = queue.pop(request.id)
            yield Admitted(name, request.id)

    def _hopeless(self, request: Request) -> Error | None:
        """Why the request would not fit even if nothing else ran."""
        spec, count = request.spec, len(request.sandboxes)
        if limit := Holdings().exceeds(self.state.project(request.project).quota, spec, count):
            return QuotaExceeded(f"the request alone is over the project's quota of {limit}")
        room = 0
        lacking = None
        for name, node in self.state.nodes.items():
            if lack := node.capacity.lacks(spec):
                lacking = f"{name} lacks {lack}"
            elif (room := room + node.capacity.sandboxes) >= count:
                return None
        if room:
            return InvalidRequest(f"the nodes hold {room:,} such sandboxes at most, not {count:,}")
        # With no node at all, the cluster may just be starting: the request waits for one.
        return InvalidRequest(f"no node can ever hold this sandbox: {lacking}") if lacking else None

    def _meter(self, call: Incoming, now: float) -> Outputs:
        beat = call.parse(Heartbeat)
        meter = self._meters.get(beat.node)
        if meter is None or meter.last.writer != beat.writer or now - meter.last_at > METER_SECONDS:
            self._meters[beat.node] = _Meter(now, now, beat)
            return
        meter.cpu_seconds += max(0.0, beat.cpu_seconds - meter.last.cpu_seconds)
        meter.memory_mb_seconds += beat.memory_mb * (now - meter.last_at)
        meter.last_at, meter.last = now, beat
        if (seconds := now - meter.since) >= METER_SECONDS:
            self._meters[beat.node] = _Meter(now, now, beat)
            if meter.cpu_seconds or beat.sandboxes:  # an empty cluster's log does not grow
                cpus, memory_mb = meter.cpu_seconds / seconds, meter.memory_mb_seconds / seconds
                yield NodeMetered(beat.node, round(seconds, 3), round(cpus, 3), round(memory_mb, 1))
