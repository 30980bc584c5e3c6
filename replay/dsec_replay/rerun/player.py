"""Repeats recorded steps in one sandbox, and compares their results with the recorded ones."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from dsec import AsyncSandbox
from dsec.process import AsyncProcess
from dsec_events.api import node_calls
from dsec_events.api.node_calls import StepState, unescape
from dsec_events.model import steps
from dsec_events.model.errors import Error, NotFound
from dsec_events.model.main_process import MAX_BACKOFF_SECONDS, restarts_before
from dsec_events.model.steps import Ending, Step
from dsec_replay.clients import node_client_of
from dsec_replay.rerun import sending
from dsec_replay.rerun.noise import Noise
from dsec_replay.rerun.results import Observed, compare, is_caused_by_workload, summarize
from dsec_replay.rerun.schedule import ended_at
from dsec_replay.rerun.secrets import Secrets

SLOWDOWN = 10
"""How many times its recorded duration a command may take, before its overtime begins."""
FIRST_OUTPUT_SECONDS = 1.0
LAST_OUTPUT_SECONDS = 2.0
_POLL_SECONDS = 0.05


class _Reader:
    """Follows a background process's output, which the original's caller may have waited for."""

    def __init__(self, process: AsyncProcess) -> None:
        self.awaited_first_output = False
        self._ends = {"stdout": 0, "stderr": 0}
        self._progressed = asyncio.Event()
        self.task = asyncio.create_task(self._read(process))

    async def _read(self, process: AsyncProcess) -> None:
        try:
            with suppress(Error):  # whoever waits for its result gets the error
                async for source, offset, data in process.output():
                    self._ends[source] = offset + len(data)
                    self._progressed.set()
        finally:
            self._progressed.set()

    async def wait_for_bytes(self, size: int, seconds: float) -> None:
        """Wait for up to `seconds` until the process has written `size` bytes."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while sum(self._ends.values()) < size and not self.task.done():
                    self._progressed.clear()
                    await self._progressed.wait()


