import json

import duckdb

from dsec_events.model import events as ev
from dsec_events.model.private_networks import Attachment
from dsec_events.model.savepoints import FileChange, Savepoint
from dsec_events.model.spec import Quota
from dsec_events.model.steps import FORKED_FROM, Note
from dsec_projections import catalog, segments
from tests.projections.cluster import START, admission, exited, life, step


def activity(project, serial):
    """Something for every view, with the project's name in each row."""
    shared = {"volumes": {"/v": "v"}, "networks": {"net": Attachment()}}
    requested, *rest = admission("a", project=project, **shared)
    where = {"project": project, "sandbox_id": "a", "serial": serial, "node": "n1"}
    return [
        ev.VolumeCreated(project, "v", f"{serial:016}-1", 8),
        ev.NetworkCreated(project, "net", "key", "10.0.0.0/24"),
        requested,
        *rest,
        requested,
        ev.Admitted(project, "unheard-of"),
        ev.Placed(project, "a", "n1", 1),
        ev.Started(project, "a", "n1", 1, addresses={"net": "10.0.0.2"}),
        ev.LayerLoaded(project, "n1", "a layer", 1, 1, 1, 1, 1, 1),
        ev.Graded(
            project, "a", "g", 1, explanation=ev.Explanation(reason="", tests={"passed": ("t",)})
        ),
        ev.Blocked(project, "a", "n1", "network", "example.org:443"),
        step(1, result=exited(), serial=serial, project=project),
        step(2, Note(data=project), exited(), serial=serial, project=project),
        Savepoint(**where, step=1, number=1, at=START, changes=(FileChange("/a", "added", 1),)),
    ]


async def test_a_project_is_given_its_own_rows_only(cluster):
    projects = ["default", "red", "blue"]
    for serial, project in enumerate(projects, 1):
        await cluster.append(*activity(project, serial))
    for project in projects:
        await cluster.append(*admission("fork", project=project, labels={FORKED_FROM: "a"}))
    owned = sorted(catalog.VIEWS.keys() - {"nodes", "capacity"})
    views = " UNION ALL ".join(f"SELECT '{view}', project FROM {view}" for view in owned)
    query = f"SELECT DISTINCT * FROM ({views}) t(view, project) WHERE project != '' ORDER BY ALL"
    async with cluster.projector():
        for serial, project in enumerate(projects, 1):
            found = await cluster.rows(query, project=project)
            assert found == [[view, project] for view in owned]
            assert {e.data["project"] for e in (await cluster.history("a", 0, project)).events} == {
                project
            }
            parents = "SELECT ancestor_serial FROM lineage WHERE depth > 0"
            assert await cluster.rows(parents, project=project) == [[serial]]
        aside = "SELECT set_aside FROM events WHERE NOT accepted ORDER BY ALL"
        assert await cluster.rows(aside, project="red") == [["repeat"], ["unknown"]]
        shared = "SELECT kind FROM events WHERE coalesce(project, '') = '' ORDER BY at"
        kinds = [["rules_announced"], ["node_joined"], ["layer_stored"]]
        assert await cluster.rows(shared) == kinds
        assert await cluster.rows(shared, project="red") == []

        # Not the views but the files keep them apart.
        files = json.dumps(await cluster.rows("FROM '/events-*.parquet'", project="red"))
        assert ("red" in files, "blue" in files, "default" in files) == (True, False, False)
        owners = [
            duckdb.sql(
                f"SELECT DISTINCT owner FROM read_parquet('{each}/*', union_by_name = true)"
            ).fetchall()
            for each in (cluster.folder / "segments").iterdir()
        ]
        assert sorted(owners) == [[(project,)] for project in sorted(projects)]


async def test_no_credentials_hash_is_shown(cluster):
    await cluster.append(
        ev.ProjectCreated("red", "default", "red", Quota(), "the-hash"),
        ev.CredentialIssued("red", "ci", "the-hash"),
        ev.ProjectCreated("red", "blue", "red", Quota(), "the-hash"),
    )
    query = """SELECT kind, accepted, contains(data::TEXT, 'the-hash') FROM events
        WHERE project = 'red'"""
    async with cluster.projector():
        assert await cluster.rows(query) == [["project_created", True, False]]
        assert await cluster.rows(query, project="red") == [["credential_issued", True, False]]
        assert await cluster.rows(query, project="blue") == [["project_created", False, False]]


async def test_a_query_writes_only_what_is_new_and_small_files_are_merged(cluster, monkeypatch):
    def files():
        return set(cluster.folder.glob("segments/*/*"))

    async def add(n):
        await cluster.append(*life(f"s{n}"))
        assert await cluster.rows("SELECT count(*) FROM sandboxes") == [[n + 1]]

    async with cluster.projector():
        with monkeypatch.context() as patch:
            patch.setattr(segments, "FULL_BYTES", 0)
            await add(0)
        first = files()
        await cluster.append(*admission("elsewhere", project="red"))
        await cluster.rows("FROM sandboxes")
        assert files() == first
        for n in range(1, 17):
            await add(n)
        assert (len(files()), len(files() & first)) == (len(first) + 2, 3)


async def test_a_reward_for_a_forgotten_sandbox_joins_only_its_own_projects_history(cluster):
    await cluster.append(ev.RulesAnnounced(2, "the-log"), *activity("red", 1), *activity("blue", 2))
    late = [ev.Graded(each, "gone", each, 0.5, name="g", serial=1) for each in ("red", "blue")]
    await cluster.append(*late)
    async with cluster.projector():
        events = (await cluster.history("a", 0, "red")).events
        assert [each.data["grader"] for each in events if each.kind == "graded"] == ["g", "red"]
        assert await cluster.rows("SELECT reward FROM sandboxes", project="red") == [[0.5]]
        assert await cluster.rows("SELECT reward FROM sandboxes", project="blue") == [[1]]
