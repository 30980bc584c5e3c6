import json

import pytest
from msgspec.structs import replace

from dsec_events.api import subjects
from dsec_events.api.assignments import AttemptRef, Reconcile
from dsec_events.model import events as ev
from dsec_events.model.decoding import decode_events
from dsec_events.model.spec import Vmm
from dsec_services.placement import pending_queue, service
from tests.services.world import IMAGE


def test_one_burst_is_spread_though_no_heartbeat_shows_it(world):
    nodes = [world.add_node(f"n{n}") for n in range(20)]
    world.create("g", count=1000)
    assert all(45 <= len(node.held) <= 53 for node in nodes)


def test_the_node_with_the_layers_wins_until_it_is_much_busier(world):
    plain, cached = world.add_node("plain"), world.add_node("cached", layers=IMAGE.layers)
    world.create("few", count=10)
    assert (len(plain.held), len(cached.held)) == (0, 10)
    world.create("many", count=300)
    assert len(plain.held) > 100


def test_only_a_refusal_moves_a_sandbox_on(world, node):
    node.reconciles = False
    answer = world.create("a")
    world.add_node("other")
    world.wait(5)
    assert [assignment.sandbox.attempt for assignment in node.assignments()] == [1, 1, 1]
    node.report(ev.Refused, "a", "full")
    world.settle()
    assert answer()["node"] == "other"
    node.report(ev.Started, "a")
    world.settle()
    assert [(assignment.want, assignment.sandbox.attempt) for assignment in node.assignments()] == [
        ("ended", 1)
    ]
    assert world.info("a")["state"] == "running"


def test_endless_refusals_become_an_error(world, node):
    node.reconciles = False
    answer = world.create("a")
    for attempt in range(1, service.MAX_ATTEMPTS + 1):
        node.report(ev.Refused, "a", "no loop device", attempt=attempt)
        world.settle()
        world.wait(1)
    assert "refused 10 times, last by n: no loop device" in answer()["error"]["message"]


def test_the_reason_for_waiting_is_kept_true_and_is_not_repeated(world):
    node = world.add_node(sandboxes=2)
    world.create("a")
    world.create("g", count=2)
    assert world.info("g-1")["waiting"] == "1 node: full"
    node.sends_heartbeats = False
    world.wait(25)
    assert world.info("g-1")["waiting"] == "1 node: not answering"
    assert len(world.events(ev.Delayed)) == 2


def test_a_request_that_fits_nowhere_now_holds_up_no_other(world):
    world.add_node("small")
    large = world.add_node("large", sandboxes=1)
    large.capacity = replace(large.capacity, cpus=64)
    large.join()
    world.settle()
    world.create("first", cpus=32)
    assert world.create("second", cpus=32)() is None
    assert world.create("little")()["node"] == "small"


def test_a_returning_agent_is_answered_only_once_its_joining_is_read(world, node):
    world.create("a")
    node.join()
    asked = Reconcile("n", node.writer.name, [node.held["a"], AttemptRef("default", "old", 99, 1)])
    world.deliver(subjects.reconcile("n"), asked, "early")
    world.settle()
    world.deliver(subjects.reconcile("n"), asked, "late")
    assert not world.heard["early"]
    orders = json.loads(world.heard["late"][0])["orders"]
    assert {o["sandbox"]["id"]: o["want"] for o in orders} == {"a": "running", "old": "ended"}


def test_a_node_that_keeps_more_than_the_log_gave_it_must_reconcile(world, node):
    node.reconciles = False
    node.held["orphan"] = None
    world.wait(int(service.SURPLUS_SECONDS))
    assert not node.messages()
    world.wait(1)
    assert [message.rejoin for message in node.messages()] == [True]


def test_a_backend_that_no_node_has_is_refused_with_the_nodes_reason(world, node):
    node.capacity = replace(node.capacity, missing={"vm": "install QEMU"})
    node.join()
    world.settle()
    assert "install QEMU" in world.create("a", backend="vm")()["error"]["message"]


def test_info_names_the_monitor_that_the_node_reported(world, node):
    node.reconciles = False
    world.create("a")
    node.report(ev.Started, "a", Vmm("qemu", "tcg"))
    world.settle()
    assert world.info("a")["vmm"] == {"name": "qemu", "accelerator": "tcg"}


def test_a_running_copy_goes_only_to_its_origin_and_fails_once_that_is_lost(world):
    home, other = world.add_node("home", sandboxes=9), world.add_node("other")
    origin = {"node": "home", "key": "k"}
    world.create("g", count=9, origin=origin)
    waiting = world.create("a", origin=origin)
    assert (len(home.held), len(other.held), waiting()) == (9, 0, None)
    home.sends_heartbeats = False
    world.wait(40)
    for answer in (waiting, world.create("b", origin=origin)):
        assert "node home, which has the memory" in answer()["error"]["message"]


