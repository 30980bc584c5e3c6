"""Holds, which keep a store's layers for a backup or a restored cluster, and deferred deletions.

    v1/holds/backup-<expiry>-<id>      a backup still has to copy the layers that its log names
    v1/holds/restore-<time>-<id>       another log may share the store; only an operator ends it
    v1/deferred/<hex>.<time>           a layer to delete once no hold needs it

The files are empty, and times are seconds since the Unix epoch. A hold is placed before the log is
read, and a layer is dropped from the log before the holds are read, so neither misses the other.
"""

import math
import re
import secrets
import time
from typing import Literal

from msgspec import Struct

from dsec_events.model.errors import NotFound
from dsec_layers.store import HOLDS, Store, hex_of

BACKUP_SECONDS = 24 * 3600
"""How long a backup's hold lasts, unless it is released."""

_DEFERRED = "deferred"
_HOLD = re.compile(r"(backup|restore)-([0-9]{1,11})-[0-9a-f]{8}")
_DEFERRAL = re.compile(r"([0-9a-f]{64})\.([0-9]{1,11})")


class Hold(Struct, frozen=True):
    name: str
    expires_at: int | None
    """None for a restore's hold, which never expires."""

    def may_need(self, dropped_at: float) -> bool:
        """Whether its log may still name what was dropped from this one at that time."""
        return self.expires_at is None or self.expires_at - BACKUP_SECONDS <= dropped_at + 1


def place(store: Store, kind: Literal["backup", "restore"]) -> str:
    """Create a hold and return its name."""
    timestamp = math.ceil(time.time()) + (BACKUP_SECONDS if kind == "backup" else 0)
    store.put_marker(HOLDS, name := f"{kind}-{timestamp}-{secrets.token_hex(4)}")
    return name


def release(store: Store, name: str) -> None:
    if name not in store.markers(HOLDS):
        raise NotFound(f"the store in {store.address} has no hold {name}; `dsec holds` lists them")
    store.remove_marker(HOLDS, name)


def active(store: Store) -> list[Hold]:
    """The holds in force. Those that have expired are removed."""
    holds = []
    for found in filter(None, map(_HOLD.fullmatch, sorted(store.markers(HOLDS)))):
        hold = Hold(found[0], int(found[2]) if found[1] == "backup" else None)
        if hold.expires_at is None or hold.expires_at > time.time():
            holds.append(hold)
        else:
            store.remove_marker(HOLDS, hold.name)
    return holds


def delete_or_defer(store: Store, layer: str) -> list[Hold]:
    """Delete a layer that the log has dropped, unless holds defer that. Returns those holds."""
    if holds := active(store):
        until = max(hold.expires_at or 0 for hold in holds)
        store.put_marker(_DEFERRED, f"{hex_of(layer)}.{until}")
    else:
        store.remove_layer(layer)
    return holds


class Deferred(Struct):
    """A layer whose deletion was deferred, with the latest hold expiry at each deferral."""

    layer: str
    times: list[int]

    def is_due(self, holds: list[Hold]) -> bool:
        """Whether it can be deleted: only backups that began after it was dropped have holds."""
        return all(hold.expires_at and hold.expires_at > max(self.times) for hold in holds)

    def forget(self, store: Store) -> None:
        for each in self.times:
            store.remove_marker(_DEFERRED, f"{hex_of(self.layer)}.{each}")


def deferred(store: Store) -> list[Deferred]:
    times: dict[str, list[int]] = {}
    for found in filter(None, map(_DEFERRAL.fullmatch, store.markers(_DEFERRED))):
        times.setdefault(f"sha256:{found[1]}", []).append(int(found[2]))
    return [Deferred(*each) for each in times.items()]
