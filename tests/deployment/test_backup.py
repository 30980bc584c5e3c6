"""The steps of docs/deployment.md."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from msgspec.structs import replace

import dsec
from dsec.projects import new_password
from dsec_cluster import backup
from dsec_cluster.home import Home
from dsec_events.api import subjects
from dsec_events.api.nodes import AddNode, NodeInfo
from dsec_events.transport.bus import Bus
from tests.cluster import Cluster, until
from tests.hosts import Deployment

RESTORE = ("restore", "--credentials", "keep")
SOON_ARCHIVED = "[log]\nkeep_seconds = 2\n"


def work(client, folder):
    """Create some history, and return a check that it is all there."""
    (folder / "source").mkdir()
    (folder / "source" / "note").write_text("in a layer")
    client.import_image(folder / "source", "notes", at="/notes")
    team = client.create_project("team")
    with client.create("busybox", layers=["notes"]) as sandbox:
        sandbox.run("seq 100000")  # so large that it is kept in the store
        sandbox.run("cat /notes/note")
    history = client.history(sandbox.id)
    assert len(history.steps) == 2

    def assert_intact(client):
        assert client.history(sandbox.id) == history
        with client.create("busybox", layers=["notes"]) as fresh:
            assert fresh.run("cat /notes/note").text == "in a layer"

    return assert_intact, team


def test_a_running_cluster_is_backed_up_and_made_again_elsewhere(tmp_path):
    saved = tmp_path / "backup"
    with Cluster() as old, dsec.Client(old.url) as client:
        assert_intact, team = work(client, tmp_path)
        old.dsec("backup", saved)
        assert "is not empty" in old.dsec("backup", saved, check=False).stderr
        assert "is running" in old.dsec(*RESTORE, saved, check=False).stderr
    with closing(Cluster()) as new:
        damaged = shutil.copytree(saved, tmp_path / "damaged")
        (damaged / "EVENTS.snapshot").write_bytes((saved / "EVENTS.snapshot").read_bytes()[:-1])
        assert "EVENTS.snapshot is damaged" in new.dsec(*RESTORE, damaged, check=False).stderr
        assert "no finished backup" in new.dsec(*RESTORE, tmp_path, check=False).stderr

        (new.home / "bus").mkdir()
        (new.home / "bus" / "restoring").touch()  # as a restore that was killed leaves it
        assert "did not finish" in new.dsec("up", "-d", check=False).stderr
        new.dsec(*RESTORE, saved)
        assert "has a log" in new.dsec(*RESTORE, saved, check=False).stderr
        new.up()
        with dsec.Client(new.url) as client:
            assert_intact(client)
        with dsec.Client(f"{team.partition('@')[0]}@{new.url.partition('@')[2]}") as client:
            assert client.status().project == "team"


async def add_node(url, name):
    """`dsec node add` would need a cluster that other hosts can reach."""
    bus = await Bus.connect(url)
    try:
        call = AddNode(node=name, password_hash=new_password()[1])
        await bus.call(subjects.public(subjects.NODE_ADD), call, NodeInfo, patience=60)
    finally:
        await bus.close()


@pytest.mark.slow
def test_a_restore_does_not_bring_revoked_credentials_back_unasked(tmp_path):
    saved = tmp_path / "backup"
    with Cluster() as old, dsec.Client(old.url) as client:
        logins = [old.url, client.create_project("team"), client.issue_credential("extra")]
        asyncio.run(add_node(old.url, "far"))
        old.dsec("backup", saved)
        client.revoke_credential("extra")
    with closing(Cluster()) as new:
        assert "--credentials revoke" in new.dsec("restore", saved, check=False).stderr
        new.dsec("restore", saved, "--credentials", "revoke")
        new.up()
        for login in logins:
            url = f"{login.partition('@')[0]}@{new.url.partition('@')[2]}"
            with pytest.raises(dsec.Unauthorized), dsec.Client(url) as client:
                client.status()
        with dsec.Client(new.url) as client:
            assert [node.name for node in client.list_nodes()] == ["local"]
            with dsec.Client(client.issue_credential("new", project="team")) as team:
                assert team.status().project == "team"


def root_password(folder):
    return Home(folder).read_secrets().project_password


@pytest.mark.slow
def test_each_restore_that_revokes_gets_a_root_password_of_its_own(tmp_path):
    saved = tmp_path / "backup"
    revoke = ("restore", saved, "--credentials", "revoke")
    with Cluster() as old:
        old.dsec("backup", saved)
    with closing(Cluster()) as first, closing(Cluster()) as second:
        first.dsec(*revoke)
        second.dsec(*revoke)
        assert len({root_password(each) for each in (saved, first.home, second.home)}) == 3

        (second.home / "bus" / "restoring").touch()  # as if it was killed at its last step
        second.dsec(*revoke)
        assert root_password(second.home) not in (root_password(saved), root_password(first.home))
        second.up()
        with dsec.Client(second.url) as client:
            assert client.status().project == "default"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_three_hosts_agree_on_the_root_password_after_an_interrupted_restore(tmp_path):
    saved = tmp_path / "backup"
    with Deployment() as deployment:
        first, *others = hosts = deployment.control
        first.dsec("backup", saved)
        for host in hosts:
            lose_disk(host)
        for host in others:  # they had a new password when the first host's restore was killed
            home = Home(host.home)
            home.save_secrets(replace(home.read_secrets(), project_password="from-the-first-try"))
        restore_all(deployment, saved, "revoke")
        [password] = {root_password(host.home) for host in hosts}
        assert password != root_password(saved)
        with deployment.connect() as client:
            assert client.status().project == "default"


def restore_all(deployment, saved, credentials="keep"):
    restore = ("restore", saved, "--credentials", credentials)
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda host: host.dsec(*restore), deployment.control))
    for host in deployment.control:
        host.up()


def lose_disk(host, keep=("dsec.toml", "secrets.json", "tls")):
    host.down()
    for path in host.home.iterdir():
        if path.name not in keep:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def wait_for_replicas(host):
    def all_have_the_log():
        print(ha_status := host.json("status")["deployment"])  # shown if the wait is in vain
        return ha_status and all(
            each["leader"] and not each["behind"] for each in ha_status["streams"]
        )

    until(all_have_the_log, 120)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_one_server_becomes_three_which_outlive_a_disk_and_are_restored(tmp_path):
    with Cluster() as old, dsec.Client(old.url) as client:
        assert_intact, _ = work(client, tmp_path)
        old.dsec("backup", tmp_path / "one")
    with Deployment(settings=SOON_ARCHIVED) as deployment:
        first, second, third = deployment.control
        for host in deployment.control:
            lose_disk(host)
        restore_all(deployment, tmp_path / "one")
        with deployment.connect() as client:
            assert_intact(client)
            until(lambda: any(deployment.store.rglob("events-*/*.parquet")))

            # In the end no server is left that had the log before.
            for host in (first, second, third):
                lose_disk(host)
                host.up()
                wait_for_replicas(host)
            assert_intact(client)
            second.dsec("backup", tmp_path / "three")
            later = client.create("busybox").id

        for host in deployment.control:
            lose_disk(host, keep=["dsec.toml"])
        restore_all(deployment, tmp_path / "three", "revoke")
        with deployment.connect() as client:
            assert_intact(client)
            assert client.sql("select id from sandboxes where id = ?", [later]) == []
            assert [project.credentials for project in client.list_projects()] == [[], []]


def layer_files(store):
    return {f"sha256:{path.name}" for path in (store / "v1/layers").iterdir()}


def drop_notes(cluster):
    """Returns what `gc` said."""
    cluster.dsec("image", "rm", "notes")
    return cluster.dsec("image", "gc", "--unused-for", 0).stderr


@pytest.mark.slow
def test_gc_while_a_backup_copies_the_store_deletes_nothing_that_it_needs(tmp_path, monkeypatch):
    with Cluster() as cluster, dsec.Client(cluster.url) as client:
        (tmp_path / "note").write_text("in a layer")
        [layer] = client.import_image(tmp_path, "notes", at="/notes").layers

        def copy_after_gc(source, target, copy=backup.copy_store):
            assert "held by backup-" in drop_notes(cluster)
            copy(source, target)

        monkeypatch.setattr(backup, "copy_store", copy_after_gc)
        backup.take(Home(cluster.home), tmp_path / "backup")
        assert layer in layer_files(tmp_path / "backup/store")
        assert client.collect_layers() == []
        assert layer not in layer_files(cluster.home / "store")


@pytest.mark.slow
def test_a_rehearsed_restore_and_its_original_delete_none_of_each_others_layers(tmp_path):
    store, saved = tmp_path / "store", tmp_path / "backup"
    with (
        Cluster("--store", store) as old,
        dsec.Client(old.url) as client,
        closing(Cluster()) as new,
    ):
        (source := tmp_path / "source").mkdir()
        (source / "note").write_text("in a layer")
        [layer] = client.import_image(source, "notes", at="/notes").layers
        old.dsec("backup", saved)
        [hold] = old.json("holds")
        old.dsec("holds", "--release", hold["name"])
        assert "dsec holds --release restore-" in new.dsec(*RESTORE, saved).stderr
        new.up()
        assert "held by restore-" in drop_notes(new)
        new.down()
        [hold] = old.json("holds")
        old.dsec("holds", "--release", hold["name"])
        assert client.collect_layers() == []  # the deletion that waited is not for this log
        with client.create("busybox", layers=["notes"]) as sandbox:
            assert sandbox.read("/notes/note") == b"in a layer"
        assert drop_notes(old) == ""
        assert layer not in layer_files(store)
