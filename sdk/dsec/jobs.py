"""A job: all the sandboxes that were created with one `job` name."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from msgspec.structs import replace

from dsec._transport import paging
from dsec._transport.connection import CLOSED, Connection
from dsec._transport.retry import REFUSED, Retries
from dsec.blocking import Handle, SyncWrapper, blocking, blocking_as
from dsec.sandbox import AsyncSandbox, handle_on, sandboxes
from dsec_events.api import control_calls, subjects, wire
from dsec_events.api.follow import MAX_UPDATES, NOW, WAIT_SECONDS, FollowJob, JobUpdate, JobUpdates
from dsec_events.api.jobs import ChangeJob, JobInfo, JobRef, RenewLease
from dsec_events.model.errors import Unavailable

_RENEWALS_PER_LEASE = 4
_RESEND_SECONDS = 2.0
_CHANGE_SECONDS = 3600.0  # tens of thousands of sandboxes may have to be written to swap


class AsyncJob(Handle):
    """A handle on a job: all sandboxes created with one `job` name.

    A job is only a name, so it does not have to be created.
    """

    def __init__(self, connection: Connection, name: str) -> None:
        self.name = name
        self._connection = connection

    def __repr__(self) -> str:
        return f"<AsyncJob {self.name!r}>"

    async def info(self) -> JobInfo:
        """Return how many of the job's sandboxes are in each state, and its lease."""
        return await self._connection.call(subjects.JOB_GET, JobRef(job=self.name), JobInfo)

    async def sandboxes(self) -> list[AsyncSandbox]:
        """Return the job's sandboxes that have not ended, oldest first. This wakes none of them."""
        found = await paging.sandboxes(self._connection, control_calls.List(job=self.name))
        return [handle_on(self._connection, info) for info in found]

    async def follow(
        self, after: str | None = None, *, wait: bool = True
    ) -> AsyncIterator[JobUpdate]:
        """Yield each event of the job's sandboxes, and each step as it ends, exactly once.

        It starts at the job's beginning, `after` an update's `position`, or after `"now"`. It goes
        on for ever or, without `wait`, until it has caught up. An outage that outlasts the client's
        patience raises `Unavailable`: call again with the last position.
        """
        async for updates in self._pages(after, wait=wait):
            for update in updates:
                yield update

    async def _pages(self, after: str | None, *, wait: bool) -> AsyncIterator[list[JobUpdate]]:
        call = FollowJob(job=self.name, after=after, wait=0)  # so that "now" is settled at once
        while True:
            page = await self._page(call)
            yield page.updates
            if not (wait or page.more):
                return
            # The projector reads as many as are asked for, however few of them fit in a page.
            limit = min(2 * len(page.updates), MAX_UPDATES) if page.more else call.limit
            call = replace(call, after=page.position, limit=limit, wait=WAIT_SECONDS if wait else 0)

    async def _page(self, call: FollowJob) -> JobUpdates:
        """Also retry while the projector catches up with the log, or is too busy."""
        retries, resend = Retries(REFUSED, self._connection.patience), call.wait + _RESEND_SECONDS
        while True:
            try:
                return await self._connection.call(
                    subjects.FOLLOW, call, JobUpdates, extra_timeout=call.wait, resend=resend
                )
            except Unavailable as error:
                if str(error) != CLOSED and await retries.wait():
                    continue
                if call.after in (None, NOW):
                    raise
                # After "now", the caller may have no position yet.
                advice = f"To miss nothing, follow the job after the position {call.after}"
                raise Unavailable(
                    f"{str(error).rstrip('.')}. {advice}", reason=error.reason
                ) from None

    async def pause(self) -> JobInfo:
        """Pause all of the job's sandboxes. One that has not started yet is paused when it does."""
        return await self._change(subjects.JOB_PAUSE)

    async def resume(self) -> JobInfo:
        """Resume all of the job's sandboxes, whatever they were paused for."""
        return await self._change(subjects.JOB_RESUME)

    async def stop(self) -> JobInfo:
        """Stop all of the job's sandboxes, and end its lease."""
        return await self._change(subjects.JOB_STOP)

    async def renew(self, seconds: float) -> JobInfo:
        """Take or renew the job's lease. The job pauses unless it is renewed within `seconds`.

        Sandboxes that an expired lease has paused are resumed.
        """
        request = RenewLease(job=self.name, seconds=seconds)
        resend = min(_RESEND_SECONDS, max(seconds / _RENEWALS_PER_LEASE, 0.05))
        return await self._connection.call(subjects.JOB_RENEW, request, JobInfo, resend=resend)

    async def release(self) -> JobInfo:
        """Give up the job's lease, and leave its sandboxes as they are."""
        return await self._connection.call(subjects.JOB_RELEASE, JobRef(job=self.name), JobInfo)

    @asynccontextmanager
    async def lease(self, seconds: float) -> AsyncIterator[None]:
        """Hold the job's lease for the length of a block, renewing it in the background.

        The lease is released when the block ends. If the block raises, the lease is left to expire,
        as after a crash.
        """
        await self.renew(seconds)
        renewing = asyncio.create_task(self._keep_renewing(seconds))
        try:
            yield
        finally:
            renewing.cancel()
            await asyncio.wait([renewing])
            if not renewing.cancelled():
                renewing.result()
        await self.release()

    async def _keep_renewing(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds / _RENEWALS_PER_LEASE)
            with suppress(Unavailable):  # the next renewal to get through resumes the job
                await self.renew(seconds)

    async def _change(self, verb: str) -> JobInfo:
        # An unreachable cluster fails here, within the client's patience and not an hour later.
        await self.info()
        request = ChangeJob(job=self.name, call=wire.new_id())
        return await self._connection.call(verb, request, JobInfo, extra_timeout=_CHANGE_SECONDS)


class Job(SyncWrapper[AsyncJob]):
    """A handle on a job: all sandboxes created with one `job` name.

    A job is only a name, so it does not have to be created.
    """

    @property
    def name(self) -> str:
        return self._inner.name

    def follow(self, after: str | None = None, *, wait: bool = True) -> Iterator[JobUpdate]:
        """Yield each event of the job's sandboxes, and each step as it ends, exactly once.

        It starts at the job's beginning, `after` an update's `position`, or after `"now"`. It goes
        on for ever or, without `wait`, until it has caught up. An outage that outlasts the client's
        patience raises `Unavailable`: call again with the last position.
        """
        for updates in self._portal.iterate(self._inner._pages(after, wait=wait)):
            yield from updates

    @contextmanager
    def lease(self, seconds: float) -> Iterator[None]:
        """Hold the job's lease for the length of a block, renewing it in the background.

        The lease is released when the block ends. If the block raises, the lease is left to expire,
        as after a crash.
        """
        held = self._inner.lease(seconds)
        self._portal.wait(held.__aenter__())
        try:
            yield
        except BaseException:
            # Only the block's failure crosses over: a KeyboardInterrupt would stop the loop.
            self._portal.wait(held.__aexit__(Exception, Exception(), None))
            raise
        self._portal.wait(held.__aexit__(None, None, None))

    info = blocking(AsyncJob.info)
    sandboxes = blocking_as(sandboxes, AsyncJob.sandboxes)
    pause = blocking(AsyncJob.pause)
    resume = blocking(AsyncJob.resume)
    stop = blocking(AsyncJob.stop)
    renew = blocking(AsyncJob.renew)
    release = blocking(AsyncJob.release)
