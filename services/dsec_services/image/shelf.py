"""Which layers the store holds for whom, and the removal of those that nothing needs.

The fold settles a race between `gc` and a new use of a layer: whichever is later in the log is set
aside. That leaves a race with storing the same bytes again, which the lock here settles. A layer
that a backup or a restored cluster may need leaves the log at once, and the store later.
"""

import asyncio
import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable

from dsec_events import requests
from dsec_events.errors import Error, FileError, NotFound, QuotaExceeded, Unavailable
from dsec_events.events import LayersDropped, LayerStored
from dsec_events.fold import SetAside, Verdict
from dsec_events.orders import Stored
from dsec_events.requests import Collected, LayerInfo
from dsec_events.state import State
from dsec_layers import holds
from dsec_layers.integrity import Verifier
from dsec_layers.store import FolderStore, Store
from dsec_services.image.eviction import to_evict
from dsec_services.service import Ask, Incoming, Outputs, Work, for_caller

logger = logging.getLogger(__name__)

UNCLAIMED_SECONDS = 24 * 3600
"""How long a layer that was never named or used is taken to be part of an import under way."""
MAX_DROPPED = 20_000
"""At once, so that the event fits in a message."""
MAX_SWEPT = 200
"""At once, as new layers wait meanwhile."""
SWEEP_SECONDS = 60.0
"""Between two looks at the deletions that a hold has put off."""


