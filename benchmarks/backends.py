"""Function calls, machines from a template against a cold boot, and pmem against block devices.

A figure whose name ends in `_emulated` was taken under QEMU's emulation, without KVM.

The machines' memory is read from the host ten times a second while they read their layers. It is
the sum of each guest's RAM that has been touched, each monitor's anonymous memory and page tables,
and the layers' pages in the host's page cache, which are counted once.
"""

import asyncio
import ctypes
import mmap
import os
import random
import re
import statistics
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import dsec
from benchmarks import functions, harness
from benchmarks.harness import Figures, say
from dsec_nodes.machine import kernel
from dsec_nodes.machine.qemu import Qemu

CREATES = 5
MACHINES = 4
LAYERS, FILES, FILE_MB = 2, 25, 10
START_SECONDS = 600


async def creates_ms(client: dsec.AsyncClient, backend: str) -> tuple[float, float]:
    """Medians, to the answer to `create` and to the first command's. The first try is left out."""
    times = []
    for _ in range(1 + CREATES):
        began = time.perf_counter()
        sandbox = await client.create("busybox", backend=backend, start_timeout=START_SECONDS)
        async with sandbox:
            created = time.perf_counter() - began
            await succeed(sandbox, "true")
            times.append((created * 1000, (time.perf_counter() - began) * 1000))
    created_ms, answered_ms = map(statistics.median, zip(*times[1:], strict=True))
    return created_ms, answered_ms


async def succeed(sandbox: dsec.AsyncSandbox, command: str) -> str:
    result = await sandbox.run(command)
    if result.exit_code != 0:
        raise RuntimeError(f"`{command}` failed: {result}")
    return result.text


async def starting(home: Path) -> Figures:
    figures = {}
    for way, flag in (("cold", "--no-templates"), ("template", "--templates")):
        with harness.cluster(home, "--microvm", "qemu", flag) as url:
            async with dsec.AsyncClient(url) as client:
                for backend in ("vm", "microvm"):
                    say(f"{CREATES} creates of a {backend} under QEMU, {way}")
                    created, answered = await creates_ms(client, backend)
                    figures[f"{backend}_{way}_create_ms"] = created
                    figures[f"{backend}_{way}_first_command_ms"] = answered
    for backend in ("vm", "microvm"):
        cold, template = (figures[f"{backend}_{way}_create_ms"] for way in ("cold", "template"))
        figures[f"{backend}_template_times_sooner"] = cold / template
    return dict(sorted(figures.items()))


def monitors(home: Path) -> list[Path]:
    """The /proc folders of the processes that have a disk of this cluster's in their jail."""
    disks = [disk.stat() for disk in home.glob("nodes/**/housings/*/disk")]
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if any(os.path.samestat((process / "root/disk").stat(), disk) for disk in disks):
                found.append(process)
    return found


def cached_bytes(path: Path) -> int:
    """How much of the file is in the page cache."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as mapped:
        pages = ctypes.create_string_buffer(-(-len(mapped) // mmap.PAGESIZE))
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
        if ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), pages):
            raise OSError(f"mincore failed on {path}")
    return (len(pages) - pages.raw.count(0)) * mmap.PAGESIZE


def held_mb(processes: list[Path]) -> float:
    total, layers = 0, {}
    for process in processes:
        own_kb = re.findall(r"(?:RssAnon|VmPTE):\s*(\d+)", (process / "status").read_text())
        total += sum(map(int, own_kb)) * 1024 + (process / "root/ram").stat().st_blocks * 512
        for layer in (*process.glob("root/layer*"), *process.glob("root/pmem*")):
            layers[layer.stat().st_dev, layer.stat().st_ino] = layer
    return (total + sum(map(cached_bytes, layers.values()))) / 2**20


async def peak_mb(client: dsec.AsyncClient, home: Path, layers: list[str]) -> float:
    async with AsyncExitStack() as stack:
        machines = []
        for _ in range(MACHINES):
            made = client.create(
                "busybox", layers=layers, backend="vm", start_timeout=START_SECONDS
            )
            machines.append(await stack.enter_async_context(await made))
        if len(processes := monitors(home)) != MACHINES:
            raise RuntimeError(f"found {len(processes)} monitors for {MACHINES} machines")
        read = "for file in /data*/*; do dd if=$file of=/dev/null bs=1M || exit; done"
        reading = asyncio.gather(*(succeed(machine, read) for machine in machines))
        peak = 0.0
        while not reading.done():
            await asyncio.wait([reading], timeout=0.1)
            peak = max(peak, held_mb(processes))
        if any(text.count(f"{FILE_MB}+0 records in") != LAYERS * FILES for text in await reading):
            raise RuntimeError("a machine did not read all of its layers")
        return peak


async def import_layers(client: dsec.AsyncClient, folder: Path, names: list[str]) -> None:
    for name in names:
        (folder / name).mkdir()
        for number in range(FILES):
            data = random.Random(f"{name} {number}").randbytes(FILE_MB << 20)
            (folder / name / str(number)).write_bytes(data)
        await client.import_image(folder / name, name, at=f"/{name}")


async def sharing(folder: Path, home: Path) -> Figures:
    names, peaks = [f"data{number}" for number in range(LAYERS)], {}
    for way, flag in (("block", "--no-pmem"), ("pmem", "--pmem")):
        say(f"{MACHINES} machines read {LAYERS * FILES * FILE_MB} MiB of layers, by {way}")
        with harness.cluster(home, flag) as url:
            async with dsec.AsyncClient(url) as client:
                if not peaks:
                    await import_layers(client, folder, names)
                peaks[way] = await peak_mb(client, home, names)
    return {f"vm_peak_host_mb_{way}": peak for way, peak in peaks.items()} | {
        "vm_pmem_saves_percent": 100 * (1 - peaks["pmem"] / peaks["block"])
    }


async def measure(folder: Path) -> Figures:
    (calls := folder / "functions").mkdir()
    figures = await functions.measure(calls)
    emulated = await Qemu("q35").accelerator(await asyncio.to_thread(kernel.provide)) != "kvm"
    machines = await starting(folder / "home") | await sharing(folder, folder / "home")
    return figures | {name + "_emulated" * emulated: value for name, value in machines.items()}


if __name__ == "__main__":
    harness.main(__doc__, measure)
