"""The tools that dsec is compared with, on a root folder and with no network.

All but bubblewrap and gVisor get a sandbox's default limits.
"""

import asyncio
import contextlib
import itertools
import json
import os
import shutil
import subprocess
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path

from dsec_layers.debian import unpack_package
from tests.parity.engine import Engine
from tests.parity.sources import KEPT, scratch

_names = (f"dsec-bench-{os.getpid()}-{n}" for n in itertools.count())
_LIMITS = ("--network", "none", "--memory", "1g", "--cpus", "1", "--pids-limit", "1024")


def busybox_root(folder: Path) -> Path:
    (folder / "bin").mkdir(parents=True)
    shutil.copy(shutil.which("busybox") or "/bin/busybox", folder / "bin/busybox")
    for applet in ("sh", "sleep", "true"):
        (folder / "bin" / applet).symlink_to("busybox")
    for mount_point in ("dev", "etc", "proc", "sys", "tmp"):
        (folder / mount_point).mkdir()
    return folder


async def _run(*argv: str | Path) -> None:
    await asyncio.to_thread(
        subprocess.run, argv, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    )


class Runc:
    """Its root is mounted already and read-only, so it does less than a sandbox's start does."""

    def __init__(self, folder: Path, root: Path, program: Sequence[str | Path] = ("runc",)) -> None:
        self._runc = (*program, "--root", folder / "state")
        self._folder = folder
        self._bundle("true", root, ["true"])
        self._bundle("sleep", root, ["sleep", "600"])

    async def cycle(self) -> None:
        await _run(*self._runc, "run", "--bundle", self._folder / "true", next(_names))

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[str]:
        name = next(_names)
        await _run(*self._runc, "run", "--detach", "--bundle", self._folder / "sleep", name)
        try:
            yield name
        finally:
            await _run(*self._runc, "delete", "--force", name)

    async def exec(self, name: str) -> None:
        await _run(*self._runc, "exec", name, "true")

    def _bundle(self, name: str, root: Path, argv: list[str]) -> None:
        """With no `cgroupsPath`, runc makes a container's cgroups below ours."""
        bundle = self._folder / name
        bundle.mkdir(parents=True)
        subprocess.run(["runc", "spec", "--bundle", bundle], check=True)
        config = json.loads((bundle / "config.json").read_text())
        config["root"]["path"] = str(root)
        config["process"] |= {"terminal": False, "args": argv}
        config["linux"]["resources"] |= {
            "memory": {"limit": 1 << 30},
            "pids": {"limit": 1024},
            "cpu": {"quota": 100_000, "period": 100_000},
        }
        (bundle / "config.json").write_text(json.dumps(config))


def gvisor(folder: Path, root: Path) -> Runc:
    """gVisor's runsc, which takes runc's commands. Debian 13's is years newer than Debian 12's.

    It runs without limits, as it would make its cgroups at the top of the host's hierarchy.
    """
    if not (program := KEPT / "runsc").exists():
        with scratch() as work:
            (unpack_package("runsc", "trixie", work / "runsc") / "usr/bin/runsc").rename(program)
    return Runc(folder, root, (program, "--network=none", "--ignore-cgroups"))


class Docker:
    """The `docker` command, on a real engine."""

    def __init__(self, engine: Engine, root: Path) -> None:
        self._engine = engine
        subprocess.run(
            ["tar", "-cf", archive := root.with_suffix(".tar"), "-C", root, "."], check=True
        )
        engine.docker("import", archive, "bench")

    async def cycle(self) -> None:
        await self._docker("run", "--rm", *_LIMITS, "bench", "true")

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[str]:
        name = next(_names)
        await self._docker("run", "--detach", "--name", name, *_LIMITS, "bench", "sleep", "600")
        try:
            yield name
        finally:
            await self._docker("rm", "--force", name)

    async def exec(self, name: str) -> None:
        await self._docker("exec", name, "true")

    async def fork(self, name: str, command: str) -> str:
        """Start a container from the files of another, run a command in it, and name it."""
        await self._docker("commit", name, copy := next(_names))
        await self._docker("run", "--name", copy, *_LIMITS, copy, "sh", "-c", command)
        return copy

    async def shell(self, name: str, command: str) -> None:
        await self._docker("exec", name, "sh", "-c", command)

    async def _docker(self, *arguments: str) -> None:
        await asyncio.to_thread(self._engine.docker, *arguments)


class Bubblewrap:
    """New namespaces, /proc, /dev and /tmp on a read-only root. It has no limits and no filter."""

    _BWRAP = ("/usr/bin/bwrap", "--unshare-all", "--die-with-parent")
    _OWN = ("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp")

    def __init__(self, root: Path) -> None:
        self._root = root

    async def cycle(self) -> None:
        await _run(*self._BWRAP, "--ro-bind", self._root, "/", *self._OWN, "/bin/true")

    async def python(self, script: Path, stdin: str) -> str:
        """The output of a script, under the host's Python."""
        mounts = ("--ro-bind", "/usr", "/usr", *self._OWN, "--ro-bind", script, "/tmp/solve.py")
        links = ("--symlink", "usr/lib", "/lib", "--symlink", "usr/lib64", "/lib64")
        argv = (*self._BWRAP, *mounts, *links, "/usr/bin/python3", "/tmp/solve.py")
        return await asyncio.to_thread(
            lambda: subprocess.check_output(argv, input=stdin, text=True, env={"LANG": "C.UTF-8"})
        )


class Podman:
    def __init__(self, folder: Path, root: Path, cgroup: str) -> None:
        self._root = root
        self._podman = (
            *("podman", "--root", folder / "root", "--runroot", folder / "run"),
            *("--tmpdir", folder / "tmp", "--events-backend", "none"),
            *("--runtime", "runc", "--cgroup-manager", "cgroupfs"),
        )
        self._run = (
            *(*self._podman, "run", *_LIMITS),
            *("--cgroups=no-conmon", "--cgroup-parent", cgroup),
            *("--ulimit", "nofile=1024:1024", "--ulimit", "nproc=1024:1024"),
        )

    async def cycle(self) -> None:
        await _run(*self._run, "--rm", "--rootfs", f"{self._root}:O", "/bin/true")

    @contextlib.asynccontextmanager
    async def after(self, command: str) -> AsyncIterator[str]:
        """A container, made from an image of the root, in which the command has run."""
        name, archive = next(_names), self._root.with_suffix(".tar")
        await _run("tar", "-cf", archive, "-C", self._root, ".")
        await _run(*self._podman, "import", "--quiet", archive, "bench")
        try:
            await _run(*self._run, "--name", name, "bench", "/bin/sh", "-c", command)
            yield name
        finally:
            await _run(*self._podman, "rm", "--force", name)

    async def grade(self, container: str, command: str) -> None:
        """Run the command on a container's files, in a fresh container."""
        await _run(*self._podman, "commit", "--quiet", container, image := next(_names))
        await _run(*self._run, "--rm", image, "/bin/sh", "-c", command)


@contextlib.contextmanager
def podman(folder: Path, root: Path) -> Iterator[Podman]:
    """Podman leaves its parent cgroup and its storage mount behind; this does not."""
    cgroup = next(_names)
    try:
        yield Podman(folder, root, cgroup)
    finally:
        subprocess.run(["umount", "--quiet", folder / "root/overlay"], check=False)
        for parent in list(Path("/sys/fs/cgroup").rglob(cgroup)):
            for path, _, _ in os.walk(parent, topdown=False):
                os.rmdir(path)
