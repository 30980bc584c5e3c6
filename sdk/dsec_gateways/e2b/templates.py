"""Templates. Each is the image `e2b/NAME:TAG`, and any other image can serve as one."""

import asyncio
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

import dsec
from dsec.default_limits import MODEST_CPUS, MODEST_MEMORY_MB, default_limits
from dsec_gateways.e2b.errors import Code, Failure
from dsec_gateways.server import Tasks

BASE = "base"
DEFAULT_TAG = "default"
PREFIX = "e2b/"
LABEL = "dsec.e2b"
READY_SECONDS = 600.0

_NAME = re.compile(r"([A-Za-z0-9_][\w./-]{0,127})(?::([A-Za-z0-9_][\w.-]{0,99}))?", re.ASCII)


class Settings(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a template has besides its image's files and variables. It is kept as a label."""

    user: str = "root"
    workdir: str | None = None
    """Without one, each user's commands run in that user's home."""
    cpus: float = MODEST_CPUS
    memory_mb: int = MODEST_MEMORY_MB
    starts: bool = False
    """Whether the image's CMD is a start command, and its HEALTHCHECK a ready command."""
    build: str = "00000000-0000-0000-0000-000000000000"
    snapshot_of: str | None = None

    def labels(self) -> dict[str, str]:
        return {LABEL: msgspec.json.encode(self).decode()}


@dataclass(frozen=True, slots=True)
class Template:
    id: str
    """Its name, without a tag."""
    image: str
    settings: Settings
    info: dsec.ImageInfo | None
    """`None` for a built-in image that is still to be made."""

    @property
    def tag(self) -> str:
        return self.image.partition(":")[2] or "latest"

    @property
    def made_at(self) -> float:
        return self.info.tagged_at if self.info else 0.0


def split(name: str) -> tuple[str, str | None]:
    """Return a template's name, and the tag that follows it."""
    if not (found := _NAME.fullmatch(name)):
        raise Failure(Code.INVALID, f"{name[:80]!r} is not a template's NAME or NAME:TAG")
    return found[1], found[2]


def image_name(name: str, tag: str | None = None) -> str:
    return PREFIX + ":".join(filter(None, split(f"{name}:{tag or DEFAULT_TAG}")))


def template_of(id: str, info: dsec.ImageInfo) -> Template:
    settings = Settings(user=info.user or "root", workdir=info.workdir)
    if info.name.startswith(PREFIX):  # an image that builds on one has its label too
        with suppress(msgspec.DecodeError):
            settings = msgspec.json.decode(info.labels.get(LABEL, ""), type=Settings)
    return Template(id, info.name, settings, info)


def main_process(template: Template) -> dict[str, Any]:
    """The arguments of `create` that run the start command, and wait until it is ready."""
    if not (template.settings.starts and template.info):
        return {}
    options: dict[str, Any] = {"entrypoint": True, "start_timeout": READY_SECONDS}
    if (check := template.info.healthcheck) and check.test[:1] == ("CMD",):
        times = {"start_period": READY_SECONDS, "timeout": READY_SECONDS, "interval": 24 * 3600}
        options["healthcheck"] = {"test": list(check.test), **times}
    return options


class Templates:
    def __init__(self, client: dsec.AsyncClient, tasks: Tasks) -> None:
        self._client = client
        self._tasks = tasks
        self._pulls: dict[str, asyncio.Task[dsec.ImageInfo]] = {}
        self._default_limits: dict[str, Any] | None = None

    async def find(self, name: str) -> Template:
        """Find a template by `NAME`, `NAME:TAG` or `NAME:BUILD_ID`, or else an image."""
        with suppress(Failure, dsec.NotFound):
            id, tag = split(name)
            return template_of(id, await self._client.inspect_image(image_name(id, tag)))
        with suppress(dsec.NotFound, dsec.InvalidRequest):
            return await self.of_image(name, pull=False)
        for template in await self.list():
            if name == f"{template.id}:{template.settings.build}":
                return template
        raise Failure(Code.NOT_FOUND, f"template {name[:200]!r} not found")

    async def of_image(
        self, name: str, *, pull: bool = True, login: tuple[str, str] | None = None
    ) -> Template:
        """As on the command line, no registry is asked about a bare word."""
        try:
            return template_of(name, await self._client.inspect_image(name))
        except dsec.NotFound as error:
            if error.reason == "not_built":
                return Template(name, name, Settings(), None)
            if not (pull and {":", "/"} & set(name)):
                raise
        if name not in self._pulls:
            pulling = self._client.import_image(f"docker://{name}", name, login=login)
            self._pulls[name] = self._tasks.start(pulling)
            self._pulls[name].add_done_callback(lambda _: self._pulls.pop(name))
        return template_of(name, await asyncio.shield(self._pulls[name]))

    async def list(self, id: str | None = None) -> list[Template]:
        """Return each tag of one template, or of all, newest first."""
        images = [it for it in await self._client.list_images() if it.name.startswith(PREFIX)]
        found = [template_of(it.name.removeprefix(PREFIX).partition(":")[0], it) for it in images]
        found.sort(key=lambda template: template.made_at, reverse=True)
        return [template for template in found if id in (None, template.id)]

    async def limits(
        self, settings: Settings, cpus: int | None = None, memory_mb: int | None = None
    ) -> dict[str, Any]:
        """The limits for `create`. A template gets no more CPUs than a node or the quota gives."""
        if self._default_limits is None:
            status = None
            with suppress(dsec.Unauthorized):  # a job's credential may not ask
                status = await self._client.status()
            self._default_limits = default_limits(status, "container")
        most, is_image = self._default_limits, settings.build == Settings().build
        own_mb = min(settings.memory_mb, most["memory_mb"]) if is_image else settings.memory_mb
        own_cpus = min(settings.cpus, most["cpus"])
        return most | {"cpus": cpus or own_cpus, "memory_mb": memory_mb or own_mb}
