"""Loading a large image on demand, against pulling and unpacking it; workspaces; forks.

The store is an S3 server on loopback, behind a link of 1 Gbit/s and 5 ms a round trip. A cold node
has an empty cache and no mounts; the server's own page cache stays warm, for both sides. The
image is made once, in XDG_CACHE_HOME/dsec/bench.
"""

import asyncio
import os
import shutil
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dsec
from benchmarks import harness
from benchmarks.harness import Figures, say
from dsec_layers import debian
from dsec_layers.location import open_store
from tests.s3_server import BUCKET, Link, S3Server

LINK_BYTES_PER_SECOND = 125_000_000
LINK_LATENCY_SECONDS = 0.005
PACKAGES = (
    "build-essential",
    "gfortran",
    "python3-dev",
    "python3-matplotlib",
    "python3-pandas",
    "python3-scipy",
    "python3-sklearn",
    "python3-sympy",
)
SANDBOXES = 50
WORKSPACE_MB = 200
FORKS = 16
MIB = 1 << 20

TEST = b"""\
import numpy as np
from scipy import linalg

def test_solve():
    matrix = np.array([[3.0, 1.0], [1.0, 2.0]])
    assert np.allclose(linalg.solve(matrix, [9.0, 8.0]), [2.0, 3.0])
"""
PYTEST = ["/usr/bin/python3", "-m", "pytest", "-q", "/tmp/test_solve.py"]


def image_archive() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dsec" / "bench"
    archive = cache / f"science-{debian.host_suite()}.tar.zst"
    if not archive.exists():
        work = cache / "making"
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir(parents=True)
        recipe = (*debian.RECIPE, f"--include={','.join(PACKAGES)}")
        debian.write_debian_tar(work / "root.tar", debian.host_suite(), say, recipe)
        say("compressing it")
        subprocess.run(["zstd", "--quiet", work / "root.tar"], check=True)
        (work / "root.tar.zst").rename(archive)
        shutil.rmtree(work)
    return archive


def disk_mb(folder: Path) -> float:
    return int(subprocess.check_output(["du", "-sxB1", folder]).split()[0]) / MIB


def pull_and_unpack(url: str, root: Path) -> float:
    """Unpacked as it arrives, and tested in a bare chroot: the least that a puller could do."""
    root.mkdir()
    began = time.perf_counter()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (
        direct.open(url) as body,
        subprocess.Popen(["tar", "--zstd", "-xC", root], stdin=subprocess.PIPE) as tar,
    ):
        shutil.copyfileobj(body, tar.stdin, MIB)
    assert tar.returncode == 0
    (root / "tmp/test_solve.py").write_bytes(TEST)
    assert b"1 passed" in subprocess.check_output(["chroot", root, *PYTEST])
    return time.perf_counter() - began


def first_test(client: dsec.Client) -> float:
    began = time.perf_counter()
    with client.create("science") as sandbox:
        sandbox.write("/tmp/test_solve.py", TEST)
        result = sandbox.run(PYTEST)
        assert "1 passed" in result.text, result.text
        return time.perf_counter() - began


def make_workspace(root: Path, tar: Path) -> None:
    """Real source files and libraries: the image's own, up to WORKSPACE_MB."""
    source, names, size = root / "usr/lib/python3/dist-packages", [], 0
    for path in sorted(source.rglob("*")):
        if path.is_file() and not path.is_symlink() and size < WORKSPACE_MB * MIB:
            names.append(bytes(path.relative_to(source)))
            size += path.stat().st_size
    assert size >= WORKSPACE_MB * MIB
    command = ["tar", "-cf", tar, "-C", source, "--null", "-T", "-"]
    subprocess.run(command, input=b"\0".join(names), check=True)


async def workspaces(url: str, folder: Path) -> Figures:
    """Each sandbox is ready once it has read a file of its workspace."""
    look = "test -s /repo/numpy/__init__.py && cat /repo/numpy/__init__.py >/dev/null"
    unpack = f"mkdir /repo && tar -xf /archive/workspace.tar -C /repo && {look}"
    async with dsec.AsyncClient(url) as client:
        await client.import_image(folder / "archive/workspace.tar", "workspace", at="/repo")
        await client.import_image(folder / "archive", "archive", at="/archive")
        async with await client.create("science", layers=["archive"]) as warming:
            await warming.run(f"cat /archive/* >/dev/null; {unpack}")  # so no fetch is timed there

        async def seconds(layer: str, command: str) -> float:
            began = time.perf_counter()
            sandboxes = await client.create_many(SANDBOXES, "science", layers=[layer])
            turns = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)))  # more only thrash

            async def prepare(sandbox: dsec.AsyncSandbox) -> dsec.Result:
                async with turns:
                    return await sandbox.run(command)

            results = await asyncio.gather(*map(prepare, sandboxes))
            took = time.perf_counter() - began
            assert all(result.exit_code == 0 for result in results), results[0].text
            await asyncio.gather(*(each.stop() for each in sandboxes))
            return took

        layered, unpacked = await seconds("workspace", look), await seconds("archive", unpack)
    return {
        "workspace_layer_seconds": layered,
        "workspace_unpack_seconds": unpacked,
        "workspace_speedup": unpacked / layered,
    }


