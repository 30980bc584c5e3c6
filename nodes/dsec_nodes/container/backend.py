"""The container backend. Its work blocks in the kernel, so it runs in threads."""

import asyncio
import fcntl
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from dsec_events.model.errors import Unavailable
from dsec_nodes.backend import Instance, Load, StartParams
from dsec_nodes.container import sandbox_disk, volumes
from dsec_nodes.container.instance import Container
from dsec_nodes.container.sandbox_disk import ContainerDisk
from dsec_nodes.isolation import apparmor, container_plan, mounts, requirements, rootfs
from dsec_nodes.isolation.cgroups import Cgroups, open_cgroups
from dsec_nodes.isolation.cpu_balancer import CpuBalancer
from dsec_nodes.isolation.disk_pool import DiskPool
from dsec_nodes.isolation.launcher import Launcher
from dsec_nodes.isolation.layer_devices import LayerDevices
from dsec_nodes.isolation.validation import validate

MAX_STARTING = 32  # far more than cores: a start waits for the kernel, and with 8 they stood idle
MAX_DESTROYING = 32


class ContainerParts(NamedTuple):
    container: Container
    cgroups: Cgroups
    layers: LayerDevices
    launcher: Launcher


class ContainerBackend:
    name = "container"

    @classmethod
    async def open(cls, folder: Path, *, ksm: bool = False) -> Self:
        """Open the backend in the node's `folder`, or raise `Unavailable` for an unfit host.

        With `ksm`, the kernel may merge equal pages of new containers.
        """
        try:
            return await asyncio.to_thread(cls, folder, ksm)
        except OSError as error:
            raise Unavailable(f"cannot set up containers in {folder}: {error}") from error

    def __init__(self, folder: Path, ksm: bool) -> None:
        if missing := [
            f"{c.name}: {c.detail} ({c.fix})" for c in requirements.checks() if not c.ok
        ]:
            raise Unavailable(f"this host cannot run containers. {'; '.join(missing)}")
        if ksm and not requirements.merges_memory():
            raise Unavailable("KSM for containers needs Linux 6.7 with CONFIG_KSM; turn it off")
        folder = folder.resolve()
        self._containers = folder / "containers"
        self._containers.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._disk_files = folder / "disks"
        self._disk_files.mkdir(mode=0o700, exist_ok=True)
        (launcher := folder / "launcher").mkdir(exist_ok=True)
        with ExitStack() as stack:
            lock = os.open(self._containers, os.O_RDONLY)
            stack.callback(os.close, lock)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Unavailable(f"another node uses {folder}; give each its own") from None
            self._cgroups = open_cgroups(folder)
            stack.callback(self._cgroups.close)
            stack.callback(CpuBalancer(self._cgroups).close)
            self._layers = LayerDevices()
            stack.callback(self._layers.close)
            self._disks = DiskPool(self._disk_files)
            stack.callback(self._disks.close)
            stack.callback(self._remove_unused_namespace, launcher)
            preparation = container_plan.launcher_plan(launcher, self._cgroups, ksm=ksm)
            self._launcher = Launcher(preparation)
            stack.callback(self._launcher.close)
            self._destroyers = stack.enter_context(ThreadPoolExecutor(MAX_DESTROYING, "destroy"))
            self._starters = stack.enter_context(ThreadPoolExecutor(MAX_STARTING, "start"))
            self._resources = stack.pop_all()

    async def start(self, params: StartParams) -> Instance:
        self._check(params)
        work = self._starters.submit(self._start, params)
        started = asyncio.wrap_future(work)
        try:
            return await asyncio.shield(started)
        except asyncio.CancelledError:
            if not work.cancel():  # a thread cannot be stopped: let it finish, and undo its work
                await asyncio.wait([started])
                if started.exception() is None:
                    await started.result().destroy()
            raise
        except OSError as error:
            raise Unavailable(f"cannot start container {params.name}: {error}") from error

    def parts(self, params: StartParams) -> ContainerParts:
        """What a function's slot is built from. `load` and `recover` cover it like a container."""
        self._check(params)
        container = self._container(params.name)
        return ContainerParts(container, self._cgroups, self._layers, self._launcher)

    async def recover(self) -> dict[str, Instance]:
        return await asyncio.to_thread(self._recover)

    def load(self) -> Load:
        return self._cgroups.load()

    async def close(self) -> None:
        await asyncio.to_thread(self._resources.close)

    def _remove_unused_namespace(self, launcher: Path) -> None:
        with suppress(FileNotFoundError):
            if not self._cgroups.names():
                apparmor.remove_namespace(launcher)

    def _check(self, params: StartParams) -> None:
        validate(params)
        self._cgroups.require_qos(params.spec)

    def _recover(self) -> dict[str, Instance]:
        files = {sandbox_disk.sandbox_of(file): file for file in os.listdir(self._disk_files)}
        files.pop("", None)  # an unused disk of the pool
        names = {*os.listdir(self._containers), *self._cgroups.names(), *files}
        found = {name: self._container(name) for name in names}
        for name, file in files.items():
            found[name].disk = ContainerDisk(f"{self._disk_files}/{file}", self._cgroups)
        return {**found}

    def _container(self, name: str) -> Container:
        return Container(name, str(self._containers), self._cgroups, self._destroyers)

    def _start(self, params: StartParams) -> Container:
        container = self._container(params.name)
        # Outside the `try`: if the name is taken, we must not destroy the container that has it.
        listener = container.listen()
        layers = params.distinct_layers
        try:
            with listener, ExitStack() as stack:
                devices = stack.enter_context(self._layers.hold(layers))
                folders = map(self._layers.folder, layers)
                guarded = rootfs.find_guarded_paths(params, folders)
                prepared, steps = None, None
                if mounts.wanted(params):
                    prepared = volumes.prepare(params, self._layers, guarded)
                    guarded = prepared.guarded
                device, unused = self._disks.take(params.spec.disk_mb, stack)
                file = f"{self._disk_files}/{sandbox_disk.file_name(params.name, device.number)}"
                os.rename(unused, file)
                container.disk = ContainerDisk(file, self._cgroups)
                # The child's copy of this descriptor keeps the loop device, even if we die now.
                fds = [listener.fileno(), device.fd, *itertools.chain(*params.networks)]
                if params.network_namespace is not None:  # then it has no `networks`
                    fds.append(params.network_namespace)
                if prepared is not None:
                    steps = volumes.pass_mounts(params, prepared, self._launcher, fds, stack)
                if (cgroup := self._cgroups.create(params.name)) is not None:
                    stack.callback(os.close, cgroup)
                    fds.append(cgroup)
                plan = container_plan.container_plan(
                    params, self._cgroups, devices, device, guarded, steps
                )
                limit_cpu = partial(self._cgroups.limit_cpu, params.name, params.spec)
                self._launcher.run(plan, fds, limit_cpu)
            if self._cgroups.has_many_sandboxes():
                self._disks.prefill(params.spec.disk_mb)
        except BaseException:
            container.destroy_sync()
            raise
        return container
