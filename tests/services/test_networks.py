"""Where the members of a network go, when they are declared, joined later or labelled."""

import pytest

from dsec_events.api import subjects
from dsec_events.model import events as ev
from tests.services.world import World

TOGETHER = {"dsec.colocate": "shop"}


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    for name in "abcd":
        world.add_node(name)
    return world


def nodes_of(world, prefix, **options):
    answers = [
        world.send(subjects.CREATE, id=f"{prefix}{n}", image="base", **options) for n in range(12)
    ]
    world.settle()
    return {answer()["node"] for answer in answers}


def test_a_network_is_on_the_node_of_a_sandbox_that_joined_it_until_that_leaves(world):
    home = world.create("joiner")()["node"]
    (node,) = (each for each in world.nodes if each.name == home)
    node.report(ev.NetworkJoined, "joiner", "net", "10.0.0.2", ("joiner",))
    world.settle()
    assert nodes_of(world, "near", networks={"net": {}}) == {home}
    world.restart()
    for number in range(12):
        world.stop(f"near{number}")
    assert world.ask(subjects.NETWORK_GET, name="net")()["members"] == {"joiner": "10.0.0.2"}

    assert world.ask(subjects.DRAIN, node=home)()["state"] == "draining"
    node.report(ev.NetworkLeft, "joiner", "net")
    world.settle()
    assert len(nodes_of(world, "far", networks={"net": {}}) - {home}) == 1


def test_sandboxes_with_one_colocation_label_go_to_the_node_of_its_volume(world):
    world.ask(subjects.VOLUME_CREATE, name="data", size_mb=8, labels=TOGETHER)
    home = world.create("user", volumes={"/data": "data"})()["node"]
    world.stop("user")
    assert nodes_of(world, "near", labels=TOGETHER) == {home}
    assert len(nodes_of(world, "other", labels={"dsec.colocate": "other"})) == 1
    assert world.ask(subjects.DRAIN, node=home)()["state"] == "draining"
    (elsewhere,) = nodes_of(world, "far", labels=TOGETHER)
    assert elsewhere != home
