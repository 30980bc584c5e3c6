"""Calls on one sandbox, sent straight to the node that runs it."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from dsec._transport.connection import Connection
from dsec._transport.retry import NODE_UNAVAILABLE, Retries, retry_uploads
from dsec._transport.sent_keys import SentKeys
from dsec.arguments import encode_call
from dsec_events.api import node_calls, subjects, wire
from dsec_events.api.control_calls import SandboxInfo, SandboxRef
from dsec_events.api.node_calls import CHUNK_BYTES, StepState
from dsec_events.model.errors import (
    Conflict,
    InvalidRequest,
    SandboxEnded,
    SandboxLost,
    Unavailable,
)
from dsec_events.model.steps import Ending
from dsec_events.transport.backpressure import RETRYABLE_REASONS

logger = logging.getLogger(__name__)

T = TypeVar("T")

Source = Callable[[], AsyncIterator[bytes | memoryview]]
"""Returns the chunks of an upload. It is called again if the upload is retried."""

CHUNKS_IN_FLIGHT = 4
_SILENCE_SECONDS = 1.0  # past a call's own wait
# A call that is sent while the node's agent restarts may be dropped silently. Long polls,
# batches and bulk data are not sent again so early: their copies would add up.
_FIRST_RESEND_SECONDS = 0.4
_SMALL_CALL_BYTES = 64 << 10
_INLINE_FILES_BYTES = 2 << 20


class NodeClient:
    """Sends one sandbox's calls to its node, which it looks up when it has to."""

    def __init__(self, connection: Connection, sandbox: str, node_name: str | None) -> None:
        self.sandbox = sandbox
        self.has_secrets = False
        """Whether the node has said of a step that the sandbox's record masks secrets."""
        self.secrets: Mapping[str, str] = {}
        """Those of its `create`, if that made this handle: for a next node, and after its end."""
        self.ended: tuple[node_calls.ResolvedSpec, int] | None = None
        """Its spec and its serial, once its savepoints have been read after its end."""
        self._keys = SentKeys()
        self._recoveries = 0
        self._connection = connection
        self._node_name = node_name  # None until the sandbox is known to have started

    @property
    def node_name(self) -> str | None:
        return self._node_name

    async def info(self) -> SandboxInfo:
        return await self._connection.call(subjects.GET, SandboxRef(id=self.sandbox), SandboxInfo)

    async def call(
        self, call: node_calls.NodeCall, kind: type[T], body: bytes | memoryview = b""
    ) -> tuple[T, memoryview]:
        """Send a call until the node answers it, or the log says that the sandbox has ended."""
        message = encode_call(call, body)
        if isinstance(call, node_calls.Run):
            self._keys.add(call)
        bus = await self._connection.bus()
        retries = Retries(NODE_UNAVAILABLE, call.wait + self._connection.patience)
        reply_timeout = call.wait + _SILENCE_SECONDS
        resend_early = (
            isinstance(call, node_calls.StepCall | node_calls.Stat)
            and not isinstance(call, node_calls.RunMany)
            and len(message) <= _SMALL_CALL_BYTES
        )
        resend = _FIRST_RESEND_SECONDS if resend_early else reply_timeout
        entrusted: tuple[str, int] | None = None
        while True:
            failure, reason = f"sandbox {self.sandbox} has not started", None
            if self._recoveries:
                failure += " again since it lost its node"
            if (node := self._node_name) is not None:
                subject = self._connection.subject(subjects.node_call(node, call.verb))
                try:
                    reply = await bus.exchange(
                        subject, message, patience=reply_timeout, resend=resend, backoff=2
                    )
                except Unavailable:
                    failure = f"node {node} does not answer for sandbox {self.sandbox}"
                else:
                    head, rest = wire.split(reply)
                    try:
                        return wire.decode_reply(head, kind), rest
                    except SandboxEnded as ended:  # only the log knows why
                        failure = f"{ended}, but the log does not say so"
                    except Conflict as conflict:
                        has_any = self.secrets or self._keys.by_source
                        can_help = has_any and entrusted != (node, self._recoveries)
                        if conflict.reason != node_calls.NO_SECRETS or not can_help:
                            raise
                        failure, entrusted = str(conflict), (node, self._recoveries)
                        await self._send_secrets(node)
                    except Unavailable as busy:
                        # The step or the pipe itself failed, so a retry cannot help.
                        is_permanent = (
                            isinstance(call, node_calls.Output) or busy.reason == node_calls.VOID
                        )
                        if is_permanent and busy.reason not in RETRYABLE_REASONS:
                            raise
                        failure, reason = str(busy), busy.reason
                        if reason == node_calls.HAS_GUEST:  # whose own timeouts end the wait
                            retries.extend(call.wait + self._connection.patience)
            await self._locate()
            if not await retries.wait():
                raise Unavailable(
                    f"{failure}, after {self._connection.patience:g} s. Try `dsec status`.",
                    reason=reason,
                )

    async def step_state(self, id: str, wait: float = 0) -> StepState:
        """Return a step's state, after waiting up to `wait` seconds for its end."""
        call = node_calls.Wait(sandbox=self.sandbox, id=id, wait=wait)
        return await self._call_step(call)

    async def begin(
        self, call: node_calls.StepCall, content: bytes | Source | None = None
    ) -> StepState:
        """Begin a step, with `content` as its input, and return its state."""
        if content is None or not isinstance(call, node_calls.InputCall):
            return await self._call_step(call)
        if isinstance(content, bytes):
            if not content:
                return await self.begin(replace(call, input=b""))
            if len(content) <= CHUNK_BYTES:
                return await self._call_step(call, content)
        source = _in_chunks(content) if isinstance(content, bytes) else content

        async def send() -> StepState:
            return await self.begin(replace(call, upload=await self._upload(source)))

        return await retry_uploads(send)

    async def _call_step(self, call: node_calls.NodeCall, body: bytes = b"") -> StepState:
        state, _ = await self.call(call, StepState, body)
        if state.result and not state.result.problem:
            self._keys.confirm(state.id)
        self.has_secrets |= state.has_secrets
        return state

    async def begin_with_files(
        self, call: node_calls.Run, stdin: bytes | None, files: Mapping[str, bytes]
    ) -> StepState:
        """Begin a command that takes files. Small files go inline, and the rest are uploaded."""

        async def send() -> StepState:
            return await self.begin(replace(call, files=await self.send_ahead(files)), stdin)

        return await retry_uploads(send)

    async def send_ahead(
        self, files: Mapping[str, bytes], inline_bytes: int = _INLINE_FILES_BYTES
    ) -> node_calls.Files:
        """Upload all files but the smallest, which have `inline_bytes` together at most."""
        sent: node_calls.Files = {**files}
        for path in sorted(files, key=lambda path: len(files[path])):
            if (inline_bytes := inline_bytes - len(files[path])) < 0:
                sent[path] = await self.upload(files[path])
        return sent

    async def upload(self, data: bytes) -> node_calls.Upload:
        return await self._upload(_in_chunks(data))

    async def wait_for_step(self, state: StepState) -> Ending:
        """Wait for a step's result, and raise its problem if it has one."""
        while state.result is None:
            state = await self.step_state(state.id, node_calls.WAIT_SECONDS)
        if state.result.problem is not None:
            raise state.result.problem.exception()
        return state.result

    async def run_step(
        self, call: node_calls.StepCall, content: bytes | Source | None = None
    ) -> None:
        """Begin a step, and wait until it has ended."""
        await self.wait_for_step(await self.begin(call, content))

    async def _upload(self, source: Source) -> node_calls.Upload:
        wire.keep_chunks_in_the_heap()
        id, size = wire.new_id(), 0
        in_flight: deque[asyncio.Task[object]] = deque()
        try:
            async for chunk in source():
                put = node_calls.Put(sandbox=self.sandbox, upload=id, offset=size)
                in_flight.append(asyncio.create_task(self.call(put, node_calls.ChunkAck, chunk)))
                size += len(chunk)
                if len(in_flight) == CHUNKS_IN_FLIGHT:
                    await in_flight.popleft()
            while in_flight:
                await in_flight.popleft()
        finally:
            for task in in_flight:
                task.cancel()
            await asyncio.gather(
                *in_flight, return_exceptions=True
            )  # the first error is being raised
        return node_calls.Upload(id, size)

    async def _send_secrets(self, node: str) -> None:
        call = node_calls.Entrust(
            sandboxes=(self.sandbox,), secrets=dict(self.secrets), keys=self._keys.by_source
        )
        await self._connection.call(subjects.node_call(node, call.verb), call, node_calls.Done)

    async def _locate(self) -> None:
        """Look up the sandbox's node, or raise if the sandbox has ended."""
        info = await self.info()
        if info.problem is not None and info.problem.code == SandboxLost.code:
            self._node_name = None  # a node that comes back answers for it until told of the loss
            raise info.problem.exception()
        if info.end_reason is not None:
            cause = f": {info.problem.message}" if info.problem else ""
            raise SandboxEnded(
                f"sandbox {self.sandbox} has ended ({info.end_reason}){cause}",
                reason=info.end_reason,
            )
        if info.recoveries > self._recoveries:
            self._recoveries = info.recoveries
            logger.warning(
                "sandbox %s has lost a node, and with it its processes. It goes on from its last "
                "savepoint; see `dsec history %s`",
                self.sandbox,
                self.sandbox,
            )
        if info.started_at is not None:
            self._node_name = info.node


def step_id(given: str | None) -> str:
    return wire.new_id() if given is None else given


def as_bytes(data: bytes | bytearray | memoryview | str) -> bytes:
    if isinstance(data, str):
        try:
            return data.encode("utf-8", "surrogateescape")
        except UnicodeEncodeError as error:
            raise InvalidRequest(f"the text is not valid Unicode: {error}. Give bytes.") from None
    # Through a view, which refuses the number that `bytes` would take as a length.
    return data if isinstance(data, bytes) else bytes(memoryview(data))


def _in_chunks(data: bytes) -> Source:
    async def chunks() -> AsyncIterator[memoryview]:
        for at in range(0, len(data), CHUNK_BYTES):
            yield memoryview(data)[at : at + CHUNK_BYTES]

    return chunks
