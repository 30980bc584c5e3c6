"""What a network adds to a sandbox, against a server in a namespace of the benchmark's own."""

import asyncio
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import uvloop

import dsec
from benchmarks import harness
from benchmarks.harness import Figures, say
from tests.network.world import World

CREATES = 100
POLICIES = {"none": "none", "network": ["pypi.test"]}

# The same client runs in a sandbox and, to compare, on the node.
CLIENT = """
import json, socket, statistics, time

def median_ms(act):
    times = []
    for _ in range(500):
        began = time.perf_counter()
        act()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000

def look_up():
    return socket.gethostbyname("pypi.test")

def round_trip():
    echo.sendall(b"\\0")
    echo.recv(1)

def download(mb=1024):
    with socket.create_connection((address, 80)) as server:
        server.sendall(b"GET /%d HTTP/1.1\\r\\nHost: pypi.test\\r\\n" % mb)
        server.sendall(b"Connection: close\\r\\n\\r\\n")
        began, size, buffer = time.perf_counter(), 0, bytearray(1 << 20)
        while count := server.recv_into(buffer):
            size += count
    assert size > mb << 20
    return mb / (time.perf_counter() - began)

address = look_up()
echo = socket.create_connection((address, 7))
echo.recv(6)
print(json.dumps({
    "lookup_ms": median_ms(look_up),
    "connect_ms": median_ms(lambda: socket.create_connection((address, 80)).close()),
    "round_trip_ms": median_ms(round_trip),
    "download_mb_per_second": statistics.median(download() for _ in range(3)),
}))
"""


async def creation(client: dsec.AsyncClient) -> Figures:
    figures = {}
    for name, network in POLICIES.items():
        say(f"{CREATES} creates, {name}")
        made, times = [], []
        for _ in range(CREATES):
            await asyncio.sleep(0.02)
            began = time.perf_counter()
            made.append(await client.create("busybox", network=network))
            times.append((time.perf_counter() - began) * 1000)
        figures[f"create_ms_{name}"] = statistics.median(times)
        await asyncio.gather(*(sandbox.stop() for sandbox in made))
    return figures


async def traffic(client: dsec.AsyncClient) -> Figures:
    say("lookups, connections and downloads")
    async with await client.create("python", network=POLICIES["network"]) as sandbox:
        result = await sandbox.run(["python3", "-c", CLIENT])
    if result.exit_code:
        raise RuntimeError(f"the client failed in the sandbox: {result.text}")
    direct = await asyncio.to_thread(subprocess.check_output, [sys.executable, "-c", CLIENT])
    return {
        f"{name}_{where}": value
        for where, said in (("sandbox", result.stdout), ("node", direct))
        for name, value in json.loads(said).items()
    }


async def measure(folder: Path) -> Figures:
    # The image needs the distribution's packages, so it is made before the cluster is cut off.
    with harness.cluster(folder / "home") as url:
        async with dsec.AsyncClient(url) as client:
            await (await client.create("python")).stop()

    async def cut_off() -> Figures:
        with harness.cluster(folder / "home") as url:
            async with dsec.AsyncClient(url) as client:
                return await creation(client) | await traffic(client)

    with World(folder) as world:
        return await asyncio.to_thread(world.on_node, lambda: uvloop.run(cut_off()))


if __name__ == "__main__":
    harness.main(__doc__, measure)
