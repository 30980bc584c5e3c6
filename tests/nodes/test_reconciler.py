"""Assignments that come late, twice or out of order. None of them may start anything."""

import pytest

from dsec_events.api.assignments import Assignment, AttemptRef
from dsec_events.model.events import Lost, Refused, Stopped
from dsec_events.model.spec import Image, Spec, Usage
from dsec_nodes.agent.outbox import Entry
from dsec_nodes.agent.reconciler import Reconciler

SANDBOX = AttemptRef("p", "a", serial=7, attempt=1)
START = Assignment(SANDBOX, 1, "running", Spec(image="i"), Image(layers=()))
STOP = Assignment(SANDBOX, 2, "ended")


class Posted(list):
    acknowledged = True
    post = list.append

    def __contains__(self, serial):
        return not self.acknowledged and any(entry.serial == serial for entry in self)

    def kinds(self):
        return [type(entry.report) for entry in self]


@pytest.fixture
def reconciler():
    return Reconciler(
        node="n",
        journals=None,
        backends={},
        layer_source=None,
        layer_secrets=None,
        layer_waits=None,
        disk_space=None,
        volumes=None,
        private_networks=None,
        exec_server=None,
        egress_manager=None,
        outbox=Posted(),
        admission=None,
        meters=None,
        on_ended=None,
        refusal=lambda _: None,
        hold_call=None,
        spawn=lambda _: pytest.fail("a sandbox was started"),
    )


def test_a_stop_that_overtakes_its_start_is_remembered(reconciler):
    reconciler.apply(STOP)
    reconciler.apply(START)
    assert (reconciler.outbox.kinds(), len(reconciler)) == ([Stopped, Stopped], 0)


def test_a_refusal_stands_and_is_repeated_only_once_it_is_no_longer_on_its_way(reconciler):
    reconciler.refusal, reconciler.outbox.acknowledged = lambda _: "full", False
    reconciler.apply(START)
    reconciler.refusal = lambda _: None
    reconciler.apply(START)
    assert reconciler.outbox.kinds() == [Refused]
    reconciler.outbox.acknowledged = True
    reconciler.apply(START)
    assert reconciler.outbox.kinds() == [Refused, Refused]


def test_a_running_sandbox_that_the_node_lacks_is_lost_and_not_started_again(reconciler):
    reconciler.apply(Assignment(SANDBOX, 1, "running"))
    assert reconciler.outbox.kinds() == [Lost]


async def test_an_earlier_agents_last_report_is_sent_and_stands(reconciler):
    stopped = Entry(SANDBOX.serial, Stopped("p", "a", "n", 1, Usage(cpu_seconds=3)))
    await reconciler.take_over([stopped], [])
    reconciler.apply(START)
    assert reconciler.outbox == [stopped, stopped]
