import pytest

from tests.services.world import World


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


@pytest.fixture
def node(world):
    return world.add_node()
