"""Other products' APIs through `dsec gateway`, beside the SDK and beside Docker's own engine."""

import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Awaitable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import docker
import e2b

import dsec
from benchmarks import functions, harness
from benchmarks.harness import Figures, rate, say
from dsec_layers.busybox import write_busybox_tar
from tests.cluster import DSEC
from tests.parity.engine import Engine

ROUNDS = 3
ROUND_SECONDS = 2.0
WORKERS = 16
EXECS = 60
E2B_CYCLES = 100
IMAGE = "plain"
REQUEST = {
    "code": functions.SOLUTION,
    "stdin": functions.CASE,
    "language": "python",
    "memory_limit_MB": 1024,
}


@contextlib.contextmanager
def gateway(url: str) -> Iterator[dict[str, str]]:
    """Gives the variables that it printed."""
    command, env = (
        [DSEC, "gateway", "--json", "--code-image=python"],
        os.environ | {"DSEC_URL": url},
    )
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            yield json.loads(process.stdout.readline())
        finally:
            process.terminate()


async def run_code(client: dsec.AsyncClient, url: str) -> Figures:
    connector = aiohttp.TCPConnector(force_close=True)  # verl connects for each case
    async with aiohttp.ClientSession(connector=connector) as session:

        async def post(_: int) -> None:
            async with session.post(url, json=REQUEST, raise_for_status=True) as response:
                functions.check_answer((await response.json())["run_result"]["stdout"])

        acts: dict[str, functions.Act] = {
            "run_code": post,
            "sdk": lambda _: functions.judge(client, None),
            "sdk_preloaded": lambda _: functions.judge(client, functions.MODULES),
        }
        rounds = defaultdict(list)
        for number in range(ROUNDS):  # in turns, so that a drift of the machine hits all alike
            say(f"Python test cases a second, round {number + 1} of {ROUNDS}")
            for name, act in acts.items():
                await rate(act, WORKERS, 0.1)  # fills the pool
                rounds[name].append(await rate(act, WORKERS, ROUND_SECONDS))
    rates = {name: statistics.median(each) for name, each in rounds.items()}
    return {f"{name}_cases_per_second": each for name, each in rates.items()} | {
        "run_code_over_sdk": rates["run_code"] / rates["sdk"],
        "run_code_over_sdk_preloaded": rates["run_code"] / rates["sdk_preloaded"],
    }


def cycle(engine: docker.DockerClient, network: str) -> None:
    """Create and start a container, run a command in it, and remove it."""
    container = engine.containers.run(IMAGE, "sleep 1000", network_mode=network, detach=True)
    execute(container)
    container.remove(force=True)


def execute(container: docker.models.containers.Container) -> None:
    assert container.exec_run("echo hi") == (0, b"hi\n")


async def docker_round(engine: docker.DockerClient, threads: ThreadPoolExecutor) -> Figures:
    async def in_a_thread(network: str, _: int) -> None:
        await asyncio.get_running_loop().run_in_executor(threads, cycle, engine, network)

    container = engine.containers.run(IMAGE, "sleep 1000", detach=True)

    async def once() -> None:
        execute(container)

    figures = {"exec_ms": statistics.median(await harness.latencies_ms(once, EXECS))}
    container.remove(force=True)
    for network in ("bridge", "none"):
        cycle(engine, network)
        figures[f"cycles_per_second_{network}"] = await rate(
            partial(in_a_thread, network),
            WORKERS,
            ROUND_SECONDS,
        )
    return figures


async def docker_api(client: dsec.AsyncClient, host: str, folder: Path) -> Figures:
    write_busybox_tar(tar := folder / "plain.tar")
    await client.import_image(tar, IMAGE)
    rounds = defaultdict(list)
    with Engine(networks=True) as real, ThreadPoolExecutor(WORKERS) as threads:
        real.docker("import", tar, IMAGE)
        for number in range(ROUNDS):
            say(f"docker-py, round {number + 1} of {ROUNDS}")
            for side, address in {"gateway": host, "docker": real.host}.items():
                engine = docker.DockerClient(address, version="1.45", max_pool_size=WORKERS)
                with contextlib.closing(engine):
                    for name, value in (await docker_round(engine, threads)).items():
                        rounds[f"{side}_{name}"].append(value)
    return {name: statistics.median(each) for name, each in rounds.items()}


async def e2b_api(client: dsec.AsyncClient, variables: dict[str, str]) -> Figures:
    """Both SDKs make the same sandbox, which has a network, and run the same login shell."""
    os.environ |= {name: value for name, value in variables.items() if name.startswith("E2B_")}
    times = defaultdict(list)

    async def timed(name: str, call: Awaitable[Any]) -> Any:
        began = time.perf_counter()
        result = await call
        times[name].append((time.perf_counter() - began) * 1000)
        return result

    say("a create, a command and a kill through E2B's SDK and through dsec's, in turns")
    for _ in range(E2B_CYCLES):
        theirs = await timed("e2b_create", e2b.AsyncSandbox.create("python"))
        await timed("e2b_command", theirs.commands.run("echo a"))
        await timed("e2b_kill", theirs.kill())
        ours = await timed("sdk_create", client.create("python", network="open"))
        await timed("sdk_command", ours.run(["/bin/bash", "-l", "-c", "echo a"]))
        await timed("sdk_kill", ours.stop())
    return {f"{name}_p50_ms": statistics.median(each) for name, each in times.items()}


async def measure(folder: Path, phases: list[str]) -> Figures:
    figures: Figures = {}
    with harness.cluster(folder / "home") as url, gateway(url) as variables:
        async with dsec.AsyncClient(url) as client:
            if "run_code" in phases:
                figures |= await run_code(client, variables["SANDBOX_FUSION_URL"])
            if "docker" in phases:
                figures |= await docker_api(client, variables["DOCKER_HOST"], folder)
            if "e2b" in phases:
                figures |= await e2b_api(client, variables)
    return figures


if __name__ == "__main__":
    harness.main(__doc__, measure, {"run_code": True, "docker": True, "e2b": True})
