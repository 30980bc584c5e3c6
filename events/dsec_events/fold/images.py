"""The fold's rules for layers and image names: ownership, and the storage quota."""

from dsec_events.fold import bookkeeping
from dsec_events.fold.verdicts import SetAside
from dsec_events.model import events as ev
from dsec_events.model.spec import GRADING_ALLOWANCE
from dsec_events.model.state import Layer, Project, State, Tag


def apply_image_event(state: State, project: Project, event: ev.Event) -> SetAside | None:
    match event:
        case ev.LayerStored():
            known = project.layers.get(event.layer)
            evictable = event.evictable and state.rules >= 2 and (not known or known.evictable)
            times = GRADING_ALLOWANCE if evictable else 1
            if not known and not state.can_store(event.project, event.size, times):
                return SetAside.OVER_QUOTA
            bookkeeping.charge(state, event.project, event.size - (known.size if known else 0))
            used_at = known.used_at if known else None
            project.layers[event.layer] = Layer(event.size, event.at, False, used_at, evictable)
            if event.key is not None:
                project.keys[event.key] = event.layer
        case ev.LayersDropped():
            dropped = set(event.layers)
            if not dropped <= set(state.unused_layers(event.project, event.used_before)):
                return SetAside.IN_USE
            size = sum(project.layers[each].size for each in dropped)
            bookkeeping.charge(state, event.project, -size)
            project.layers = {k: v for k, v in project.layers.items() if k not in dropped}
            project.keys = {k: v for k, v in project.keys.items() if v not in dropped}
        case ev.ImageTagged():
            if not bookkeeping.claim_layers(state, event.project, event.image):
                return SetAside.NO_LAYER
            project.images[event.name] = Tag(event.image, event.at, event.leaks)
        case ev.ImageUntagged():
            if project.images.pop(event.name, None) is None:
                return SetAside.UNKNOWN
    return None
