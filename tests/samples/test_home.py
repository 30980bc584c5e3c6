"""A home that the first release wrote on nats-server 2.9.10, less its passwords and caches.

It has 13 sandboxes with one write each, and both streams have been archived and purged in part.
"""

import json
import tarfile
from pathlib import Path

import dsec
from tests.cluster import Cluster

SAMPLE = Path(__file__).with_name("home_nats_2_9.tar.gz")
COUNTS = """
    select (select count(*) from events where sequence <= 96) as events,
        (select count(*) from sandboxes where end_reason = 'stopped') as sandboxes,
        (select count(*) from steps where outcome = 'done') as steps
"""


def test_it_opens_whole_takes_new_work_and_syncs_from_now_on():
    cluster = Cluster()
    with tarfile.open(SAMPLE) as tar:
        tar.extraction_filter = lambda member, _: member
        tar.extractall(cluster.home)
    assert not json.loads((cluster.home / "run/settings.json").read_text())["settings"]["bus"][
        "sync"
    ]
    with cluster, dsec.Client(cluster.url) as client:
        assert client.sql(COUNTS) == [{"events": 101, "sandboxes": 13, "steps": 13}]
        assert "team" in {project.path for project in client.list_projects()}
        with client.create("note") as box:
            assert box.read("/note") == b"hello"
        server = json.loads((cluster.home / "run/nats.conf").read_text())
        assert server["jetstream"]["sync_interval"] == "always"
