"""Starts machines: from layers, as a fork of a saved machine, or from a user's own disk."""

import asyncio
import dataclasses
import logging
import math
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from dsec_events.files.private import sync
from dsec_events.model import spec
from dsec_events.model.errors import InvalidRequest, Unavailable
from dsec_events.model.spec import FIXED_IN_A_FORK, Origin, Spec
from dsec_nodes.backend import Instance, Load, StartParams
from dsec_nodes.host.resources import identity
from dsec_nodes.isolation import disk, node_limits, rootfs
from dsec_nodes.isolation.validation import validate
from dsec_nodes.machine import devices, kernel
from dsec_nodes.machine.disk_cache import owned_key
from dsec_nodes.machine.guest_plans import LayerLocation
from dsec_nodes.machine.instance import VirtualMachine
from dsec_nodes.machine.options import Options
from dsec_nodes.machine.registry import SNAPSHOT, VERSION, VmRecord, VmRegistry, run_to_completion
from dsec_nodes.machine.vmm import BootDisk, Hardware, Kernel, VmmDriver, VmResources

logger = logging.getLogger(__name__)

TEMPLATE_SECONDS = 30.0
"""A template counts as broken if a guest restored from it is silent for this long."""
_TRIM_SECONDS = 60.0
_PAGES_PER_DESCRIPTOR_PAGE = 64  # a guest's kernel keeps 64 bytes about each page of pmem too


