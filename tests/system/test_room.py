"""Real clusters whose log runs out of room, and gets it back."""

import asyncio
import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import dsec
from dsec_events.api import subjects
from dsec_events.log.stream import TRAJECTORIES
from dsec_events.transport.bus import Bus
from tests.cluster import Cluster, until


def refusal(act):
    try:
        act()
    except dsec.Unavailable as error:
        return error.reason
    return None


def check_shortage(url, reason, cause, mend, upload):
    """New work is refused for `reason`, stops and reads go on, and who waits is served."""
    with dsec.Client(url) as patient, dsec.Client(url, patience=0.3) as hasty:
        kept, stopped = patient.create("busybox", id="kept"), patient.create("busybox")
        sleeper = kept.start("sleep 600")
        same = hasty.get(kept.id)
        until(lambda: refusal(lambda: cause(same)) == reason)

        began = time.monotonic()
        assert refusal(lambda: hasty.create("busybox")) == reason
        assert time.monotonic() - began >= 0.3
        assert refusal(lambda: hasty.import_image(upload, "new")) == reason
        assert patient.create("busybox", id="kept").id == "kept"  # which is no new work
        sleeper.kill()
        stopped.stop()
        assert [each.id for each in patient.list()] == ["kept"]
        assert kept.stat("/bin").name == "bin"
        assert patient.history(stopped.id).events[-1].kind == "stopped"

        with ThreadPoolExecutor() as threads:
            command = threads.submit(kept.run, "echo once >> /count; cat /count")
            creation = threads.submit(patient.create, "busybox")
            mend()
            assert command.result().stdout == b"once\n"
            assert creation.result().run("true").exit_code == 0


@pytest.fixture
def upload(tmp_path):
    (tmp_path / "file").write_text("content")
    return tmp_path


@pytest.mark.slow
def test_a_stream_that_cannot_be_archived_stops_growing_at_its_limit(upload):
    cluster = Cluster()
    (cluster.home / "dsec.toml").write_text("[log]\nkeep_seconds=1\nkeep_mb=0.1\nmax_mb=1\n")
    archive = cluster.home / "store/v1/archive"
    with cluster:
        shutil.rmtree(archive)

        def talk(sandbox):
            """A step of 3% of the limit for each look at the log, once it is nearly full."""
            size = sum(p.stat().st_size for p in cluster.home.glob("bus/**/TRAJ*/msgs/*.blk"))
            sandbox.run("head -c 20000 /dev/zero" if size < 0.91 * 2**20 else "true")

        check_shortage(cluster.url, "log_full", talk, archive.mkdir, upload)
        assert "could not archive TRAJECTORIES" in cluster.log("projector")


@contextmanager
def on_a_small_disk():
    """A cluster whose home is a tmpfs in a mount namespace, and the way to it from outside."""
    hold = ["unshare", "--mount", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        enter = ["nsenter", "--target", str(holder.pid), "--mount"]
        cluster = Cluster(enter=enter)
        mount = ["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", cluster.home]
        subprocess.run([*enter, *mount], check=True)
        with cluster:
            yield Path(f"/proc/{holder.pid}/root{cluster.home}")


def fill(path, leaving=0):
    with path.open("ab", buffering=0) as file, suppress(OSError):  # until it is full
        while (room := shutil.disk_usage(path).free - leaving) > 0:
            os.posix_fallocate(file.fileno(), path.stat().st_size, max(room // 2, 4096))


@pytest.mark.slow
def test_a_disk_that_is_nearly_full_takes_no_new_work(upload):
    with on_a_small_disk() as home:

        def crowd(sandbox):
            fill(home / "filler", leaving=100 << 20)
            sandbox.run("true")

        url = (home / "url").read_text().strip()
        check_shortage(url, "log_disk_full", crowd, (home / "filler").unlink, upload)


async def append_in_vain(home):
    """Have the server meet the full disk, as an append that was already on its way would."""
    password = json.loads((home / "secrets.json").read_text())["platform_password"]
    server = (home / "url").read_text().strip().rpartition("@")[2]
    bus = await Bus.connect(f"nats://platform:{password}@{server}")
    subject = subjects.stream(TRAJECTORIES, "nobody")
    assert b"no space left" in await bus.exchange(subject, bytes(1 << 20), patience=10)
    await bus.close()


@pytest.mark.slow
def test_the_server_comes_back_from_a_disk_that_was_really_full():
    with on_a_small_disk() as home, dsec.Client((home / "url").read_text().strip()) as client:
        kept, stopped = client.create("busybox"), client.create("busybox")
        kept.run("echo before > /note")

        os.link(home / "bus/reserve", home / "spare")  # so that giving it up frees nothing yet
        fill(home / "filler")
        asyncio.run(append_in_vain(home))
        until(lambda: not (home / "bus/reserve").exists())  # the supervisor has seen it
        with ThreadPoolExecutor() as threads:
            stopping = threads.submit(stopped.stop)
            (home / "spare").unlink()
            stopping.result()
        (home / "filler").unlink()
        until(lambda: "restarting nats" in (home / "logs/supervisor.log").read_text())

        assert kept.run("cat /note").stdout == b"before\n"
        assert client.history(stopped.id).events[-1].kind == "stopped"
        until((home / "bus/reserve").exists)
        fill(home / "filler")
        until(lambda: not (home / "bus/reserve").exists())
        kept.stop()
        (home / "filler").unlink()


@pytest.mark.slow
def test_a_projection_over_its_limit_stops_new_work_and_keeps_its_rows(upload):
    cluster = Cluster()
    (cluster.home / "dsec.toml").write_text("[log]\nprojection_mb = 32\n")
    old = cluster.home / "projection/projection-of-an-older-format.duckdb"
    with cluster:

        def grow(sandbox):
            if not old.exists():
                old.write_bytes(bytes(33 << 20))
            sandbox.run("true")

        check_shortage(cluster.url, "log_full", grow, old.unlink, upload)
        assert "`log.projection_mb`" in cluster.log("supervisor")


def test_the_operators_bound_on_uploads_holds_for_images_and_for_files(upload):
    (upload / "large").write_bytes(large := os.urandom(20 << 20))
    cluster = Cluster()
    (cluster.home / "dsec.toml").write_text("[store]\nuploads_mb = 1\n")
    with cluster, dsec.Client(cluster.url) as client, client.create("busybox") as sandbox:
        for act in (
            lambda: client.import_image(upload, "large"),
            lambda: sandbox.write("/f", large),
        ):
            with pytest.raises(dsec.QuotaExceeded, match=r"store\.uploads_mb"):
                act()
        assert all("refusing the upload" in cluster.log(each) for each in ("services", "node"))
