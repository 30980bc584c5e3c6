"""A real cluster whose log keeps almost nothing."""

import shutil

import duckdb

import dsec
import dsec_replay
from tests.cluster import Cluster, until

LARGE = "seq 100000"


def archived(cluster, stream):
    """The lines of a stream's archive, as a user's own DuckDB gives them."""
    files = f"{cluster.home}/store/v1/archive/{stream}-*/*.parquet"
    try:
        with duckdb.connect() as own:
            rows = own.execute("SELECT decode(data) FROM read_parquet(?)", [files]).fetchall()
    except duckdb.IOException:
        return ""
    return "".join(row[0] for row in rows)


def purged(cluster, stream):
    """Whether each file of the archive has been purged from its stream."""
    lasts = [int(p.name.split("-")[1]) for p in cluster.home.glob(f"store/*/*/{stream}-*/*quet")]
    return f"to {max(lasts)}" in cluster.log("projector")


def test_history_sql_state_and_replay_reach_what_was_purged():
    cluster = Cluster()
    (cluster.home / "dsec.toml").write_text("[log]\nkeep_seconds = 1\n")
    with cluster:
        with dsec.Client(cluster.url) as client:
            with client.create("busybox", id="old") as old:
                old.run("echo kept > /note")
                old.snapshot("noted")
                printed = old.run(LARGE).stdout
            with client.create("noted", id="heir") as heir:
                heir.run("cat /note; echo last words")
            client.remove_image("noted")
            before = client.history("old")

            with client.create("busybox") as later:

                def all_gone():
                    later.run("true")  # a stream keeps its end, so each needs a new one
                    later.renew(600)
                    events, steps = archived(cluster, "events"), archived(cluster, "trajectories")
                    return '"image_untagged"' in events and "last words" in steps

                until(all_gone)
            until(lambda: purged(cluster, "events") and purged(cluster, "trajectories"))
            assert client.collect_layers() == []

        cluster.down()
        for folder in ("projection", "checkpoints"):
            shutil.rmtree(cluster.home / folder)
        cluster.up()

        assert "took the store's checkpoint" in cluster.log("services")
        with open(f"/proc/{cluster.pid('services')}/maps") as maps:
            assert "duckdb" not in maps.read()
        with dsec.Client(cluster.url) as client:
            after = client.history("old")
            assert (after.events, after.steps) == (before.events, before.steps)
            query = "SELECT command FROM commands WHERE sandbox_id = 'old' ORDER BY step"
            assert [row["command"] for row in client.sql(query)] == ["echo kept > /note", LARGE]
            started = next(each.at for each in after.events if each.kind == "started")
            assert dsec_replay.state(client, "old", at=started).sandbox.state == "running"
            assert len(printed) > 500_000  # so that it is in the blob store
            for id in ("old", "heir"):
                cluster.dsec("replay", id)
            client.record_reward("old", 0.5, metadata={"why": "late"})
            query = "SELECT reward, metadata FROM rewards WHERE sandbox_id = 'old'"
            assert client.sql(query) == [{"reward": 0.5, "metadata": {"why": "late"}}]