def limit_memory(world, node, memory_mb):
    node.capacity = replace(node.capacity, memory_mb=memory_mb, overcommit=1.0)
    node.join()
    world.settle()
    node.send_heartbeat()


def refuse_one_of_a_group(world, node, id, count, refused):
    """The others start."""
    node.reconciles = False
    world.create(id, count=count)
    for assignment in node.assignments():
        if assignment.sandbox.id == refused:
            node.report(ev.Refused, refused, "no loop device")
        else:
            node.held[assignment.sandbox.id] = assignment.sandbox
            node.report(ev.Started, assignment.sandbox.id)
    node.reconciles = True


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("refused", ["a-0", "a-1"])
def test_a_group_with_a_refused_member_is_finished_before_another_begins(world, refused, restart):
    node = world.add_node(sandboxes=3)
    refuse_one_of_a_group(world, node, "a", 2, refused)
    world.create("b", count=3)
    if restart:
        world.restart()
    world.wait(1)
    assert sorted(node.held) == ["a-0", "a-1", "b-0"]
    world.stop("a")
    assert sorted(node.held) == ["b-0", "b-1", "b-2"]


def test_a_refused_member_goes_before_a_group_that_began_later(world):
    node = world.add_node(sandboxes=3)
    node.reconciles = False
    first = world.create("a", count=2)
    world.create("b", count=3)
    node.messages()
    node.report(ev.Refused, "a-0", "no loop device")
    node.report(ev.Started, "a-1")
    node.reconciles = True
    world.settle()
    world.wait(1)
    assert "error" not in first()


def test_smaller_sandboxes_do_not_take_the_memory_that_a_partly_placed_group_waits_for(world, node):
    limit_memory(world, node, 4096)
    world.create("old", count=2, memory_mb=512)
    large = world.create("large", count=2, memory_mb=2048)
    small = world.create("small", count=3, memory_mb=512)
    assert world.info("small-0")["waiting"] == "1 node: kept for a group that came earlier"
    world.stop("old")
    assert ("error" in large(), small()) == (False, None)
    world.stop("large")
    assert "error" not in small()


def test_a_partly_placed_group_holds_up_no_node_that_it_cannot_use(world):
    world.add_node("home", sandboxes=1), world.add_node("other")
    assert world.create("g", count=2, origin={"node": "home", "key": "k"})() is None
    assert world.create("a")()["node"] == "other"


def test_one_group_gives_way_once_nothing_else_could_free_a_slot(world, node):
    world.create("bystander")
    node.reconciles = False
    answers = {id: world.create(id, count=3, start_timeout=3600) for id in ("a", "b")}
    node.messages()
    node.sends_heartbeats = False
    node.send_heartbeat(refusing="short of memory")
    for id in ("a-0", "b-0", "b-1"):
        node.report(ev.Started, id)
    for id in ("a-1", "a-2", "b-2"):
        node.report(ev.Refused, id, "short of memory")
    node.reconciles = True

    def stay_short_of_memory():
        for _ in range(int(pending_queue.DEADLOCK_SECONDS) + 2):
            node.send_heartbeat(refusing="short of memory")
            world.wait(1)

    stay_short_of_memory()
    assert (answers["a"](), answers["b"]()) == (None, None)
    world.stop("bystander")
    stay_short_of_memory()
    assert "gave way" in answers["a"]()["error"]["message"]
    node.send_heartbeat()
    world.settle()
    assert "error" not in answers["b"]()


def test_a_burst_reaches_large_nodes_in_few_messages_and_is_still_spread(world):
    nodes = [world.add_node(f"n{n}", cpus=160) for n in range(20)]
    for node in nodes:
        node.reconciles = False
    world.create("few", count=30)
    sizes = [len(message.orders) for node in nodes for message in node.messages()]
    assert sizes == [10, 10, 10]
    world.create("many", count=3970)
    assert all(170 <= len(node.sandboxes) <= 220 for node in world.state.nodes.values())


def test_a_shared_pick_stays_within_the_nodes_slots(world):
    nodes = [world.add_node(f"n{n}", sandboxes=3, cpus=160) for n in range(3)]
    world.create("g", count=9)
    assert [len(node.held) for node in nodes] == [3, 3, 3]


def test_an_assignment_for_a_replaced_agent_is_not_sent_to_the_next(world, node):
    node.reconciles = False
    world.send(subjects.CREATE, id="a", image="base")
    while not any(isinstance(each, ev.Placed) for each in world.process.unsent):
        world.step()
    read = len(world.log)
    world.append(*world.process.unsent)
    world.write(ev.Lost("default", "a", node.name, 1, "its node was silent"))
    node.join()
    world.process.roles.read(decode_events(b"".join(world.log[read:])), world.now)
    world.process.roles.end_batch(world.now)
    assert node.assignments() == []
