"""Other products' APIs through `dsec gateway`, beside the same work through the SDK."""

import contextlib
import json
import os
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import aiohttp

import dsec
from benchmarks import functions, harness
from benchmarks.harness import Figures, rate, say
from tests.cluster import DSEC

ROUNDS = 3
ROUND_SECONDS = 2.0
WORKERS = 16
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


async def measure(folder: Path, phases: list[str]) -> Figures:
    figures: Figures = {}
    with harness.cluster(folder / "home") as url, gateway(url) as variables:
        async with dsec.AsyncClient(url) as client:
            if "run_code" in phases:
                figures |= await run_code(client, variables["SANDBOX_FUSION_URL"])
    return figures


if __name__ == "__main__":
    harness.main(__doc__, measure, {"run_code": True})
