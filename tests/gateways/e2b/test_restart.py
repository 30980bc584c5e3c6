import time

import e2b
import pytest
from e2b import Sandbox, SandboxState

from tests.cluster import Cluster, until
from tests.gateways.e2b.conftest import http, point_at
from tests.gateways.gateway import gateway


def test_a_killed_gateways_handles_commands_watchers_and_timers_go_on(cluster, small, monkeypatch):
    with gateway(cluster, "--job", "e2b-restart", image=None) as first:
        point_at(first, monkeypatch)
        sandbox = Sandbox.create(small, metadata={"a": "b"}, allow_internet_access=False)
        sandbox.update_network({"deny_out": ["203.0.113.1"]})
        cat = sandbox.commands.run("echo $$ >pid; cat", background=True, stdin=True)
        watcher = sandbox.files.watch_dir("/tmp")
        sandbox.files.make_dir("/tmp/before")
        until(watcher.get_new_events)
        pausing = Sandbox.create(small, timeout=2, lifecycle={"on_timeout": "pause"})
        first.kill()
    with pytest.raises(Exception) as broken:  # noqa: PT011
        cat.wait()
    assert not isinstance(broken.value, e2b.CommandExitException)

    with gateway(cluster, "--job", "e2b-restart", image=None), sandbox, pausing:
        assert http("GET", sandbox.download_url("pid")) == (200, b"%d\n" % cat.pid)
        again = sandbox.commands.connect(cat.pid)
        again.send_stdin("after")
        again.close_stdin()
        assert again.wait().stdout == "after"
        sandbox.commands.run("mkdir /tmp/after")
        created = [it.name for it in until(watcher.get_new_events) if it.type.value == "create"]
        assert created == ["after"]
        info = sandbox.get_info()
        assert (info.metadata, info.network["deny_out"]) == ({"a": "b"}, ["203.0.113.1"])
        until(lambda: pausing.get_info().state == SandboxState.PAUSED)
        assert pausing.get_info().end_at.timestamp() <= time.time()


@pytest.mark.slow
def test_a_second_gateway_takes_no_output_from_the_first(cluster, sandbox):
    script = "read go; yes | head -c 60000000"
    started = sandbox.commands.run(script, background=True, stdin=True, timeout=0)
    with gateway(cluster, image=None) as second:
        origin = second.variables["E2B_API_URL"]
        assert http("GET", f"{origin}/files?signature=a")[0] == 401  # it waits for the adoption
        started.send_stdin("\n")
        # While `started` is not read, another command makes much more output.
        sandbox.commands.run("yes | head -c 120000000")
        assert len(started.wait().stdout) == 60_000_000


@pytest.mark.slow
def test_a_commands_output_is_complete_after_the_node_agent_and_the_bus_were_killed(monkeypatch):
    with Cluster() as cluster, gateway(cluster, image=None) as process:
        point_at(process, monkeypatch)
        with Sandbox.create("busybox") as sandbox:
            script = "seq 400000; read go; seq 400001 800000; exit 3"
            started = sandbox.commands.run(script, background=True, stdin=True, timeout=0)
            cluster.kill("node")
            cluster.kill("nats")
            started.send_stdin("\n")
            with pytest.raises(e2b.CommandExitException) as ended:
                started.wait()
    is_complete = ended.value.stdout.split() == [*map(str, range(1, 800_001))]
    assert (ended.value.exit_code, is_complete) == (3, True)
