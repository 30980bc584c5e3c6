"""What the services and the fold do for a sandbox with `recover` whose node is lost."""

import json

import pytest

from dsec_events.api import subjects
from dsec_events.model import events as ev
from dsec_events.model.recovery import MAX_RECOVERIES
from dsec_events.model.spec import Usage
from tests.services.world import PROJECT, SILENCE_SECONDS


def lose(world, node):
    node.sends_heartbeats = False
    world.wait(int(SILENCE_SECONDS) + 1)


def holds(world, node, ref, process=None):
    world.deliver(subjects.holds(node.name), ref, "holds", to=process)
    (process or world.process).read()
    return "error" not in json.loads(world.heard.pop("holds")[0])


def test_it_moves_with_its_quota_and_the_old_node_is_told_so(world, node):
    world.create("a", recover=True)
    world.create("plain")
    old, other = node.held["a"], world.add_node("other")
    assert holds(world, node, old)
    lose(world, node)
    info = world.info("a")
    assert (info["state"], info["node"], info["recoveries"]) == ("running", "other", 1)
    assert world.info("plain")["end_reason"] == "lost"
    assert world.state.project(PROJECT).held.sandboxes == 1
    assert (holds(world, node, old), holds(world, other, other.held["a"])) == (False, True)
    assert not holds(world, node, other.held["a"])
    node.report(ev.Stopped, "a", Usage())
    assert world.info("a")["state"] == "running"


@pytest.mark.parametrize("asking", ["old", "new"])
def test_a_replaced_placement_that_is_behind_the_log_gives_no_stale_answer(world, node, asking):
    world.create("a", recover=True)
    old, other, replaced = node.held["a"], world.add_node("other"), world.process
    world.restart()
    lose(world, node)
    if asking == "old":
        assert not holds(world, node, old, replaced)
    else:
        assert holds(world, other, other.held["a"], replaced)


@pytest.mark.parametrize("steps", range(5))
def test_one_node_holds_it_wherever_placement_is_replaced_during_the_move(world, node, steps):
    world.create("a", recover=True)
    old, others = node.held["a"], [world.add_node(name) for name in ("one", "two")]
    node.sends_heartbeats = False
    world.wait(SILENCE_SECONDS - 1)
    while not world.process.unsent:
        world.now += 1
        for each in others:
            each.send_heartbeat()
        world.process.roles.tick(world.now)
    for _ in range(steps):
        world.step()
    replaced = world.process
    world.nodes.remove(node)
    world.restart()
    replaced.step()  # what it had decided reaches the log late
    world.wait(SILENCE_SECONDS + 1)
    (holder,) = (each for each in others if "a" in each.held)
    info = world.info("a")
    assert (info["state"], info["node"], info["recoveries"]) == ("running", holder.name, 1)
    assert (holds(world, node, old), holds(world, holder, holder.held["a"])) == (False, True)


def test_usage_adds_up_over_its_nodes(world, node):
    world.create("a", recover=True)
    node.write(ev.Metered(PROJECT, node.name, ((node.held["a"].serial, 5, 70, 0, 0, 0),)))
    world.add_node("other")
    lose(world, node)
    world.stop("a")
    project = world.state.project(PROJECT)
    assert (project.sandboxes["a"].usage, project.cpu_seconds) == (Usage(5 + 2, 70), 5 + 2)


def test_its_lifetime_goes_on_and_can_be_renewed_while_it_waits(world, node):
    world.create("a", recover=True, lifetime=SILENCE_SECONDS + 5)
    lose(world, node)
    assert world.ask(subjects.RENEW, id="a", lifetime=10)()["state"] == "admitted"
    world.restart()
    world.wait(5)
    world.add_node("other")
    world.wait(4)
    assert world.info("a")["state"] == "running"
    world.wait(1)
    assert world.info("a")["end_reason"] == "lifetime"


def test_a_lease_that_lapses_while_it_waits_pauses_it_on_its_next_node(world, node):
    world.create("a", recover=True, job="j")
    world.ask(subjects.JOB_RENEW, job="j", seconds=SILENCE_SECONDS + 3)
    lose(world, node)
    world.wait(5)
    world.add_node("other")
    world.wait(1)
    assert (world.info("a")["state"], world.info("a")["pause_reason"]) == ("paused", "lease")
    world.ask(subjects.JOB_RENEW, job="j", seconds=60)
    assert world.info("a")["state"] == "running"


def test_it_is_lost_if_no_node_takes_it_in_time(world, node):
    world.create("a", recover=True, start_timeout=20)
    lose(world, node)
    world.wait(20)
    info = world.info("a")
    assert (info["end_reason"], info["problem"]["code"]) == ("lost", "sandbox_lost")
    assert "could not be recovered" in info["problem"]["message"]
    assert world.state.project(PROJECT).held.sandboxes == 0


def test_it_can_be_stopped_while_it_waits_and_a_stop_is_not_undone(world, node):
    for id in "ab":
        world.create(id, recover=True)
    node.reconciles = False
    world.stop("a")
    lose(world, node)
    world.stop("b")
    assert [world.info(id)["end_reason"] for id in "ab"] == ["stopped", "stopped"]
    assert [world.info(id)["state"] for id in "ab"] == ["ended", "ended"]


def test_one_that_brings_down_node_after_node_is_lost(world, node):
    world.create("a", recover=True)
    for number in range(MAX_RECOVERIES + 1):
        assert world.info("a")["state"] == "running"
        following = world.add_node(f"node-{number}")
        lose(world, node)
        node = following
    assert world.info("a")["problem"]["message"].endswith("after 3 recoveries")


def test_a_death_that_the_workload_can_cause_is_final(world, node):
    world.create("a", recover=True)
    world.create("plain")
    node.report(ev.Lost, "a", "its init died")
    node.report(ev.Recovering, "plain", "it did not ask for this")
    world.settle()
    assert (world.info("a")["end_reason"], world.info("plain")["recoveries"]) == ("lost", 0)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"backend": "microvm"}, "microvm backend has no `recover`"),
        ({"volumes": {"/data": "any:ro"}}, "with `volumes` to another node"),
        ({"networks": {"lan": {}}}, "with `networks` to another node"),
        ({"tmpfs": {"/work": {}}}, "with `tmpfs` to another node"),
        ({"savepoints": False}, "needs `savepoints`"),
    ],
)
def test_what_cannot_be_recovered_is_refused(world, node, options, why):
    assert why in world.create("a", recover=True, **options)()["error"]["message"]


def test_a_composition_is_refused(world, node):
    services = {"app": {"image": "base", "recover": True}}
    answer = world.ask(subjects.COMPOSITION_CREATE, services=services)()
    assert "members share a node" in answer["error"]["message"]
