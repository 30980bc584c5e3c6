"""The commands that only a machine has, and one that sleeps through its agent's restart."""

import pytest

import dsec
from tests.cluster import Cluster


@pytest.mark.vm
def test_a_vm_shows_its_monitor_console_and_screen_and_sleeps_through_a_restart(tmp_path):
    with Cluster() as cluster, dsec.Client(cluster.url) as client:
        id = cluster.dsec("create", "busybox", "--backend", "vm", "--memory-mb", 128).stdout.strip()
        assert cluster.json("ls")[0]["vmm"]["name"] == "qemu"
        cluster.dsec("screenshot", id, tmp_path / "screen.png")
        assert (tmp_path / "screen.png").read_bytes().startswith(b"\x89PNG")
        cluster.dsec("console", id, "-i", input="typed\n")
        history = cluster.dsec("history", id).stdout
        assert "in qemu with" in history
        assert "write_console" in history

        box = client.get(id)
        process = box.start("cat")
        box.pause()
        cluster.kill("node")
        assert cluster.dsec("console", id, text=False).stdout == box.console().read().data
        assert (process.poll(), box.info().state) == (None, "paused")
        process.write("awake", close=True)
        assert process.wait().text == "awake"
        box.pause()
        assert box.stop().end_reason == "stopped"
