"""A process of a deployment is killed, or stands still, in mid-burst."""

import asyncio

import pytest

import dsec
from dsec_events import subjects, wire
from dsec_events.bus import Bus
from dsec_services.serve import ROLES
from tests.cluster import frozen
from tests.faults.audit import audit
from tests.faults.burst import PATIENCE, Burst
from tests.waiting import until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("process", ["nats", "services", "projector"])
def test_a_control_process_is_killed_on_each_host_in_turn(deployment, process):
    with Burst(deployment.client) as burst:
        first = deployment.leader() if process == "nats" else deployment.holder("intake")
        for host in sorted(deployment.control, key=lambda host: host is not first):
            host.kill(process)
            burst.advance()
            assert deployment.client.sql("select count(*) n from sandboxes")[0]["n"]
            deployment.leader()
    audit(deployment, burst)


@pytest.mark.parametrize("process", ["node", "cache"])
def test_a_process_of_each_node_is_killed(deployment, process):
    with Burst(deployment.client) as burst:
        for host in deployment.nodes:
            host.kill(process)
            burst.advance(12)
    audit(deployment, burst, excused=dsec.OutcomeUnknown if process == "node" else ())


def test_a_supervisor_is_killed_and_up_takes_its_host_over(deployment):
    with Burst(deployment.client) as burst:
        for host in (deployment.leader(), deployment.nodes[0]):
            host.kill("supervisor")
            burst.advance()
            host.up()
            burst.advance()
    audit(deployment, burst, excused=dsec.OutcomeUnknown)  # `up` starts a new agent


def test_each_service_is_killed_where_each_has_a_process(deployment):
    apart, *others = deployment.control
    apart.down()
    apart.up("--separate")
    with Burst(deployment.client) as burst:
        for role in ROLES:
            with frozen(others[0].pid(role)), frozen(others[1].pid(role)):
                until(lambda role=role: deployment.holder(role) is apart, PATIENCE)
            apart.kill(role)
            burst.advance()
    audit(deployment, burst)
    apart.down()


def test_a_holder_that_wakes_after_its_takeover_does_no_harm(deployment):
    with Burst(deployment.client) as burst:
        host = deployment.holder("placement")
        with frozen(host.pid("services")):
            burst.advance()
            until(lambda: all(deployment.holder(role) is not host for role in ROLES), PATIENCE)
        burst.advance(12)
    audit(deployment, burst)


@pytest.mark.parametrize("number", range(3))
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


def test_projects_are_made_in_mid_burst(deployment):
    """Each makes the servers reload, which races with the calls."""
    with Burst(deployment.client) as burst:
        for _ in range(15):
            deployment.client.create_project(f"team-{wire.new_id()}")
            burst.advance(3)
        for host in deployment.control:
            with deployment.connect(deployment.url_of(host), patience=PATIENCE) as client:
                for sandbox, _ in burst.residents.values():
                    burst.append(client.get(sandbox.id))
    audit(deployment, burst)
