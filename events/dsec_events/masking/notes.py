"""Masks the secrets in a note."""

import json
from collections.abc import Callable

from dsec_events.masking.keys import placeholder
from dsec_events.masking.masks import Mask


def mask_note(mask: Mask, data: object) -> object:
    """Replace each secret by its placeholder, also where a string holds it as JSON.

    Most models' APIs give a tool call's arguments as a string of JSON, in which quotes and line
    breaks are escaped.
    """
    escaped = {
        form: placeholder(mask.name_of(value))
        for value in sorted(mask.values, key=len, reverse=True)
        for only_ascii in (True, False)
        if (form := json.dumps(value.decode(), ensure_ascii=only_ascii)[1:-1]) != value.decode()
    }

    def change(text: str) -> str:
        for form, name in escaped.items():
            text = text.replace(form, name)
        return mask.text(text)

    return map_strings(data, change)


def map_strings(data: object, change: Callable[[str], str]) -> object:
    """Apply `change` to each string of a note, its keys included."""
    match data:
        case str():
            return change(data)
        case list() | tuple():
            return [map_strings(each, change) for each in data]
        case dict():
            return {map_strings(k, change): map_strings(v, change) for k, v in data.items()}
    return data