class Shelf:
    def __init__(self, state: State, store: Store) -> None:
        self._state = state
        self._store = store
        self._verifier = Verifier(store) if isinstance(store, FolderStore) else None
        self._deleting = asyncio.Lock()
        self._in_flight: Counter[str] = Counter()
        self._sweep_at: float | None = None
        self._last_note = ""
        self.held: Counter[tuple[str, str]] = Counter()
        """The projects' layers that are about to get a name, and that `gc` leaves alone."""

    def require(self, project: str, layers: Iterable[str]) -> None:
        for layer in layers:
            if self._state.layer(project, layer) is None:
                raise NotFound(f"there is no layer {layer}. If `gc` took it, import it again.")

    async def add(
        self,
        project: str,
        layer: str,
        key: str | None,
        then: Callable[[LayerInfo | Error], Outputs],
        *,
        evictable: bool = False,
    ) -> Outputs:
        """Log a layer that has just been put in the store."""
        async with self._deleting:
            try:
                size = await asyncio.to_thread(self._size_if_whole, layer)
            except NotFound:
                return then(Unavailable(f"`gc` took layer {layer} as it was stored. Try again."))
            except Exception as error:
                return then(for_caller(error, f"looking for layer {layer}"))
            self._in_flight[layer] += 1

        def logged(verdict: Verdict) -> Outputs:
            self._in_flight -= Counter([layer])
            if verdict.set_aside is SetAside.OVER_QUOTA:
                return [Work(refuse)]
            return then(LayerInfo(layer, size))

        async def refuse() -> Outputs:
            try:
                await self._delete_unless_owned(layer)
            except Exception as error:
                return then(for_caller(error, f"deleting layer {layer}, which is over the quota"))
            if is_too_large:
                why = f"the changes take {size / 2**20:,.1f} MiB, and `stored_mb` is {limit_mb}"
                return then(FileError(why, reason="EFBIG"))
            return then(
                QuotaExceeded(
                    f"a layer of {size / 2**20:,.1f} MiB is more than the project may still store. "
                    "Free some with `dsec image rm` and `dsec image gc`, or ask for a larger quota."
                )
            )

        # This depends on the agent alone, so it is the agent's result and no error of ours.
        limit_mb = self._state.limits(project).stored_mb
        if is_too_large := evictable and limit_mb is not None and size > limit_mb << 20:
            self._in_flight -= Counter([layer])
            return await refuse()
        stored = LayerStored(project, layer, size, key, evictable)
        return [*self._evict(project, size), Ask(stored, logged)]

    def _evict(self, project: str, size: int) -> Outputs:
        def is_busy(owner: str, layer: str) -> bool:
            return layer in self._in_flight or (owner, layer) in self.held

        async def delete(layer: str) -> Outputs:
            try:
                await self._delete_unless_owned(layer)
            except Unavailable as error:
                logger.warning("layer %s is left in the store: %s", layer, error)
            return ()

        def dropped(layer: str, verdict: Verdict) -> Outputs:
            return [Work(functools.partial(delete, layer))] if verdict.accepted else ()

        now = time.time()
        for owner, layer in to_evict(self._state, project, size, now, is_busy):
            # One by one, as any of them may come into use meanwhile.
            yield Ask(LayersDropped(owner, (layer,), now), functools.partial(dropped, layer))

    def stored_by_node(self, call: Incoming, now: float) -> Outputs:
        news = call.parse(Stored)
        call.require_work_for(self._state, news.project)
        add = functools.partial(
            self.add, news.project, news.layer, news.key, evictable=news.evictable
        )
        yield Work(lambda: add(lambda outcome: [call.answer(outcome)]))

    def find(self, call: Incoming, now: float) -> Outputs:
        """Whoever asks is about to use the layer, so it is logged anew, to keep `gc` off it.

        A damaged layer counts as absent, so that the import or build makes it again.
        """
        key = call.parse(requests.FindLayer).key
        absent = NotFound(f"no layer has the key {key}")
        if (layer := self._state.project(call.project).keys.get(key)) is None:
            raise absent

        def kept(outcome: LayerInfo | Error) -> Outputs:
            yield call.answer(outcome if isinstance(outcome, LayerInfo) else absent)

        async def keep() -> Outputs:
            if not await asyncio.to_thread(self._is_intact, layer):
                return [call.answer(absent)]
            return await self.add(call.project, layer, key, kept)

        yield Work(keep)

    def collect(self, call: Incoming, now: float) -> Outputs:
        asked = call.parse(requests.Collect)
        used_before = 0.0 if asked.unused_for is None else now - asked.unused_for
        owned = self._state.project(call.project).layers
        garbage = [
            layer
            for layer in self._state.unneeded(call.project, used_before)
            if layer not in self._in_flight
            and (call.project, layer) not in self.held
            and (owned[layer].claimed or now - owned[layer].stored_at > UNCLAIMED_SECONDS)
        ][:MAX_DROPPED]
        collected = Collected([LayerInfo(layer, owned[layer].size) for layer in garbage])

        def dropped(verdict: Verdict) -> Outputs:
            if not verdict.accepted:  # one of them came into use meanwhile: look again
                return self.collect(call, now)
            return [Work(functools.partial(self._delete, call, collected))]

        if asked.dry_run:
            yield call.answer(collected)
        elif not garbage:  # there may be deletions that were put off
            yield Work(functools.partial(self._delete, call, collected))
        else:
            yield Ask(LayersDropped(call.project, tuple(garbage), used_before), dropped)

    def tick(self, now: float) -> Outputs:
        async def sweep() -> Outputs:
            try:
                await self._sweep()
            except Unavailable as error:
                logger.warning("cannot delete the layers that were held: %s", error)
            return ()

        if self._sweep_at is not None and now >= self._sweep_at:
            self._sweep_at = now + SWEEP_SECONDS
            yield Work(sweep)

    def _is_intact(self, layer: str) -> bool:
        """A layer in a bucket is not downloaded for this."""
        try:
            return self._verifier is None or self._verifier.is_intact(layer)
        except Error:
            return False

    def _size_if_whole(self, layer: str) -> int:
        self._store.manifest(layer)  # a deletion may have come between the manifest and the blob
        return self._store.size(layer)

    async def _delete(self, call: Incoming, collected: Collected) -> Outputs:
        try:
            for layer in collected.layers:
                await self._delete_unless_owned(layer.digest)
            note = await self._sweep()
        except Exception as error:
            return [call.answer(for_caller(error, "deleting layers"))]
        return [call.answer(Collected(collected.layers, note))]

    async def _delete_unless_owned(self, layer: str) -> None:
        async with self._deleting:
            if not self._is_owned(layer):
                # Also if it is deleted now: an earlier process may have put others off.
                self._sweep_at = self._sweep_at or time.time() + SWEEP_SECONDS
                await asyncio.to_thread(holds.delete_or_defer, self._store, layer)

    def _is_owned(self, layer: str) -> bool:
        owners = self._state.projects.values()
        return layer in self._in_flight or any(layer in each.layers for each in owners)

    async def _sweep(self) -> str | None:
        """Carry out the deletions that no hold puts off any more. Says what is left, if any is."""
        async with self._deleting:
            waiting = await asyncio.to_thread(holds.deferred, self._store)
            active = await asyncio.to_thread(holds.active, self._store) if waiting else []
            due = [each for each in waiting if each.is_due(active)][:MAX_SWEPT]
            for each in due:
                if not self._is_owned(each.layer):
                    await asyncio.to_thread(self._store.remove_layer, each.layer)
                await asyncio.to_thread(each.forget, self._store)
            if len(due) == len(waiting):
                self._sweep_at = None
                return None
            self._sweep_at = time.time() + SWEEP_SECONDS
        why = f"held by {', '.join(each.name for each in active)}" if active else "to go soon"
        note = (
            f"the files of {len(waiting) - len(due):,} dropped layer(s) are still in the store, "
            f"{why}; see `dsec holds`"
        )
        if note != self._last_note:
            logger.warning("%s", note)
        self._last_note = note
        return note
