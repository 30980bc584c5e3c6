"""A machine's serial console and its screen, which need nothing of its guest."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from dsec_events import calls, wire
from dsec_events.errors import InvalidRequest, Unavailable
from dsec_nodes.guest import GuestClosed
from dsec_nodes.sessions.berth import Berth
from dsec_nodes.sessions.tether import Tether

WRITE_SECONDS = 60.0
_POLL_SECONDS = 0.05


def tether_of(berth: Berth, needed: str) -> Tether:
    if berth.tether is None:
        raise InvalidRequest(
            f"sandbox {berth.identity.id} is a {berth.defaults.spec.backend}, which has no "
            f'{needed}; create one with backend="vm"'
        )
    return berth.tether


def check_input(berth: Berth, size: int) -> None:
    tether_of(berth, "console")
    if size > calls.MAX_CONSOLE_INPUT_BYTES:
        raise InvalidRequest(
            f"a console takes {calls.MAX_CONSOLE_INPUT_BYTES:,} bytes at once, not {size:,}"
        )


async def read(berth: Berth, call: calls.ReadConsole) -> bytes:
    tether, deadline = tether_of(berth, "console"), time.monotonic() + call.wait
    while True:
        with _reaching(tether):
            offset, data = await tether.machine.read_console(call.offset)
        if data or (left := deadline - time.monotonic()) <= 0 or tether.channel.error:
            data = data[: calls.CHUNK_BYTES]
            return wire.encode(calls.Span(offset, len(data)), data)
        await asyncio.sleep(min(left, _POLL_SECONDS))


async def write(berth: Berth, data: bytes) -> None:
    tether = tether_of(berth, "console")
    async with tether.kept_awake() as machine:
        with _reaching(tether):
            try:
                await asyncio.wait_for(machine.write_console(data), WRITE_SECONDS)
            except TimeoutError:
                late = f"the guest did not take all of the console's input in {WRITE_SECONDS:g} s"
                raise Unavailable(late) from None


async def screenshot(berth: Berth) -> bytes:
    tether = tether_of(berth, "screen")
    async with tether.kept_awake() as machine:
        with _reaching(tether):
            return wire.encode(calls.Done(), await machine.screenshot())


@contextmanager
def _reaching(tether: Tether) -> Iterator[None]:
    try:
        yield
    except ProcessLookupError as error:
        tether.channel.fail(off := GuestClosed(f"its machine is off ({error})"))
        raise off from None
    except OSError as error:
        raise Unavailable(f"the machine's monitor does not answer: {error}") from None
