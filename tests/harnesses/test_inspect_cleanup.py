"""`inspect sandbox cleanup dsec` beside an eval that still runs."""

import signal

import pytest

from tests.cluster import until
from tests.harnesses.conftest import INSIDE

OURS = {"harness": "inspect"}


@pytest.mark.slow
def test_cleanup_takes_only_what_was_left_over(harness, client):
    task = f"{INSIDE / 'inspect_tasks.py'}@waits"
    left = client.create("busybox", labels=OURS | {"run": "long-gone"})
    with harness.spawn("inspect", "eval", task, "--display=plain") as process:
        try:
            until(lambda: len(client.list(labels=OURS)) == 3, 150)
            assert "stopped: 1" in harness("inspect", "sandbox", "cleanup", "dsec").stdout
            assert left.info().end_reason == "stopped"
            assert len(client.list(labels=OURS)) == 2
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=60)
    assert client.list(labels=OURS) == []
    assert [job for job in client.list_jobs() if job.name.startswith("inspect-run:")] == []