async def forks(url: str) -> Figures:
    async with dsec.AsyncClient(url) as client, await client.create("science") as sandbox:
        await sandbox.run("for n in $(seq 160); do head -c 64K /dev/urandom >/opt/$n; done")
        began = time.perf_counter()
        children = await sandbox.fork(FORKS)  # takes the snapshot too
        results = await asyncio.gather(*(child.run("wc -c </opt/160") for child in children))
        forked = time.perf_counter() - began
        assert [result.text for result in results] == ["65536\n"] * FORKS
        await asyncio.gather(*(child.stop() for child in children))

        await sandbox.run("for n in $(seq 160); do head -c 64K /dev/urandom >/opt/$n; done")
        began = time.perf_counter()
        await sandbox.snapshot("changed")
        alone = time.perf_counter() - began
    return {"snapshot_and_16_forks_seconds": forked, "snapshot_alone_seconds": alone}


async def measure(folder: Path) -> Figures:
    archive, home = image_archive(), folder / "home"
    cache = home / "nodes/local/cache"
    with (
        S3Server(folder / "s3") as s3,
        Link(s3.port, LINK_BYTES_PER_SECOND, LINK_LATENCY_SECONDS) as link,
    ):
        say(f"the store is {s3.kind}")
        os.environ.update(s3.environ(link.port))

        @contextmanager
        def cold_node() -> Iterator[str]:
            shutil.rmtree(cache, ignore_errors=True)
            with harness.cluster(home, "--store", f"s3://{BUCKET}/bench") as url:
                os.sync()  # or what came before would be written back meanwhile
                link.received = 0
                yield url

        say("importing the image")
        with cold_node() as url, dsec.Client(url) as client:
            layers = client.import_image(archive, "science").layers
        s3.client.upload_file(str(archive), BUCKET, "science.tar.zst")
        listed = s3.client.list_objects_v2(Bucket=BUCKET, Prefix="bench/v1/layers/")["Contents"]
        stored_mb = sum(layer["Size"] for layer in listed) / MIB
        store = open_store(folder / "local", s3.bucket("bench"))
        image_mb = sum(map(store.size, layers)) / MIB
        assert image_mb >= 1024

        say("pulling and unpacking")
        signed = s3.presigned("science.tar.zst", link.port)
        os.sync()
        link.received = 0
        pulled = pull_and_unpack(signed, folder / "root")
        pull_written_mb = disk_mb(folder / "root")
        figures = {
            "link_megabits_per_second": LINK_BYTES_PER_SECOND * 8 / 1e6,
            "store_is_seaweedfs": s3.kind == "SeaweedFS",
            "image_mb": image_mb,
            "stored_mb": stored_mb,
            "pull_first_test_seconds": pulled,
            "pull_fetched_mb": link.received / MIB,
            "pull_written_mb": pull_written_mb,
        }
        (folder / "archive").mkdir()
        make_workspace(folder / "root", folder / "archive/workspace.tar")
        shutil.rmtree(folder / "root")

        for name in ("on_demand", "prefetched"):  # the first run leaves the record
            say(name.replace("_", " "))
            with cold_node() as url, dsec.Client(url) as client:
                took = first_test(client)
                fetched_mb, written_mb = link.received / MIB, disk_mb(cache)
                figures["warm_first_test_seconds"] = first_test(client)
                await asyncio.sleep(1.5)  # the record is saved once a second
            figures |= {
                f"{name}_first_test_seconds": took,
                f"{name}_speedup": pulled / took,
                f"{name}_fetched_mb": fetched_mb,
                f"{name}_fetched_percent_of_image": 100 * fetched_mb / image_mb,
                f"{name}_written_mb": written_mb,
                f"{name}_written_percent_fewer": 100 * (1 - written_mb / pull_written_mb),
            }

        with cold_node() as url:
            with dsec.Client(url) as client:
                first_test(client)
            say("a snapshot and its forks")
            figures |= await forks(url)
            say(f"{SANDBOXES} workspaces")
            return figures | await workspaces(url, folder)


if __name__ == "__main__":
    harness.main(__doc__, measure)
