"""A container's life, through docker-py. `tests/parity/gateway/` compares it with the engine's."""

import asyncio
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import docker
import pytest
from docker.errors import APIError, NotFound

import dsec
from dsec_events.api.wire import new_id
from dsec_gateways.docker.containers import Containers
from dsec_gateways.docker.events import Events
from tests.cluster import Cluster, frozen
from tests.gateways.gateway import gateway
from tests.waiting import until

KEY = 'sk-"quoted"-0123456789abcdefghij'
OWN_KEY = "sk-own-0123456789abcdefghij"
SERVER = ["nc", "-ll", "-p", "80", "-e", "echo", "hello"]
WAITS = ["sleep", "1000"]


@contextmanager
def own_engine(cluster, job):
    with gateway(cluster, "--job", job, image=None, env={"OWN_KEY": OWN_KEY}) as process:
        host = process.variables["DOCKER_HOST"]
        with closing(docker.DockerClient(host, version="1.45")) as engine:
            yield engine


def state(container):
    container.reload()
    return container.attrs["State"]


def greeting(port):
    with socket.create_connection(("127.0.0.1", int(port)), timeout=30) as connection:
        return connection.makefile().read()


def published(container):
    container.reload()
    (binding,) = container.ports["80/tcp"]
    assert binding["HostIp"] == "127.0.0.1"
    return binding["HostPort"]


def test_a_container_keeps_its_files_from_one_run_to_the_next(engine, client):
    began, script = time.time(), "sleep 1000 & echo >>/runs; exit $(wc -l </runs)"
    container = engine.containers.create("busybox", ["sh", "-c", script])
    assert (container.status, container.wait()) == ("created", {"StatusCode": 0})
    for run in (1, 2):
        container.start()
        assert container.wait() == {"StatusCode": run}
    assert (state(container)["ExitCode"], container.status) == (2, "exited")
    sandbox = client.get(container.id)
    assert sandbox.read("/runs") == b"\n\n"
    container.remove()
    assert sandbox.info().end_reason == "stopped"
    with pytest.raises(NotFound, match="No such container"):
        container.reload()
    events = engine.events(began, time.time(), {"container": container.short_id}, decode=True)
    assert [(it["Action"], it["Actor"]["Attributes"].get("exitCode")) for it in events] == [
        ("create", None),
        *(("start", None), ("die", "1"), ("start", None), ("die", "2")),
        ("destroy", None),
    ]


@pytest.mark.parametrize("lines", [1, 30_000], ids=["read at once", "too much for the socket"])
def test_logs_that_are_open_outlive_the_removal(engine, client, lines):
    name = new_id()
    output = engine.containers.run("busybox", ["seq", "-w", str(lines)], name=name, remove=True)
    assert [*map(int, output.split())] == [*range(1, lines + 1)]
    until(lambda: not client.list(labels={"dsec.docker.name": name}))


def test_a_missing_program_fails_the_start_and_not_the_create(engine):
    container = engine.containers.create("busybox", ["absent"])
    with pytest.raises(APIError, match='"absent": executable file not found'):
        container.start()
    assert (state(container)["ExitCode"], container.status) == (127, "created")
    container.remove()


def test_a_wait_has_its_headers_before_the_start_and_its_code_after_the_removal(engine):
    container = engine.containers.create("busybox", ["sh", "-c", "exit 5"], auto_remove=True)
    url = engine.api._url(f"/containers/{container.id}/wait")
    waiting = engine.api.post(url, params={"condition": "removed"}, stream=True)
    container.start()
    assert waiting.json() == {"StatusCode": 5}
    assert not engine.containers.list(all=True, filters={"id": container.id})


def test_a_running_container_has_health_ports_and_use_and_can_be_paused(engine):
    check = {"test": "netstat -ltn | grep :80", "interval": 10**9}
    container = engine.containers.run(
        "busybox", SERVER, detach=True, ports={80: None}, healthcheck=check, mem_limit="64m"
    )
    until(lambda: state(container)["Health"]["Status"] == "healthy")
    (listed,) = engine.api.containers(filters={"id": container.id, "health": "healthy"})
    assert listed["Status"].endswith("(healthy)")
    port = published(container)
    assert greeting(port) == "hello\n"
    assert " ".join(SERVER) in [row[-1] for row in container.top()["Processes"]]
    assert container.stats(stream=False, one_shot=True)["memory_stats"]["limit"] == 64 << 20

    rival = engine.containers.create("busybox", WAITS, ports={80: int(port)})
    with pytest.raises(APIError, match="port is already allocated"):
        rival.start()
    container.pause()
    assert state(container)["Paused"]
    with pytest.raises(APIError, match="must be unpaused"):
        container.remove()
    container.unpause()
    container.stop()
    assert state(container)["ExitCode"] == 143
    rival.start()
    for each in (container, rival):
        each.remove(force=True)


