"""Who may read savepoints, what they hold, what they cost, and what they outlast."""

import zlib

import pytest

import dsec
from dsec_events.api import subjects
from dsec_events.api.savepoint_calls import (
    BuildLayer,
    ReadDiffs,
    ReadSavepoints,
    Savepoints,
)
from dsec_layers import holds
from dsec_layers.savepoints.chunks import CHUNK_BYTES
from dsec_layers.store import FolderStore
from tests.cluster import Cluster, until
from tests.savepoints.test_savepoints import changed

SECRET = "hunter2-horse-battery"


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as own:
        yield own


def deltas(cluster, client, box):
    return list(cluster.home.glob(f"store/v1/savepoints/{client.history(box.id).serial}/*"))


def unpacked(delta):
    """All of a delta's chunks, and its index."""
    data, plain = delta.read_bytes(), b""
    while data.startswith(b"x"):
        stream = zlib.decompressobj()
        plain, data = plain + stream.decompress(data), stream.unused_data
    return plain


def test_no_secret_is_stored_and_a_rewind_has_it_back(cluster, client):
    show = 'cat "/w/$KEY"; tail -c 22 /w/long; readlink /w/link; echo "$COPY"'
    with client.create("busybox", savepoints=True, secrets={"KEY": SECRET}) as box:
        box.shell().run(
            'mkdir /w; echo "$KEY" >"/w/$KEY"; ln -s "$KEY" /w/link; COPY=$KEY; '
            f'(head -c {CHUNK_BYTES - 5} /dev/zero; echo "$KEY") >/w/long'
        )
        box.run("rm -r /w")
        box.rewind(1)
        assert box.shell().run(show).text == f"{SECRET}\n" * 4
    stored = b"".join(map(unpacked, deltas(cluster, client, box)))
    assert b"COPY=" in stored
    assert SECRET[:5].encode() not in stored
    assert SECRET not in repr([box.diff(1), client.sql("from file_changes")])
    for wrong in {}, {"KEY": SECRET[1:]}:
        with pytest.raises(dsec.InvalidRequest, match="give KEY again") as error:
            box.fork(1, at=1, secrets=wrong)
        assert error.value.reason == "no_secrets"
    with box.fork(1, at=1, secrets={"KEY": SECRET})[0] as fork:
        assert fork.shell().run(show).text == f"{SECRET}\n" * 4


def test_a_secret_that_is_a_common_word_changes_no_fork_and_no_reward(client):
    secrets, key = {"DB_PASSWORD": "postgres", "UNUSED": "other"}, {"API_KEY": SECRET}
    show, right = 'pwd; cat db; echo "$DB_PASSWORD"', "grep -x 'use postgres' /w/postgres/db"
    with client.create("busybox", savepoints=True, secrets=secrets, workdir="/w") as box:
        box.run("echo >plain")
        box.shell().run("mkdir postgres; cd postgres; echo use postgres >db")
        box.run("echo $API_KEY >key", env=key)
        assert box.grade(right, at=2, report=False).reward == 1
        with box.fork(1, at=3)[0] as fork:
            assert fork.shell().run(show).text == "/w/postgres\nuse postgres\n\n"
            assert fork.read("key") == f"{SECRET}\n".encode()
            fork.run("cat key >>postgres/db")
    assert SECRET not in repr([fork.steps(), fork.diff()])
    with fork.fork(1, at=2)[0] as second:  # the layer below has the values
        assert second.shell().run(show).text == f"/w/postgres\nuse postgres\n{SECRET}\n\n"
    box.fork(1, at=1)[0].stop()
    for step in 1, 2:  # whether or not the agent wrote one
        with pytest.raises(dsec.InvalidRequest, match="DB_PASSWORD, UNUSED again"):
            box.grade(right, at=step)
    assert box.grade(right, at=2, report=False, secrets=secrets | key).reward == 1


def test_a_diff_shows_nothing_hidden_and_no_secret_of_the_image(client):
    with client.create("busybox", secrets={"KEY": SECRET}) as author:
        author.run('mkdir -p /w/tests; echo answer >/w/tests/t; echo "key $KEY" >/w/config')
        author.snapshot("guarded", allow_secrets=True)
    with client.create("guarded", savepoints=True, hide=["/w/tests"]) as box:
        box.run("mv /w /moved; rm -rf /w")
        [change] = box.diff()
        assert (change.path, change.diff.split("\n")[3]) == ("/w/config", f"-key {'*' * 21}")
        with box.fork(1, at=1)[0] as fork:
            assert fork.run("ls -A /w/tests").text == ""
        box.rewind(0)
        assert box.read("/w/config") == f"key {SECRET}\n".encode()


