import pytest

from dsec_events import events as ev
from dsec_events.errors import Unavailable
from dsec_events.spec import Image
from dsec_services import image
from dsec_services.image import names

A, B = ("sha256:" + letter * 64 for letter in "ab")


def test_later_images_lie_on_top_and_no_layer_is_there_twice():
    lower = Image(layers=(A, B), env={"X": "1", "Y": "1"}, user="u")
    stacked = names.stack([lower, Image(layers=(A,), env={"X": "2"})])
    assert stacked == Image(layers=(B, A), env={"X": "2", "Y": "1"}, user="u")


def test_a_request_keeps_the_layers_that_its_name_meant(world):
    world.create("a", "base:latest")
    world.write(ev.LayerStored("default", B, 1))
    world.write(ev.ImageTagged("default", "base", Image(layers=(B,))))
    world.create("b")
    assert [event.image.layers for event in world.events(ev.Resolved)] == [(A,), (B,)]


@pytest.mark.parametrize("failure", [Unavailable("no space"), OSError(28, "no space")])
async def test_a_failed_build_rejects_all_who_wait_and_is_tried_again(world, monkeypatch, failure):
    def build(*_):
        raise failure

    monkeypatch.setattr(image, "build_builtin", build)
    answers = [world.create(id, "busybox") for id in "ab"]
    assert "making the built-in image" in world.info("b")["waiting"]
    ((seat, work),) = world.process.work
    world.process.roles.carry_out(seat, await work.run(), world.now)
    world.settle()
    assert all("no space" in answer()["error"]["message"] for answer in answers)
    world.create("c", "busybox")
    assert len(world.process.work) == 2
