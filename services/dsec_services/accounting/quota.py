"""Admits waiting requests as quota becomes free.

Within a project the order is first come, first served. Between projects, the one that holds least
goes first. Nothing overtakes a request under the quota that it waits for, and a group keeps its
turn once it has come, so small requests cannot starve a large one. Graders have their own queues,
as the rollouts that hold the quota wait for them. A composition waits as its first request, and
all of its requests are admitted together.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from dsec_events.model.errors import Error, InvalidRequest, QuotaExceeded
from dsec_events.model.events import Admitted, Delayed, Rejected
from dsec_events.model.lifecycle import Phase
from dsec_events.model.spec import GRADES, Quota, missing_room
from dsec_events.model.state import Allocated, Request, State
from dsec_services.runtime.fairness import fair_order
from dsec_services.runtime.service import Outputs

_UNLIMITED = Quota()


class _ProjectedUsage(dict[str, Allocated]):
    """What each project will hold once the admissions in flight are in the log."""

    def __init__(self, state: State) -> None:
        self._state = state

    def __missing__(self, name: str) -> Allocated:
        return self.setdefault(name, replace(self._state.project(name).held))

    def add(self, request: Request) -> None:
        for name in self._state.self_and_ancestors(request.project):
            self[name].add(request.spec, len(request.sandboxes))

    def exceeded_project(self, request: Request) -> str | None:
        """The nearest project, going up, whose quota the request's gang would exceed."""
        for name, quota in _quotas_over(self._state, request):
            gang = _unadmitted(self._state, request)
            times = min(self._state.allowance(each.spec) for each in gang)
            if _exceeded_limit(self[name], quota, gang, times):
                return name
        return None


def _quotas_over(state: State, request: Request) -> Iterator[tuple[str, Quota]]:
    """The request's project and its ancestors with their quotas, but for those that have none."""
    for name in state.self_and_ancestors(request.project):
        if (quota := state.projects[name].quota) != _UNLIMITED:
            yield name, quota


def _unadmitted(state: State, request: Request) -> list[Request]:
    return [each for each in state.gang_of(request) if each.admitted_at is None]


def _exceeded_limit(held: Allocated, quota: Quota, gang: list[Request], times: int) -> str | None:
    *others, last = gang
    if others:
        held = replace(held)
        for each in others:
            held.add(each.spec, len(each.sandboxes))
    return held.exceeds(quota, last.spec, len(last.sandboxes), times)


class QuotaAdmission:
    def __init__(self, state: State) -> None:
        self._state = state
        self._in_flight: dict[tuple[str, str], Request] = {}
        self._graders, self._others = (_Queues(state, self._in_flight) for _ in range(2))

    def enqueue(self, request: Request) -> Outputs:
        """Queue the request's gang, once all of it is resolved."""
        member, gang = request.spec.member, _unadmitted(self._state, request)
        if not gang or (member and len(self._state.gang_of(request)) < member.size):
            return ()
        for each in gang:
            waits = each.failure is None and each.sandboxes[0].phase is Phase.RESOLVED
            if not waits or (each.project, each.id) in self._in_flight:
                return ()
        return self._queues_of(gang[0]).enqueue(gang[0])

    def withdraw(self, request: Request) -> None:
        for each in self._state.gang_of(request):
            self._queues_of(each).withdraw(each)

    def reconsider(self, projects: list[str]) -> Outputs:
        """Queue these projects' waiting requests again, after a quota change or a takeover."""
        for name in projects:
            for request in self._state.project(name).requests.values():
                if request.admitted_at is None:
                    yield from self.enqueue(request)

    def pop_in_flight(self, event: Admitted) -> Request:
        return self._in_flight.pop((event.project, event.id))

    def admit(self) -> Outputs:
        yield from self._graders.admit()
        yield from self._others.admit()

    def _queues_of(self, request: Request) -> "_Queues":
        return self._graders if GRADES in request.spec.labels else self._others


class _Queues:
    """A FIFO queue for each project that has requests waiting."""

    def __init__(self, state: State, in_flight: dict[tuple[str, str], Request]) -> None:
        self._state = state
        self._queues: dict[str, OrderedDict[str, Request]] = {}  # none is empty
        self._arrivals: list[Request] = []
        self._in_flight = in_flight
        self._turns_kept: dict[str, Request] = {}  # by project, in the order that they came

    def enqueue(self, request: Request) -> Outputs:
        if error := self._infeasible_error(request):
            self.withdraw(request)
            yield Rejected(request.project, request.id, error.problem())
        else:
            self._queues.setdefault(request.project, OrderedDict())[request.id] = request
            self._arrivals.append(request)

    def withdraw(self, request: Request) -> None:
        name = request.project
        if self._turns_kept.get(name) is request:
            del self._turns_kept[name]
        if (queue := self._queues.get(name)) and queue.pop(request.id, None) and not queue:
            del self._queues[name]

    def admit(self) -> Outputs:
        if self._queues:
            usage = _ProjectedUsage(self._state)
            for request in self._in_flight.values():
                usage.add(request)
            reserved: set[str] = set()
            while admitted := self._next(usage, reserved):
                self.withdraw(admitted)
                for each in _unadmitted(self._state, admitted):
                    usage.add(each)
                    self._in_flight[each.project, each.id] = each
                    yield Admitted(each.project, each.id)
        for request in self._arrivals:
            if request.id in self._queues.get(request.project, ()) and request.waiting is None:
                for each in _unadmitted(self._state, request):
                    yield Delayed(each.project, each.id, "the project's quota is in use")
        self._arrivals.clear()

    def _next(self, usage: _ProjectedUsage, reserved: set[str]) -> Request | None:
        """The next request that fits. `reserved` gathers the quotas that earlier ones await."""
        for name in (*self._turns_kept, *self._fair_order(usage)):
            if not reserved or reserved.isdisjoint(self._state.self_and_ancestors(name)):
                if (full := usage.exceeded_project(head := self._head(name))) is None:
                    return head
                reserved.add(full)
                if len(head.sandboxes) > 1 or head.spec.member:
                    self._turns_kept[name] = head
        return None

    def _fair_order(self, usage: _ProjectedUsage) -> Iterable[str]:
        if len(self._queues) < 2:
            return self._queues
        serials = {name: self._head(name).sandboxes[0].serial for name in self._queues}
        return fair_order(self._state, serials, usage.__getitem__)

    def _head(self, name: str) -> Request:
        return next(iter(self._queues[name].values()))

    def _infeasible_error(self, request: Request) -> Error | None:
        """Why the request would not fit even if nothing else ran."""
        spec, count, gang = request.spec, len(request.sandboxes), self._state.gang_of(request)
        for _, quota in _quotas_over(self._state, request):
            if limit := _exceeded_limit(Allocated(), quota, gang, 1):
                return QuotaExceeded(f"the request alone is over the project's quota of {limit}")
        together = [each.spec for each in gang for _ in each.sandboxes] if spec.shared() else [spec]
        slots = 0
        lacking = None
        for name, node in self._state.nodes.items():
            if node.removed:
                continue
            if lack := missing_room(node.capacity, together):
                lacking = f"{name} lacks {lack}"
            elif (slots := slots + node.capacity.sandboxes) >= count:
                return None
        if slots:
            return InvalidRequest(f"the nodes hold {slots:,} such sandboxes at most, not {count:,}")
        # With no node at all, the cluster may just be starting: the request waits for one.
        return InvalidRequest(f"no node can ever hold this sandbox: {lacking}") if lacking else None
