"""The fold's rules for how long it remembers the requests that have ended.

An id stays taken for an hour after its request's end. A project that ends too many sandboxes to
remember in full keeps only a hash of each older id, which is enough to refuse a repeat.
"""

import hashlib

from dsec_events.fold import bookkeeping
from dsec_events.model.state import EndedRequests, Project, State

REMEMBER_SECONDS = 3600
REMEMBER_SANDBOXES = 100_000
"""Kept in full for each project. Under rules 1, for all projects together, with no hashes."""
REMEMBER_IN_ALL = 500_000
"""Once the projects remember more than this together, each is cut to an equal share of it."""
SWEEP_SERIALS = 1000
"""Each request trims its own project. Every this many sandboxes, one trims the others too."""
PERIOD_SECONDS = 900
"""The hashes of the requests that ended in one such period are dropped together."""
_BUCKETS = 4096
_HASH_BYTES = 8


def was_evicted(project: Project, id: str) -> bool:
    """Whether a request with this id ended lately, and only its hash is left."""
    if not project.id_hashes:
        return False
    bucket, digest = _hash(id)
    return any(digest in buckets.get(bucket, b"") for buckets in project.id_hashes.values())


def forget_old(state: State, project: Project, new_sandboxes: int, now: float) -> None:
    """Forget old requests, now that `project` has requested `new_sandboxes` more."""
    if state.rules < 2:
        _trim(state, state.ended, REMEMBER_SANDBOXES, now)
        return
    projects, limit = [project], REMEMBER_SANDBOXES
    if state.serial % SWEEP_SERIALS < new_sandboxes:
        projects = [p for p in state.projects.values() if p.ended.requests or p.id_hashes]
        if sum(each.ended.sandboxes for each in projects) > REMEMBER_IN_ALL:
            limit = min(limit, REMEMBER_IN_ALL // len(projects))
    for each in projects:
        _trim(state, each.ended, limit, now)
        for period in [*each.id_hashes]:
            if (period + 1) * PERIOD_SECONDS < now - REMEMBER_SECONDS:
                del each.id_hashes[period]


def split_by_project(state: State) -> None:
    """At the start of rules 2, give each project its part of the shared window."""
    shared, state.ended = state.ended, EndedRequests()
    for request in shared.requests:
        bookkeeping.retire(state, request)


def _trim(state: State, ended: EndedRequests, limit: int, now: float) -> None:
    while ended.requests:
        oldest = ended.requests[0]
        ended_at = oldest.ended_at or 0
        is_recent = ended_at >= now - REMEMBER_SECONDS
        if is_recent and ended.sandboxes - len(oldest.sandboxes) < limit:
            return
        bookkeeping.forget_oldest(state, ended)
        if is_recent and state.rules >= 2:
            hashes = state.projects[oldest.project].id_hashes
            bucket, digest = _hash(oldest.id)
            buckets = hashes.setdefault(int(ended_at // PERIOD_SECONDS), {})
            buckets.setdefault(bucket, bytearray()).extend(digest)


def _hash(id: str) -> tuple[int, bytes]:
    """An id's bucket, and the bytes that stand for it there."""
    digest = hashlib.blake2b(id.encode(), digest_size=_HASH_BYTES + 2).digest()
    return int.from_bytes(digest[_HASH_BYTES:]) % _BUCKETS, digest[:_HASH_BYTES]
