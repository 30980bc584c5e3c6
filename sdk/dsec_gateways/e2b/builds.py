"""Builds templates in the background, and keeps each build's log while it is of interest."""

import asyncio
import logging
import re
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msgspec.structs import replace

import dsec
from dsec_gateways.e2b.errors import Code, Failure, failure_of
from dsec_gateways.e2b.recipes import BUILD_ARGS, Dockerfile, Recipe
from dsec_gateways.e2b.templates import (
    BASE,
    DEFAULT_TAG,
    LABEL,
    PREFIX,
    Settings,
    Template,
    Templates,
    image_name,
    main_process,
    template_of,
)
from dsec_gateways.e2b.uploads import Uploads
from dsec_gateways.server import Tasks

BASE_IMAGE, BASE_CPUS, BASE_MEMORY_MB = "python", 2, 512
E2B_BASE_IMAGE = "e2bdev/base"
MAX_BUILDS = 1000
MAX_LOG_LINES = 10_000
KEPT_SECONDS = 3600

_ANNOUNCEMENT = re.compile(r"line (\d+): ")

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class Build:
    template: str
    tags: Sequence[str]
    cpus: int
    memory_mb: int
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    status: str = "waiting"
    step: str = "base"
    error: str | None = None
    log: list[tuple[float, str]] = field(default_factory=list)
    changed_at: float = field(default_factory=time.time)

    def say(self, message: str) -> None:
        if len(self.log) < MAX_LOG_LINES:
            self.log.append((time.time(), message))
        elif len(self.log) == MAX_LOG_LINES:
            self.log.append((time.time(), "The rest of the log is in `dsec history`."))