class MachineBackend:
    """Implements `Backend` for both `microvm` and `vm`, which differ only in their monitor.

    It touches the host only once it has a machine to start, or finds one.
    """

    def __init__(self, name: str, folder: Path, vmm: VmmDriver, options: Options) -> None:
        self.name = name
        self.unavailable_reason: str | None = None
        """Why its monitor does not work on this host, once a trial boot has shown that."""
        self._folder = folder.resolve()
        self._vmm = vmm
        self._options = options
        self._registry: VmRegistry | None = None
        self._kernel: Kernel | None = None
        self._trimming: asyncio.Task[NoReturn] | None = None
        self._opening = asyncio.Lock()
        self._host = identity()
        self._booting = asyncio.Semaphore(node_limits.cores())  # each boot keeps a core busy

    async def start(self, params: StartParams) -> Instance:
        if params.disk is not None:
            _validate_own_disk(params)
        validate(dataclasses.replace(params, disk=None))
        try:
            registry = await self._open()
            disk.require_free_space(self._folder)
            registry.resource_manager.cgroups.require_qos(params.spec)
            boot = await self._provide_kernel()
            vmm = await self._try_monitor(boot)
            if params.disk is not None:
                return await self._start_own_disk(registry, params, vmm, params.disk)
            if params.spec.origin is not None:
                return await self._start_fork(registry, params, params.spec.origin)
            return await self._start_layered(registry, params, vmm, boot)
        except OSError as error:
            raise Unavailable(f"cannot start {self.name} {params.name}: {error}") from error

    async def recover(self) -> dict[str, Instance]:
        """Find existing machines, and destroy those that are partly created or lost their host."""
        found: dict[str, Instance] = {}
        if not (self._folder / "housings").exists():
            return found
        registry = await self._open()
        for name in registry.resource_manager.names():
            resources, record = (
                registry.resource_manager.find(name),
                VmRecord.read(registry.resource_manager.folder(name)),
            )
            if resources is None or record is None:
                await asyncio.to_thread(registry.destroy_sync, name)
                continue
            if record.vmm.name != self._vmm.name:
                raise Unavailable(
                    f"{self.name} {name} runs on {record.vmm.name}; start the node with "
                    f"`--microvm {record.vmm.name}`, or end its sandboxes with `dsec down`"
                )
            devices.unmount_boot_disk(resources.folder)
            found[name] = machine = VirtualMachine(name, registry, resources, record)
            if machine.suspended:  # the agent may have died while starting or ending its monitor
                await asyncio.to_thread(registry.resource_manager.kill_monitor, name)
        if found:
            with suppress(Unavailable):  # a restore needs this, and will report a failure
                await self._vmm.accelerator(await self._provide_kernel())
        return found

    def load(self) -> Load:
        return self._registry.resource_manager.cgroups.load() if self._registry else Load(0.0, 0.0)

    async def close(self) -> None:
        if self._trimming is not None:
            self._trimming.cancel()
            await asyncio.wait([self._trimming])
        if self._registry is not None:
            await asyncio.to_thread(self._registry.close)

    async def _open(self) -> VmRegistry:
        if self._registry is None:
            async with self._opening:
                if self._registry is None:
                    self._registry = await asyncio.to_thread(VmRegistry, self._folder, self._vmm)
                    self._trimming = asyncio.create_task(_trim_forever(self._registry))
        return self._registry

    async def _provide_kernel(self) -> Kernel:
        async with self._opening:
            if self._kernel is None:
                paths = self._options.kernel, self._options.kernel_modules
                own, modules = (Path(path) if path else None for path in paths)
                self._kernel = await asyncio.to_thread(
                    kernel.provide,
                    own,
                    modules,
                    user=self._folder,
                    keep=self._options.cached_kernels,
                )
        return self._kernel

    async def _try_monitor(self, boot: Kernel) -> spec.Vmm:
        try:
            return spec.Vmm(self._vmm.name, await self._vmm.accelerator(boot))
        except Unavailable as error:
            self.unavailable_reason = f"{error}; then restart the node"
            raise

    async def _start_layered(
        self, registry: VmRegistry, params: StartParams, vmm: spec.Vmm, boot: Kernel
    ) -> VirtualMachine:
        requested, layers = params.spec, tuple(map(str, params.distinct_layers))
        revisions = dict(params.revisions)
        async with registry.holding(layers):
            folders = [registry.layers.folder(Path(layer)) for layer in layers]
            guarded = await asyncio.to_thread(rootfs.find_guarded_paths, params, folders)
        layout = devices.arrange(
            await asyncio.to_thread(lambda: {layer: os.path.getsize(layer) for layer in layers}),
            self._vmm.max_pmem_layers if self._options.pmem else 0,
            self._vmm.max_block_layers,
        )
        extra_mb = kernel.allowance_mb(requested.memory_mb)
        extra_mb += layout.pmem_mb // _PAGES_PER_DESCRIPTOR_PAGE
        hardware = Hardware(
            cpus=math.ceil(requested.cpus),
            memory_mb=_even(requested.memory_mb + extra_mb),
            disk_mb=requested.disk_mb,
            boot=boot,
            block_layers=(*layout.blocks, registry.bundle(layout.bundled, revisions))
            if layout.bundled
            else layout.blocks,
            pmem_layers=tuple(
                registry.pmem_file(params.project, each, revisions) for each in layout.pmem
            ),
        )
        record = VmRecord(
            project=params.project,
            spec=requested,
            vmm=vmm,
            vmm_version=self._vmm.version,
            hardware=hardware,
            layers=layers,
            bundled=layout.bundled,
            mapped=layout.pmem,
        )
        async with _creating(registry, params.name, record) as (machine, resources):
            await run_to_completion(
                asyncio.to_thread(devices.write_disk, resources, requested.disk_mb)
            )
            if self._options.templates:
                contents = [revisions.get(Path(layer)) for layer in layers]
                parts = (VERSION, vmm, self._vmm.version, hardware, layout.locations, contents)
                # For one project, as its guests share pages and addresses.
                key = owned_key(params.project, *parts, self._host)
                await self._prepare_by_template(registry, machine, layout.locations, key)
            else:
                await self._boot(machine, layout.locations)
            await (await machine.guest_agent()).start(params, layout.locations, guarded)
        return machine

    async def _prepare_by_template(
        self,
        registry: VmRegistry,
        machine: VirtualMachine,
        locations: tuple[LayerLocation, ...],
        key: str,
    ) -> None:
        """Restore the machine from a template: a snapshot of a guest that has mounted its layers.

        If there is none, boot the machine and save one.
        """
        with registry.templates.borrow(key) as template:
            async with registry.templates.making(key):
                if key not in registry.templates:
                    await self._boot(machine, locations)
                    try:
                        async with registry.templates.draft(key) as draft:
                            await run_to_completion(machine.write_snapshot(draft))
                            await asyncio.to_thread(_flush, draft)
                    except (OSError, Unavailable) as error:
                        logger.warning("could not keep template %s: %s", key, error)
                    return
            try:
                await machine.launch(template / SNAPSHOT)
                await machine.guest_agent(TEMPLATE_SECONDS)
                return
            except (OSError, Unavailable) as error:
                logger.warning("dropping template %s, which did not start: %s", key, error)
                await registry.templates.drop(key)
        await self._boot(machine, locations)

    async def _boot(self, machine: VirtualMachine, locations: tuple[LayerLocation, ...]) -> None:
        async with self._booting:
            await machine.launch(None)
            await (await machine.guest_agent()).prepare(locations)

    async def _start_fork(
        self, registry: VmRegistry, params: StartParams, origin: Origin
    ) -> VirtualMachine:
        """Restore a saved machine. Its workload stays frozen until its session takes it over."""
        with registry.saved.borrow(owned_key(params.project, origin.key)) as saved:
            if (parent := VmRecord.read(saved)) is None:
                raise InvalidRequest(
                    f"this node has no memory that this project saved as {origin.key}, or no "
                    "longer; fork the parent again"
                )
            for name in FIXED_IN_A_FORK:
                if getattr(params.spec, name) != getattr(parent.spec, name):
                    raise InvalidRequest(f"a fork with memory must have its parent's `{name}`")
            record = replace(parent, spec=params.spec, image=tuple(map(str, params.snapshot_base)))
            async with _creating(registry, params.name, record) as (machine, resources):
                paths = saved / "disk", resources.disk
                disk.require_free_space(resources.folder, paths[0].stat().st_blocks >> 11)
                await run_to_completion(
                    asyncio.to_thread(devices.copy_disk, *paths, resources.user)
                )
                await machine.launch(saved / SNAPSHOT)
                await (await machine.guest_agent()).set_hostname(params.hostname)
        return machine

    async def _start_own_disk(
        self, registry: VmRegistry, params: StartParams, vmm: spec.Vmm, disk_format: str
    ) -> VirtualMachine:
        requested = params.spec
        hardware = Hardware(
            cpus=math.ceil(requested.cpus),
            memory_mb=_even(requested.memory_mb),
            disk_mb=requested.disk_mb,
            boot=BootDisk(
                str(registry.resource_manager.folder(params.name) / devices.BOOT_DISK), disk_format
            ),
        )
        layers = tuple(map(str, params.distinct_layers))
        record = VmRecord(
            project=params.project,
            spec=requested,
            vmm=vmm,
            vmm_version=self._vmm.version,
            hardware=hardware,
            layers=layers,
        )
        async with _creating(registry, params.name, record) as (machine, _):
            await machine.launch(None)
        return machine


