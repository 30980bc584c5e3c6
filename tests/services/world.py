"""The real services around a log that is a list, with a clock and nodes that the test moves."""

import json
import random
from collections import defaultdict

from dsec_events.api import subjects, wire
from dsec_events.api.assignments import Assignments, Heartbeat
from dsec_events.log.appender import Writer
from dsec_events.model import events as ev
from dsec_events.model.decoding import decode_events
from dsec_events.model.spec import FEATURES, Capacity, Image, Quota, Usage
from dsec_events.model.state import State
from dsec_layers.store import FolderStore
from dsec_services.accounting.service import Accounting
from dsec_services.image.service import ImageService
from dsec_services.image.storage import Storage
from dsec_services.intake.service import Intake
from dsec_services.placement.service import Placement
from dsec_services.reclaim.service import Reclaim
from dsec_services.runtime.roles import Roles
from dsec_services.runtime.service import AsyncTask, CatchUpThen, Incoming

PROJECT = "default"
IMAGE = Image(layers=("sha256:" + "a" * 64,))
SILENCE_SECONDS = 30
PAUSE_IDLE_SECONDS = 60
UNLIMITED = Quota()


class Process:
    """All of the services, as one process would hold them."""

    def __init__(self, world):
        self.world, self.state, self.position = world, State(), 0
        self.unsent, self.work, self.catching_up = [], [], []
        services = [
            Intake(self.state),
            ImageService(self.state, Storage(world.store)),
            Accounting(self.state, world.quota),
            Placement(self.state, random.Random(1)),
            Reclaim(self.state, SILENCE_SECONDS, PAUSE_IDLE_SECONDS),
        ]
        self.roles = Roles(self.state, services, self._emit)
        self.read()
        self.roles.claim("the-log", world.now)

    def _emit(self, slot, output):
        if isinstance(output, ev.Event):
            self.unsent.append(output)
        elif isinstance(output, AsyncTask):
            self.work.append((slot, output))
        elif isinstance(output, CatchUpThen):
            self.catching_up.append((slot, output))
        elif output.subject:
            self.world.heard[output.subject].append(wire.encode(output.message))
            self.world.reply_to[output.subject] = output.reply

    def read(self):
        for batch in self.world.log[self.position :]:
            self.position += 1
            self.roles.read(decode_events(batch), self.world.now)
            self.roles.end_batch(self.world.now)
        while self.catching_up:
            slot, output = self.catching_up.pop(0)
            self.roles.execute(slot, output.then(), self.world.now)

    def step(self):
        """Append one batch, and read all that the log has."""
        batch, self.unsent = self.unsent, []
        self.world.append(*batch)
        self.read()


class Node:
    """A fake node agent, which sends heartbeats and carries out its assignments at once."""

    def __init__(self, world, name, sandboxes, layers, cpus):
        self.world, self.name, self.layers = world, name, frozenset(layers)
        self.capacity = Capacity(
            features=FEATURES,
            backends=("container",),
            cpus=cpus,
            memory_mb=65536,
            disk_mb=1 << 20,
            sandboxes=sandboxes,
        )
        self.held, self.sends_heartbeats, self.reconciles = {}, True, True
        self.join()

    def join(self):
        self.writer = Writer(self.name)
        self.write(ev.NodeJoined(self.name, self.capacity))

    def write(self, event):
        self.world.append(self.writer.stamp(event, self.world.now))

    def report(self, kind, id, *details, attempt=1, project=PROJECT):
        self.write(kind(project, id, self.name, attempt, *details))

    def send_heartbeat(self, **facts):
        usual = {"sandboxes": len(self.held), "cpu_seconds": 0, "memory_mb": 0}
        heartbeat = Heartbeat(
            node=self.name, writer=self.writer.name, layers=self.layers, **usual | facts
        )
        self.world.deliver(subjects.heartbeat(self.name), heartbeat)

    def messages(self):
        messages = self.world.heard.pop(subjects.assignments(self.name), [])
        return [wire.decode_reply(each, Assignments) for each in messages]

    def assignments(self):
        return [assignment for message in self.messages() for assignment in message.orders]

    def reconcile(self):
        for assignment in self.assignments():
            id = assignment.sandbox.id
            whose = {"attempt": assignment.sandbox.attempt, "project": assignment.sandbox.project}
            if assignment.want == "paused":
                self.report(ev.Paused, id, assignment.generation, 100.0, 1.0, **whose)
            elif assignment.want == "running" and assignment.spec is None:
                self.report(ev.Resumed, id, assignment.generation, "ordered", **whose)
            elif assignment.want == "running":
                self.held[id] = assignment.sandbox
                self.report(ev.Started, id, **whose)
            else:
                self.held.pop(id, None)
                self.report(ev.Stopped, id, Usage(cpu_seconds=2), **whose)


