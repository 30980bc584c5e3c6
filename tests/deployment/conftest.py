import pytest

from tests.hosts import Deployment


@pytest.fixture(scope="package")
def joined():
    """One control host without a node, over TLS, and a host that has joined it as `w1`."""
    with Deployment(servers=1, runs=["control"]) as deployment:
        deployment.worker = deployment.add_node("w1")
        yield deployment
