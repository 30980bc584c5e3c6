"""Masks the secrets in JSON: a note, or a reward's metadata."""

import json
import re
from collections.abc import Callable

from dsec_events.masking.keys import placeholder
from dsec_events.masking.masks import Mask

WITHHELD = "[withheld]"
_FIELD_NAME = re.compile(r"[a-z]{1,15}([_ ][a-z]{1,15}){0,3}|\w{0,3}", re.ASCII)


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


def without_text(data: object) -> object:
    """Withhold all that could quote a secret whose value is unknown.

    Numbers and the structure stay, and so does a key that is a field's name, such as `tests_run`.
    """
    match data:
        case str():
            return WITHHELD
        case list():
            return [*map(without_text, data)]
        case dict():
            return {
                key if _FIELD_NAME.fullmatch(key) else f"[withheld {place}]": without_text(value)
                for place, (key, value) in enumerate(data.items(), 1)
            }
    return data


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
