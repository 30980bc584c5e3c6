"""The image service: resolves each request's names to layers, and manages a project's names."""

import functools
import logging
from collections.abc import Mapping

from msgspec.structs import asdict, replace

from dsec_events.api import control_calls, subjects
from dsec_events.api.assignments import InspectImage
from dsec_events.fold.verdicts import SetAside, Verdict
from dsec_events.model import events as ev
from dsec_events.model.errors import Error, InvalidRequest
from dsec_events.model.events import BUILTIN
from dsec_events.model.lifecycle import Phase
from dsec_events.model.spec import MAX_LAYERS, Image, stack
from dsec_events.model.state import Request, State
from dsec_layers.builtin import BUILTIN_IMAGES, SDK_LAYER
from dsec_layers.integrity import DAMAGED
from dsec_services import volume_names
from dsec_services.image import names
from dsec_services.image.catalog import LayerCatalog
from dsec_services.image.downloads import Downloads
from dsec_services.image.networks import NetworkApi, subnet_clash
from dsec_services.image.packing import Packer
from dsec_services.image.savepoints import SavepointKeeper
from dsec_services.image.storage import Storage
from dsec_services.image.tagging import Tagger
from dsec_services.image.volumes import VolumeApi
from dsec_services.image_names import canonical
from dsec_services.runtime.service import AppendThen, AsyncTask, Handler, Incoming, Outputs, Service

logger = logging.getLogger(__name__)


