"""Implements `client.call_many`: hands batches of cases to the sandboxes of a pool."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from dsec._transport.node_client import NodeClient, as_bytes
from dsec._transport.retry import retry_uploads
from dsec.arguments import validated
from dsec.concurrency import gather
from dsec.function_pool import MAX_SANDBOXES, FunctionPool, PooledSandbox
from dsec.functions import MAX_ATTEMPTS, NEVER_RAN, Functions, result_from_history, split_options
from dsec.process import AsyncProcess, Command, contents, prepare
from dsec.result import Result
from dsec_events.api import node_calls
from dsec_events.api.node_calls import CHUNK_BYTES, MAX_BATCH_ID_LENGTH, StepState, unescape
from dsec_events.model.errors import Error, InvalidRequest, SandboxEnded, Unavailable, UploadLost

MAX_CASES = 100_000
MAX_BATCH_CASES = 32
MAX_BATCH_BYTES = 256 << 10
QUICK_BATCH_SECONDS = 1.5
"""A batch that took less is followed by a larger one. Slow cases go singly, to spread evenly.

It includes the node's queue, where on a small node each case waits for the other sandboxes' cases.
"""
INLINE_SHARED_BYTES = 128
"""Shared files of this size take no more of a step's record than a reference to them would."""


class Case(NamedTuple):
    stdin: bytes | None
    files: dict[str, bytes]
    labels: dict[str, str]

    @property
    def size(self) -> int:
        """About how many bytes it adds to a message."""
        named = (*self.files.items(), *self.labels.items())
        return len(self.stdin or b"") + sum(len(name) + len(value) for name, value in named)


def listed(
    stdins: Iterable[bytes | str | None] | None,
    files: Iterable[Mapping[str, bytes | str]] | None,
    labels: Iterable[Mapping[str, str]] | None,
) -> list[Case]:
    """Check the arguments that have one item for each case, and return the cases."""
    arguments = {"stdins": stdins, "case_files": files, "case_labels": labels}
    given = {name: _items(name, each) for name, each in arguments.items() if each is not None}
    if not given:
        raise InvalidRequest("`call_many` needs its cases: `stdins`, `case_files` or `case_labels`")
    if len(lengths := {len(items) for items in given.values()}) > 1:
        counts = " and ".join(f"`{name}` has {len(items):,}" for name, items in given.items())
        raise InvalidRequest(f"each list must have one item for each case, but {counts}")
    absent, cases = [None] * lengths.pop(), list[Case]()
    for stdin, own_files, own_labels in zip(
        *(given.get(n, absent) for n in arguments), strict=True
    ):
        try:
            data = None if stdin is None else as_bytes(stdin)
            case = Case(data, contents(own_files or {}), dict(own_labels or {}))
            if case.files or case.labels:
                names = {
                    "files": dict.fromkeys(case.files, b""),
                    "labels": case.labels,
                }
                validated(names, node_calls.Case)
        except (InvalidRequest, TypeError, ValueError) as error:
            raise InvalidRequest(f"case {len(cases)}: {error}") from None
        cases.append(case)
    return cases


def _items(name: str, given: Iterable[Any]) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidRequest(f"`{name}` takes a list, with one item for each case")
    if len(items := [*islice(given, MAX_CASES + 1)]) > MAX_CASES:
        raise InvalidRequest(f"`call_many` takes up to {MAX_CASES:,} cases; split `{name}`")
    return items


async def call_many(
    functions: Functions,
    image: str,
    command: Command,
    cases: Sequence[Case],
    options: Mapping[str, Any],
) -> list[Result]:
    return await _CallMany(functions, image, command, cases, options).run()


