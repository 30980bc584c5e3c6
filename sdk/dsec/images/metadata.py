"""An image's labels and exposed ports. They describe it, and change nothing in a sandbox."""

import json
from collections.abc import Iterable, Mapping

MAX_BYTES = 8192
"""Of JSON, for each of the two. The rest is left out, as it is no reason to refuse an image."""


def kept_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """Return as many as fit, shortest first."""
    sizes = {name: len(json.dumps([name, value])) for name, value in labels.items()}
    return {name: labels[name] for name in _fitting(sizes)}


def kept_ports(ports: Iterable[str]) -> tuple[str, ...]:
    """Return as many as fit, each with its protocol, as in `80/tcp`."""
    full = (port.lower() if "/" in port else f"{port}/tcp" for port in ports if port)
    return tuple(_fitting({port: len(json.dumps(port)) + 1 for port in full}))


def _fitting(sizes: Mapping[str, int]) -> list[str]:
    left = MAX_BYTES
    shortest_first = sorted(sizes, key=lambda name: (sizes[name], name))
    return sorted(name for name in shortest_first if (left := left - sizes[name]) >= 0)
