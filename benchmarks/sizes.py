"""Folders, images and histories at a usual size and at ten times that, beside tar."""

import asyncio
import contextlib
import os
import random
import subprocess
import sys
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import aiohttp

import dsec
import dsec_replay
from benchmarks import harness
from benchmarks.harness import Figures, say
from dsec_cli.dashboard.panels import PANELS
from dsec_cli.dashboard.server import serving
from dsec_cli.dashboard.source import Source
from tests.images import oci

T = TypeVar("T")

DOCKERFILE = "FROM busybox:base\nCOPY repo /repo\nRUN test -f /repo/last\n"
CHECK = "test -f /repo/last"


async def run(*argv: str | Path) -> None:
    done = await asyncio.to_thread(subprocess.run, argv, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{argv} failed: {done.stderr}")


async def command(*arguments: str | Path) -> None:
    await run(Path(sys.executable).with_name("dsec"), *arguments)


@dataclass
class Trial:
    """The timings at one size."""

    client: dsec.AsyncClient
    folder: Path
    size: int
    figures: Figures = field(default_factory=dict)

    async def time(self, name: str, act: Awaitable[T]) -> T:
        os.sync()  # or this would pay for writing what came before
        began = time.perf_counter()
        result = await act
        self.figures[f"{name}_{self.size}_seconds"] = time.perf_counter() - began
        return result

    async def check(self, image: str, *layers: str) -> None:
        async with await self.client.create(image, layers=layers) as sandbox:
            if (await sandbox.run(CHECK)).exit_code:
                raise RuntimeError(f"{image} {layers} lacks the last file")

    def source_tree(self) -> Path:
        """`size` different files of 1 KiB, 20 to a folder, three levels down."""
        if not (repo := self.folder / "repo").exists():
            for n in range(self.size):
                (parent := repo / f"package{n // 1000}/module{n // 20}").mkdir(0o755, True, True)
                (parent / f"file{n}.py").write_text(random.Random(n).randbytes(512).hex())
            (repo / "last").touch()
        return repo


async def folders(trial: Trial) -> None:
    """Copy the folder into a sandbox and out of it, and then snapshot, fork and grade that."""
    repo, tar, copy = trial.source_tree(), trial.folder / "repo.tar", trial.folder / "copy"
    await trial.time("tar_create", run("tar", "-cf", tar, "-C", repo, "."))
    copy.mkdir()
    await trial.time("tar_extract", run("tar", "-xf", tar, "-C", copy))
    async with await trial.client.create("busybox", workdir="/repo") as sandbox:
        await trial.time("upload", sandbox.upload(repo, "/repo"))
        await trial.time("download", sandbox.download("/repo", trial.folder / "download"))
        await run("diff", "--recursive", repo, trial.folder / "download")
        await trial.time("snapshot", sandbox.snapshot("saved"))
        await sandbox.write("fork", "")  # or the store would have the layer already
        (fork,) = await trial.time("fork", sandbox.fork(1))
        await fork.stop()
        await sandbox.write("grade", "")
        if (await trial.time("grade", sandbox.grade(CHECK))).reward != 1:
            raise RuntimeError("the right answer was not paid")


async def imports(trial: Trial) -> None:
    """Import the folder, and export a sandbox that has it as a layer."""
    await trial.time("import", trial.client.import_image(trial.source_tree(), "repo", at="/repo"))
    await trial.check("busybox", "repo")
    async with await trial.client.create("busybox", layers=["repo"]) as sandbox:
        export = dsec_replay.export(trial.client, sandbox.id, trial.folder / "layers.dsec")
        await trial.time("export_layer", export)


async def builds(trial: Trial) -> None:
    trial.source_tree()
    (trial.folder / "Dockerfile").write_text(DOCKERFILE)
    await trial.client.tag_image("busybox", "busybox:base")
    for name in ("build", "build_cached"):
        await trial.time(name, trial.client.build_image(trial.folder, "built"))


async def pulls(trial: Trial) -> None:
    layout, tar = oci.Layout(trial.folder / "layout"), trial.folder / "layer.tar"
    await run("tar", "-cf", tar, "-C", trial.folder, trial.source_tree().name)
    layout.index(only=layout.image(tar.read_bytes()))
    with oci.registry(trial.folder) as address:
        name = f"docker://{address}/repo:1"
        oci.skopeo_copy("--dest-tls-verify=false", f"oci:{layout.path}", name)
        await trial.time("pull", trial.client.import_image(name, "pulled"))
    await trial.check("busybox", "pulled")


async def histories(trial: Trial) -> None:
    """One sandbox with `size` commands, each of which prints about 400 bytes."""
    client, job, file = trial.client, f"steps-{trial.size}", trial.folder / "rollout"

    async def record() -> None:
        for n in range(trial.size):
            await sandbox.run(f"seq {n + 100} {n + 199}")

    async with await client.create("busybox", job=job) as sandbox:
        await trial.time("record", record())
    id = sandbox.id
    await trial.time("history", client.history(id))
    await trial.time("export", dsec_replay.export(client, id, file, layers=False))
    await trial.time("export_job", dsec_replay.export_job(client, job, f"{file}.jsonl"))
    if (found := await trial.time("replay", dsec_replay.replay(client, id))).differences:
        raise RuntimeError(f"the replay differs: {found.differences[0]}")
    await trial.time("cli_history", command("history", id))
    await trial.time("cli_export", command("export", id, file, "--no-layers"))
    await trial.time("cli_replay", command("replay", id))


async def dashboard(trial: Trial) -> None:
    """Each panel's data, uncached, once a job has had `size` sandboxes, one with `size` steps."""

    async def fetch(panel: str) -> None:
        async with session.get(f"{link}api/{panel}", params=view) as response:
            if "data" not in (reply := await response.json()):
                raise RuntimeError(f"the panel {panel} failed: {reply}")

    job = trial.client.job(f"sandboxes-{trial.size}")
    for done in range(0, trial.size, 50):
        sandbox, *others = await trial.client.create_many(
            min(trial.size - done, 50), "busybox", job=job.name
        )
        if done + 50 >= trial.size:
            for _ in range(trial.size):
                await sandbox.run("seq 100")
        await job.stop()
    (last,) = await trial.client.sql("SELECT serial FROM sandboxes WHERE id = ?", [sandbox.id])
    view = {
        "id": sandbox.id,
        "other": (others or [sandbox])[0].id,
        "job": job.name,
        "name": "stdout",
    }
    view |= {"serial": str(last["serial"]), "step": str(trial.size)}
    async with (
        contextlib.aclosing(Source()) as source,
        serving(source) as link,
        aiohttp.ClientSession() as session,
    ):
        for panel in PANELS:
            await trial.time(f"panel_{panel}", fetch(panel))


BY_FILES = (folders, imports, builds, pulls)
BY_STEPS = (histories, dashboard)
PHASES = {phase.__name__: True for phase in (*BY_FILES, *BY_STEPS)}


async def measure(folder: Path, phases: list[str], files: int, steps: int) -> Figures:
    figures: Figures = {}
    with harness.cluster(folder / "home") as url:
        os.environ["DSEC_URL"] = url
        async with dsec.AsyncClient(url) as client:
            await command("run", "busybox", "--", "true")  # makes the image and a command server
            for phase in (each for each in (*BY_FILES, *BY_STEPS) if each.__name__ in phases):
                usual = files if phase in BY_FILES else steps
                for size in (usual, 10 * usual):
                    say(f"{phase.__name__}, at {size:,}")
                    (own := folder / str(size)).mkdir(exist_ok=True)
                    await phase(Trial(client, own, size, figures))
    return dict(sorted(figures.items()))


if __name__ == "__main__":
    harness.main(__doc__, measure, PHASES, files=10_000, steps=200)
