"""What the samples of one run of Inspect share: a client, and the images made for them."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from inspect_ai.log._samples import sample_active  # nothing public names a sample's eval
from inspect_ai.util import SandboxEnvironmentConfigType

import dsec
from dsec.compose.model import Project
from dsec.compose.options import CompositionPlan
from dsec.harnesses import docker, services
from dsec.harnesses.inspect_ai import compose
from dsec.harnesses.inspect_ai.config import KEEP_ALIVE, DsecConfig, resolve
from dsec.harnesses.inspect_ai.run_lease import RunLease, running
from dsec.harnesses.inspect_ai.sample import HARNESS, Sample

BUILDS = "inspect-build"
"""The prefix of the names of a run's builds.

The names are removed with the run; the layers stay.
"""
_DEFAULT_IMAGE_NOTICE = (
    "The task names no image, so it gets dsec's built-in `python`, which has no compiler. "
    "Inspect's Docker sandbox would use python:3.12-bookworm. For that, pass "
    "`--sandbox dsec:python:3.12-bookworm`; to keep this one, `--sandbox dsec:python`."
)

logger = logging.getLogger(__name__)

_Start = Callable[[str, dict[str, str], Mapping[str, Any]], Awaitable[Sample]]
"""Starts a sample, given its default job, its labels and its metadata."""


class Run:
    """One run of Inspect. It prepares images, creates sandboxes, and cleans up after them."""

    def __init__(self) -> None:
        self.ended = False
        self._id = uuid.uuid4().hex[:12]
        self._client = dsec.AsyncClient()
        self._lease = RunLease(self._id)
        self._prepared: dict[SandboxEnvironmentConfigType | None, _Start] = {}
        self._samples: set[Sample] = set()
        self._builds: list[str] = []

    async def prepare(self, given: SandboxEnvironmentConfigType | None) -> None:
        """Build or pull the images, once for all of the samples that have this configuration."""
        config = resolve(given)
        await self._lease.begin()
        prepare = self._prepare_compose if config.compose else self._prepare_image
        self._prepared[given] = await prepare(config)

    async def _prepare_image(self, config: DsecConfig) -> _Start:
        image: dsec.ImageInfo | None
        if config.dockerfile is None:
            name = config.image or "python"
            image = await docker.pull_if_missing(self._client, name)
            if config.image is None and (image is None or image.builtin):
                logger.warning(_DEFAULT_IMAGE_NOTICE)
        else:
            context = Path(config.context or Path(config.dockerfile).parent)
            name = docker.image_name(BUILDS, context.name, f"{self._id}-{len(self._builds)}")
            image = await self._client.build_image(
                context,
                name,
                file=config.dockerfile,
                build_args=config.build_args,
                network=config.build_network,
                progress=logger.info,
            )
            self._builds.append(name)
        is_keep_alive = tuple(config.command) == KEEP_ALIVE
        main = docker.main_process(image, config.command, is_keep_alive=is_keep_alive)

        async def start(job: str, labels: dict[str, str], _: Mapping[str, Any]) -> Sample:
            sandbox = await docker.create(
                self._client, name, config.arguments(job, **labels) | main
            )
            return Sample(services.Services({compose.DEFAULT: sandbox}))

        return start

    async def _prepare_compose(self, config: DsecConfig) -> _Start:
        """A file that uses its samples' metadata can be prepared only as each one starts."""
        assert config.compose is not None
        source = config.compose

        async def prepare(metadata: Mapping[str, Any]) -> tuple[Project, str, CompositionPlan]:
            project = await asyncio.to_thread(compose.read, source, metadata)
            main = compose.default_service(project)
            plan = await services.prepare(
                self._client,
                project,
                main,
                {"network": "open"} | config.arguments(HARNESS),
                allow_paths=[project.folder, *config.allow_paths],
                build_network=config.build_network,
                progress=logger.info,
            )
            return project, main, plan

        shared = None if compose.uses_metadata(source) else await prepare({})

        async def start(job: str, labels: dict[str, str], metadata: Mapping[str, Any]) -> Sample:
            project, main, plan = shared or await prepare(metadata)
            own = {
                name: each | {"job": config.job or job, "labels": each["labels"] | labels}
                for name, each in plan.services.items()
            }
            plan = CompositionPlan(own, plan.volumes)
            return Sample(await services.start(self._client, project, main, plan), project)

        return start

    async def start(
        self, given: SandboxEnvironmentConfigType | None, task: str, metadata: Mapping[str, Any]
    ) -> Sample:
        job, labels = self._id, {"harness": HARNESS, "run": self._id, "task": task}
        if active := sample_active():
            job = active.eval_id
            labels |= {"sample": str(active.sample.id), "epoch": str(active.epoch)}
        sample = await self._prepared[given](f"{HARNESS}:{job}", labels, metadata)
        self._samples.add(sample)
        return sample

    async def stop(self, sample: Sample, *, interrupted: bool) -> None:
        self._samples.discard(sample)
        await sample.stop(interrupted=interrupted)

    async def end(self, *, cleanup: bool) -> list[str]:
        """Clean up and disconnect, and return the ids of the sandboxes that are left running."""
        if self.ended:
            return []
        self.ended = True
        try:
            if not self._prepared:
                return []
            # With `--no-sandbox-cleanup`, nothing else has told us that these have ended.
            await asyncio.gather(*(sample.record() for sample in self._samples))
            # By label, since a sample that was cancelled may never have learnt its sandbox's id.
            left = await self._client.list(labels={"run": self._id})
            if not cleanup:
                return [sandbox.id for sandbox in left]
            await remove(self._client, left, self._builds)
            return []
        finally:
            await self._lease.end()
            await self._client.close()


async def orphans(client: dsec.AsyncClient) -> tuple[list[dsec.AsyncSandbox], list[str]]:
    """Return the sandboxes and the builds of the runs that have ended or died."""
    sandboxes = await client.list(labels={"harness": HARNESS})
    builds = [
        each.name for each in await client.list_images() if each.name.startswith(f"{BUILDS}/")
    ]
    live = await running(client)  # last: a run has its lease before it makes anything
    kept = {each.id for run in live for each in await client.list(labels={"run": run})}
    builds = [name for name in builds if not any(run in name for run in live)]
    return [each for each in sandboxes if each.id not in kept], builds


async def with_its_sidecars(client: dsec.AsyncClient, id: str) -> list[dsec.AsyncSandbox]:
    """Return a sandbox, or all members of the composition that it is in."""
    sandbox = await client.get(id)
    if (composition := (await sandbox.info()).composition) is None:
        return [sandbox]
    app = await client.get_composition(composition)
    return [app[service] for service in app]


async def remove(
    client: dsec.AsyncClient, sandboxes: list[dsec.AsyncSandbox], builds: list[str]
) -> None:
    await asyncio.gather(*(sandbox.stop() for sandbox in sandboxes))
    for name in builds:
        await client.remove_image(name)
