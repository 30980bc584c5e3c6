"""The image service: pins each request's names to layers, and keeps the names."""

import asyncio
import functools
import logging
from collections import deque
from collections.abc import Mapping

from dsec_events import requests, subjects
from dsec_events.errors import InvalidRequest
from dsec_events.events import (
    BUILTIN,
    Delayed,
    ImageTagged,
    ImageUntagged,
    Rejected,
    Requested,
    Resolved,
)
from dsec_events.fold import Verdict
from dsec_events.lifecycle import Phase
from dsec_events.state import Request, State
from dsec_layers.builtin import BUILTIN_IMAGES, build_builtin
from dsec_layers.store import FolderStore
from dsec_services.image import names
from dsec_services.image.imports import Imports
from dsec_services.service import Handler, Incoming, Outputs, Send, Service, Work, for_caller

logger = logging.getLogger(__name__)


class Images(Service):
    role = "image"

    def __init__(self, state: State, store: FolderStore) -> None:
        super().__init__(state)
        self._store = store
        self._imports = Imports(state, store)
        self._building: dict[str, list[Request]] = {}  # a built-in image, and who waits for it
        self._removals: deque[Send] = deque()

    def routes(self) -> Mapping[str, Handler]:
        return {
            subjects.served(subjects.IMAGE_UPLOAD): self._imports.upload,
            subjects.served(subjects.IMAGE_IMPORT): self._imports.ask,
            subjects.served(subjects.IMAGE_LIST): self._list,
            subjects.served(subjects.IMAGE_INSPECT): self._inspect,
            subjects.served(subjects.IMAGE_REMOVE): self._remove,
        }

    def recover(self, now: float) -> Outputs:
        for request in self.state.requests():
            yield from self._resolve(request)

    def landed(self, verdict: Verdict) -> Outputs:
        match verdict.event:
            case ImageTagged(project=project, name=name) if project == BUILTIN:
                for request in self._building.pop(name):
                    yield from self._resolve(request)
            case ImageTagged() as event:
                yield from self._imports.tagged(event)
            case ImageUntagged():
                yield self._removals.popleft()

    def react(self, verdict: Verdict, now: float) -> Outputs:
        if isinstance(verdict.event, Requested) and verdict.accepted and verdict.request:
            return self._resolve(verdict.request)
        return ()

    def tick(self, now: float) -> Outputs:
        return self._imports.tick(now)

    def _resolve(self, request: Request) -> Outputs:
        if not any(sandbox.phase is Phase.REQUESTED for sandbox in request.sandboxes):
            return
        project, wanted = request.project, (request.spec.image, *request.spec.layers)
        tags = {name: names.lookup(self.state, project, name) for name in wanted}
        missing = [names.canonical(name) for name, tag in tags.items() if tag is None]
        if unknown := [name for name in missing if name not in BUILTIN_IMAGES]:
            yield Rejected(
                project, request.id, names.unknown(self.state, project, unknown[0]).problem()
            )
        elif missing:
            name = missing[0]
            if name not in self._building:
                yield Work(functools.partial(self._build, name))
            self._building.setdefault(name, []).append(request)
            yield Delayed(project, request.id, f"making the built-in image {name} (first use only)")
        else:
            images = [tag.image for name in wanted if (tag := tags[name])]
            yield Resolved(project, request.id, names.stack(images))

    async def _build(self, name: str) -> Outputs:
        def build() -> ImageTagged:
            image = build_builtin(self._store, name, lambda line: logger.info("%s: %s", name, line))
            return ImageTagged(BUILTIN, name, image, sum(map(self._store.size, image.layers)))

        try:
            return [await asyncio.to_thread(build)]
        except Exception as error:
            problem = for_caller(error, f"making the built-in image {name}").problem()
            return [Rejected(each.project, each.id, problem) for each in self._building.pop(name)]

    def _list(self, call: Incoming, now: float) -> Outputs:
        call.parse(requests.Call)
        known = {*self.state.project(call.project).images, *self.state.project(BUILTIN).images}
        infos = [names.describe(self.state, call.project, name) for name in sorted(known)]
        yield call.answer(requests.Images(infos))

    def _inspect(self, call: Incoming, now: float) -> Outputs:
        name = call.parse(requests.NameImage).name
        yield call.answer(names.describe(self.state, call.project, name))

    def _remove(self, call: Incoming, now: float) -> Outputs:
        info = names.describe(self.state, call.project, call.parse(requests.NameImage).name)
        if info.builtin:
            raise InvalidRequest(f"{info.name} is built in, and cannot be removed")
        self._removals.append(call.answer(info))
        yield ImageUntagged(call.project, info.name)