class _CallMany:
    """One `call_many`. Each of its workers borrows a sandbox for one batch at a time."""

    def __init__(
        self,
        functions: Functions,
        image: str,
        command: Command,
        cases: Sequence[Case],
        options: Mapping[str, Any],
    ) -> None:
        self._functions, self._image, self._command = functions, image, command
        self._cases, self._options = cases, options
        self._spec, run = split_options(image, options)
        if "stdin" in run:
            raise InvalidRequest("`call_many` takes `stdins`, with one item for each case")
        call, _, self._files = prepare("any", command, run)
        if len(call.id) > MAX_BATCH_ID_LENGTH:
            raise InvalidRequest(f"the id of `call_many` may have {MAX_BATCH_ID_LENGTH} characters")
        self._call = node_calls.RunMany(**asdict(call), cases=[])
        shared = dict(call.labels)
        for case in cases:
            node_calls.check_case(self._files | case.files, call.labels | case.labels)
            for name in case.labels.keys() & shared.keys():
                del shared[name]
        self._shared_labels = shared
        self._results: list[Result | None] = [None] * len(cases)
        self._errors: dict[int, Error] = {}
        self._unsent = deque([range(len(cases))] if cases else [])
        self._ended_sandboxes = 0  # since the last result
        self._uploads: dict[object, node_calls.Files] = {}
        """The shared files, by the node that has them, or by a sandbox that needs its own."""
        self._upload_locks = defaultdict[object, asyncio.Lock](asyncio.Lock)
        self._unshared: set[NodeClient] = set()

    async def run(self) -> list[Result]:
        work = self._work if self._options.get("id") is None else self._work_with_ids
        await gather(work() for _ in range(min(len(self._cases), MAX_SANDBOXES)))
        finished = [each for each in self._results if each is not None]
        if len(finished) < len(self._cases):
            number, error = min(self._errors.items())
            error.results = self._results
            error.add_note(
                f"That was case {number}. Of {len(self._cases):,} cases, {len(finished):,} "
                "finished: see this error's `results`."
            )
            raise error
        return finished

    def _take(self, most: int) -> range:
        """The next cases' numbers. Batches shrink towards the end, so that all end together."""
        numbers = self._unsent.popleft()
        most, count, size = min(most, len(numbers) // MAX_SANDBOXES + 1), 1, 0
        while count < min(most, len(numbers)):
            size += self._cases[numbers[count - 1]].size
            if size + self._cases[numbers[count]].size > MAX_BATCH_BYTES:
                break
            count += 1
        if rest := numbers[count:]:
            self._unsent.appendleft(rest)
        return numbers[:count]

    @property
    def _has_work(self) -> bool:
        return bool(self._unsent) and not self._errors

    async def _work_with_ids(self) -> None:
        """Make each case a call with an id, which any client finds again."""
        while self._has_work:
            [number] = self._take(1)
            case = self._cases[number]
            own = {
                "id": self._call.step_id(number),
                "stdin": case.stdin,
                "files": {unescape(k): v for k, v in (self._files | case.files).items()},
                "labels": self._call.labels | case.labels,
            }
            try:
                call = self._functions.call(self._image, self._command, {**self._options, **own})
                self._results[number] = await call
            except Error as error:
                self._errors[number] = error

    async def _work(self) -> None:
        most = 1
        while self._has_work:
            try:
                pool = self._functions.pool_for(self._spec, self._shared_labels)
                pooled = await pool.acquire()
            except Error as error:
                if self._has_work:
                    self._errors[self._unsent[0][0]] = error
                return
            if not self._has_work:
                pool.release(pooled)
                return
            began = time.monotonic()
            await self._run_batch(pool, pooled, self._take(most))
            was_quick = time.monotonic() - began < QUICK_BATCH_SECONDS
            most = min(2 * most, MAX_BATCH_CASES) if was_quick else max(most // 2, 1)

    async def _run_batch(self, pool: FunctionPool, pooled: PooledSandbox, numbers: range) -> None:
        """Run cases on one sandbox. They move only if it ends, as it may have begun any of them."""
        node, reusable = pooled.sandbox._node, False
        try:
            while numbers:
                for state in await retry_uploads(partial(self._send, node, numbers)):
                    self._results[numbers[0]] = await AsyncProcess(node, state).wait()
                    numbers, self._ended_sandboxes = numbers[1:], 0
                if self._errors:
                    break
            reusable = not numbers
        except SandboxEnded as ended:
            await self._recover(pooled, numbers, ended)
        except Error as error:
            self._errors[numbers[0]] = error
        finally:
            (pool.release if reusable else pool.retire)(pooled)  # retiring ends a cancelled case

    async def _send(self, node: NodeClient, numbers: range) -> list[StepState]:
        try:
            files = await self._shared_files(node)
            cases = [await _send_ahead(node, self._cases[number]) for number in numbers]
            call = replace(
                self._call, sandbox=node.sandbox, files=files, cases=cases, first=numbers[0]
            )
            return (await node.call(call, node_calls.StepStates))[0].steps
        except UploadLost:  # the agent has restarted, or a sandbox with secrets used up the upload
            self._uploads.pop(node, None)
            self._unshared.add(node)
            raise

    async def _shared_files(self, node: NodeClient) -> node_calls.Files:
        """Upload the shared files, unless the node has them. All steps name the same blobs."""
        if len(self._cases) == 1 or not self._files:
            return await node.send_ahead(self._files, CHUNK_BYTES)
        key = node if node in self._unshared else node.node_name
        async with self._upload_locks[key]:
            if key not in self._uploads:
                self._uploads[key] = await node.send_ahead(self._files, INLINE_SHARED_BYTES)
            return self._uploads[key]

    async def _recover(self, pooled: PooledSandbox, numbers: range, ended: SandboxEnded) -> None:
        """Take from the history what an ended sandbox finished, and send the rest elsewhere."""
        try:
            steps = {step.id: step for step in await pooled.sandbox.steps()}
            while numbers and (step := steps.get(self._call.step_id(numbers[0]))):
                if step.result is None or step.result.problem is not None:
                    raise ended
                result = await result_from_history(self._functions.connection, step)
                self._results[numbers[0]], numbers = result, numbers[1:]
            self._ended_sandboxes += 1
            if numbers and self._ended_sandboxes >= MAX_ATTEMPTS:
                raise Unavailable(NEVER_RAN)
        except Error as error:
            self._errors[numbers[0]] = error
        else:
            self._unsent.extendleft([numbers] if numbers else [])


async def _send_ahead(node: NodeClient, case: Case) -> node_calls.Case:
    """Upload what a message has no room for. A case that large is alone in its batch."""
    files = await node.send_ahead(case.files, MAX_BATCH_BYTES)
    if case.stdin is not None and len(case.stdin) > CHUNK_BYTES:
        return node_calls.Case(
            upload=await node.upload(case.stdin), files=files, labels=case.labels
        )
    return node_calls.Case(input=case.stdin, files=files, labels=case.labels)