async def test_only_its_own_project_and_job_can_read_them(cluster):
    async with dsec.AsyncClient(cluster.url) as root:
        box = await root.create("busybox", savepoints=True, job="own")
        await box.write("/private", "text")
        await box.stop()
        request = ReadSavepoints(id=box.id)
        [saved] = (await root._connection.call(subjects.SAVEPOINTS, request, Savepoints)).savepoints
        named = {"id": box.id, "serial": saved.serial, "delta": saved.delta}
        urls = await root.create_project("other"), await root.issue_credential("a", job="other")
        for url in urls:
            async with dsec.AsyncClient(url) as other:
                for subject, call in [
                    (subjects.IMAGE_DIFF, ReadDiffs(**named)),
                    (subjects.IMAGE_FROM_SAVEPOINT, BuildLayer(**named)),
                ]:
                    with pytest.raises(dsec.NotFound):
                        await other._connection.call(subject, call, dict)
        async with dsec.AsyncClient(urls[0]) as other:
            assert await other.sql("from file_changes") == []
            found = await other._connection.call(subjects.SAVEPOINTS, request, Savepoints)
            assert found.savepoints == []
        async with dsec.AsyncClient(await root.issue_credential("b", job="own")) as own:
            ended = await own.get(box.id)
            assert len(await ended.diff(1)) == 1
            [fork] = await ended.fork(1, at=1)  # by the serial that the handle has learnt
            async with fork:
                await fork.rewind(0)
                assert await fork.read("/private") == b"text"


def test_they_count_against_the_quota_until_gc_drops_them(cluster, client):
    with dsec.Client(client.create_project("small", stored_mb=4)) as small:
        with small.create("busybox", savepoints=True) as box:
            box.run("head -c 2000000 /dev/urandom >/one")
            box.run("cp /one /same; mv /one /moved")
            assert len(box.diff(2)) == 3
            assert small.get_project().held.stored_mb == 3
            assert box.run("head -c 3000000 /dev/urandom >/two").exit_code == 0
            with pytest.raises(dsec.NotFound, match=r"not kept.*stored_mb"):
                box.diff(3)
        small.collect_layers()
        assert len(box.diff(1)) == 1
        small.collect_layers(unused_for=0)
        assert small.get_project().held.stored_mb == 0
        with pytest.raises(dsec.NotFound, match="no longer stored"):
            box.fork(1, at=1)
        assert len(small.sql("from file_changes")) == 4


def test_they_expire_and_leave_the_store_once_no_backup_needs_them(cluster, client):
    store = FolderStore(cluster.home / "store")
    with client.create("busybox", savepoints=True, retention=0.1) as box:
        box.write("/file", "text")
        hold = holds.place(store, "backup")
    query = "from events where kind = 'savepoints_expired' and project = 'default'"
    until(lambda: client.sql(query))
    with pytest.raises(dsec.NotFound, match="no longer stored"):
        box.diff()
    assert deltas(cluster, client, box)
    holds.release(store, hold)
    until(lambda: not deltas(cluster, client, box))


def test_a_fork_makes_its_layer_again_once_gc_has_taken_it(client):
    with client.create("busybox", savepoints=True) as box:
        box.write("/file", "for gc")
        for _ in range(2):
            for _ in range(2):
                with box.fork(1, at=1)[0] as fork:
                    assert fork.read("/file") == b"for gc"
            assert client.collect_layers(unused_for=0)


def test_a_restart_of_the_agent_misses_no_change(cluster, client):
    with client.create("busybox", savepoints=True) as box:
        for number in range(17):
            box.shell().run(f"cd /tmp; echo {number} >file{number % 5}")
        process = box.start("while ! test -e /tmp/go; do usleep 1000; done; echo >/meanwhile")
        last = box.run("for i in $(seq 2000); do : >/tmp/many$i; done; echo >/tmp/go").step
        cluster.kill("node")
        process.wait()
        assert {"/meanwhile", "/tmp/many2000"} <= changed(box).keys()
        assert "/tmp/many2000" in changed(box, last)
        with box.fork(1, at=process.step)[0] as fork:
            assert fork.read("/meanwhile") == b"\n"
        after = box.run("echo new >/tmp/file0").step
        assert changed(box, after) == {"/tmp/file0": "modified"}
        box.rewind(16)
        assert box.shell().run("cat *").text == "15\n11\n12\n13\n14\n"
    query = "select count(*) as n from file_changes where sandbox_id = ? and path = '/tmp/many1'"
    assert client.sql(query, [box.id]) == [{"n": 2}]
