"""A sandbox ends even while its savepoint waits for a store that never answers."""

import os
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import dsec
from dsec_nodes.host import linux
from tests.cluster import Cluster, until
from tests.remains import remains
from tests.savepoints.test_keeping import deltas
from tests.savepoints.test_savepoints import changed
from tests.system.test_composition_forks import VOLUMES, service

pytestmark = pytest.mark.slow

FAN_CLOEXEC, FAN_CLASS_CONTENT, FAN_MARK_ADD = 0x1, 0x4, 0x1
FAN_OPEN_PERM, FAN_ONDIR, FAN_EVENT_ON_CHILD = 0x10000, 0x40000000, 0x08000000


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as own:
        yield own


@contextmanager
def hung(cluster, client, box):
    """Whoever opens the folder of a sandbox's deltas, or one of them, waits as on a dead mount."""
    box.diff()
    folder = deltas(cluster, client, box)[0].parent
    group = linux.syscall("fanotify_init", FAN_CLOEXEC | FAN_CLASS_CONTENT, os.O_RDONLY)
    try:
        events = FAN_OPEN_PERM | FAN_ONDIR | FAN_EVENT_ON_CHILD
        linux.syscall("fanotify_mark", group, FAN_MARK_ADD, events, linux.AT_FDCWD, bytes(folder))
        yield lambda: select.select([group], [], [], 0)[0]
    finally:
        os.close(group)


def not_kept(client, box):
    query = "select step, not_kept from savepoints where sandbox_id = ? and not_kept is not null"
    return {row["step"]: row["not_kept"] for row in client.sql(query, [box.id])}


def test_sandboxes_end_and_say_which_steps_were_not_kept(cluster, client):
    [node] = (cluster.home / "nodes").iterdir()
    saving, rewinding = client.create_many(2, "busybox", savepoints=True)
    for box in saving, rewinding:
        box.run("echo kept >/file; sleep 1000 >&- 2>&- &")
    rewinding.run("rm /file")
    with (
        ThreadPoolExecutor() as threads,
        hung(cluster, client, saving) as is_saving,
        hung(cluster, client, rewinding) as is_rewinding,
    ):
        saving.run("echo lost >/file")
        rewind = threads.submit(rewinding.rewind, 1)
        until(lambda: is_saving() and is_rewinding())
        for stop in [threads.submit(box.stop) for box in (saving, rewinding)]:
            stop.result(timeout=60)
        assert len(remains(node)) <= 1  # the disk that the rewind has open
        with pytest.raises((dsec.Unavailable, dsec.SandboxEnded)):
            rewind.result()
        assert "the store did not answer" in not_kept(client, saving)[2]
    until(lambda: not remains(node))
    with pytest.raises(dsec.NotFound, match=r"not kept.*the store did not answer"):
        saving.fork(1, at=2)
    with saving.fork(1, at=1)[0] as fork:
        assert fork.read("/file") == b"kept\n"


def test_a_member_ends_and_the_others_go_on_once_the_store_is_back(cluster, client):
    services = {"agent": service(), "other": service()}
    with client.create_composition(services, volumes=VOLUMES, savepoints=True) as app:
        agent = app["agent"]
        agent.run("echo >/one")
        with ThreadPoolExecutor() as threads, hung(cluster, client, agent) as is_saving:
            agent.run("echo >/two; echo >/data/three")
            until(is_saving)
            threads.submit(app["other"].stop).result(timeout=60)
            assert [*not_kept(client, agent)] == [2]
        assert changed(agent, agent.run("true").step) == {"/two": "added", "/three": "added"}
