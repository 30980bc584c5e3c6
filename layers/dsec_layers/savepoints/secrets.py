"""Finds which secrets a stored savepoint stands for, and puts their values back. No I/O."""

import os
from collections.abc import Iterable, Iterator, Mapping

from dsec_events.masking.keys import placeholder
from dsec_events.masking.masks import OF_LAYER, RUN, Mask
from dsec_layers.savepoints.deltas import MaskedSecret, State
from dsec_layers.savepoints.tree import walk


def held(state: State, *, with_shells: bool) -> list[MaskedSecret]:
    """The secrets that were taken out of a state, which was loaded with no mask."""
    if not state.secrets:
        return []
    entries = (entry for _, entry in walk(state.tree))
    runs = {(origin, size) for each in entries for _, size, origin in RUN.iter_unpack(each.masked)}
    text = "\0".join([*_texts(state), *(state.shells.values() if with_shells else ())])
    return [
        each
        for each in state.secrets
        if (each.origin, each.size) in runs or placeholder(each.name) in text
    ]


def values_for(secrets: Iterable[MaskedSecret], known: Mask) -> dict[MaskedSecret, bytes]:
    """Those of the secrets that `known` has by name, with a value of the right length."""
    values = {name: value for name, value, _ in known.places}
    return {
        each: value
        for each in secrets
        for name in (each.name.removeprefix(OF_LAYER), each.name)  # a volume's are named so too
        if len(value := values.get(name, b"")) == each.size
    }


def mask_of(values: Mapping[MaskedSecret, bytes]) -> Mask:
    return Mask.of_places((each.name, value, each.origin) for each, value in values.items())


def _texts(state: State) -> Iterator[str]:
    for _, entry in walk(state.tree) if state.is_masked else ():
        texts = *entry.entries, entry.target, *entry.xattrs, *entry.xattrs.values()
        yield from map(os.fsdecode, texts)
