import pytest
from msgspec.structs import replace

from dsec_events.api import subjects
from dsec_events.model import events as ev
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.spec import Quota
from tests.services.world import World

THREE = {name: {"image": "base"} for name in ("agent", "db", "web")}


def compose(world, id, services=THREE):
    return world.ask(subjects.COMPOSITION_CREATE, id=id, services=services)


def column(world, id, key):
    services = world.ask(subjects.COMPOSITION_GET, id=id)()["services"]
    return [services[name][key] for name in sorted(services)]


def test_each_composition_is_on_one_node_and_they_are_spread(world):
    nodes = [world.add_node(f"n{n}") for n in range(4)]
    answers = [world.send(subjects.COMPOSITION_CREATE, services=THREE) for _ in range(40)]
    world.settle()
    for answer in answers:
        assert len({each["node"] for each in answer()["services"].values()}) == 1
    assert all(len(node.held) >= 21 for node in nodes)


def test_quota_admits_all_members_or_none(tmp_path):
    world = World(tmp_path, Quota(sandboxes=4))
    world.add_node()
    world.create("g", count=2)
    answer, later = compose(world, "app"), world.create("later")
    assert column(world, "app", "waiting") == ["the project's quota is in use"] * 3
    world.restart()
    assert len(world.events(ev.Admitted)) == 1
    answer = compose(world, "app")
    world.stop("g-0")
    assert [each["state"] for each in answer()["services"].values()] == ["running"] * 3
    assert later() is None
    five = {f"s{n}": {"image": "base"} for n in range(5)}
    assert "quota of 4 sandboxes" in compose(world, "big", five)()["error"]["message"]


def test_it_waits_whole_for_a_node_and_single_sandboxes_do_not_starve_it(world):
    world.add_node(sandboxes=3)
    world.create("g", count=3)
    first, answer, later = world.create("first"), compose(world, "app"), world.create("later")
    assert column(world, "app", "waiting") == ["1 node: full"] * 3
    world.stop("g")
    assert first()
    assert not later()
    assert column(world, "app", "node") == [None] * 3
    world.stop("first")
    assert answer()["id"] == "app"
    assert not later()
    world.ask(subjects.COMPOSITION_STOP, id="app")
    assert later()


def test_one_that_no_node_could_hold_is_refused_at_once(world):
    world.add_node("a", sandboxes=2), world.add_node("b", sandboxes=2)
    assert "room for 3 sandboxes (it has 2)" in compose(world, "app")()["error"]["message"]


def test_a_node_of_an_older_release_gets_none(world, node):
    node.capacity = replace(node.capacity, features=())
    node.join()
    assert "needs an upgrade" in compose(world, "app")()["error"]["message"]


def test_a_refused_member_goes_back_to_the_node_of_the_others(world, node):
    node.reconciles = False
    answer = compose(world, "app")
    world.add_node("other")
    node.assignments()
    node.report(ev.Started, "app-agent"), node.report(ev.Started, "app-db")
    node.report(ev.Refused, "app-web", "short of memory")
    world.settle()
    assert "node n, which has its composition app" in world.info("app-web")["waiting"]
    node.reconciles = True
    world.wait(1)
    assert {each["node"] for each in answer()["services"].values()} == {"n"}


def test_an_unknown_image_ends_all_and_the_error_names_the_service(world, node):
    answer = compose(world, "app", THREE | {"db": {"image": "absent"}})
    assert answer()["error"]["code"] == "not_found"
    assert answer()["error"]["message"].startswith("service db: ")
    assert column(world, "app", "end_reason") == ["group_failed", "rejected", "group_failed"]
    assert not world.events(ev.Admitted)


def test_the_error_comes_only_once_the_started_members_are_gone(world, node):
    node.reconciles = False
    answer = compose(world, "app")
    node.assignments()
    node.report(ev.Started, "app-agent")
    node.report(ev.Failed, "app-web", InvalidRequest("no such user").problem())
    world.settle()
    assert answer() is None
    node.reconciles = True
    world.settle()
    assert answer()["error"]["message"] == "service web: no such user"
    assert column(world, "app", "state") == ["ended"] * 3


@pytest.mark.parametrize("restart", [False, True])
def test_a_lost_member_ends_the_others_but_a_stopped_one_does_not(world, node, restart):
    compose(world, "app")
    world.stop("app-web")
    assert column(world, "app", "state") == ["running", "running", "ended"]
    node.report(ev.Lost, "app-db", "its init died")
    world.restart() if restart else world.settle()
    assert column(world, "app", "end_reason") == ["lost", "lost", "stopped"]


