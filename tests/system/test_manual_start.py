"""A main process that a client starts and stops."""

import pytest

import dsec
import dsec_replay
from tests.waiting import until

COUNTS = "trap 'exit 3' USR1; echo >>/runs; sleep 1000 & wait"


def test_commands_live_only_as_long_as_a_run(client):
    with client.create("busybox", command=COUNTS, restart="always", manual_start=True) as sandbox:
        statuses = sandbox.watch_main()
        assert next(statuses).state == "created"
        with pytest.raises(dsec.Conflict, match="start_main") as refused:
            sandbox.run("true")
        assert refused.value.reason == "main_not_running"

        sandbox.start_main()
        sandbox.start_main()
        assert next(statuses).run.number == 1
        sandbox.run("setsid sleep 1000 >&- 2>&- & until test -e /runs; do usleep 1000; done")
        sandbox.shell().run("sleep 1000 &")
        command = sandbox.start("sleep 1000")
        sandbox.stop_main(signal="USR1")
        status = next(statuses)
        assert (status.state, status.exit_code, command.wait().exit_code) == ("exited", 3, 137)
        until(lambda: sandbox.stats().processes == 0)
        assert sandbox.read("/runs") == b"\n"
    with pytest.raises(dsec.SandboxEnded):
        next(statuses)


def test_a_replay_starts_it_as_often(client):
    with client.create(
        "busybox", command="echo >>/runs; wc -l /runs", manual_start=True
    ) as sandbox:
        for _ in range(2):
            sandbox.start_main()
            sandbox.process("main").wait()
        assert sandbox.process("main", latest=False).wait().text == "1 /runs\n"
    replay = dsec_replay.replay(client, sandbox.id)
    assert (replay.steps, replay.differences, replay.unchecked) == (4, [], [])


def test_only_a_sandbox_that_asked_for_it_is_controlled(client):
    with client.create("busybox") as sandbox, pytest.raises(dsec.InvalidRequest, match="manual_st"):
        sandbox.start_main()
    with pytest.raises(dsec.InvalidRequest, match="cannot go with `savepoints`"):
        client.create("busybox", command="true", manual_start=True, savepoints=True)


def test_the_workload_cannot_end_a_run_that_only_waits_but_a_client_can(client):
    with client.create("busybox", command=["sleep", "infinity"], manual_start=True) as sandbox:
        sandbox.start_main()
        sandbox.run("killall -9 sleep")
        assert sandbox.process("main").wait().exit_code == 137
        assert sandbox.run("echo on").text == "on\n"
        sandbox.stop_main()
        assert next(sandbox.watch_main()).state == "exited"
        sandbox.start_main()
        sandbox.process("main").signal(15)
        assert next(it for it in sandbox.watch_main() if it.state == "exited").exit_code == 143
