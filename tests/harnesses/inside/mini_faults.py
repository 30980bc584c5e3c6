"""A model class for mini-swe-agent's batch runner, under which the task $LOSE is lost."""

import asyncio
import os

from injected import kill_init
from minisweagent.models.test_models import DeterministicModel

import dsec


async def lose(instance):
    async with dsec.AsyncClient() as client:
        (sandbox,) = await client.list(labels={"task": instance})
        await kill_init(sandbox)
        while (await sandbox.info()).state != "ended":
            await asyncio.sleep(0.02)


class Unlucky(DeterministicModel):
    def query(self, messages, **options):
        if "LOSE" in os.environ and "please lose" in messages[1]["content"]:
            asyncio.run(lose(os.environ["LOSE"]))
        return super().query(messages, **options)
