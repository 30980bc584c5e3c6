"""A node with a small budget and a swap file of its own."""

import asyncio

import pytest

import dsec
from dsec_cluster.home import Home
from dsec_events.api import subjects, wire
from dsec_events.api.assignments import Heartbeat
from dsec_events.transport.bus import Bus
from dsec_nodes.agent import swap
from dsec_nodes.host import ksm
from tests.cluster import Cluster, until
from tests.neighbours import SPIN

HOLD = """
mkfifo /ask /reply
awk 'BEGIN { for (i = 0; i < %d * 256; i++) heap[i] = sprintf("%%4000d", i)
  for (;;) { getline i <"/ask"; close("/ask"); print heap[i] + 0 >"/reply"; close("/reply") } }' &
"""
TOUCH_HEAP = """
import sys
heap = bytes(range(256)) * (1 << 19)
for _ in sys.stdin: print(heap[::4096].count(0), flush=True)
"""
ASK = "echo 77 >/ask; cat /reply"


def holding(client, heap_mb, **options):
    box = client.create("busybox", memory_mb=256, **options)
    assert box.run(HOLD % heap_mb + ASK).stdout == b"77\n"
    return box


def wait_until_offered(cluster, *, idle, computing=()):
    """Wait until the node reports these sandboxes as ones that it could pause."""
    wanted = {(box.id, True) for box in idle} | {(box.id, False) for box in computing}

    async def listen():
        bus = await Bus.connect(Home(cluster.home).load().platform_url)
        try:
            async for message in (await bus.nats.subscribe(subjects.heartbeat())).messages:
                offered = wire.decode_call(message.data, Heartbeat).cold
                if wanted <= {(each.sandbox.id, each.idle_seconds > 0) for each in offered}:
                    return
        finally:
            await bus.close()

    asyncio.run(asyncio.wait_for(listen(), 30))


@pytest.fixture(scope="module")
def tight():
    flags = "--swap-mb", 512, "--node-memory-mb", 300, "--overcommit", 3, "--pause-idle", "never"
    with Cluster(*flags) as cluster:
        yield cluster


@pytest.fixture
def client(tight):
    with dsec.Client(tight.url) as connected:
        yield connected
        for box in connected.list():
            box.stop()


def test_pressure_pauses_the_best_effort_sandbox_and_kills_nothing(tight, client):
    older, cheap = holding(client, 60), holding(client, 100, qos="best_effort")
    wait_until_offered(tight, idle=[older, cheap])
    newest = holding(client, 105)
    until(lambda: cheap.info().state == "paused")
    assert [box.info().state for box in (older, newest)] == ["running", "running"]
    assert [box.run(ASK).stdout for box in (older, cheap, newest)] == [b"77\n"] * 3


@pytest.mark.slow
def test_pressure_passes_over_a_sandbox_that_computes(tight, client):
    building = holding(client, 100, qos="best_effort", cpus=0.1)
    building.run(f"({SPIN}) &")
    idle = holding(client, 100, qos="latency")
    wait_until_offered(tight, idle=[idle], computing=[building])
    with client.create("busybox", memory_mb=256) as growing:
        growing.start(HOLD % 65 + ASK + "; sleep 600")
        until(lambda: idle.info().state == "paused")
        assert building.info().state == "running"


def test_overcommit_caps_what_running_sandboxes_ask_for(client):
    boxes = client.create_many(3, "busybox", memory_mb=300)
    with pytest.raises(dsec.Error, match="overcommit"):
        client.create("busybox", memory_mb=300, start_timeout=2)
    boxes[0].pause()
    assert client.create("busybox", memory_mb=300).run("true").exit_code == 0


def test_reading_memory_back_after_a_pause_is_not_counted(client):
    box = client.create("python", memory_mb=256)
    box.run("mkfifo /ask /reply")
    box.start(f"python3 -c '{TOUCH_HEAP}' <>/ask 1<>/reply")
    ask = "echo >/ask; head -n 1 /reply"
    assert box.run(ask, timeout=60).stdout == b"32768\n"
    box.pause()
    until(lambda: any(each.kind == "paused" for each in client.history(box.id).events))
    woken = box.run(ask, timeout=60)
    assert woken.stdout == b"32768\n"
    assert woken.uncounted_seconds > woken.duration / 10


def test_a_pause_outlives_the_agent(tight, client):
    paused, woken = holding(client, 20), holding(client, 20)
    sleeper = paused.start("sleep 1")
    for box in (paused, woken):
        box.pause()
    woken.run("true")
    tight.kill("node")
    assert woken.run(ASK).stdout == b"77\n"
    woken.run("sleep 1")
    assert (paused.info().state, sleeper.poll()) == ("paused", None)
    assert paused.run(ASK).stdout == b"77\n"
    until(lambda: paused.info().state == "running")


@pytest.mark.slow
def test_idle_sandboxes_are_paused_and_down_restores_the_host_after_a_crash():
    before = ksm.SWITCH.read_text()
    with Cluster("--swap-mb", 64, "--ksm", "--pause-idle", 1) as cluster:
        file = cluster.home / "nodes/local/swap"
        assert (swap.is_on(file), ksm.SWITCH.read_text()) == (True, "1\n")
        with dsec.Client(cluster.url) as client:
            building = client.create("busybox", cpus=0.1)
            building.run(f"({SPIN}) &")
            box = holding(client, 10)
            until(lambda: box.info().state == "paused")
            assert box.run(ASK).stdout == b"77\n"
            forgotten = client.create("busybox", idle_timeout=4)
            until(lambda: forgotten.info().state == "paused")
            until(lambda: forgotten.info().state == "ended")
            assert building.info().state == "running"
            building.run("killall sh")
            until(lambda: building.info().state == "paused")
        for role in ("supervisor", "node"):
            cluster.kill(role)
        cluster.down()
        assert (file.exists(), ksm.SWITCH.read_text()) == (False, before)


@pytest.mark.parametrize(
    "flag", [("--pause-idle", "soon"), ("--pause-idle", "nan"), ("--overcommit", "0.5")]
)
def test_a_bad_setting_is_named(tight, flag):
    done = tight.dsec("up", *flag, check=False)
    assert (done.returncode, flag[0] in done.stderr) == (1, True)


def test_a_swap_file_that_cannot_fit_leaves_nothing(tmp_path):
    with pytest.raises(dsec.Unavailable, match="MiB free"):
        swap.provide(tmp_path / "swap", 1 << 40)
    assert list(tmp_path.iterdir()) == []
