from contextlib import closing

import docker
import pytest

from tests.gateways.gateway import gateway


@pytest.fixture(scope="session")
def docker_host(cluster):
    with gateway(cluster) as process:
        yield process.variables["DOCKER_HOST"]


@pytest.fixture
def engine(docker_host):
    """docker-py's client, pointed at the gateway."""
    with closing(docker.DockerClient(docker_host, version="1.45")) as client:
        yield client