class Builds:
    def __init__(
        self,
        client: dsec.AsyncClient,
        job: str | None,
        templates: Templates,
        uploads: Uploads,
        tasks: Tasks,
    ) -> None:
        self._client = client
        self._job = job
        self._templates = templates
        self._uploads = uploads
        self._tasks = tasks
        self._builds: dict[str, Build] = {}
        self._making_base: asyncio.Task[None] | None = None

    def add(self, build: Build) -> None:
        idle = [each for each in self._builds.values() if each.status != "building"]
        ended = [each for each in idle if each.status != "waiting"]
        surplus = ended[:1] if len(self._builds) >= MAX_BUILDS else []
        for old in {*surplus, *(it for it in idle if it.changed_at < time.time() - KEPT_SECONDS)}:
            del self._builds[old.id]
        if len(self._builds) >= MAX_BUILDS:
            raise Failure(Code.LIMITED, f"{MAX_BUILDS:,} builds are under way, which is the limit")
        self._builds[build.id] = build

    def get(self, id: str) -> Build | None:
        return self._builds.get(id)

    def start(self, build: Build, recipe: Recipe) -> None:
        """Begin a build, unless that has been done."""
        if bool(recipe.from_image) == bool(recipe.from_template):
            raise Failure(Code.INVALID, "a build needs either `fromImage` or `fromTemplate`")
        if build.status == "waiting":
            build.status = "building"
            self._tasks.start(self._report(build, recipe))

    async def base(self) -> Template:
        """The default template, which its first use makes."""
        with suppress(dsec.NotFound):
            return template_of(BASE, await self._client.inspect_image(image_name(BASE)))
        if self._making_base is None or self._making_base.done():
            log.warning("making E2B's template `base`, once. If a request times out, try it again")
            build = Build(BASE, [DEFAULT_TAG], BASE_CPUS, BASE_MEMORY_MB)
            self._making_base = self._tasks.start(self._build(build, Recipe(BASE_IMAGE)))
        await asyncio.shield(self._making_base)
        return await self._templates.find(BASE)

    async def snapshot(self, sandbox: dsec.AsyncSandbox, image: str, settings: Settings) -> None:
        """Save a sandbox's files as a template. A snapshot has no labels, so a build adds them."""
        labels = replace(settings, build=str(uuid.uuid4()), snapshot_of=sandbox.id).labels()
        draft = _draft_name(str(uuid.uuid4()))
        try:
            await sandbox.snapshot(draft)
            with TemporaryDirectory(dir=self._uploads.folder) as context:
                await self._build_image(Path(context), f"FROM {draft}\n", image, labels=labels)
        finally:
            self._tasks.start(self._remove(draft))

    async def _report(self, build: Build, recipe: Recipe) -> None:
        try:
            await self._build(build, recipe)
            build.status = "ready"
        except Exception as error:
            build.status, build.error = "error", str(failure_of(error))
        build.changed_at = time.time()

    async def _build(self, build: Build, recipe: Recipe) -> None:
        """The template's names move only once the build and its start command have succeeded."""
        parent = await self._parent(recipe)
        is_prepared = parent.image.startswith(PREFIX)
        settings = replace(
            parent.settings if is_prepared else Settings(),
            cpus=build.cpus,
            memory_mb=build.memory_mb,
            build=build.id,
            snapshot_of=None,
        )
        dockerfile = Dockerfile(recipe, parent.image, settings, is_prepared=is_prepared)
        draft = _draft_name(build.id)

        def progress(message: str) -> None:
            if found := _ANNOUNCEMENT.match(message):
                step, build.step = build.step, dockerfile.step_at(int(found[1]))
                if step != build.step:
                    build.say(_title(recipe, build.step))
            elif not message.startswith("note: no ARG"):
                build.say(message.removeprefix("| "))

        build.say(f"[base] FROM {parent.image}")
        try:
            with TemporaryDirectory(dir=self._uploads.folder) as context:
                for each in dockerfile.hashes:
                    self._uploads.link(each, Path(context))
                info = await self._build_image(
                    Path(context),
                    dockerfile.text,
                    draft,
                    labels=dockerfile.settings.labels(),
                    build_args=BUILD_ARGS,
                    no_cache=recipe.force,
                    network="open",
                    progress=progress,
                    **({"job": self._job} if self._job else {}),
                )
            if LABEL not in info.labels:
                raise Failure(Code.INVALID, "the image's labels leave no room for the template's")
            await self._try_start(build, Template(build.template, draft, dockerfile.settings, info))
            for tag in build.tags:
                await self._client.tag_image(draft, image_name(build.template, tag))
        finally:
            self._tasks.start(self._remove(draft))

    async def _parent(self, recipe: Recipe) -> Template:
        if recipe.from_template == BASE or recipe.from_image == E2B_BASE_IMAGE:
            return await self.base()
        if recipe.from_image is None:
            return await self._templates.find(recipe.from_template or "")
        login = recipe.from_image_registry.login() if recipe.from_image_registry else None
        try:
            return await self._templates.of_image(recipe.from_image, pull=False)
        except dsec.NotFound:
            has_tag = {":", "@"} & set(recipe.from_image.rpartition("/")[2])
            name = recipe.from_image + ("" if has_tag else ":latest")
            return await self._templates.of_image(name, login=login)

    async def _build_image(
        self, context: Path, dockerfile: str, name: str, **options: Any
    ) -> dsec.ImageInfo:
        await asyncio.to_thread((context / "Dockerfile").write_text, dockerfile, "utf-8")
        try:
            return await self._client.build_image(context, name, **options)
        except dsec.Error as error:  # its file and line would mean nothing to the caller
            error.args = (re.sub(r"^\S*Dockerfile:\d+: ", "", str(error)),)
            raise

    async def _try_start(self, build: Build, template: Template) -> None:
        if options := main_process(template):
            build.say("Waiting for the start command to be ready")
            options |= await self._templates.limits(template.settings)
            sandbox = await self._client.create(
                template.image, job=self._job, network="open", lifetime=3600, **options
            )
            await sandbox.stop()

    async def _remove(self, image: str) -> None:
        with suppress(dsec.Error):
            await self._client.remove_image(image)


def _draft_name(id: str) -> str:
    return f"e2b-draft:{id}"


def _title(recipe: Recipe, step: str) -> str:
    if not step.isdecimal():
        return f"[{step}]"
    done = recipe.steps[int(step) - 1]
    return f"[{step}/{len(recipe.steps)}] {done.type} {' '.join(done.args).strip()[:200]}"
