"""Does work inside another network namespace. It moves the calling thread, and blocks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from dsec_events.model.errors import Unavailable
from dsec_nodes.host import linux

_CURRENT = "/proc/thread-self/ns/net"


@contextmanager
def inside(namespace: int) -> Iterator[None]:
    """Move this thread into a namespace. Sockets and children that are made there stay in it."""
    with _returning() as original:
        if os.path.sameopenfile(original, namespace):
            raise Unavailable("the sandbox has no network namespace of its own")
        linux.syscall("setns", namespace, linux.CLONE_NEWNET)
        yield


@contextmanager
def inside_new() -> Iterator[int]:
    """Move this thread into a new namespace, and yield a descriptor of it."""
    with _returning():
        linux.syscall("unshare", linux.CLONE_NEWNET)
        with open(_CURRENT, "rb") as namespace:
            yield namespace.fileno()


@contextmanager
def _returning() -> Iterator[int]:
    with open(_CURRENT, "rb", buffering=0) as original:
        try:
            yield original.fileno()
        finally:
            linux.syscall("setns", original.fileno(), linux.CLONE_NEWNET)
