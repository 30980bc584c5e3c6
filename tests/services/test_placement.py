import json

from msgspec.structs import replace

from dsec_events import events as ev
from dsec_events import subjects
from dsec_events.orders import Identity, Reconcile
from dsec_events.spec import Vmm
from dsec_services import placement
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
    node.obeying = False
    answer = world.create("a")
    world.add_node("other")
    world.wait(5)
    assert [order.sandbox.attempt for order in node.orders()] == [1, 1, 1]
    node.report(ev.Refused, "a", "full")
    world.settle()
    assert answer()["node"] == "other"
    node.report(ev.Started, "a")
    world.settle()
    assert [(order.want, order.sandbox.attempt) for order in node.orders()] == [("ended", 1)]
    assert world.info("a")["state"] == "running"


def test_endless_refusals_become_an_error(world, node):
    node.obeying = False
    answer = world.create("a")
    for attempt in range(1, placement.MAX_ATTEMPTS + 1):
        node.report(ev.Refused, "a", "no loop device", attempt=attempt)
        world.settle()
        world.wait(1)
    assert "refused 10 times, last by n: no loop device" in answer()["error"]["message"]


def test_the_reason_for_waiting_is_kept_true_and_is_not_repeated(world):
    node = world.add_node(sandboxes=2)
    world.create("a")
    world.create("g", count=2)
    assert world.info("g-1")["waiting"] == "1 node: full"
    node.beating = False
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
    asked = Reconcile("n", node.writer.name, [node.held["a"], Identity("default", "old", 99, 1)])
    world.deliver(subjects.reconcile("n"), asked, "early")
    world.settle()
    world.deliver(subjects.reconcile("n"), asked, "late")
    assert not world.heard["early"]
    orders = json.loads(world.heard["late"][0])["orders"]
    assert {o["sandbox"]["id"]: o["want"] for o in orders} == {"a": "running", "old": "ended"}


def test_a_node_that_keeps_more_than_the_log_gave_it_must_reconcile(world, node):
    node.obeying = False
    node.held["stray"] = None
    world.wait(int(placement.SURPLUS_SECONDS))
    assert not node.mail()
    world.wait(1)
    assert [message.rejoin for message in node.mail()] == [True]


def test_a_backend_that_no_node_has_is_refused_with_the_nodes_reason(world, node):
    node.capacity = replace(node.capacity, missing={"vm": "install QEMU"})
    node.join()
    world.settle()
    assert "install QEMU" in world.create("a", backend="vm")()["error"]["message"]


def test_info_names_the_monitor_that_the_node_reported(world, node):
    node.obeying = False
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
    home.beating = False
    world.wait(40)
    for answer in (waiting, world.create("b", origin=origin)):
        assert "node home, which has the memory" in answer()["error"]["message"]