class World:
    def __init__(self, folder, quota=UNLIMITED):
        self.now, self.log, self.nodes = 1000.0, [], []
        self.store, self.quota = FolderStore(folder), quota
        self.heard, self.reply_to = defaultdict(list), {}
        self._calls = 0
        self._writer = Writer("test")
        self.write(ev.RoleClaimed("test", 0))
        self.write(ev.LayerStored(PROJECT, IMAGE.layers[0], 1))
        self.write(ev.ImageTagged(PROJECT, "base", IMAGE))
        self.restart()

    @property
    def state(self):
        return self.process.state

    def restart(self):
        """Replace the process. What it had not appended is gone."""
        self.process = Process(self)
        self.settle()
        for node in self.nodes:
            node.send_heartbeat()
        self.settle()

    def add_node(self, name="n", sandboxes=1000, layers=(), cpus=8):
        self.nodes.append(node := Node(self, name, sandboxes, layers, cpus))
        self.settle()
        node.send_heartbeat()
        self.settle()
        return node

    def append(self, *events):
        if events:
            self.log.append(b"".join(wire.encode(event) + b"\n" for event in events))

    def write(self, event):
        self.append(self._writer.stamp(event, self.now))

    def step(self):
        self.process.step()
        for node in self.nodes:
            if node.reconciles:
                node.reconcile()

    def settle(self):
        """Run until every event has been appended and read."""
        self.step()
        while self.process.unsent or self.process.position < len(self.log):
            self.step()

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            for node in self.nodes:
                if node.sends_heartbeats:
                    node.send_heartbeat()
            self.process.roles.tick(self.now)
            self.settle()

    def deliver(self, subject, message, reply="", to=None):
        roles = (to or self.process).roles
        incoming = Incoming(subject, reply, wire.encode(message))
        for slot in roles.slots:
            for pattern, handler in slot.service.routes().items():
                pairs = zip(pattern.split("."), subject.split("."), strict=False)
                if all(wanted in ("*", ">", token) for wanted, token in pairs):
                    roles.deliver(slot, handler, incoming, self.now)

    def send(self, call, /, project=PROJECT, **arguments):
        """Make a call. What this returns gives its answer, or None while there is none."""
        self._calls += 1
        reply = f"reply.{self._calls}"
        self.deliver(subjects.served(call, project), arguments, reply)
        return lambda: json.loads(self.heard[reply][0]) if self.heard[reply] else None

    def ask(self, call, /, **arguments):
        """`send`, and then run until nothing more happens."""
        answer = self.send(call, **arguments)
        self.settle()
        return answer

    def create(self, id, image="base", **arguments):
        return self.ask(subjects.CREATE, id=id, image=image, **arguments)

    def stop(self, id):
        return self.ask(subjects.STOP, id=id)

    def info(self, id):
        return self.ask(subjects.GET, id=id)()

    def events(self, kind):
        return [e for batch in self.log for e in decode_events(batch) if isinstance(e, kind)]
