"""A process or a control host of a deployment is killed, or falls silent, in mid-burst.

The settings are the default ones, in both forms.
"""

import asyncio
import copy
import time

import pytest

import dsec
from dsec_cluster.settings import Settings
from dsec_events.api import subjects, wire
from dsec_events.transport.bus import Bus
from dsec_services.serve import ROLES
from tests.cluster import frozen
from tests.faults import audit as checks
from tests.faults.audit import audit
from tests.faults.burst import PATIENCE, Burst
from tests.faults.conftest import slow, unit, wait_for
from tests.hosts import Host


@pytest.fixture(scope="module")
def shared():
    with unit() as deployment:
        yield deployment


@pytest.mark.slow
def test_the_audit_finds_each_kind_of_damage(deployment):
    client = deployment.client
    with Burst(client, throttled=True) as burst:
        pass
    ledger, (node, (sandbox, process)) = burst.ledger, next(iter(burst.residents.items()))

    def says(found, *words):
        return all(any(word in each for each in found) for word in words)

    process.kill()
    assert says(checks.dead_residents(burst), f"the process on {node} is dead")
    assert says(checks.dead_residents(burst, lost=burst.residents), "should be lost")
    assert says(checks.leaks(deployment), "quota", "/cgroup/", "backing_file", "/containers/")
    assert says(checks.gaps_in_history(client, ledger), f"{sandbox.id} on {node} ended as None")

    sandbox.run("head -n 1 /lines >>/lines; sed -i 2d /lines")
    stale = checks.rows_in_the_file(deployment.control[0], ledger)
    for each, _ in burst.residents.values():
        burst.retire(each)
    assert says(checks.wrong_lines(ledger), "ran 2 times", "ran 0 times")
    assert stale != checks.rows_in_the_answer(client, ledger)
    wait_for(lambda: not checks.leaks(deployment))

    forged = copy.deepcopy(ledger)
    forged.created.add("never")
    forged.commands.add((sandbox.id, "never"))
    forged.errors[sandbox.id].append(dsec.SandboxLost("for no reason"))
    assert not checks.gaps_in_history(client, ledger)
    assert says(checks.gaps_in_history(client, forged), "create of never", "is there 0 times")
    assert says(checks.wrong_errors(client, forged, lost=["another"]), "for no reason")


def test_a_control_process_is_killed_and_another_takes_over(deployment, form):
    """The short form kills each only where it leads, and the long form on every host in turn."""
    with form.burst(deployment) as burst:
        for process in ("nats", "services", "projector"):
            first = deployment.leader() if process == "nats" else deployment.holder("intake")
            hosts = sorted(deployment.control, key=lambda host: host is not first)
            for host in form.pick(short=[first], long=hosts):
                burst.advance(1)
                host.kill(process)
                burst.advance()
                assert deployment.client.sql("select count(*) n from sandboxes")[0]["n"]
                deployment.leader()
    audit(deployment, burst)


@pytest.mark.parametrize("process", [slow("node"), "cache"])
def test_a_process_of_a_node_is_killed(deployment, form, process):
    with form.burst(deployment) as burst:
        for host in form.pick(short=deployment.nodes[:1], long=deployment.nodes):
            host.kill(process)
            burst.advance(12)
    audit(deployment, burst, excused=dsec.OutcomeUnknown if process == "node" else ())


def test_a_supervisor_is_killed_and_up_takes_its_host_over(deployment, form):
    hosts = [deployment.nodes[0], deployment.leader()]
    with form.burst(deployment) as burst:
        for host in form.pick(short=hosts[:1], long=hosts):
            host.kill("supervisor")
            burst.advance()
            host.up()
            burst.advance()
    audit(deployment, burst, excused=dsec.OutcomeUnknown)  # `up` starts a new agent


@pytest.mark.slow
def test_each_service_is_killed_where_each_has_a_process(deployment, form):
    apart, *others = deployment.control
    apart.down()
    apart.up("--separate")
    with form.burst(deployment) as burst:
        for role in ROLES:
            with frozen(others[0].pid(role)), frozen(others[1].pid(role)):
                wait_for(lambda role=role: deployment.holder(role) is apart)
            apart.kill(role)
            burst.advance()
    audit(deployment, burst)
    apart.down()


def test_a_holder_that_wakes_after_its_takeover_does_no_harm(deployment, form):
    host = deployment.holder("placement")
    with form.burst(deployment) as burst:
        with frozen(host.pid("services")):
            burst.advance()
            wait_for(lambda: all(deployment.holder(role) is not host for role in ROLES))
        burst.advance(12)
    audit(deployment, burst)


@pytest.mark.parametrize("number", [0, slow(1), slow(2)])
def test_a_listener_that_returns_after_a_reload_hears_the_other_servers(deployment, number):
    """So does a node hear its orders. Each new project or node makes the servers reload."""
    client, host = deployment.client, deployment.control[number]

    async def next_event(*, reload):
        bus = await Bus.connect(deployment.url_of(host), ca=host.home / "tls" / "ca.pem")
        try:
            events = await bus.nats.subscribe(subjects.public_events())
            await bus.exchange(subjects.public(subjects.STATUS), b"{}", patience=PATIENCE)
            if reload:
                client.create_project(f"team-{wire.new_id()}")
            client.create("busybox").stop()
            return await events.next_msg(timeout=20)
        finally:
            await bus.close()

    with deployment.switch.visit():
        for reload in (True, False):
            assert asyncio.run(next_event(reload=reload)).subject == "dsec.events.requested"


def test_projects_are_made_in_mid_burst(deployment, form):
    """Each makes the servers reload, which races with the calls."""
    with form.burst(deployment) as burst:
        for _ in range(form.pick(short=2, long=15)):
            deployment.client.create_project(f"team-{wire.new_id()}")
            burst.advance(3)
        for host in deployment.control:
            with deployment.connect(deployment.url_of(host), patience=PATIENCE) as client:
                for sandbox, _ in burst.residents.values():
                    burst.append(client.get(sandbox.id))
    audit(deployment, burst)


@pytest.mark.parametrize("fault", [Host.crash, slow(Host.cut_off)])
def test_the_host_of_the_leader_is_lost_and_comes_back(deployment, form, fault):
    host = deployment.leader()
    seconds = form.pick(short=0, long=1.5 * Settings().reclaim.node_silence_seconds)
    with form.burst(deployment) as burst:
        fault(host)
        long_enough = time.monotonic() + seconds
        burst.advance()
        for _ in range(form.pick(short=2, long=6)):  # a client tries the servers in a random order
            with deployment.connect(patience=PATIENCE) as newcomer:
                assert newcomer.sql("select count(*) n from sandboxes")[0]["n"]
        deployment.nodes[0].kill("node")
        burst.advance()
        wait_for(lambda: time.monotonic() > long_enough)
        host.reconnect()
        host.up()
        deployment.leader()
        burst.advance()
    audit(deployment, burst, excused=dsec.OutcomeUnknown)


@pytest.mark.slow
def test_a_node_keeps_its_sandboxes_when_its_own_server_falls_silent(deployment, form):
    node = deployment.nodes[0]
    host = wait_for(lambda: deployment.server_of(node))
    with form.burst(deployment) as burst:
        host.cut_off()
        wait_for(lambda: deployment.server_of(node) not in (host, None))
        burst.advance()
        host.reconnect()
    audit(deployment, burst)
