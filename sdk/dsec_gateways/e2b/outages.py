"""Keeps an outage from passing for a command's timeout.

The SDKs time a command by their own clock, and dsec's client waits for an outage to end. So just
before that time is up, the gateway checks that the sandbox's node answers.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import dsec
from dsec_gateways.e2b.connect import timeout_of
from dsec_gateways.e2b.errors import Code, Failure
from dsec_gateways.e2b.routes import Call

MIN_TIMEOUT_SECONDS = 3.0
"""A shorter one leaves too little time to tell a busy node from a silent one."""
MAX_SILENCE_SECONDS = 5.0
MAX_LEAD_SECONDS = 1.0
"""How long before the caller's timeout the error is sent."""


@asynccontextmanager
async def reporting_outages(call: Call) -> AsyncIterator[None]:
    """Fail the block shortly before the call's timeout, if the node is silent then."""
    timeout = timeout_of(call.request) or 0
    if timeout < MIN_TIMEOUT_SECONDS:
        yield
        return
    seconds = timeout - min(timeout / 10, MAX_LEAD_SECONDS)
    silence = min(timeout / 3, MAX_SILENCE_SECONDS)
    limit = asyncio.timeout(seconds)

    async def lift_limit() -> None:
        await asyncio.sleep(seconds - silence)
        with suppress(dsec.Error):
            await call.sandbox.handle.steps(running=True)
            if not limit.expired():
                limit.reschedule(None)

    lifting = asyncio.create_task(lift_limit())
    try:
        async with limit:
            yield
    except TimeoutError:
        why = f"its node has not answered for {silence:.2g} s"
        raise Failure(Code.BUSY, f"the platform cannot follow the command: {why}") from None
    finally:
        lifting.cancel()
