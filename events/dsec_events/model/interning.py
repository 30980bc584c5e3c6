"""Shares equal specs and images between requests, which number up to a million."""

import sys
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from dsec_events.model.spec import Image, Spec

MAX_REMEMBERED = 1024
"""Once this many different values are remembered, all are forgotten. Their holders keep them."""

_Value = TypeVar("_Value", Spec, Image)

_encode = msgspec.json.Encoder().encode
_remembered: dict[int, Any] = {}
"""By the hash of their JSON. Unlike equality, that tells the order of a spec's `networks`."""


def intern(value: _Value) -> _Value:
    """Return a recent equal of `value`. A new spec shares what it can with a recent one."""
    key = hash(_encode(value))
    known: _Value | None = _remembered.get(key)
    if known is not None and known == value:
        return known
    if len(_remembered) >= MAX_REMEMBERED:
        _remembered.clear()
    if isinstance(value, Spec) and value.image:
        value = _from_template(value)
    _remembered[key] = value
    return value


def _from_template(spec: Spec) -> Spec:
    """A job's specs mostly differ in a few fields. Take the others from one copy, with no image."""
    template = intern(replace(spec, image="", labels={}, env={}, annotations=UNSET))
    labels, env = spec.labels or template.labels, spec.env or template.env
    image = sys.intern(spec.image)
    return replace(template, image=image, labels=labels, env=env, annotations=spec.annotations)
