"""Something else fills a host's disk to the last byte, in mid-burst."""

import pytest

import dsec
from dsec_events.room import LOG_DISK_FULL
from tests.faults.audit import audit
from tests.faults.burst import PATIENCE, Burst
from tests.faults.conftest import unit
from tests.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared():
    with unit(disk_mb=400) as deployment:
        yield deployment


def stop_those_that_lost_a_write(client, burst):
    for sandbox in client.list(job=burst.ledger.job):
        try:
            sandbox.stat("/")
        except dsec.Unavailable as error:
            if "failed under the sandbox" not in str(error):
                raise
            burst.residents = {n: r for n, r in burst.residents.items() if r[0].id != sandbox.id}
            sandbox.stop()
            burst.ledger.stopped.add(sandbox.id)


def test_a_node_with_a_full_disk_takes_no_sandbox_and_keeps_its_own(deployment):
    client, (full, other) = deployment.client, deployment.nodes
    with Burst(client) as burst:
        spares = client.create_many(12, "busybox")
        with full.disk_full():
            elsewhere = client.create_many(6, "busybox", start_timeout=PATIENCE)
            assert {sandbox.info().node for sandbox in elsewhere} == {other.name}
            ends = [sandbox.stop() for sandbox in spares + elsewhere]
            assert {end.end_reason for end in ends} == {"stopped"}
            assert full.name in {end.node for end in ends}
            full.kill("node")
        burst.advance(12)
    stop_those_that_lost_a_write(client, burst)
    audit(deployment, burst, excused=(dsec.OutcomeUnknown, dsec.FileError, dsec.Unavailable))


def test_a_server_with_a_full_disk_has_new_work_refused_until_there_is_room(deployment):
    def refused():
        try:
            hasty.create("busybox").stop()
        except dsec.Unavailable as error:
            return error.reason == LOG_DISK_FULL

    with Burst(deployment.client) as burst, deployment.connect(patience=5) as hasty:
        host = deployment.leader()
        with host.disk_full():
            until(refused, PATIENCE)
        burst.advance()
        deployment.leader()
    audit(deployment, burst)