def test_pause_resume_and_stop_act_on_all(world, node):
    compose(world, "app")
    for call, state in (("pause", "paused"), ("resume", "running"), ("stop", "ended")):
        answer = world.ask(f"composition.{call}", id="app")()
        assert [each["state"] for each in answer["services"].values()] == [state] * 3
    assert world.ask(subjects.COMPOSITION_PAUSE, id="app")()["error"]["code"] == "sandbox_ended"
    assert world.ask(subjects.COMPOSITION_STOP, id="other")()["error"]["code"] == "not_found"


def test_a_stop_right_behind_the_create_leaves_nothing(world, node):
    created = world.send(subjects.COMPOSITION_CREATE, id="app", services=THREE)
    stopped = world.ask(subjects.COMPOSITION_STOP, id="app")
    assert created()["error"]["code"] == "sandbox_ended"
    assert [each["state"] for each in stopped()["services"].values()] == ["ended"] * 3


def test_the_same_id_gives_the_same_composition_or_a_conflict(world, node):
    assert compose(world, "app")() == compose(world, "app")()
    assert len(world.events(ev.Requested)) == 3
    for other in ({"x": {"image": "base"}}, THREE | {"db": {"image": "base", "cpus": 2}}):
        assert compose(world, "app", other)()["error"]["code"] == "conflict"
    world.create("taken-db")
    assert compose(world, "taken")()["error"]["code"] == "conflict"
    assert len(world.events(ev.Requested)) == 4


def test_members_of_a_log_that_lacks_the_rest_never_start_and_time_out(world, node):
    world.send(subjects.COMPOSITION_CREATE, id="app", services=THREE)
    del world.process.unsent[1:]
    world.step()
    world.restart()
    world.wait(301)
    assert column(world, "app", "end_reason") == ["start_timeout"]
    assert not world.events(ev.Admitted)


@pytest.mark.parametrize(
    ("services", "message"),
    [
        ({}, "services"),
        ({"a": {"image": "base", "count": 2}}, "neither an `id` nor a `count`"),
        ({"a": {"image": "base", "backend": "vm"}}, "are containers"),
        ({"a": {"image": "base", "depends_on": {"b": "started"}}}, "a depends on b, which is not"),
        ({"a": {"image": "base", "depends_on": {"a": "started"}}}, "cycle: a, a"),
        ({"a": {"image": "base", "job": "j"}, "b": {"image": "base"}}, "the same `job`"),
    ],
)
def test_a_bad_request_is_refused_whole(world, node, services, message):
    assert message in compose(world, "app", services)()["error"]["message"]
    assert not world.events(ev.Requested)


def test_a_plain_create_cannot_join_a_composition(world, node):
    member = {"composition": "app", "service": "x", "size": 1}
    assert world.create("x", member=member)()["error"]["code"] == "invalid_request"


def test_any_service_name_gives_a_valid_id(world, node):
    services = {name: {"image": "base"} for name in ("a.b", "c" * 63, "d")}
    compose(world, "app", services)
    assert column(world, "app", "id") == ["app_0", "app_1", "app-d"]


def test_the_members_of_a_network_share_a_node_even_after_a_restart(world):
    for n in range(8):
        world.add_node(f"n{n}")
    early = [world.send(subjects.CREATE, image="base", networks={"lan": {}}) for _ in range(5)]
    world.settle()
    world.restart()
    group = world.create("g", count=5, networks={"lan": {}})
    assert len({each["node"] for each in [a() for a in early] + group()["sandboxes"]}) == 1


def test_networks_on_two_nodes_cannot_be_joined_together(world):
    world.add_node("a", sandboxes=1), world.add_node("b", sandboxes=1)
    world.create("x", networks={"one": {}}), world.create("y", networks={"two": {}})
    message = world.create("z", networks={"one": {}, "two": {}})()["error"]["message"]
    assert "its network one on node" in message
    assert "its network two on node" in message


def test_a_member_that_starts_just_as_another_times_out_is_stopped_too(world, node):
    node.reconciles = False
    answer = compose(world, "app", {name: {"image": "base", "start_timeout": 2} for name in "ab"})
    world.now += 3
    world.process.roles.tick(world.now)
    node.report(ev.Started, "app-b")
    world.settle()
    assert column(world, "app", "end_reason") == ["start_timeout", "group_failed"]
    node.reconciles = True
    world.wait(3)
    assert answer()["error"]["reason"] == "start_timeout"
