"""A log that a test writes by hand, and a projector on it."""

import asyncio
from contextlib import asynccontextmanager, suppress

import dsec
from dsec_events.api import subjects
from dsec_events.api.control_calls import GetHistory, History, Sql, Table
from dsec_events.log.appender import Appender, Writer
from dsec_events.log.stream import EVENTS, TRAJECTORIES
from dsec_events.model import events as ev
from dsec_events.model.savepoints import Savepoint
from dsec_events.model.spec import Capacity, Image, Spec, Usage
from dsec_events.model.steps import Ending, Payload, Run, Step
from dsec_projections.projector import serve

START = 1_767_225_600.0  # 2026-01-01
DIGEST = "sha256:" + "a" * 64
CAPACITY = Capacity(backends=("container",), cpus=8, memory_mb=8192, disk_mb=99999, sandboxes=99)


def initial_events(log="log-1"):
    return [
        ev.RulesAnnounced(rules=1, log=log),
        ev.NodeJoined(node="n1", capacity=CAPACITY),
        ev.LayerStored(ev.BUILTIN, DIGEST, 4096),
    ]


def admission(id, count=None, project="default", **spec):
    return [
        ev.Requested(project=project, id=id, spec=Spec(image="busybox", **spec), count=count),
        ev.Resolved(project=project, id=id, image=Image(layers=(DIGEST,))),
        ev.Admitted(project=project, id=id),
    ]


def start(id):
    return [ev.Placed("default", id, "n1", 1), ev.Started("default", id, "n1", 1)]


def stop(id):
    return [
        ev.StopRequested("default", id, "stopped"),
        ev.Stopped("default", id, "n1", 1, Usage(2, 9)),
    ]


def life(id, **spec):
    return [*admission(id, **spec), *start(id), *stop(id)]


def exited(code=0, stdout=b"", **fields):
    output = {"stdout": Payload(len(stdout), stdout), "stdout_size": len(stdout), **fields}
    return Ending(outcome="exited", exit_code=code, duration=0.5, **output)


def step(number, action="true", result=None, *, id="a", serial=1, project="default"):
    if isinstance(action, str | tuple):
        action = Run(command=action, max_output=1 << 20)
    where = {"project": project, "sandbox_id": id, "serial": serial, "node": "n1"}
    return Step(
        **where, step=number, id=f"c{number}", started_at=START, action=action, result=result
    )


class Cluster:
    def __init__(self, bus, url, folder):
        self.bus, self.url, self.folder = bus, url, folder
        self.file = folder / "projection.duckdb"
        self.appenders = {name: Appender(bus, name) for name in (EVENTS, TRAJECTORIES)}
        self.appenders[Savepoint] = Appender(bus, TRAJECTORIES, "n1")  # apart from steps
        self.writer = Writer("test")
        self.now = START

    async def append(self, *records):
        """Append events and steps. Each new event comes a second after the one before."""
        acknowledged = set()
        for record in records:
            if isinstance(record, ev.Event) and not record.writer:
                self.writer.stamp(record, self.now)
                self.now += 1
            stream = {Step: TRAJECTORIES, Savepoint: Savepoint}.get(type(record), EVENTS)
            acknowledged.add(self.appenders[stream].append(record))
        for each in acknowledged:
            await each.wait()

    @asynccontextmanager
    async def projector(self):
        ready = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(serve(self.url, self.folder, ready.set))
            await ready.wait()
            yield
            serving.cancel()
            with suppress(asyncio.CancelledError):
                await serving

    @asynccontextmanager
    async def client(self, project="default"):
        """The SDK, on a server with no accounts: this maps the project in, as an account would."""

        async def forward(message):
            call = message.subject.removeprefix(subjects.public(""))
            await self.bus.publish(subjects.served(call, project), message.data, message.reply)

        mapping = await self.bus.subscribe(subjects.public("query.*"), forward)
        await self.bus.nats.flush()
        async with dsec.AsyncClient(self.url) as client:
            yield client
        await mapping.unsubscribe()

    async def table(self, query, *parameters, resend=2, project="default"):
        call = Sql(query=query, parameters=list(parameters))
        subject = subjects.served(subjects.SQL, project)
        return await self.bus.call(subject, call, Table, patience=60, resend=resend)

    async def rows(self, query, *parameters, project="default"):
        return (await self.table(query, *parameters, project=project)).rows

    async def dicts(self, query, *parameters):
        table = await self.table(query, *parameters)
        return [dict(zip(table.columns, row, strict=True)) for row in table.rows]

    async def history(self, id, after_step=0, project="default"):
        subject = subjects.served(subjects.HISTORY, project)
        call = GetHistory(id=id, after_step=after_step)
        return await self.bus.call(subject, call, History, patience=60)

    async def everything(self):
        views = {
            "events": "sequence, index, serial",
            "sandboxes": "serial",
            "usage": "serial",
            "nodes": "name",
            "steps": "serial, step",
            "commands": "serial, step",
            "rewards": "sequence, index",
            "guards": "sequence, index",
        }
        return {view: await self.rows(f"FROM {view} ORDER BY {key}") for view, key in views.items()}
