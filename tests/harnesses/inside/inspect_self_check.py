"""Runs each of Inspect's own checks in a sandbox of its own, and prints what became of it."""

import asyncio
import json
import traceback
from pathlib import Path

from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv

DOCKERFILE = str(Path(__file__).with_name("self_check_image") / "Dockerfile")


async def main():
    provider = registry_find_sandboxenv("dsec")
    turns = asyncio.Semaphore(6)

    async def check(name):
        async with turns:
            environments = await provider.sample_init(name, DOCKERFILE, {})
            try:
                await getattr(self_check, name)(environments["default"])
            except Exception:
                return name, traceback.format_exc()
            finally:
                await provider.sample_cleanup(name, DOCKERFILE, environments, False)
            return name, "passed"

    await provider.task_init("startup", DOCKERFILE)
    try:
        slow_first = sorted(self_check.__all__, key=lambda name: "timeout" not in name)
        print(json.dumps(dict(await asyncio.gather(*map(check, slow_first)))))
    finally:
        await provider.task_cleanup("shutdown", DOCKERFILE, True)


asyncio.run(main())
