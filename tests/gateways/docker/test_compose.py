"""The real `docker compose` against the gateway: Debian's release, and the latest."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateways.docker.programs import docker_gateway
from tests.parity.engine import compose_program

pytestmark = pytest.mark.slow

COMPOSE = """
services:
  seed:
    image: busybox
    command: sh -c "echo stocked >/data/index.html"
    volumes: ["data:/data"]
    network_mode: none
  api:
    build: {context: api, args: {PORT: "8000"}}
    depends_on: {seed: {condition: service_completed_successfully}}
    healthcheck: {test: "wget -qO- localhost:8000", interval: 200ms}
    volumes: ["data:/data:ro"]
    networks: {back: {aliases: [stock]}}
  web:
    image: busybox
    command: sh -c "wget -qO- stock:8000 && touch /ready && sleep 600"
    depends_on: {api: {condition: service_healthy}}
    healthcheck: {test: "test -e /ready", interval: 200ms}
    environment: {RELEASE: "${RELEASE:-1}"}
    links: ["api:linked"]
    networks: [default, back]
    volumes: ["/scratch"]
networks:
  back: {internal: true}
volumes:
  data:
"""
DOCKERFILE = """
FROM busybox
ARG PORT
RUN printf '#!/bin/sh\\nexec httpd -f -p %s -h /data\\n' $PORT >/serve && chmod +x /serve
CMD ["/serve"]
"""


@pytest.fixture(params=["debian", "latest"])
def docker(request, cluster, tmp_path):
    (tmp_path / "compose.yaml").write_text(COMPOSE)
    (tmp_path / "api").mkdir()
    (tmp_path / "api/Dockerfile").write_text(DOCKERFILE)
    compose = compose_program() if request.param == "latest" else None
    with docker_gateway(cluster, tmp_path, "--job", tmp_path.name, compose=compose) as docker:
        yield docker


def services(docker):
    rows = map(json.loads, docker("compose", "ps", "--all", "--format=json").stdout.splitlines())
    return {row["Service"]: row for row in rows}


def test_a_project_comes_up_is_used_and_goes_down(docker, client, tmp_path):
    docker("compose", "up", "--detach", "--wait")
    first = services(docker)
    assert {name: (row["State"], row["Health"]) for name, row in first.items()} == {
        "seed": ("exited", ""),
        "api": ("running", "healthy"),
        "web": ("running", "healthy"),
    }
    assert docker("compose", "logs", "web").stdout.endswith("web-1  | stocked\n")
    assert docker("compose", "exec", "web", "wget", "-qO-", "linked:8000").stdout == "stocked\n"
    assert docker("compose", "exec", "web", "sh", "-c", "exit 3", check=False).returncode == 3
    docker("compose", "cp", "api/Dockerfile", "web:/scratch/copy")

    docker("compose", "up", "--detach", "--wait", RELEASE="2")
    second = services(docker)
    assert [first[name]["ID"] == second[name]["ID"] for name in ("api", "web")] == [True, False]
    docker("compose", "cp", "web:/scratch/copy", "copy")
    assert (tmp_path / "copy").read_text() == DOCKERFILE
    once = docker("compose", "run", "--rm", "--no-deps", "web", "wget", "-qO-", "api:8000")
    assert once.stdout == "stocked\n"

    kinds = ("network", "volume", "image")
    assert all(tmp_path.name in docker(kind, "ls").stdout for kind in kinds)
    docker("compose", "down", "--volumes", "--rmi", "local")
    assert client.list(job=tmp_path.name) == []
    assert not any(tmp_path.name in docker(kind, "ls").stdout for kind in kinds)


def test_a_service_with_a_fixed_address_is_recreated(docker, tmp_path):
    networks = {"default": {"ipam": {"config": [{"subnet": "10.4.0.0/24"}]}}}
    plain = {"image": "busybox", "command": "sleep 600"}
    fixed = {"environment": ["RELEASE"], "networks": {"default": {"ipv4_address": "10.4.0.9"}}}
    project = {"services": {"db": plain | fixed, "web": plain}, "networks": networks}
    (tmp_path / "compose.yaml").write_text(json.dumps(project))
    for release in "12":
        docker("compose", "up", "--detach", RELEASE=release)
        assert f"RELEASE={release}" in docker("compose", "exec", "db", "env").stdout
        assert "from 10.4.0.9" in docker("compose", "exec", "web", "ping", "-c1", "db").stdout

    flags = f"--network={tmp_path.name}_default", "--ip=10.4.0.9"
    rival = docker("create", *flags, "busybox", "sleep", "600").stdout.strip()
    assert "has the address 10.4.0.9" in docker("start", rival, check=False).stderr
    docker("compose", "stop", "db")
    docker("start", rival)
    docker("rm", "--force", rival)
    docker("compose", "start", "db")
    assert "from 10.4.0.9" in docker("compose", "exec", "web", "ping", "-c1", "db").stdout
    docker("compose", "down")


def test_two_jobs_with_one_project_name_share_nothing(cluster, tmp_path):
    service = {"image": "busybox", "command": "sleep 600", "volumes": ["data:/data"]}
    project = {"name": "same", "services": {"a": service, "b": service}, "volumes": {"data": {}}}
    for job in "one", "two":
        (tmp_path / job).mkdir()
        (tmp_path / job / "compose.yaml").write_text(json.dumps(project))
    with (
        docker_gateway(cluster, tmp_path / "one", "--job=same-one") as one,
        docker_gateway(cluster, tmp_path / "two", "--job=same-two") as two,
    ):
        one("compose", "up", "--detach", "a")
        two("compose", "up", "--detach", "b")
        one("compose", "exec", "a", "touch", "/data/file")
        two("compose", "exec", "b", "sh", "-c", "! ping -c1 a && ! test -e /data/file")
        one("compose", "down")
        two("compose", "down")
        assert "same_data" in two("volume", "prune", "--all", "--force").stdout
        one("compose", "run", "--rm", "a", "ls", "/data/file")
        one("compose", "down", "--volumes")


@pytest.mark.parametrize("docker", ["debian"], indirect=True)  # the latest needs a later buildx
def test_a_client_that_wants_buildkit_is_told_what_to_set(docker):
    assert docker("build", "--quiet", "api").stdout.startswith("sha256:")
    del docker.env["DOCKER_BUILDKIT"]
    for command in (["build", "api"], ["compose", "build"]):
        done = docker(*command, check=False)
        assert "Set DOCKER_BUILDKIT=0" in done.stdout + done.stderr


def test_two_dozen_projects_come_up_at_once_within_a_small_quota(cluster, client, tmp_path):
    service = {"image": "busybox", "command": "sleep 600", "volumes": ["data:/data", "/own"]}
    project = {"services": {"one": service, "two": service}, "volumes": {"data": {}}}
    (tmp_path / "compose.yaml").write_text(json.dumps(project))
    url, names = client.create_project("composing", stored_mb=20_000), [f"p{n}" for n in range(24)]
    with (
        docker_gateway(cluster, tmp_path, DSEC_URL=url) as docker,
        ThreadPoolExecutor(24) as threads,
    ):
        for words in (["up", "--detach", "--wait"], ["down", "--volumes"]):
            for each in [threads.submit(docker, "compose", "-p", name, *words) for name in names]:
                each.result()
            volumes = docker("volume", "ls", "--quiet").stdout.split()
            assert len(volumes) == (3 * len(names) if words[0] == "up" else 0)
    client.remove_project("composing")
