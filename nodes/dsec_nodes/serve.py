"""The node's entry points: `serve` opens the backends and runs an agent, and `purge` cleans up."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path

from msgspec.structs import replace

from dsec_events.model.errors import Unavailable
from dsec_events.model.spec import MACHINES
from dsec_events.transport.bus import Bus
from dsec_nodes.agent import swap, volumes
from dsec_nodes.agent.node_agent import NodeAgent, Settings
from dsec_nodes.agent.state_folder import NodeFolder
from dsec_nodes.backend import Backend
from dsec_nodes.container import ContainerBackend
from dsec_nodes.exec import Journals, journal
from dsec_nodes.function import FunctionBackend
from dsec_nodes.host import ksm, resources, sysctls, udev
from dsec_nodes.machine import capabilities, registry


async def serve(url: str, settings: Settings, ready: Callable[[], None]) -> None:
    """Serve until cancelled. The sandboxes go on running."""
    folder = NodeFolder(settings.folder)
    async with (
        _backends(folder, ksm=settings.ksm) as backends,
        _machines(folder, settings) as (machines, missing),
        contextlib.AsyncExitStack() as stack,
    ):
        await asyncio.to_thread(swap.provide, folder.swap, settings.swap_mb)
        (ksm.turn_on if settings.ksm else ksm.restore)(folder.ksm)
        sysctls.raise_ceilings(folder.path)
        udev.ignore_devices(folder.path, (folder.path, settings.store))
        journals = stack.enter_context(contextlib.closing(Journals(folder.journals)))
        bus = await Bus.connect(url, name=f"dsec node {settings.name}")
        stack.push_async_callback(bus.close)
        resources.raise_file_limit()  # only now, so that sandboxes do not inherit it
        agent = NodeAgent(bus, settings, {**backends, **machines}, journals, missing)
        stack.push_async_callback(agent.close)
        await agent.run(ready)


async def purge(folder: Path) -> None:
    """Destroy every sandbox that a stopped agent left in `folder`, without telling the log.

    The host gets back its swap, its KSM setting, its sysctl limits and udev's rules.
    """
    node = NodeFolder(folder)
    async with _backends(node) as backends:
        for backend in backends.values():
            for instance in (await backend.recover()).values():
                await instance.destroy()
        for name in MACHINES:
            await asyncio.to_thread(registry.purge, node.machines / name)
        volumes.delete_scratch(node.volumes)
        journal.discard(node.journals)
        ksm.restore(node.ksm)
        sysctls.restore_ceilings(node.path)
        udev.forget(node.path)
        await asyncio.to_thread(swap.remove, node.swap)


@contextlib.asynccontextmanager
async def _backends(
    folder: NodeFolder, *, ksm: bool = False
) -> AsyncIterator[Mapping[str, Backend]]:
    with folder.locked():
        container = await ContainerBackend.open(folder.containers, ksm=ksm)
        function = FunctionBackend(folder.functions, container)
        try:
            yield {container.name: container, function.name: function}
        finally:
            await function.close()
            await container.close()


@contextlib.asynccontextmanager
async def _machines(
    folder: NodeFolder, settings: Settings
) -> AsyncIterator[tuple[Mapping[str, Backend], dict[str, str]]]:
    """The machine backends that this host can run, and why it cannot run the others."""
    # The files of a shared store's cache cannot be mapped.
    options = replace(settings.machines, pmem=False) if settings.shared else settings.machines
    missing = capabilities.missing(options)
    backends = {}
    async with contextlib.AsyncExitStack() as stack:
        for name in MACHINES:
            if name in missing:
                if await asyncio.to_thread(registry.has_machines, folder.machines / name):
                    raise Unavailable(
                        f"this node holds {name} sandboxes, but {missing[name]}. "
                        "Fix that, or end them with `dsec down`"
                    )
                await asyncio.to_thread(registry.purge, folder.machines / name)
            else:
                backends[name] = capabilities.open_backend(name, folder.machines / name, options)
                stack.push_async_callback(backends[name].close)
        yield backends, missing