def test_the_settings_reach_the_process(engine, client):
    script = """
        exec >/t/seen; id -u; pwd; echo $A; hostname; ulimit -Sn; grep far /etc/hosts | cut -f1
        stat -f -c %b /dev/shm; touch /new 2>&- || echo read-only; ls /sys/class/net
    """
    container = engine.containers.run(
        "busybox",
        ["sh", "-c", script],
        detach=True,
        user="7",
        working_dir="/etc",
        environment={"A": "b=c"},
        ulimits=[docker.types.Ulimit(name="nofile", soft=99, hard=100)],
        extra_hosts={"far": "10.1.2.3"},
        shm_size="1m",
        read_only=True,
        tmpfs={"/t": "mode=1777"},
        network_mode="none",
        nano_cpus=500_000_000,
        pids_limit=30,
        cap_add=["SYS_ADMIN"],
    )
    container.wait()
    sandbox, name = client.get(container.id), container.short_id
    assert sandbox.read("/t/seen").decode().split() == (
        f"7 /etc b=c {name} 99 10.1.2.3 256 read-only lo".split()
    )
    info = sandbox.info()
    assert (info.cpus, info.pids, info.network) == (0.5, 30, "none")
    container.remove()


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"privileged": True}, "Privileged"),
        ({"cap_add": ["NET_ADMIN"]}, "CapAdd"),
        ({"pid_mode": "host"}, "PidMode"),
        ({"ports": {"53/udp": 5353}}, "PortBindings"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(engine, options, field):
    with pytest.raises(APIError, match=f"400 .*HostConfig.{field}"):
        engine.containers.create("busybox", WAITS, **options)


def test_only_a_container_is_listed(engine, client):
    container = engine.containers.create("busybox", WAITS, network_mode="none")
    (fork,) = client.get(container.id).fork(1)
    with fork, pytest.raises(NotFound):
        engine.containers.get(fork.id)
    assert fork.id not in [each["Id"] for each in engine.api.containers(all=True)]
    client.get(container.id).stop()
    until(lambda: not engine.api.containers(all=True, filters={"id": container.id}))


def test_a_restarted_gateway_has_all_that_it_had_and_the_log_has_no_key(cluster, client):
    job, labels = new_id(), {f"l{n}": "x" * 20 * n for n in range(70)} | {"held": f"a {KEY}"}
    with own_engine(cluster, job) as engine:
        settings = {"environment": {"API_KEY": KEY}, "labels": labels, "ports": {80: None}}
        server = engine.containers.run("busybox", SERVER, detach=True, name="old", **settings)
        server.rename("new")
        assert server.exec_run(["echo", OWN_KEY]).output == f"{OWN_KEY}\n".encode()
        port, before = published(server), server.attrs
        command = ["sh", "-c", f"sleep 1000 # {OWN_KEY}"]
        passing = engine.containers.run("busybox", command, detach=True, auto_remove=True)
    client.get(passing.id).stop_main()
    with own_engine(cluster, job) as engine:
        until(lambda: client.get(passing.id).info().end_reason)
        until(lambda: len(engine.api.containers(all=True)) == 1)  # the removal's end
        assert [each.attrs for each in engine.containers.list(all=True)] == [before]
        assert until(lambda: greeting(port)) == "hello\n"
        with pytest.raises(NotFound):
            engine.containers.get("old")
        engine.containers.get("new").remove(force=True)
    shown = cluster.dsec("history", server.short_id).stdout
    assert re.search(f"Sandbox {server.id}.*dsec.docker.name +old", shown, re.DOTALL)
    for each in (server, passing):
        assert "0123456789abcdefghij" not in repr(client.history(each.id))
    query = (
        "select labels['dsec.docker.name'] as name, labels['l1'] as l1 from sandboxes where id=?"
    )
    assert client.sql(query, [server.id]) == [{"name": "old", "l1": labels["l1"]}]


@pytest.mark.slow
def test_a_create_whose_client_has_given_up_leaves_no_container(cluster, client):
    url = client.create_project(f"p{new_id()[:8]}", sandboxes=1)
    with (
        dsec.Client(url) as project,
        gateway(cluster, env={"DSEC_URL": url}, image=None) as process,
        closing(docker.APIClient(process.variables["DOCKER_HOST"], version="1.45")) as api,
    ):
        first = api.create_container("busybox", WAITS)
        api.timeout = 1
        with pytest.raises(OSError, match="timed out"):
            api.create_container("busybox", WAITS)
        api.timeout = 60
        (late,) = until(lambda: [each for each in project.list() if each.id != first["Id"]])
        api.remove_container(first)
        until(lambda: late.info().end_reason == "stopped")
        assert api.containers(all=True) == []


def test_a_slow_list_does_not_bring_a_removed_container_back(cluster, engine):
    async def listed_after_the_removal():
        async with dsec.AsyncClient(cluster.url) as client:
            containers = Containers(client, None, Events(), lambda _: asyncio.sleep(0))
            container, stale = await containers.find(id), await client.list_info()
            await container.sandbox.stop()
            containers.drop(container)
            client.list_info = lambda **_: asyncio.sleep(0, stale)
            return [each.id for each in await containers.all()]

    id = engine.containers.create("busybox", WAITS).id
    assert id not in asyncio.run(listed_after_the_removal())


def test_of_creates_with_one_name_one_wins(engine):
    assert_one_wins([engine] * 4)


def assert_one_wins(engines):
    def create(engine):
        try:
            return engine.containers.create("busybox", WAITS, name=name)
        except APIError as error:
            return error.status_code

    name = new_id()
    with ThreadPoolExecutor(len(engines)) as threads:
        (winner,) = [each for each in threads.map(create, engines) if each != 409]
    assert {each.containers.get(name).id for each in engines} == {winner.id}
    winner.remove()


@pytest.mark.slow
def test_two_gateways_agree_on_who_has_a_name(cluster, tmp_path):
    job = new_id()
    with (
        own_engine(cluster, job) as one,
        gateway(cluster, "--job", job, "--socket", tmp_path / "s", image=None) as process,
        closing(docker.DockerClient(process.variables["DOCKER_HOST"], version="1.45")) as other,
    ):
        for _ in range(20):
            assert_one_wins([one, other] * 2)


@pytest.mark.slow
def test_a_container_outlives_its_nodes_agent_and_is_dead_once_its_node_is_lost():
    with Cluster("--node-silence", "3") as cluster:
        with own_engine(cluster, "job") as engine:
            policy = {"Name": "always"}
            container = engine.containers.run("busybox", WAITS, detach=True, restart_policy=policy)
            started = state(container)["StartedAt"]
            cluster.kill("node")
            container.kill("HUP")
            until(lambda: state(container)["StartedAt"] != started)
            with frozen(cluster.pid("node")):
                ending = container.wait()
            assert (ending["StatusCode"], "lost" in ending["Error"]["Message"]) == (-1, True)
        with own_engine(cluster, "job") as engine:
            (container,) = engine.containers.list(all=True)
            assert (container.status, state(container)["ExitCode"]) == ("dead", -1)
            with pytest.raises(APIError, match=r"409 .*lost"):
                container.start()
            container.remove()
        with own_engine(cluster, "job") as engine:
            assert not engine.containers.list(all=True)


@pytest.mark.slow
def test_no_client_sees_a_pause_for_idleness():
    with Cluster("--swap-mb", 64, "--pause-idle", 1) as cluster, dsec.Client(cluster.url) as client:
        with own_engine(cluster, "job") as engine:
            running = engine.containers.run("busybox", WAITS, detach=True)
            created = engine.containers.create("busybox", WAITS)
            until(lambda: client.get(created.id).info().state == "paused")
            assert state(created)["Status"] == "created"
            assert "paused" not in [each.kind for each in client.history(running.id).events]
            created.start()
            assert state(created)["Status"] == "running"
        until(lambda: client.get(running.id).info().state == "paused")
        with own_engine(cluster, "job") as engine:
            assert engine.containers.get(running.id).status == "running"
            assert client.get(running.id).info().state == "running"
