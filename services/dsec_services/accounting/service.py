"""Accounting: manages projects and nodes, admits requests within quotas, and meters usage."""

from collections.abc import Mapping

from dsec_events.api import subjects
from dsec_events.api.assignments import Heartbeat
from dsec_events.fold.verdicts import SetAside, Verdict
from dsec_events.model.events import (
    Admitted,
    Placed,
    ProjectRemoved,
    QuotaSet,
    Requested,
    Resolved,
    Started,
)
from dsec_events.model.spec import Quota
from dsec_events.model.state import State
from dsec_services.access.job_credentials import JobCredentialProxy
from dsec_services.access.nodes import NodeApi
from dsec_services.access.projects import ProjectApi
from dsec_services.accounting.node_usage import NodeUsage
from dsec_services.accounting.quota import QuotaAdmission
from dsec_services.runtime.service import Handler, Incoming, Outputs, Service


class Accounting(Service):
    role = "accounting"
    ignores = (Requested, Admitted, Placed, Started)

    def __init__(self, state: State, quota: Quota) -> None:
        super().__init__(state)
        self._quota = quota
        self._admission = QuotaAdmission(state)
        self._projects = ProjectApi(state)
        self._nodes = NodeApi(state, self._projects)
        self._job_proxy = JobCredentialProxy(state)
        self._node_usage = NodeUsage()

    def routes(self) -> Mapping[str, Handler]:
        return {
            subjects.heartbeat(): self._receive_heartbeat,
            **self._projects.routes(),
            **self._nodes.routes(),
            **self._job_proxy.routes(),
        }

    def _receive_heartbeat(self, call: Incoming, now: float) -> Outputs:
        heartbeat = call.parse_own(Heartbeat)
        self._job_proxy.receive_heartbeat(heartbeat)
        return self._node_usage.receive_heartbeat(heartbeat, now)

    def recover(self, now: float) -> Outputs:
        yield from self._projects.evict()
        if self.state.project(subjects.DEFAULT_PROJECT).quota != self._quota:
            yield QuotaSet(subjects.DEFAULT_PROJECT, self._quota)  # which reconsiders, once read
        else:
            yield from self._admission.reconsider(list(self.state.projects))
            yield from self.on_batch_end(now)

    def on_own_verdict(self, verdict: Verdict) -> Outputs:
        if isinstance(verdict.event, Admitted):
            request = self._admission.pop_in_flight(verdict.event)
            if verdict.set_aside is SetAside.OVER_QUOTA:  # the quota shrank meanwhile
                return self._admission.enqueue(request)
        return ()

    def on_event(self, verdict: Verdict, now: float) -> Outputs:
        event, request = verdict.event, verdict.request
        if not verdict.accepted:
            return
        if request is not None:
            if isinstance(event, Resolved):
                yield from self._admission.enqueue(request)
            elif request.failure is not None:
                self._admission.withdraw(request)
        elif isinstance(event, QuotaSet):
            yield from self._admission.reconsider(
                [event.project, *self.state.descendants(event.project)]
            )
        elif isinstance(event, ProjectRemoved):
            yield from self._projects.evict()

    def tick(self, now: float) -> Outputs:
        return self._nodes.evict(now)

    def on_batch_end(self, now: float) -> Outputs:
        yield from self._admission.admit()
        yield from self._projects.on_batch_end(now)
