"""How ports, networks, volumes and binds take part in a container's life."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from aiohttp import web

from dsec import ImageInfo

if TYPE_CHECKING:
    from dsec_gateways.docker.config import Config
    from dsec_gateways.docker.container import Container, Record


@dataclass
class Draft:
    """A container that is about to be created."""

    id: str
    record: Record
    image: ImageInfo
    options: dict[str, Any]
    """The arguments of `create`."""

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def config(self) -> Config:
        return self.record.config


class Extension:
    """An error fails the request in `prepare`, `created` and `starting`. Elsewhere it is logged."""

    async def prepare(self, app: web.Application, draft: Draft) -> None:
        """Add to `draft.options` and `draft.record.extra`."""

    async def abandon(self, app: web.Application, draft: Draft) -> None:
        """Undo `prepare`, which may not have run, as the create has failed."""

    async def created(self, app: web.Application, container: Container) -> None: ...

    async def adopted(self, app: web.Application, container: Container) -> None:
        """Take up a container that an earlier gateway created."""

    async def starting(self, app: web.Application, container: Container) -> None: ...

    async def exited(self, app: web.Application, container: Container) -> None:
        """It has exited with no restart to come, or failed to start. No client knows that yet."""

    async def removing(self, app: web.Application, container: Container) -> None:
        """Its sandbox is about to be stopped, unless it has been lost."""

    async def removed(self, app: web.Application, container: Container, volumes: bool) -> None:
        """`volumes` says whether its anonymous volumes are to go too."""

    def describe(self, container: Container, document: dict[str, Any]) -> None:
        """Add to what an inspect answers."""


EXTENSIONS = web.AppKey("extensions", list[Extension])

E = TypeVar("E", bound=Extension)


def extension(app: web.Application, kind: type[E]) -> E:
    return next(each for each in app[EXTENSIONS] if isinstance(each, kind))
