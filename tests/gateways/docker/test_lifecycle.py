"""A container's life, through docker-py."""

import docker.errors
import pytest


def test_a_container_keeps_its_files_from_one_run_to_the_next(engine, client):
    script = "sleep 1000 & echo >>/runs; exit $(wc -l </runs)"
    container = engine.containers.create("busybox", ["sh", "-c", script])
    assert (container.status, container.wait()) == ("created", {"StatusCode": 0})
    for run in (1, 2):
        container.start()
        assert container.wait() == {"StatusCode": run}
    container.reload()
    assert (container.status, container.attrs["State"]["ExitCode"]) == ("exited", 2)
    sandbox = client.get(container.id)
    assert (sandbox.stats().processes, sandbox.read("/runs")) == (0, b"\n\n")
    container.remove()
    assert sandbox.info().end_reason == "stopped"
    with pytest.raises(docker.errors.NotFound, match="No such container"):
        container.reload()


def test_a_missing_program_fails_the_start(engine):
    container = engine.containers.create("busybox", ["absent"])
    with pytest.raises(docker.errors.APIError, match="absent"):
        container.start()
    container.reload()
    assert (container.status, container.attrs["State"]["ExitCode"]) == ("created", 127)
    container.remove()