class Player:
    """Plays steps in a sandbox: `begin` starts one, and `finish` compares its result."""

    def __init__(
        self,
        sandbox: AsyncSandbox,
        recorded: Sequence[Step],
        secrets: Secrets,
        noise: Noise,
        *,
        overtime: float,
        offline: bool,
        has_main: bool,
    ) -> None:
        self.has_main = has_main
        self._sandbox, self._node = sandbox, node_client_of(sandbox)
        self._secrets, self._noise = secrets, noise
        self._overtime, self._offline = overtime, offline
        self._last_signals = {
            step.action.process: step for step in recorded if isinstance(step.action, steps.Signal)
        }
        self.numbers = {0: 0}
        """The replay's number for each step begun. A note, which is not repeated, has the last."""
        self._in_progress: dict[str, StepState] = {}
        self._readers: dict[str, tuple[Step, _Reader]] = {}

    async def aclose(self) -> None:
        tasks = [reader.task for _, reader in self._readers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def begin(self, step: Step) -> None:
        self.numbers[step.step] = self.numbers.get(step.step - 1, 0)
        if isinstance(step.action, steps.Note | steps.NetworkChange):  # a replay joins no network
            return
        if isinstance(back := step.action, steps.Rewind | steps.Recover):
            step = replace(step, action=replace(back, to=self.numbers.get(back.to, back.to)))
        if self.has_main and restarts_before(step.id) is not None:
            await self._await_main_run(step)
            return
        await self._wait_for_output(step)
        state = await sending.begin(self._node, step, self._secrets, offline=self._offline)
        if isinstance(step.action, steps.StartMain):  # the next step may be the run that it starts
            state = await self._wait(state, math.inf)
        self._in_progress[step.id], self.numbers[step.step] = state, state.step
        run = step.action
        if (
            isinstance(run, steps.Run)
            and run.background
            and (run.lossless or self._is_long_running(step))
        ):
            self._readers[step.id] = step, _Reader(AsyncProcess(self._node, state))

    async def _await_main_run(self, step: Step) -> None:
        """Wait for a run of the main process, which the node starts by itself, if it ever does."""
        deadline = time.monotonic() + MAX_BACKOFF_SECONDS + self._overtime
        while True:
            status = (await self._sandbox.info()).main
            with suppress(NotFound):
                self._in_progress[step.id] = await self._node.step_state(step.id)
                return
            if status is None or status.state == "exited" or time.monotonic() > deadline:
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def finish(self, step: Step) -> dict[str, str] | None:
        """Wait for a step, and return how its result differs.

        Return `None` if the recorded result came from the platform, and so cannot be compared.
        """
        assert step.result is not None
        if isinstance(step.action, steps.Note | steps.NetworkChange):
            return {}
        if step.id not in self._in_progress:
            never = Observed("the main process was not started again")
            return compare(await self._recorded(step.result), never, self._noise)
        allowed = SLOWDOWN * step.result.duration + self._overtime
        can_hang = isinstance(step.action, steps.Run | steps.Feed)
        state = await self._wait(self._in_progress.pop(step.id), allowed if can_hang else math.inf)
        if step.id in self._readers:
            task = self._readers.pop(step.id)[1].task
            task.cancel()
            await asyncio.wait([task])
        _check(step, state)
        if not is_caused_by_workload(step, step.result):
            return None
        if state.result is None:
            replayed = Observed(f"still running after {allowed:.3g} s more")
        else:
            replayed = await self._replayed(state, state.result)
        return await asyncio.to_thread(
            compare, await self._recorded(step.result), replayed, self._noise
        )

    async def check_unfinished(self, recorded: Sequence[Step]) -> None:
        """Raise if the platform has failed a step that nothing waits for."""
        for step in recorded:
            if step.id in self._in_progress:
                _check(step, await self._wait(self._in_progress[step.id], 0))

    def _is_long_running(self, step: Step) -> bool:
        """Whether the step ran for as long as its caller wanted, as a server or a terminal does."""
        on_terminal = isinstance(step.action, steps.Run) and step.action.tty
        return on_terminal or step.id in self._last_signals or ended_at(step) == math.inf

    async def _wait_for_output(self, following: Step) -> None:
        """Wait for the output that the caller had probably seen before its next step.

        Reads are not recorded, so this is a guess: some output from each server, and all that one
        wrote before a signal ended it.
        """
        for step, reader in self._readers.values():
            result = step.result if ended_at(step) != math.inf else None
            size = 1 if result is None else result.stdout_size + result.stderr_size
            killed = result is not None and result.outcome == "signalled"
            if killed and self._last_signals.get(step.id) is following:
                await reader.wait_for_bytes(size, LAST_OUTPUT_SECONDS)
            elif not reader.awaited_first_output and self._is_long_running(step):
                reader.awaited_first_output = True
                await reader.wait_for_bytes(min(size, 1), FIRST_OUTPUT_SECONDS)

    async def _wait(self, state: StepState, seconds: float) -> StepState:
        """Wait for a step's end, for up to `seconds`.

        Only the node's answer shows that a step still runs. No answer is a fault of the platform.
        """
        deadline = time.monotonic() + seconds
        while state.result is None:
            wait = min(max(deadline - time.monotonic(), 0), node_calls.WAIT_SECONDS)
            state = await self._node.step_state(state.id, wait)
            if state.result is None and wait == 0:
                if not seconds or (await self._sandbox.info()).state != "paused":
                    break
                await self._sandbox.resume()  # time spent paused does not count
                deadline = time.monotonic() + seconds
        return state

    async def _recorded(self, ending: Ending) -> Observed:
        streams, read = {}, self._secrets.recorded
        if self._has_output(ending):
            streams["stdout"] = await read(ending.stdout, ending.stdout_size, ending.stdout_cut)
            streams["stderr"] = await read(ending.stderr, ending.stderr_size, ending.stderr_cut)
            for path, file in ending.files.items():
                streams[f"file {unescape(path)}"] = await read(file, file.size, None)
        return Observed(summarize(ending, self._noise), streams)

    async def _replayed(self, state: StepState, ending: Ending) -> Observed:
        streams, mask = {}, self._secrets.replayed
        if self._has_output(ending):
            result = await AsyncProcess(self._node, state).wait()
            streams["stdout"] = mask(result.stdout, ending.stdout_size, ending.stdout_cut)
            streams["stderr"] = mask(result.stderr, ending.stderr_size, ending.stderr_cut)
            for path, content in result.files.items():
                streams[f"file {path}"] = mask(content, len(content), None)
        return Observed(summarize(ending, self._noise), streams)

    def _has_output(self, ending: Ending) -> bool:
        return ending.exit_code is not None and not self._noise.hides_output


def _check(step: Step, state: StepState) -> None:
    """Raise what the platform did to the step's replay, unless it refused the original alike."""
    if (
        state.result is None
        or state.result.problem is None
        or is_caused_by_workload(step, state.result)
    ):
        return
    problem, before = state.result.problem, step.result and step.result.problem
    if not (before and before.code == problem.code == "invalid_request"):
        raise problem.exception()
