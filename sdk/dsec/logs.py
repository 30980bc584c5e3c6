"""Reads the output of all runs of a main process: from its node or, later, from the history."""

import asyncio
from collections.abc import AsyncIterator

from dsec._transport import paging
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.process import Output, Stream, read_output
from dsec.recorded import recorded_result
from dsec_events.api.node_calls import CHUNK_BYTES, MAX_OUTPUT_BYTES, WAIT_SECONDS
from dsec_events.model.errors import (
    NotFound,
    OutcomeUnknown,
    SandboxEnded,
    SandboxLost,
    Unavailable,
)
from dsec_events.model.main_process import restarts_before, run_id

_READS = 3 + MAX_OUTPUT_BYTES // CHUNK_BYTES
"""So many reads get all that a node holds of a run, however fast it is written."""
_POLL_SECONDS = 0.2


class Logs:
    """Offsets start at 0 in each run."""

    def __init__(self, connection: Connection, node: NodeClient) -> None:
        self._connection, self._node = connection, node
        self._restarts = 0
        self._offsets: dict[Stream, int] = {"stdout": 0, "stderr": 0}

    async def read(self, *, follow: bool) -> AsyncIterator[Output]:
        try:
            async for output in self._live(follow):
                yield output
        except (SandboxEnded, SandboxLost, NotFound):
            async for output in self._recorded():
                yield output

    async def _live(self, follow: bool) -> AsyncIterator[Output]:
        while True:
            info = await self._node.info()
            if info.main is None or info.ended_at is not None:
                raise NotFound(f"sandbox {info.id} has no main process now")
            try:
                async for output in self._run(follow):
                    yield output
            except NotFound:
                if self._restarts < info.main.restarts:  # it was its parent's
                    self._restarts += 1
                    continue
                if not follow or info.main.state == "exited":
                    return
                await asyncio.sleep(_POLL_SECONDS)
            else:
                self._restarts, self._offsets = self._restarts + 1, {"stdout": 0, "stderr": 0}

    async def _run(self, follow: bool) -> AsyncIterator[Output]:
        id, reads, last = run_id(self._restarts), 0, False
        while not last and (follow or (reads := reads + 1) <= _READS):
            (stdout, stderr), wait = self._offsets.values(), WAIT_SECONDS if follow else 0
            try:
                chunks, last = await read_output(self._node, id, stdout, stderr, wait)
            except (Unavailable, OutcomeUnknown):
                if (result := (await self._node.step_state(id)).result) and result.problem:
                    return  # the platform failed this run, and has kept none of its output
                raise
            for chunk in chunks:
                if chunk.data:
                    self._offsets[chunk.source] = chunk.offset + len(chunk.data)
                    yield chunk
            if not (follow or any(chunk.data for chunk in chunks)):
                return

    async def _recorded(self) -> AsyncIterator[Output]:
        history = await paging.history(self._connection, self._node.sandbox)
        if not any(event.kind.startswith("main_") for event in history.events):
            raise NotFound(f"sandbox {history.id} has had no main process, so it has no logs")
        for step in history.steps:
            restarts, ending = restarts_before(step.id), step.result
            if restarts is None or restarts < self._restarts or not ending or ending.problem:
                continue
            result = await recorded_result(self._connection, step)
            for source, seen in self._offsets.items():
                data, seen = getattr(result, source), seen if restarts == self._restarts else 0
                cut, size = getattr(ending, f"{source}_cut") or 0, getattr(ending, f"{source}_size")
                for offset, part in ((0, data[:cut]), (size - len(data) + cut, data[cut:])):
                    if new := part[max(seen - offset, 0) :]:
                        yield Output(source, max(offset, seen), new)
