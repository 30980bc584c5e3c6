"""Writes the samples of a release, from a real cluster: `python -m tests.samples.make release_3`.

Run it for a release that changes a stored format. Once a release is out, its folder never changes.
"""

import asyncio
import gzip
import json
import shutil
import sys
import tempfile
from contextlib import aclosing
from pathlib import Path

import dsec
import dsec_replay
from dsec_cluster.home import Home
from dsec_events.api import subjects
from dsec_events.log.archive import Archive
from dsec_events.log.stream import EVENTS, TRAJECTORIES, Stream
from dsec_events.transport.bus import Bus
from dsec_layers.store import FolderStore
from dsec_projections import archivefile
from tests.cluster import Cluster, until

SERVICES = {
    "db": {
        "image": "busybox",
        "networks": "net",
        "volumes": {"/www": "own"},
        "command": "echo hello >/www/page; exec httpd -f -h /www",
        "healthcheck": "wget -qO- 127.0.0.1/page",
    },
    "agent": {
        "image": "busybox",
        "networks": "net",
        "volumes": {"/kept": "kept"},
        "depends_on": {"db": "healthy"},
    },
}


def live(client, cluster, folder):
    """What the tests look for. The first image is one file, so that its export is small."""
    with tempfile.TemporaryDirectory() as tree:
        Path(tree, "note").write_text("hello")
        (layer,) = client.import_image(tree, "note").layers
    with client.create("note", id="exported", job="run-7") as exported:
        exported.write("/small", b"small")
        exported.write("/large", b"large\n" * 20_000)
        exported.note({"role": "assistant", "content": "written"}, id="functions.write:0")
    exported.note("after the end")
    exported.record_reward(1, grader="style", metadata={"why": "brief"})
    dsec_replay.export(client, "exported", folder / "export.dsec")
    manifest = FolderStore(cluster.home / "store").manifest(layer)
    (folder / "manifest.json").write_bytes(manifest)

    with client.create("busybox", id="worked", labels={"task": "count"}) as worked:
        worked.run("seq 2000")
        worked.pause()
        worked.resume()
        worked.run("echo wrong >&2; exit 3")
        worked.record_reward(0.5, grader="judge", metadata={"why": "half"})
    for sandbox in client.create_many(3, "busybox", id="group"):
        sandbox.stop()
    client.create_volume("kept", size_mb=8)
    with client.create_composition(SERVICES, volumes={"own": {"size_mb": 8}}, id="app") as app:
        app["agent"].run("wget -qO /kept/page db/page")
    client.create("busybox", id="left").run("true")


async def record(cluster, folder):
    """Every message of each stream, those that the archive also has included."""
    archive = Archive(FolderStore(cluster.home / "store"), archivefile.decode)
    bus = await Bus.connect(Home(cluster.home).load().platform_url)
    keys = {}
    for name in (EVENTS, TRAJECTORIES):
        stream, lines = Stream(bus, name, archive), []
        extent = await stream.info()
        keys[name] = extent.keys
        async with aclosing(stream.follow(0)) as records:
            for _ in range(extent.last):
                each = await anext(records)
                message = {"subject": subjects.stream(name, each.node), "data": each.data.decode()}
                lines.append(json.dumps(message) + "\n")
        (folder / f"{name.lower()}.jsonl").write_text("".join(lines))
    (folder / "keys.json").write_text(json.dumps(keys, indent=2) + "\n")
    await bus.close()


def make(folder):
    cluster = Cluster()
    (cluster.home / "dsec.toml").write_text("[log]\nkeep_mb = 0.01\n")
    with cluster:
        with dsec.Client(cluster.url) as client:
            live(client, cluster, folder)
            for name in (EVENTS, TRAJECTORIES):
                until(lambda name=name: f"archived {name}" in cluster.log("projector"))
            client.sql("SELECT 1")
        cluster.down()
        shutil.copytree(cluster.home / "store/v1/archive", folder / "archive")
        projection = (cluster.home / "projection/projection.duckdb").read_bytes()
        (folder / "projection.duckdb.gz").write_bytes(gzip.compress(projection))
        cluster.up()
        asyncio.run(record(cluster, folder))


if __name__ == "__main__":
    (release,) = sys.argv[1:]
    with tempfile.TemporaryDirectory() as draft:
        make(Path(draft))
        shutil.rmtree(target := Path(__file__).with_name(release), ignore_errors=True)
        shutil.copytree(draft, target, copy_function=shutil.copyfile)