class ImageService(Service):
    role = "image"
    ignores = (ev.Resolved, ev.Admitted, ev.Placed, ev.Started, ev.StopRequested, ev.Stopped)

    def __init__(self, state: State, storage: Storage) -> None:
        super().__init__(state)
        self._storage = storage
        self._catalog = LayerCatalog(state, storage)
        self._packer = Packer(storage, self._catalog)
        self._downloads = Downloads(storage, self._catalog)
        self._tagger = Tagger(state, storage, self._catalog)
        self._volumes = VolumeApi(state, self._catalog)
        self._networks = NetworkApi(state)
        self._savepoints = SavepointKeeper(state, storage, self._catalog)
        self._building: dict[str, list[Request]] = {}  # a built-in image, and who waits for it
        self._last_stack: tuple[list[Image], Image] | None = None

    def routes(self) -> Mapping[str, Handler]:
        return {
            subjects.served(subjects.IMAGE_UPLOAD): self._packer.upload,
            subjects.served(subjects.IMAGE_PACK): self._packer.pack,
            subjects.served(subjects.IMAGE_DOWNLOAD): self._downloads.download,
            subjects.served(subjects.IMAGE_FIND_LAYER): self._catalog.find,
            subjects.served(subjects.IMAGE_TAG): self._tagger.tag,
            subjects.served(subjects.IMAGE_ADD_NAME): self._tagger.add_name,
            subjects.served(subjects.IMAGE_LIST): self._list,
            subjects.served(subjects.IMAGE_INSPECT): self._inspect,
            subjects.served(subjects.IMAGE_REMOVE): self._remove,
            subjects.stored(): self._catalog.stored_by_node,
            subjects.inspect(): self._inspect_for_node,
            **self._volumes.routes(),
            **self._networks.routes(),
            **self._savepoints.routes(),
        }

    def recover(self, now: float) -> Outputs:
        for request in self.state.requests():
            if request.image is None:
                yield from self._resolve(request)
        for name, tag in self.state.project(BUILTIN).images.items():
            if name == SDK_LAYER:  # a copy of our own code, which may have been upgraded
                yield ev.ImageUntagged(BUILTIN, name)
            else:
                yield from self._forget_if_missing(name, tag.image)

    def on_own_verdict(self, verdict: Verdict) -> Outputs:
        if verdict.set_aside is SetAside.NO_LAYER and verdict.request:  # `gc` came between
            return self._resolve(verdict.request)
        return ()

    def on_event(self, verdict: Verdict, now: float) -> Outputs:
        event = verdict.event
        if isinstance(event, ev.Requested) and verdict.accepted and verdict.request:
            return self._resolve(verdict.request)
        if isinstance(event, ev.Failed) and verdict.accepted and event.problem.reason == DAMAGED:
            return self._forget_damaged(event.problem.message)
        return ()

    def tick(self, now: float) -> Outputs:
        self._downloads.tick(now)
        parts = self._packer, self._catalog, self._volumes, self._savepoints
        return [output for part in parts for output in part.tick(now)]

    def _resolve(self, request: Request) -> Outputs:
        if not any(sandbox.phase is Phase.REQUESTED for sandbox in request.sandboxes):
            return
        project, wanted = request.project, (request.spec.image, *request.spec.layers)
        tags = {name: names.lookup(self.state, project, name) for name in wanted}
        missing = [canonical(name) for name, tag in tags.items() if tag is None]
        if unknown := [name for name in missing if name not in BUILTIN_IMAGES]:
            error = names.unknown(self.state, project, unknown[0])
            yield ev.Rejected(project, request.id, error.problem())
        elif refusal := volume_names.why_unmountable(self.state, project, request.spec):
            yield ev.Rejected(project, request.id, refusal.problem())
        elif clash := subnet_clash(self.state, request):
            yield ev.Rejected(project, request.id, clash.problem())
        elif missing:
            name = missing[0]
            if name not in self._building:
                yield from self._build(name)
            self._building.setdefault(name, []).append(request)
            reason = f"making the built-in image {name} (first use only)"
            yield ev.Delayed(project, request.id, reason)
        else:
            images = {name: tag.image for name, tag in tags.items() if tag}
            parts = [images[name] for name in wanted]
            if settings := request.spec.image_settings:
                parts[0] = replace(parts[0], **asdict(settings))
            image, spec = self._stack(parts), request.spec
            if misuse := names.misuse_of_disk(spec, images) or names.nothing_to_run(spec, image):
                yield ev.Rejected(project, request.id, misuse.problem())
            elif len(image.layers) > MAX_LAYERS:
                yield ev.Rejected(project, request.id, names.too_many(len(image.layers)).problem())
            else:
                yield ev.Resolved(project, request.id, image, tuple(parts) if parts[1:] else ())

    def _stack(self, parts: list[Image]) -> Image:
        """Requests come in runs for one image, so the last result is kept."""
        if self._last_stack is None or self._last_stack[0] != parts:
            self._last_stack = parts, stack(parts)
        return self._last_stack[1]

    def _forget_damaged(self, report: str) -> Outputs:
        """Untag damaged built-in images, so that they are rebuilt: nobody can import them."""
        self._tagger.forget_layers_in(report)
        for name, tag in self.state.project(BUILTIN).images.items():
            if any(layer in report for layer in tag.image.layers):
                yield ev.ImageUntagged(BUILTIN, name)

    def _forget_if_missing(self, name: str, image: Image) -> Outputs:
        """Untag a built-in image that the store lacks, as after a move, so that it is rebuilt."""

        def checked(whole: bool | Error, now: float) -> Outputs:
            if isinstance(whole, Error):
                logger.warning("cannot check the built-in image %s: %s", name, whole)
            elif not whole:
                yield ev.ImageUntagged(BUILTIN, name)

        check = functools.partial(self._storage.has_all, image.layers)
        yield AsyncTask(f"checking the built-in image {name}", check, checked)

    def _build(self, name: str) -> Outputs:
        def built(outcome: tuple[Image, dict[str, int]] | Error, now: float) -> Outputs:
            if isinstance(outcome, Error):
                problem = outcome.problem()
                return [
                    ev.Rejected(each.project, each.id, problem) for each in self._building.pop(name)
                ]
            image, sizes = outcome
            layers = [ev.LayerStored(BUILTIN, layer, size) for layer, size in sizes.items()]
            return [*layers, AppendThen(ev.ImageTagged(BUILTIN, name, image), tagged)]

        def tagged(_: Verdict) -> Outputs:
            for request in self._building.pop(name):
                yield from self._resolve(request)

        yield AsyncTask(
            f"making the built-in image {name}", lambda: self._storage.build(name), built
        )

    def _list(self, call: Incoming, now: float) -> Outputs:
        call.parse(control_calls.Call)
        known = {*self.state.project(call.project).images, *self.state.project(BUILTIN).images}
        infos = [names.describe(self.state, call.project, name) for name in sorted(known)]
        yield call.answer(control_calls.Images(infos))

    def _inspect(self, call: Incoming, now: float) -> Outputs:
        name = call.parse(control_calls.ImageRef).name
        yield call.answer(names.describe(self.state, call.project, name))

    def _inspect_for_node(self, call: Incoming, now: float) -> Outputs:
        args = call.parse(InspectImage)
        call.check_node_serves(self.state, args.project)
        yield call.answer(names.describe(self.state, args.project, args.name))

    def _remove(self, call: Incoming, now: float) -> Outputs:
        info = names.describe(self.state, call.project, call.parse(control_calls.ImageRef).name)
        if info.builtin:
            raise InvalidRequest(f"{info.name} is built in, and cannot be removed")
        stored = names.stored_names(self.state, call.project, info.name)
        return names.untag(call.project, stored, lambda: [call.answer(info)])
