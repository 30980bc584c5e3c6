"""Finds which secrets a stored savepoint stands for, and puts their values back. No I/O."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from dsec_events.masking.keys import placeholder
from dsec_events.masking.masks import OF_LAYER, RUN, Mask
from dsec_events.masking.shared import SHARED_ORIGIN, untagged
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


def values_for(
    secrets: Sequence[MaskedSecret], known: Mask, service: str | None = None
) -> dict[MaskedSecret, bytes]:
    """Those of the secrets that `known` has by name, with a value of the right length.

    `service` is the member whose secrets they are. A plain name also stands for another member's
    `SERVICE.NAME`, unless several of those lack a value: they are listed because they differ.
    """
    values = {name: value for name, value, _ in known.places}
    shared = {each: untagged(each.name) for each in secrets if each.origin >= SHARED_ORIGIN}
    lacking = Counter(
        name.rpartition(".")[2]
        for name in shared.values()
        if name not in values and not name.startswith(OF_LAYER)
    )

    def names_of(secret: MaskedSecret) -> Iterator[str]:
        if service and secret not in shared:
            yield f"{service}.{secret.name}"
        yield secret.name
        yield (name := shared.get(secret, secret.name))
        yield (name := name.removeprefix(OF_LAYER))
        if secret in shared and lacking[plain := name.rpartition(".")[2]] <= 1:
            yield plain

    found = ((each, next(filter(None, map(values.get, names_of(each))), b"")) for each in secrets)
    return {each: value for each, value in found if len(value) == each.size}


def mask_of(values: Mapping[MaskedSecret, bytes]) -> Mask:
    return Mask.of_places((each.name, value, each.origin) for each, value in values.items())


def _texts(state: State) -> Iterator[str]:
    for _, entry in walk(state.tree) if state.is_masked else ():
        texts = *entry.entries, entry.target, *entry.xattrs, *entry.xattrs.values()
        yield from map(os.fsdecode, texts)
