import pytest

from tests.cluster import Cluster


@pytest.fixture
def box(client):
    with client.create("busybox") as sandbox:
        yield sandbox


@pytest.fixture
def idle():
    """A home whose cluster has not been started."""
    cluster = Cluster()
    yield cluster
    cluster.close()
