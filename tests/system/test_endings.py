"""Sandboxes that end by themselves, and what they leave in the books."""

import time

import pytest

import dsec
from tests.neighbours import SPIN
from tests.waiting import until


def test_idle_and_expired_sandboxes_end_but_busy_and_renewed_ones_live(client):
    with client.create("busybox", idle_timeout=2) as busy:
        busy.start("sleep 600", id="work")
        with client.create("busybox", lifetime=2) as renewed:
            renewed.renew(600)
            idle = client.create("busybox", idle_timeout=2)
            expired = client.create("busybox", lifetime=2)
            assert until(lambda: idle.info().end_reason) == "idle_timeout"
            assert until(lambda: expired.info().end_reason) == "lifetime"
            assert (busy.info().state, renewed.info().state) == ("running", "running")
    with pytest.raises(dsec.SandboxEnded) as caught:
        idle.run("true")
    assert caught.value.reason == "idle_timeout"


def test_a_sandbox_that_computes_outlives_its_idle_timeout_but_not_for_ever(client):
    spinning = client.create("busybox", idle_timeout=0.8, cpus=0.1)
    began = time.monotonic()
    spinning.run(f"({SPIN}) &")
    assert until(lambda: spinning.info().end_reason) == "idle_timeout"
    assert time.monotonic() - began > 4 * 0.8


def test_used_cpu_shows_in_the_status_and_in_sql(client):
    before = client.status().cpu_seconds
    with client.create("busybox") as sandbox:
        assert sandbox.run("ulimit -t 1; while :; do :; done").outcome == "signalled"
    (row,) = client.sql("select cpu_seconds from sandboxes where id = ?", [sandbox.id])
    assert 0.3 < row["cpu_seconds"] < 3  # the kernel checks that limit against sampled time
    assert client.status().cpu_seconds - before > row["cpu_seconds"] - 0.001
