"""The worker: the sandbox in which one rollout's agent loop runs.

The request holds the command and its input. So a submission is one event in the log, and whoever
finds the worker can start it: the command has a fixed id, and runs at most once.
"""

import asyncio
import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from dsec import creation
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.arguments import validated
from dsec.process import AsyncProcess, launch
from dsec.recorded import recorded_result
from dsec.result import Result
from dsec_events.api import node_calls, subjects, wire
from dsec_events.api.control_calls import (
    Create,
    GetHistory,
    History,
    SandboxInfo,
    SandboxRef,
    Sql,
    Table,
)
from dsec_events.api.projects import WORKER_PREFIX
from dsec_events.model.errors import (
    Conflict,
    InvalidRequest,
    NotFound,
    OutcomeUnknown,
    SandboxEnded,
    SandboxLost,
    Unavailable,
)
from dsec_events.model.network import BUS_ENDPOINT, BUS_SERVICE, Network, is_open
from dsec_events.model.spec import MAX_SECONDS, Seconds

ROLLOUT = "dsec.rollout"
"""The label that has a worker's rollout id."""

_SDK_LAYER = "dsec-sdk"
_TASK = "DSEC_TASK"
_STEP = "rollout"
_START_POLL_SECONDS = 0.5


class Task(msgspec.Struct, frozen=True):
    """What a worker runs. It is stored as JSON in the worker's `DSEC_TASK` variable."""

    command: str | tuple[str, ...]
    input: bytes
    timeout: Seconds | None
    format: int = 1


@dataclass(frozen=True, slots=True)
class Rollout:
    """A finished rollout, from `Rollouts.results`."""

    id: str
    outcome: str
    """The `outcome` of `result` or, without one, why not: `lost`, `stopped`, `void` and so on."""
    result: Result | None
    """The result of the worker's command. If it is `None`, do not score the rollout."""
    worker: str
    """The id of the sandbox that it ran in."""


def prefix_of(job: str) -> str:
    """Return the prefix that the ids of a job's workers share."""
    return f"{WORKER_PREFIX}{_digest(job)[:16]}-"


class Worker:
    """Creates, waits for and stops one rollout's worker, whose id is derived from the rollout's."""

    def __init__(self, connection: Connection, job: str, rollout: str) -> None:
        self.id = prefix_of(job) + _digest(rollout)[:24]
        self._connection = connection
        self._job = job
        self._rollout = rollout
        self._node = NodeClient(connection, self.id, None)

    def request(self, task: Task, image: str, options: Mapping[str, Any]) -> Create:
        """Return the request that creates the worker."""
        if fixed := {"id", "job", "idle_timeout", "count"} & options.keys():
            raise InvalidRequest(f"a worker's {min(fixed)} is not for `submit` to set")
        given = creation.parse({"image": image, **options})
        env = {
            "DSEC_JOB": self._job,
            "DSEC_ROLLOUT": self._rollout,
            "DSEC_PATIENCE": str(MAX_SECONDS),  # its clock runs on while it is paused
            _TASK: wire.encode(validated(task, Task)).decode(),
        }
        fixed_options = {
            "id": self.id,
            "job": self._job,
            "idle_timeout": None,
            "layers": (*given.layers, _SDK_LAYER),
            "network": _with_bus(given.network),
            "labels": given.labels | {ROLLOUT: self._rollout},
            "env": env | given.env,
            "secret_names": ("DSEC_URL",),
        }
        return creation.parse({"image": image, **options, **fixed_options})

    async def has_ended(self, request: Create) -> bool:
        """Whether the worker was created before and has ended.

        This asks the history, which remembers for longer than intake does.
        """
        try:
            first = (await self._history()).events[0].data["spec"]
        except NotFound:
            return False
        if creation.parse(first).spec() != request.spec():
            raise Conflict(f"rollout {self._rollout} was submitted with other arguments")
        try:
            return (await self._node.info()).end_reason is not None
        except NotFound:
            return True

    async def begin(self, request: Create, login: str) -> None:
        url = "nats://{}@{}:{}".format(login, *BUS_ENDPOINT)
        request = msgspec.structs.replace(request, secrets=request.secrets | {"DSEC_URL": url})
        await self._connection.call(
            subjects.CREATE, request, SandboxInfo, extra_timeout=request.start_timeout
        )
        await self._start(request.env)

    async def finish(self) -> Rollout:
        """Wait for the rollout's end.

        Start its command first, if its submitter died before that.
        """
        try:
            result = await (await self._process()).wait()
        except (SandboxEnded, SandboxLost, NotFound):
            return await self._from_history()
        except OutcomeUnknown as error:
            return self._failed(error.code)
        except (Unavailable, Conflict) as error:
            if error.reason not in (node_calls.VOID, node_calls.NO_SECRETS):
                raise
            return self._failed(error.reason)
        return Rollout(self._rollout, result.outcome, result, self.id)

    async def acknowledge(self) -> None:
        await self._history()  # raises if it was never submitted
        await self._connection.call(subjects.ACKNOWLEDGE, SandboxRef(id=self.id), node_calls.Done)
        await self.stop()

    async def stop(self) -> None:
        with suppress(NotFound):  # it ended so long ago that it has been forgotten
            await self._connection.call(subjects.STOP, SandboxRef(id=self.id), SandboxInfo)

    async def _process(self) -> AsyncProcess:
        info = await self._node.info()
        while info.started_at is None and info.end_reason is None:  # until its `start_timeout`
            await asyncio.sleep(_START_POLL_SECONDS)
            info = await self._node.info()
        try:
            return AsyncProcess(self._node, await self._node.step_state(_STEP))
        except NotFound:
            return await self._start((await self._history()).events[0].data["spec"]["env"])

    async def _start(self, env: Mapping[str, str]) -> AsyncProcess:
        task = msgspec.json.decode(env[_TASK], type=Task)
        options = {"id": _STEP, "stdin": task.input, "timeout": task.timeout}
        return await launch(self._node, task.command, options, background=True)

    async def _from_history(self) -> Rollout:
        """Read the outcome from the history, which has the result if the command finished."""
        history = await self._history()
        for step in history.steps:
            ending = step.result
            if step.id == _STEP and ending and not ending.problem and ending.exit_code is not None:
                result = await recorded_result(self._connection, step)
                return Rollout(self._rollout, result.outcome, result, self.id)
        query = Sql(query="select end_reason from sandboxes where id = ?", parameters=[self.id])
        table = await self._connection.call(subjects.SQL, query, Table, resend=5)
        return self._failed(table.rows[0][0])

    def _failed(self, outcome: str) -> Rollout:
        return Rollout(self._rollout, outcome, None, self.id)

    async def _history(self) -> History:
        return await self._connection.call(subjects.HISTORY, GetHistory(id=self.id), History)


def _with_bus(network: Network) -> Network:
    if is_open(network):
        raise InvalidRequest('a worker\'s network cannot be "open": list the hosts that it needs')
    if isinstance(network, dict):
        return network | {BUS_SERVICE: True}
    return (*(() if isinstance(network, str) else network), f"@{BUS_SERVICE}")


def _digest(text: str) -> str:
    return hashlib.sha256(wire.encode(text)).hexdigest()