@asynccontextmanager
async def _creating(
    registry: VmRegistry, name: str, record: VmRecord
) -> AsyncIterator[tuple[VirtualMachine, VmResources]]:
    """Create a machine's `VmResources`. Record them if the block succeeds, else destroy them."""
    guest_mb = record.hardware.memory_mb
    try:
        resources = await run_to_completion(
            asyncio.to_thread(registry.resource_manager.create, name, record.spec, guest_mb)
        )
    except asyncio.CancelledError:
        await asyncio.to_thread(registry.destroy_sync, name)
        raise
    machine = VirtualMachine(name, registry, resources, record)
    try:
        yield machine, resources
        record.write(resources.folder)
    except BaseException:
        await run_to_completion(machine.destroy())
        raise


def _validate_own_disk(params: StartParams) -> None:
    requested = params.spec
    if requested.backend != "vm":
        raise InvalidRequest(
            f"{requested.image} is a bootable disk, which only the vm backend runs"
        )
    unmet = {
        "layers": len(params.layers) != 1,
        "`protect`": bool(requested.protect),
        "`hide`": bool(requested.hide),
        "a limit on `pids`": requested.pids != Spec(image=requested.image).pids,
        "a fraction of `cpus`": bool(requested.cpus % 1),
        "an `origin`": requested.origin is not None,
    }
    for what in (what for what, is_requested in unmet.items() if is_requested):
        raise InvalidRequest(
            f"{requested.image} boots its own disk and kernel, so it cannot have {what}"
        )


def _even(memory_mb: int) -> int:
    """Round up to whole huge pages."""
    return memory_mb + memory_mb % 2


def _flush(folder: Path) -> None:
    """Sync a template. It outlasts a host crash, and a hole in its memory could go unnoticed."""
    for path in folder.rglob("*"):
        sync(path)


async def _trim_forever(registry: VmRegistry) -> NoReturn:
    while True:
        for cache in (registry.saved, registry.templates, registry.bundles, registry.pmem):
            try:
                await cache.trim()
            except OSError as error:
                logger.warning("could not clear away old snapshots: %s", error)
        await asyncio.sleep(_TRIM_SECONDS)
